"""Taking the bias out of a slimmed graph.

A narrower tensor keeps its mean but loses some spread, so every ReLU and max pool after it comes
out low, and the masks come out soft. Such errors all push one way, and scores suffer far more
from them than from noise.
"""

import torch
from scipy.optimize import least_squares
from torch import Tensor, nn

from mfnet.export.graph import convs
from mfnet.export.graph.layers import Conv, Products, Resize
from mfnet.export.graph.nodes import Graph, Node
from mfnet.export.quantise.qdq import QuantisedConv
from mfnet.export.statistics import batches


def _logits(graph: Graph, images: Tensor) -> Tensor:
    return torch.cat(
        [graph(x)[..., ::4, ::4].double() for x in batches(graph, images, "correcting bias")]
    )


def _cover_and_softness(logits: Tensor) -> Tensor:
    p = logits.sigmoid()
    return torch.stack([p.mean(), (p * (1 - p)).mean()]).clamp(min=1e-30).log()


class LogitCorrection:
    """Scales and shifts a graph's logits until its masks are, on average, as full and as sharp
    as the original's. Nothing else may be fitted on `images`, or they would hide the bias."""

    def __init__(self, original: Graph, images: Tensor) -> None:
        self._images, self._original = images, _logits(original, images)

    def __call__(self, graph: Graph) -> Graph:
        graph = graph.copy()
        logits = _logits(graph, self._images)
        wanted = _cover_and_softness(self._original)
        gain, shift = least_squares(
            lambda x: (_cover_and_softness(x[0] * logits + x[1]) - wanted).numpy(),
            (1, 0),
            bounds=((0.8, -0.5), (1.25, 0.5)),
        ).x
        head = graph.output
        while isinstance(head.layer, Resize | Products | nn.PixelShuffle):
            head = head.inputs[0]
        if isinstance(head.layer, Conv):
            kernel, bias = convs.weights(head.layer)
            head.layer = convs.like(head.layer, gain * kernel, gain * bias + shift)
        elif isinstance(head.layer, QuantisedConv):
            head.layer = head.layer.corrected(gain, shift)
        else:
            correction = convs.from_matrix(torch.tensor([[gain]]), torch.tensor([shift]))
            head.become(correction, [Node(head.name, head.layer, head.inputs)])
            head.name += ".corrected"
        return graph.measure()
