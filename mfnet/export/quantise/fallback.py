"""Float fallback: which layers to keep out of INT8, because their rounding moves the mask most."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial

from torch import Tensor

from mfnet.export.backend_configs import Costs
from mfnet.export.costs import seconds
from mfnet.export.graph.layers import FromBytes
from mfnet.export.graph.nodes import Graph, Node, apply, macs
from mfnet.export.statistics import hooked, probe

# Noise gathers in a few layers, so keeping them in float is worth this share of the time. They
# are early ones, whose cost does not grow with the rest of the model: hence MACs a pixel too.
FREE_TIME, FREE_MACS = 0.06, 6000
_NARROWEST = 16  # a kernel computes this many output channels, however few are wanted
_NEGLIGIBLE = 0.002  # a total sensitivity that gives a drift of about 0.001 buys no free time
_SAMPLES = 16  # enough to rank layers by


class FloatFallback:
    """`groups` are the tensors that share a scale, and `layers` all that could be INT8."""

    def __init__(
        self,
        graph: Graph,
        samples: Tensor,
        layers: Sequence[Node],
        groups: Sequence[list[Node]],
        scales: Mapping[Node, float],
        costs: Costs,
    ) -> None:
        self._costs, self._count = costs, min(_SAMPLES, len(samples))
        noise: dict[Node, float] = defaultdict(float)

        def note(node: Node, active: Tensor, gradient: Tensor) -> None:
            noise[node] += float((gradient * active).float().square().sum()) * scales[node] ** 2

        def step(node: Node, inputs: list[Tensor]) -> Tensor:
            output = apply(node, inputs)
            return hooked(output, partial(note, node, output != 0)) if node in scales else output

        for _ in probe(graph, samples[:_SAMPLES], "ranking layers", step):
            pass
        # Each group's sensitivity, with the layers that must be float for it not to be rounded.
        self._choices: list[tuple[float, list[Node]]] = []
        for group in groups:
            readers = [node for node in layers if not set(group).isdisjoint(node.inputs)]
            # Bytes lose next to nothing. A skip is only rounded because an INT8 conv makes it.
            if not isinstance(group[0].layer, FromBytes):
                self._choices.append((max(noise[node] for node in group), readers or group))
        self._choices.sort(key=lambda choice: -choice[0] / self._extra_seconds(choice[1]))
        self._free_seconds = min(
            FREE_TIME * seconds(graph, costs) / 2,
            FREE_MACS * math.prod(graph.size) * costs.mac,
            self._extra_seconds(layers) / 5,  # for graphs whose launches take most of the time
        )

    def _extra_seconds(self, layers: Sequence[Node]) -> float:
        """In float beside INT8, which halves their time."""
        moved = sum(source.elements for node in layers for source in node.inputs)
        work = sum(macs(node) * max(1, _NARROWEST / max(node.channels, 1)) for node in layers)
        return (work * self._costs.mac + moved * self._costs.element) / 2

    def layers(self, share: float, trade_off: float) -> set[Node]:
        """Those that remove most noise for the time they cost: enough to remove `share` of it,
        and as many as FREE_TIME buys, unless slimming less, at `trade_off`, is a better buy."""
        total = sum(sensitivity for sensitivity, _ in self._choices)
        noise, chosen = share * total, set()
        time = self._free_seconds if total > _NEGLIGIBLE else -1.0
        for sensitivity, layers in self._choices:
            time -= self._extra_seconds(layers)
            # Rounding's variance is a twelfth of a level's square. Slimming's seconds are 16-bit.
            worth = sensitivity / self._count / 12 >= trade_off * 2 * self._extra_seconds(layers)
            if noise > 0 or (time >= 0 and worth):
                chosen.update(layers)
            noise -= sensitivity
        return chosen
