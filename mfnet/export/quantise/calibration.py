"""What INT8 needs to know of the data: each tensor's range, and what each conv reads."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from mfnet.export.graph.layers import Conv
from mfnet.export.graph.nodes import Graph, Node
from mfnet.export.quantise.weight_rounding import patch_reader
from mfnet.export.statistics import Moments, some_patches, watch

COVERED = 0.9  # a range covers every value of this share of the calibration samples
_PATCHES = 128  # taken from each sample, for each conv


@dataclass(frozen=True)
class Calibration:
    reach: dict[Node, Tensor]  # of a tensor: how far below and above zero
    means: dict[Node, Tensor]  # of what a conv reads, by channel, where it has no `patches`
    patches: dict[Node, Moments]


def _as_stored(x: Tensor) -> Tensor:
    """Channels last, which is how images lie in memory, so that flattening copies nothing."""
    return x.permute(0, 2, 3, 1) if x.ndim == 4 else x


def channel_peaks(graph: Graph, samples: Tensor, tensors: Collection[Node]) -> dict[Node, Tensor]:
    """The largest magnitude in each channel of each of `tensors`, which are images."""
    peaks = {node: torch.zeros(node.channels) for node in tensors}

    def see(node: Node, inputs: list[Tensor], output: Tensor) -> None:
        if node in peaks:
            rows = _as_stored(output).flatten(0, 2)
            peaks[node] = peaks[node].maximum(rows.amax(0)).maximum(-rows.amin(0))

    watch(graph, samples, "equalising", see)
    return peaks


def calibrate(
    graph: Graph, samples: Tensor, tensors: Collection[Node], convs: Collection[Node]
) -> Calibration:
    extremes: dict[Node, list[Tensor]] = defaultdict(list)
    means = {node: torch.zeros(node.inputs[0].channels) for node in convs}
    readers = {node: patch_reader(node.layer) for node in convs if isinstance(node.layer, Conv)}
    patches = {node: Moments() for node, reader in readers.items() if reader}

    def see(node: Node, inputs: list[Tensor], output: Tensor) -> None:
        if node in tensors:
            flat = _as_stored(output).flatten(1)
            extremes[node].append(torch.stack([-flat.amin(1), flat.amax(1)], 1).float())
        if reader := readers.get(node):
            patches[node].add(some_patches(reader, inputs[0], _PATCHES))
        elif node in means:
            means[node] += inputs[0].mean((2, 3)).float().sum(0) / len(samples)

    watch(graph, samples, "calibrating", see)
    reach = {
        node: torch.cat(found).quantile(COVERED, dim=0).clamp(min=0)
        for node, found in extremes.items()
    }
    return Calibration(reach, means, patches)
