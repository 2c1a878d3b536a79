"""Capturing a network's prediction with `torch.export`, and checking the capture against it."""

import io
import math
import warnings
from contextlib import redirect_stderr
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from mfnet.errors import InputError, first_line
from mfnet.export.graph import layers
from mfnet.export.graph.from_program import node_from_program
from mfnet.export.graph.nodes import Graph, Node
from mfnet.export.graph.operators import Operator
from mfnet.export.graph.patterns import recognise_layers
from mfnet.media.scenes import camouflage_scene
from mfnet.models.predictor import Predictor
from mfnet.progress import log

TRACED_BATCH = 2  # with 1, torch.export would take the batch size for a constant
_CHECKED_BATCH = 3
_TOLERANCE = 1e-3  # of the logits' norm; FP32 noise is about 1e-5 of it


def export_program(module: nn.Module, image: Tensor, *, any_batch: bool) -> ExportedProgram:
    """`image` is one example input, without its batch axis."""
    example = torch.stack([image] * (TRACED_BATCH if any_batch else 1))
    shapes = ({0: Dim.DYNAMIC},) if any_batch else None
    # Before it raises, torch.export prints all that it has traced.
    with torch.no_grad(), warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
        return torch.export.export(module, (example,), dynamic_shapes=shapes, strict=False)


def _plain_attention(
    query: Tensor, key: Tensor, value: Tensor, *more: Any, scale: float | None = None, **others: Any
) -> Any:
    """scaled_dot_product_attention with no mask, as the two products that INT8 can round."""
    if any(isinstance(option, Tensor) or option for option in (*more, *others.values())):
        return NotImplemented
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    return ((query * scale) @ key.transpose(-2, -1)).softmax(-1) @ value


class _AfterNormalisation(nn.Module):
    def __init__(self, predictor: Predictor) -> None:
        super().__init__()
        self.predictor = predictor

    def forward(self, normalised: Tensor) -> Tensor:
        return self.predictor.logits(normalised)


def _graph(predictor: Predictor, *, any_batch: bool) -> Graph:
    image, normalisation = torch.zeros(3, *predictor.size), predictor.normalisation
    program = export_program(_AfterNormalisation(predictor), image, any_batch=any_batch)
    with warnings.catch_warnings(action="ignore"):  # this also takes out in-place operators
        attention = torch.ops.aten.scaled_dot_product_attention.default
        program = program.run_decompositions({attention: _plain_attention})
    pixels = Node("images", layers.FromBytes(normalisation.mean), [], tuple(image.shape))
    source = pixels.then("scaled", layers.Scale(1 / normalisation.deviation))
    output = node_from_program(program, source, "predictor.network")
    graph = Graph(output, predictor.size, any_batch).measure()
    recognise_layers(graph)
    return graph.measure()


def _check(graph: Graph, images: Tensor, expected: Tensor) -> None:
    found = graph(images) if graph.any_batch else torch.cat(list(map(graph, images.split(1))))
    pairs = [(found, expected), (graph(images[:1]), expected[:1])]
    for own, eager in pairs:
        error = (own - eager).norm() / eager.norm().clamp(min=math.sqrt(eager.numel()))
        if own.shape != eager.shape or not error < _TOLERANCE:
            raise ValueError(
                f"what was captured differs from it by {error:.2g} of the logits; is it random, "
                "or does it keep state between calls?"
            )


def _ends_in_conv(node: Node) -> bool:
    """Then the values are logits, even if they happen to be small."""
    difference = isinstance(node.layer, Operator) and node.layer.op == "sub"
    if difference or isinstance(node.layer, layers.Resize | layers.Add | layers.Slice):
        return all(map(_ends_in_conv, node.inputs))
    return isinstance(node.layer, layers.Conv)


@torch.no_grad()
def capture(predictor: Predictor) -> Graph:
    """The graph of the prediction alone, known to match the eager model in FP32.

    A network whose code fixes its batch size, or mixes a batch's images, gets batches of one.
    """
    scenes = [camouflage_scene(seed, predictor.size)[0] for seed in range(_CHECKED_BATCH)]
    images = torch.stack(list(map(torch.from_numpy, scenes)))
    prediction = predictor.checked_prediction(images)
    expected = predictor.logits_of(prediction)
    for any_batch in (True, False):
        try:
            graph = _graph(predictor, any_batch=any_batch)
            _check(graph, images, expected)
            break
        except Exception as error:  # the user's code, or torch.export, can raise anything
            if not any_batch:
                raise InputError(
                    f"torch.export cannot capture this network: {first_line(error)}"
                ) from error
    if not graph.any_batch:
        log.warning("this network's code works on one image at a time, so its batches are of 1")
    bounded = prediction.min() >= 0 and prediction.max() <= 1
    if bounded and not predictor.probabilities and not _ends_in_conv(graph.output):
        raise InputError(
            "the prediction never leaves 0 to 1, so it is a probability, not a logit; "
            "say so with --probabilities"
        )
    return graph
