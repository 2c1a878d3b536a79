"""Turning the 1x1 convs that stood for Linear layers back into them, just before ONNX."""

import copy

from torch import nn

from mfnet.export.graph.convs import weights
from mfnet.export.graph.layers import Scale
from mfnet.export.graph.nodes import Graph, Node
from mfnet.export.graph.operators import ImageToTokens, TokensToImage
from mfnet.export.quantise.qdq import Quantise, QuantisedConv, QuantisedLinear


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


def with_linear_layers(graph: Graph) -> Graph:
    """The result can be run and exported, but is no longer fit for any pass."""
    graph = graph.copy()
    tokens: set[Node] = set()
    for node in graph.nodes():
        if isinstance(node.layer, ImageToTokens):
            node.layer = nn.Identity()
        elif isinstance(node.layer, TokensToImage):
            node.layer = nn.Identity()
            tokens.add(node)
        elif tokens.intersection(node.inputs):
            node.layer = _along_last_axis(node.layer)
            tokens.add(node)
    return graph
