"""INT8 calibration and Q/DQ placement, once for every backend.

A tensor that an INT8 conv reads is rounded once, where it is made, and all its users read that.
So a residual add gets a rounded skip and a float conv branch, and nothing comes between a conv
and its activation: conv, add, ReLU and the next Q can fuse into one kernel.
"""

import math
from collections import defaultdict
from collections.abc import Collection
from functools import cached_property, partial

import torch
from torch import Tensor, nn

from mfnet.export.convs import is_dense, is_depthwise
from mfnet.export.costs import seconds
from mfnet.export.equalise import equalise
from mfnet.export.graph import Graph, Node, apply, macs
from mfnet.export.layers import Add, Concat, Conv, FromBytes, Slice
from mfnet.export.profiles import Profile
from mfnet.export.qdq import Quantise
from mfnet.export.rounding import LONGEST_PATCH, round_conv
from mfnet.export.statistics import Moments, hooked, probe, some_patches, watch

_MOVES = (Concat, Slice, nn.MaxPool2d)  # these only move values, so they need no new step
# A range covers every value of this share of the calibration images.
COVERED = 0.9
# Noise gathers in a few layers, so sparing them is worth this share of the time. They are early
# ones, whose cost does not grow with the rest of the model: hence a limit in MACs a pixel too.
SPARE_TIME, SPARE_MACS = 0.06, 6000


def _eligible(node: Node, profile: Profile) -> bool:
    if not (is_dense(node.layer) or (profile.depthwise and is_depthwise(node.layer))):
        return False
    source = node.inputs[0]
    narrowest = min(node.channels, source.channels)
    if isinstance(source.layer, FromBytes):
        return profile.min_channels <= 3
    return node.pixels > 1 and narrowest > 1 and narrowest >= profile.min_channels


def _weight_limit(profile: Profile) -> int:
    """Without VNNI, x86 adds uint8 x int8 products in 16 bits, which full weights overflow."""
    risky = torch.cpu._is_avx2_supported() and not torch.cpu._is_vnni_supported()
    return 63 if profile.unsigned and risky else 127


class Quantiser:
    """Calibrates `graph` once; `build` then gives INT8 graphs with any convs left in float."""

    def __init__(self, graph: Graph, images: Tensor, profile: Profile) -> None:
        self._graph, self._images, self._profile = graph.copy(), images, profile
        self._convs = [node for node in self._graph.nodes() if _eligible(node, profile)]
        self._equalise(images[: max(32, len(images) // 2)])
        self._calibrate(images)

    def _equalise(self, images: Tensor) -> None:
        peaks: dict[Node, list[Tensor]] = {node: [] for node in self._rounded_tensors(self._convs)}

        def see(node: Node, inputs: list[Tensor], output: Tensor) -> None:
            if node in peaks:
                rows = output.permute(0, 2, 3, 1).flatten(1, 2)
                peaks[node].append(torch.maximum(rows.amax(1), -rows.amin(1)).float())

        watch([self._graph.output], images, "equalising", see)
        ranges = {node: torch.cat(found).amax(0) for node, found in peaks.items()}
        equalise(self._graph, self._convs, ranges)

    def _calibrate(self, images: Tensor) -> None:
        wanted = {node for family in self._families(self._convs) for node in family}
        extremes: dict[Node, list[Tensor]] = defaultdict(list)
        means = {node: torch.zeros(node.inputs[0].channels) for node in self._convs}
        patches = {
            node: Moments()
            for node in self._convs
            if isinstance(node.layer, nn.Conv2d)
            and is_dense(node.layer)
            and node.layer.weight[0].numel() <= LONGEST_PATCH
        }

        def see(node: Node, inputs: list[Tensor], output: Tensor) -> None:
            if node in wanted:
                flat = output.permute(0, 2, 3, 1).flatten(1)
                extremes[node].append(torch.stack([-flat.amin(1), flat.amax(1)], 1).float())
            if node in patches and isinstance(node.layer, nn.Conv2d):
                patches[node].add(some_patches(node.layer, inputs[0], 128))
            elif node in means:
                means[node] += inputs[0].mean((2, 3)).float().sum(0) / len(images)

        watch([self._graph.output], images, "calibrating", see)
        self._reach = {
            node: torch.cat(found).quantile(COVERED, dim=0).clamp(min=0)
            for node, found in extremes.items()
        }
        limit = _weight_limit(self._profile)
        self._rounded = {
            node: round_conv(node.layer, means[node], patches.pop(node, None), limit)
            for node in self._convs
            if isinstance(node.layer, Conv)
        }

    def _rounded_tensors(self, int8: Collection[Node]) -> list[Node]:
        tensors = [node.inputs[0] for node in int8]
        for node in self._graph.nodes():
            # Of two conv branches that meet, one fuses with the add and the other is its skip.
            if isinstance(node.layer, Add) and all(source in int8 for source in node.inputs):
                tensors.append(node.inputs[1])
        return tensors

    def _families(self, int8: Collection[Node]) -> list[list[Node]]:
        """The tensors to round, in families that share one step because moves connect them."""
        tensors = self._rounded_tensors(int8)
        family_of: dict[Node, list[Node]] = {}
        for node in tensors:
            family = family_of.setdefault(node, [node])
            for source in node.inputs if isinstance(node.layer, _MOVES) else []:
                if source not in family_of:
                    tensors.append(source)
                if (other := family_of.setdefault(source, [source])) is not family:
                    family += other
                    family_of.update(dict.fromkeys(other, family))
        return list({id(family): family for family in family_of.values()}.values())

    def _rounding(self, family: list[Node]) -> Quantise:
        if isinstance(source := family[0].layer, FromBytes):  # from black to white, seen or not
            low, high = source.reach
        else:
            low, high = torch.stack([self._reach[node] for node in family]).amax(0).tolist()
        return Quantise(-low, high, unsigned=self._profile.unsigned)

    @cached_property
    def _harm(self) -> list[tuple[float, list[Node]]]:
        """For each family, the mask's variance due to its rounding, and the convs behind it."""
        if not (families := self._families(self._convs)):
            return []
        steps = {node: float(self._rounding(f).step) for f in families for node in f}
        noise: dict[Node, float] = defaultdict(float)

        def note(node: Node, active: Tensor, gradient: Tensor) -> None:
            noise[node] += float((gradient * active).float().square().sum()) * steps[node] ** 2

        def step(node: Node, inputs: list[Tensor]) -> Tensor:
            output = apply(node, inputs)
            return hooked(output, partial(note, node, output != 0)) if node in steps else output

        for _ in probe(self._graph, self._images[:16], "ranking layers", step):
            pass
        found = []
        for family in families:
            readers = [node for node in self._convs if node.inputs[0] in family]
            # Bytes lose next to nothing. A skip is only rounded because an INT8 conv makes it.
            if not isinstance(family[0].layer, FromBytes):
                found.append((max(noise[node] for node in family), readers or family))
        return found

    def _spared(self, share: float) -> set[Node]:
        """The convs that remove most noise for the time they cost in float: enough to remove
        `share` of it, and as many as SPARE_TIME buys."""
        costs = self._profile.costs

        def extra_seconds(convs: list[Node]) -> float:  # INT8 halves them
            moved = sum(node.inputs[0].channels * node.inputs[0].pixels for node in convs)
            return (sum(map(macs, convs)) * costs.mac + moved * costs.element) / 2

        noise, spared = share * sum(harm for harm, _ in self._harm), set()
        time = min(
            SPARE_TIME * seconds(self._graph, costs) / 2,
            SPARE_MACS * math.prod(self._graph.size) * costs.mac,
            extra_seconds(self._convs) / 5,  # for graphs whose launches take most of the time
        )
        for harm, convs in sorted(self._harm, key=lambda e: -e[0] / extra_seconds(e[1])):
            time -= extra_seconds(convs)
            if noise > 0 or time >= 0:
                spared.update(convs)
            noise -= harm
        return spared

    def build(self, spare: float | None = None) -> Graph:
        """`spare`: the least share of the rounding noise to remove by leaving convs in float.
        With None, every conv that can be is INT8."""
        spared = set() if spare is None else self._spared(spare)
        int8 = [node for node in self._convs if node not in spared]
        graph = self._graph.copy()
        twins = graph.by_name()
        for node in int8:
            twins[node.name].layer = self._rounded[node]
        for family in self._families(int8):
            rounding = self._rounding(family)
            for node in family:
                if self._profile.repeat_after_moves or not isinstance(node.layer, _MOVES):
                    twin = twins[node.name]
                    twin.become(rounding, [Node(twin.name, twin.layer, twin.inputs)])
                    twin.name += ".int8"
        return graph.measure()
