"""Where Q/DQ goes, once for every backend.

A tensor that an INT8 layer reads is rounded once, where it is made, and all its users read that.
So a residual add gets a rounded skip and a float conv branch, and nothing comes between a conv
and its activation: conv, add, ReLU and the next Q can fuse into one kernel.
"""

from collections import defaultdict
from collections.abc import Collection

from torch import nn

from mfnet.export.backend_configs import BackendConfig
from mfnet.export.graph.layers import Add, Concat, Conv, FromBytes, Slice
from mfnet.export.graph.nodes import Graph, Node
from mfnet.export.graph.operators import MatMul, Operator
from mfnet.export.graph.ties import tied_sets

MOVES = (Concat, Slice, nn.MaxPool2d)  # these only move values, so they need no new scale
# Shared among more tokens, most of attention's weights are under one level. Rounding them to zero
# loses their sum, which is a bias that float fallback's estimate of noise does not see.
_MOST_TOKENS = 64


class Operand(nn.Identity):
    """What a MatMul reads, apart from that tensor's other users. The second operand stands where
    a conv's weights do, and is rounded as they are: signed, and within their limit."""

    def __init__(self, *, second: bool) -> None:
        super().__init__()
        self.second = second


def is_eligible(node: Node, config: BackendConfig) -> bool:
    """Whether the backend has an INT8 kernel for it that is worth using."""
    if isinstance(node.layer, MatMul):
        first = node.inputs[0].layer
        is_softmax = isinstance(first, Operator) and first.op in ("softmax", "_softmax")
        return not is_softmax or node.layer.depth <= _MOST_TOKENS
    if not isinstance(node.layer, Conv) or (node.layer.groups > 1 and not config.grouped):
        return False
    source = node.inputs[0]
    if isinstance(source.layer, FromBytes):
        return config.min_channels <= 3
    narrowest = min(node.channels, source.channels)
    return node.pixels > 1 and source.channels > 1 and narrowest >= config.min_channels


def separate_operands(graph: Graph) -> None:
    for node in graph.nodes():
        if isinstance(node.layer, MatMul):
            node.inputs = [
                Node(f"{node.name}.operand{n}", Operand(second=bool(n)), [source], source.shape)
                for n, source in enumerate(node.inputs)
            ]


def rounded_tensors(graph: Graph, int8: Collection[Node]) -> list[Node]:
    tensors = [source for node in int8 for source in node.inputs]
    convs = {node for node in int8 if isinstance(node.layer, Conv)}
    for node in graph.nodes():
        # Of two conv branches that meet, one fuses with the add and the other is its skip.
        if isinstance(node.layer, Add) and convs.issuperset(node.inputs):
            tensors.append(node.inputs[1])
    return list(dict.fromkeys(tensors))


def scale_groups(graph: Graph, int8: Collection[Node]) -> list[list[Node]]:
    """The tensors to round, in groups that share one scale because moves connect them."""
    tensors, ties = rounded_tensors(graph, int8), []
    for index, node in enumerate(tensors):  # which grows meanwhile
        for source in node.inputs if isinstance(node.layer, MOVES) else []:
            if source not in tensors:
                tensors.append(source)
            ties.append((index, tensors.index(source)))
    groups = defaultdict(list)
    for node, number in zip(tensors, tied_sets(len(tensors), ties), strict=True):
        groups[number].append(node)
    return list(groups.values())
