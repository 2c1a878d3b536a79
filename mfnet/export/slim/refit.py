"""Refitting a slimmed graph's convs to the original's outputs, by least squares.

Each conv is fitted in turn, from the inputs that the slimmed graph really gives it. So it makes up
for errors before it, which would otherwise add (Zhang et al., TPAMI 2016). Both graphs run in FP32:
in BF16 the fit would also make up for a rounding that the result no longer has.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from mfnet.export.graph import convs
from mfnet.export.graph.layers import Conv
from mfnet.export.graph.nodes import Graph, Node, apply, walk
from mfnet.export.memory import release_freed_memory
from mfnet.export.statistics import patches_at, pixels_at, products

_PIXELS = 400  # of each image, at each conv
_LONGEST_PATCH = 1200  # of a longer one only the centre tap is refitted, or it would overfit
_STRENGTHS = (3, 0.3, 0.03)  # of the ridge, for inputs of unit variance
_NEGLIGIBLE = 2e-4  # of an output's variance; an error that small is not worth a fit


def _places(node: Node) -> Tensor:
    """The same for both graphs."""
    generator = torch.Generator().manual_seed(node.pixels)
    return torch.randperm(node.pixels, generator=generator)[:_PIXELS]


def _ridge(inputs: Tensor, errors: Tensor) -> Tensor | None:
    """The matrix that best predicts centred errors from centred inputs, both images x pixels x
    numbers. A quarter of the images choose its strength; None if no strength helps them."""
    deviation = inputs.square().mean((0, 1)).sqrt()
    deviation += 0.05 * deviation.mean() + 1e-12  # so that a dead channel is not blown up
    split = [3 * len(inputs) // 4]
    x, held_x = (part.flatten(0, 1) for part in (inputs / deviation).tensor_split(split))
    y, held_y = (part.flatten(0, 1) for part in errors.tensor_split(split))
    gram, cross = products(x, x), products(x, y)
    held_gram, held_cross = products(held_x, held_x), products(held_x, held_y)

    def solve(gram: Tensor, cross: Tensor, strength: float) -> Tensor:
        return torch.linalg.solve(gram + strength * len(x) * torch.eye(len(gram)), cross)

    best, chosen = 0.0, None
    for strength in _STRENGTHS:
        matrix = solve(gram, cross, strength)
        if (gain := float((matrix * (2 * held_cross - held_gram @ matrix)).sum())) <= best:
            break
        best, chosen = gain, strength
    return solve(gram + held_gram, cross + held_cross, chosen).T / deviation if chosen else None


def _refitted(node: Node, x: Tensor, output: Tensor, target: Tensor) -> Conv:
    conv, places = node.layer, _places(node)
    kernel, bias = convs.weights(conv)
    errors = target - pixels_at(output, places)
    shift = errors.mean((0, 1))
    matters = node.pixels > 1 and errors.square().mean() > _NEGLIGIBLE * target.var((0, 1)).mean()
    if matters and isinstance(conv, nn.Conv2d) and conv.groups == 1:
        taps, whole = kernel[0, 0].numel(), kernel[0].numel() <= _LONGEST_PATCH
        columns = slice(None) if whole else slice(taps // 2, None, taps)
        inputs = patches_at(conv, x, places)[..., columns]
        mean = inputs.mean((0, 1))
        if (change := _ridge(inputs - mean, errors - shift)) is not None:
            kernel, shift = kernel.contiguous().clone(), shift - change @ mean
            kernel.flatten(1)[:, columns] += change
    return convs.like(conv, kernel, bias + shift)


@torch.no_grad()
def refit(graph: Graph, original: Graph, images: Tensor, kept: Mapping[str, Tensor]) -> None:
    """In place. `kept` names the convs to refit, with the original's channels that each has."""
    wanted, originals = kept.keys() & graph.by_name().keys(), walk([original.output], images)
    targets: dict[str, Tensor] = {}

    def step(node: Node, inputs: list[Tensor]) -> Tensor:
        if node.name in wanted:
            while node.name not in targets:  # the original runs only as far as is needed
                twin, value = next(originals)
                if twin.name in wanted:
                    targets[twin.name] = pixels_at(value, _places(twin))[..., kept[twin.name]]
            node.layer = _refitted(node, inputs[0], apply(node, inputs), targets.pop(node.name))
            release_freed_memory()
        return apply(node, inputs)

    graph(images, step)
