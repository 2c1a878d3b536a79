"""Low rank, channel removal and dropped branches, chosen together.

Each option saves modelled time and has an estimated error. For a trade-off weight w, every layer
takes the option with the least `error + w x seconds`.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from mfnet.export.backend_configs import Costs
from mfnet.export.graph import channels
from mfnet.export.graph.convs import is_dense
from mfnet.export.graph.layers import ACTIVATIONS, Concat, Conv
from mfnet.export.graph.nodes import Graph, Node, macs
from mfnet.export.slim.factoring import Factoring
from mfnet.export.slim.refit import refit
from mfnet.export.slim.sensitivity import Sensitivities

_BATCH_PIXELS = 5_600_000  # of the one batch that is refitted on: 32 images of 416, in about 2 GB


@dataclass(frozen=True)
class _Choice:
    """For one conv: trade_off x time + error, and how it is factored, if at all."""

    total: float
    factoring: Factoring | None = None
    rank: int = 0

    @property
    def error(self) -> float:
        return self.factoring.error[self.rank] if self.factoring else 0.0


class Narrowing:
    """Measures `graph` once; `at` then gives the best graph for any trade-off weight."""

    def __init__(self, graph: Graph, images: Tensor, costs: Costs) -> None:
        self._graph, self._costs, self._options = graph, costs, Sensitivities(graph, images)
        self._batch = images[-max(2, _BATCH_PIXELS // math.prod(graph.size)) :]

    def _best(self, node: Node, widths: dict[Node, int], trade_off: float) -> _Choice:
        source, costs = node.inputs[0], self._costs
        parts = source.inputs if isinstance(source.layer, Concat) else [source]
        inputs = sum(widths.get(part, part.channels) for part in parts)
        outputs = widths.get(node, node.channels)
        taps = macs(node) / (source.channels * node.channels)
        best = _Choice(trade_off * costs.mac * taps * inputs * outputs)
        for factoring in self._options.factorings.get(node, ()):
            (first, second), pixels = factoring.work, factoring.pixels
            # A narrow conv is bound by reading its input, and its result is one more tensor.
            fixed = pixels * min(inputs, outputs) / 2 * costs.element + costs.layer
            each = (first * inputs + second * outputs) * costs.mac + pixels * costs.element
            for rank, error in factoring.error.items():
                if (total := trade_off * (fixed + rank * each) + error) < best.total:
                    best = _Choice(total, factoring, rank)
        return best

    def _choose_widths(self, trade_off: float) -> dict[Node, int]:
        widths: dict[Node, int] = {}
        for _ in range(3):  # neighbouring groups change each other's savings
            for group, removal in self._options.removals.items():
                touched = {n for n in group.tensors if is_dense(n.layer)} | {
                    c for c, _ in group.readers
                }
                written = sum(
                    n.pixels for n in group.tensors if not isinstance(n.layer, ACTIVATIONS)
                )
                totals = {}
                for width, error in {group.width: 0.0, **removal.error}.items():
                    widths.update(dict.fromkeys(group.tensors, width))
                    totals[width] = error + trade_off * self._costs.element * written * width
                    totals[width] += sum(self._best(n, widths, trade_off).total for n in touched)
                widths.update(dict.fromkeys(group.tensors, min(totals, key=totals.__getitem__)))
        return widths

    def error(self, trade_off: float) -> float:
        """The predicted error of the ranks and widths of `at(trade_off)`."""
        widths, options = self._choose_widths(trade_off), self._options
        removed = (r.error.get(widths[g.tensors[0]], 0.0) for g, r in options.removals.items())
        factored = (self._best(node, widths, trade_off).error for node in options.factorings)
        return sum(removed) + sum(factored)

    def at(self, trade_off: float) -> Graph:
        """`trade_off` is the error that one second an image is worth."""
        widths, graph = self._choose_widths(trade_off), self._graph.copy()
        twins = graph.by_name()
        reader_of = dict(twins)
        kept = {
            n.name: torch.arange(n.channels) for n in twins.values() if isinstance(n.layer, Conv)
        }
        for node in self._options.factorings:
            if (choice := self._best(node, widths, trade_off)).factoring:
                (first, second), twin = choice.factoring.convs(choice.rank), twins[node.name]
                reader_of[node.name] = narrow = Node(f"{node.name}.narrow", first, twin.inputs)
                twin.become(second, [narrow])
        graph.measure()
        for group, removal in self._options.removals.items():
            if (width := widths[group.tensors[0]]) < group.width:
                fits = {t: removal.rebuilding(width, i) for i, t in enumerate(group.read)}
                twin_group = channels.Group(
                    [twins[node.name] for node in group.tensors],
                    [(reader_of[conv.name], twins[t.name]) for conv, t in group.readers],
                )
                left = removal.kept(width)
                channels.resize(twin_group, left, [fits[t] for _, t in group.readers])
                kept |= {node.name: left for node in group.tensors if node.name in kept}
        self._options.branches.drop(graph.measure(), trade_off, self._costs)
        if graph.any_batch:
            refit(graph, self._graph, self._batch, kept)
        return graph
