"""Low rank, channel removal and dropped branches, chosen together.

Each option saves modelled time and has an estimated error. For a trade-off weight w, every layer
takes the option with the least `error + w x seconds`.
"""

import math
from collections import defaultdict
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from mfnet.export.backend_configs import Costs
from mfnet.export.graph import channels, convs
from mfnet.export.graph.convs import is_dense, weights
from mfnet.export.graph.layers import ACTIVATIONS, Concat, Conv
from mfnet.export.graph.nodes import Graph, Node, apply, macs
from mfnet.export.slim.branches import Branches
from mfnet.export.slim.refit import refit
from mfnet.export.slim.subspaces import MULTIPLE, ChannelRemoval, Covariances, LowRank
from mfnet.export.statistics import Moments, hooked, probe, some_pixels, watch
from mfnet.progress import progress

_PIXELS = 192  # sampled from each tensor of each image
_BATCH_PIXELS = 5_600_000  # of the one batch that is refitted on: 32 images of 416, in about 2 GB
_TYPICAL_ERROR = 5e-5  # about what one layer may do; predictions are checked near it


def _most_rank(node: Node) -> int:
    """The largest rank at which two convs are clearly less work than this one."""
    if not is_dense(node.layer) or node.pixels == 1 or macs(node) < 1e7:
        return 0
    patch = weights(node.layer)[0][0].numel()
    return int(0.8 * patch * node.channels / (patch + node.channels)) // MULTIPLE * MULTIPLE


def _read_tensors(group: channels.Group) -> list[Node]:
    return list(dict.fromkeys(tensor for _, tensor in group.readers))


class Narrowing:
    """Measures `graph` once; `at` then gives the best graph for any trade-off weight."""

    def __init__(self, graph: Graph, images: Tensor, costs: Costs) -> None:
        self._graph, self._costs, self._branches = graph, costs, Branches(graph)
        ranked = [node for node in graph.nodes() if _most_rank(node)]
        groups = [
            group
            for group in channels.groups(graph)
            if group.width > MULTIPLE and all(tensor.pixels > 1 for tensor in _read_tensors(group))
        ]
        # An offset cannot stand in for a channel at a zero-padded border.
        padded = {
            t
            for g in groups
            for conv, t in g.readers
            if getattr(conv.layer, "padding", 0) != (0, 0)
        }
        values, gradients = self._moments(
            {*ranked, *(t for g in groups for t in _read_tensors(g))}, images
        )

        def covariances(node: Node, *, centred: bool) -> Covariances:
            own, summed = values[node], gradients[node].second * node.pixels
            if centred:
                return Covariances(own.mean, own.covariance, summed)
            return Covariances(torch.zeros(node.channels), own.second, summed)

        self._ranks = {
            node: LowRank(covariances(node, centred=True), _most_rank(node))
            for node in progress(ranked, "factoring")
        }
        self._removals = {
            group: ChannelRemoval(
                [covariances(t, centred=t not in padded) for t in _read_tensors(group)]
            )
            for group in progress(groups, "ranking channels")
        }
        self._correct(images[-32:])
        self._batch = images[-max(2, _BATCH_PIXELS // math.prod(graph.size)) :]

    def _moments(self, nodes: set[Node], images: Tensor) -> tuple[dict[Node, Moments], ...]:
        values: dict[Node, Moments] = defaultdict(Moments)
        gradients: dict[Node, Moments] = defaultdict(Moments)

        def see(node: Node, inputs: list[Tensor], output: Tensor) -> None:
            self._branches.see(node, output)
            if node in nodes:
                values[node].add(some_pixels(output, _PIXELS))

        def note(node: Node, gradient: Tensor) -> None:
            gradients[node].add(some_pixels(gradient, 2 * _PIXELS))

        def step(node: Node, inputs: list[Tensor]) -> Tensor:
            output = apply(node, inputs)
            see(node, inputs, output)
            return hooked(output, partial(note, node)) if node in nodes else output

        for _ in probe(self._graph, images[:64], "measuring sensitivity", step):
            pass
        if len(images) > 64:
            watch(self._graph, images[64:160], "measuring layers", see)
        return values, gradients

    def _correct(self, images: Tensor) -> None:
        """Predictions treat pixels as independent. Errors that are alike over a region add up
        instead, so scale each layer's error to what one of its options really does."""
        errors: dict[Node, list[tuple[LowRank | ChannelRemoval, Tensor, Tensor]]] = defaultdict(
            list
        )
        tried: dict[LowRank | ChannelRemoval, int] = {}
        sites: list[LowRank | ChannelRemoval] = [*self._ranks.values(), *self._removals.values()]
        for site in sites:
            distance = {
                w: abs(math.log(error / _TYPICAL_ERROR + 1e-12)) for w, error in site.error.items()
            }
            tried[site] = min(distance, key=distance.__getitem__)
        for node, low in self._ranks.items():
            up, down, mean = low.factors(tried[low])
            change = up @ down - torch.eye(len(up))
            errors[node].append((low, change, -change @ mean))
        for group, removal in self._removals.items():
            for index, tensor in enumerate(_read_tensors(group)):
                matrix, offset = removal.rebuilding(tried[removal], index)
                change = (-torch.eye(group.width)).index_add(
                    1, removal.kept(tried[removal]), matrix
                )
                errors[tensor].append((removal, change, offset))
        sums: dict[object, float] = defaultdict(float)

        def note(node: Node, output: Tensor, gradient: Tensor) -> None:
            for site, change, offset in errors[node]:
                difference = F.linear(output.permute(0, 2, 3, 1), change, offset)
                sums[site] += float(
                    (difference * gradient.permute(0, 2, 3, 1)).sum(dtype=torch.float32)
                )

        def step(node: Node, inputs: list[Tensor]) -> Tensor:
            output = self._branches.weigh(node, apply(node, inputs))
            return (
                hooked(output, partial(note, node, output.detach())) if node in errors else output
            )

        measured: dict[object, float] = defaultdict(float)
        for _ in probe(self._graph, images, "checking sensitivity", step):
            for site in tried:
                measured[site] += sums.pop(site, 0.0) ** 2 / len(images)
        for site, width in tried.items():
            factor = min(100.0, max(0.5, measured[site] / (site.error[width] + 1e-30)))
            site.error = {option: error * factor for option, error in site.error.items()}

    def _best_rank(
        self, node: Node, widths: dict[Node, int], trade_off: float
    ) -> tuple[float, int]:
        """The least trade_off x time + error of a conv, and the rank for it (0: left whole)."""
        source, costs = node.inputs[0], self._costs
        parts = source.inputs if isinstance(source.layer, Concat) else [source]
        inputs = sum(widths.get(part, part.channels) for part in parts)
        outputs = widths.get(node, node.channels)
        taps = macs(node) / (source.channels * node.channels)
        options = [(trade_off * costs.mac * taps * inputs * outputs, 0)]
        for rank, error in self._ranks[node].error.items() if node in self._ranks else ():
            work = rank * (taps * inputs + node.pixels * outputs) * costs.mac
            # A narrow conv is bound by reading its input, and its result is one more tensor.
            work += node.pixels * (rank + min(inputs, outputs) / 2) * costs.element + costs.layer
            options.append((trade_off * work + error, rank))
        return min(options)

    def _choose_widths(self, trade_off: float) -> dict[Node, int]:
        widths: dict[Node, int] = {}
        for _ in range(3):  # neighbouring groups change each other's savings
            for group, removal in self._removals.items():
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
                    totals[width] += sum(self._best_rank(n, widths, trade_off)[0] for n in touched)
                widths.update(dict.fromkeys(group.tensors, min(totals, key=totals.__getitem__)))
        return widths

    def error(self, trade_off: float) -> float:
        """The predicted error of the ranks and widths of `at(trade_off)`."""
        widths = self._choose_widths(trade_off)
        removed = (r.error.get(widths[g.tensors[0]], 0.0) for g, r in self._removals.items())
        ranks = (
            r.error.get(self._best_rank(n, widths, trade_off)[1], 0.0)
            for n, r in self._ranks.items()
        )
        return sum(removed) + sum(ranks)

    def at(self, trade_off: float) -> Graph:
        """`trade_off` is the error that one second an image is worth."""
        widths, graph = self._choose_widths(trade_off), self._graph.copy()
        twins = graph.by_name()
        reader_of = dict(twins)
        kept = {
            n.name: torch.arange(n.channels) for n in twins.values() if isinstance(n.layer, Conv)
        }
        for node, low in self._ranks.items():
            if rank := self._best_rank(node, widths, trade_off)[1]:
                (up, down, mean), (kernel, bias) = low.factors(rank), weights(node.layer)
                narrow = convs.like(
                    node.layer, torch.tensordot(down, kernel, 1), down @ (bias - mean)
                )
                twin = twins[node.name]
                reader_of[node.name] = first = Node(f"{node.name}.narrow", narrow, twin.inputs)
                twin.become(convs.from_matrix(up, mean), [first])
        graph.measure()
        for group, removal in self._removals.items():
            if (width := widths[group.tensors[0]]) < group.width:
                fits = {t: removal.rebuilding(width, i) for i, t in enumerate(_read_tensors(group))}
                twin_group = channels.Group(
                    [twins[node.name] for node in group.tensors],
                    [(reader_of[conv.name], twins[t.name]) for conv, t in group.readers],
                )
                left = removal.kept(width)
                channels.resize(twin_group, left, [fits[t] for _, t in group.readers])
                kept |= {node.name: left for node in group.tensors if node.name in kept}
        self._branches.drop(graph.measure(), trade_off, self._costs)
        if graph.any_batch:
            refit(graph, self._graph, self._batch, kept)
        return graph
