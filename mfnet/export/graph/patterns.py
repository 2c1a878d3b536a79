"""Finding layers that reach us as a run of small operators, however their author spelt them.

A run is recognised by what it computes: it is replaced only if both give the same on random input.
"""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from mfnet.export.graph.layers import ChannelAttention, ChannelNorm, Scale
from mfnet.export.graph.nodes import Graph, Node, ancestry, apply
from mfnet.export.graph.operators import BatchSize, MatMul, Operator

_LONGEST_RUN = 40  # channel attention takes about 20 operators


def _run_before(node: Node) -> tuple[list[Node], list[Node]] | None:
    """The operators that lead to `node`, and the images of its own shape that they start from."""
    run, sources = [node], []
    for member in run:
        for source in member.inputs:
            if source in run or source in sources:
                continue
            if source.shape == node.shape and not isinstance(source.layer, Operator):
                sources.append(source)
            elif isinstance(source.layer, Operator | MatMul | Scale | BatchSize):
                run.append(source)
            else:
                return None
        if len(run) > _LONGEST_RUN:
            return None
    return run, sources


def as_channel_norm(operator: Operator, channels: int) -> ChannelNorm | None:
    """For a LayerNorm with a weight and a bias, over one axis of that many channels."""
    if operator.op != "layer_norm" or [x.shape for x in operator.constants] != [(channels,)] * 2:
        return None
    args, _ = operator.arguments
    eps = args[4] if len(args) > 4 else 1e-5  # ATen leaves out its default
    return ChannelNorm(*operator.constants, eps=eps)


def _guesses(run: list[Node], sources: list[Node]) -> Iterator[tuple[nn.Module, list[Node]]]:
    operators = {node.layer.op: node for node in run if isinstance(node.layer, Operator)}
    if len(sources) == 1 and (norm := operators.get("layer_norm")):
        assert isinstance(norm.layer, Operator)
        if layer := as_channel_norm(norm.layer, sources[0].channels):
            yield layer, sources
    if len(sources) == 3 and (softmax := operators.get("softmax")):
        scales = [node.layer.factors for node in run if isinstance(node.layer, Scale)]
        if len(softmax.shape) == 3 and sources[0].channels == softmax.channels * softmax.shape[1]:
            temperature = scales[0] if scales else torch.ones(softmax.channels)
            for order in itertools.permutations(sources):
                yield ChannelAttention(temperature.reshape(-1, 1, 1)), list(order)


def _result(node: Node, run: list[Node], given: dict[Node, Tensor]) -> Tensor:
    values = dict(given)
    for member in (member for member in ancestry([node]) if member in run):
        inputs = [values[source] for source in member.inputs]
        values[member] = apply(member, inputs or [next(iter(given.values()))])
    return values[node]


@torch.no_grad()
def recognise_layers(graph: Graph) -> None:
    """In place: LayerNorm over an image's channels, and attention between its channels."""
    generator = torch.Generator().manual_seed(0)
    for node in graph.nodes():
        if not (isinstance(node.layer, Operator) and node.is_image):
            continue
        run, sources = _run_before(node) or ([], [])
        if not (guesses := list(_guesses(run, sources))):
            continue
        # The shared term makes the inputs alike, so that attention is far from uniform.
        shared = torch.randn(1, *node.shape, generator=generator)
        given = {s: shared + torch.randn(shared.shape, generator=generator) for s in sources}
        expected = _result(node, run, given)
        for layer, inputs in guesses:
            found = layer(*(given[source] for source in inputs))
            if (found - expected).norm() < 1e-5 * expected.norm():
                node.become(layer, inputs)
                break
