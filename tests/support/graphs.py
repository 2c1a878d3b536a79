"""Making inference graphs."""

import torch
from torch import nn

from mfnet.export.graph import convs, layers
from mfnet.export.graph.capture import capture
from mfnet.export.graph.nodes import Graph, Node
from mfnet.export.passes.rewrites import rewrite
from mfnet.export.quantise.equalisation import equalise
from mfnet.models.blocks import Normalisation
from mfnet.models.predictor import Predictor


class Calls(nn.Module):
    """A network from a function of its input and of some layers."""

    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(modules)

    def forward(self, x):
        return self.function(x, *self.layers)


def captured(model, side, *, rewritten=True):
    graph = capture(Predictor(model.eval(), (side, side), output=0))
    return rewrite(graph) if rewritten else graph


def chain(*steps, size=64):
    node = Node("images", layers.FromBytes(Normalisation().mean))
    for index, layer in enumerate(steps):
        own = convs.like(layer, *convs.weights(layer)) if isinstance(layer, nn.Conv2d) else layer
        node = node.then(str(index), own)
    return Graph(node, (size, size)).measure()


def equalised(graph):
    """With made-up ranges, for which it must be exact all the same."""
    graph = graph.copy()
    readers = [node for node in graph.nodes() if isinstance(node.layer, layers.Conv)]
    tensors = [reader.inputs[0] for reader in readers]
    equalise(graph, readers, {node: torch.rand(node.channels) for node in tensors})
    return graph
