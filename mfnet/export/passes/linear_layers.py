"""Turning the 1x1 convs that stood for Linear layers back into them, just before ONNX."""

import copy

from torch import Tensor, nn

from mfnet.export.graph.convs import is_pointwise, weights
from mfnet.export.graph.layers import Scale
from mfnet.export.graph.nodes import Graph, Node, Users
from mfnet.export.graph.operators import ImageToTokens, TokensToImage
from mfnet.export.quantise.qdq import Quantise, QuantisedConv, QuantisedLinear


class _Reshape(nn.Module):
    def __init__(self, layout: tuple[int, ...]) -> None:
        super().__init__()
        self.layout = layout

    def forward(self, x: Tensor) -> Tensor:
        return x.reshape(self.layout)


def _works_on_tokens(layer: nn.Module) -> bool:
    if isinstance(layer, QuantisedConv):
        return layer.pointwise
    return isinstance(layer, Quantise | Scale) or is_pointwise(layer)


def _along_last_axis(layer: nn.Module) -> nn.Module:
    if isinstance(layer, Quantise):
        return layer
    if isinstance(layer, QuantisedConv):
        return QuantisedLinear(layer)
    if isinstance(layer, Scale):
        scale = copy.deepcopy(layer)
        scale.factors = layer.factors.flatten()
        return scale
    kernel, bias = weights(layer)
    linear = nn.Linear(kernel.shape[1], len(kernel), device="meta")
    linear.load_state_dict({"weight": kernel.flatten(1), "bias": bias}, assign=True)
    return linear


def _linear_run(start: Node, users: Users) -> list[Node] | None:
    """The nodes from `start` to where it is tokens again, if nothing on the way needs an image."""
    run = [start]
    for node in run:
        if isinstance(node.layer, ImageToTokens):
            continue
        if not users[node] or not (node is start or _works_on_tokens(node.layer)):
            return None
        run += users[node]
    return run


def with_linear_layers(graph: Graph) -> Graph:
    """The result can be run and exported, but is no longer fit for any pass."""
    graph = graph.copy()
    users = graph.users()
    for start in [node for node in graph.nodes() if isinstance(node.layer, TokensToImage)]:
        for node in _linear_run(start, users) or ():
            if isinstance(node.layer, ImageToTokens):
                node.layer = _Reshape(node.layer.layout)
            else:
                node.layer = nn.Identity() if node is start else _along_last_axis(node.layer)
    return graph
