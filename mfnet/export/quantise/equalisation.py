"""Channel equalisation: an exact rescaling that lets one INT8 scale suit every channel.

Each channel is multiplied by a factor in the conv that makes it and divided by it in the convs
that read it. Channels that are added share a factor, so a residual stream has one throughout.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from mfnet.export.graph import convs
from mfnet.export.graph.convs import is_dense, weights
from mfnet.export.graph.layers import (
    ACTIVATIONS,
    HOMOGENEOUS,
    Add,
    Concat,
    Conv,
    FromBytes,
    Mul,
    Scale,
    Slice,
)
from mfnet.export.graph.nodes import Graph, Node
from mfnet.export.graph.ties import tied_sets

# 0.5 would treat activations and weights alike. Weights can take more of the range, since they
# have a scale for each output channel and their rounding errors are compensated.
STRENGTH = 0.85
# A channel that calibration found smaller than this, beside the largest, may yet grow.
LEAST_RANGE = 0.03


def _carried(node: Node) -> list[int]:
    """The inputs whose factors pass through `node` to its output."""
    whole = [index for index, source in enumerate(node.inputs) if source.shape == node.shape]
    if isinstance(node.layer, (*HOMOGENEOUS, Concat, Slice)):
        return list(range(len(node.inputs)))
    if isinstance(node.layer, Add) and len(whole) == 2:
        return whole
    if isinstance(node.layer, Mul):  # one operand; best is one that can fold the factor
        stuck = [
            not isinstance(source.layer, HOMOGENEOUS) and isinstance(source.layer, ACTIVATIONS)
            for source in node.inputs
        ]
        return sorted(whole, key=stuck.__getitem__)[:1]
    return []


def _shared_factors(graph: Graph) -> tuple[dict[Node, Tensor], int]:
    """For each node, the index of each channel's factor; and how many factors there are."""
    ids: dict[Node, Tensor] = {}
    count, ties = 0, [torch.zeros(2, 0, dtype=torch.long)]
    for node in graph.nodes():
        carried = [ids[node.inputs[index]] for index in _carried(node)]
        if not carried:
            ids[node] = torch.arange(count, count := count + node.channels * node.is_image)
        elif isinstance(node.layer, Concat):
            ids[node] = torch.cat(carried)
        elif isinstance(node.layer, Slice):
            ids[node] = carried[0][node.layer.start : node.layer.stop]
        else:
            ids[node] = carried[0]
            ties += [torch.stack([carried[0], other]) for other in carried[1:]]
    labels = torch.from_numpy(tied_sets(count, torch.cat(ties, dim=1).T.numpy()))
    return {node: labels[own] for node, own in ids.items()}, int(labels.max()) + 1


def _relative(ranges: Tensor) -> Tensor:
    return (ranges / ranges.max().clamp(min=1e-20)).clamp(min=LEAST_RANGE)


def equalise(graph: Graph, readers: Iterable[Node], ranges: dict[Node, Tensor]) -> None:
    """Rescale `graph` in place, given the convs to be rounded and, for each tensor to be rounded,
    its range by channel."""
    ids, count = _shared_factors(graph)
    peaks, weight = torch.zeros(count), torch.zeros(count)
    for node, reach in ranges.items():
        if not isinstance(node.layer, FromBytes):
            peaks.scatter_reduce_(0, ids[node], _relative(reach), "amax")
    for reader in readers:
        source, (kernel, _) = reader.inputs[0], weights(reader.layer)
        if is_dense(reader.layer):
            columns = kernel.abs().amax((2, 3))
            columns = (columns / columns.amax(1, keepdim=True).clamp(min=1e-20)).square().mean(0)
            weight.scatter_reduce_(0, ids[source], _relative(columns.sqrt()), "amax")
    weight[weight == 0] = 1
    chosen = torch.where(peaks > 0, weight ** (1 - STRENGTH) / peaks**STRENGTH, 1)
    chosen[ids[graph.output]] = 1  # the logits may be tied to a tensor that a conv reads
    factors = {node: chosen[own] for node, own in ids.items() if (chosen[own] != 1).any()}

    for node in graph.nodes():
        carried = _carried(node)
        absorbs = isinstance(node.layer, Conv)
        for index, source in enumerate(node.inputs):
            if source in factors and index not in carried:
                if absorbs:
                    node.layer = convs.scale_inputs(node.layer, 1 / factors[source])
                else:
                    node.inputs[index] = source.then("restored", Scale(1 / factors[source]))
        if node in factors and not carried:
            if absorbs:
                node.layer = convs.scale_outputs(node.layer, factors[node])
            else:
                raw = Node(f"{node.name}.raw", node.layer, node.inputs, node.shape)
                node.become(Scale(factors[node]), [raw])
    graph.measure()
