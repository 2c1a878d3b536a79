"""Every way to narrow a graph, with the error that each is expected to cause."""

import math
from collections import defaultdict
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.func import functional_call

from mfnet.export.graph import channels
from mfnet.export.graph.nodes import Graph, Node, apply
from mfnet.export.memory import release_freed_memory
from mfnet.export.slim.branches import Branches
from mfnet.export.slim.factoring import Factoring, factorings
from mfnet.export.slim.subspaces import MULTIPLE, ChannelRemoval, Seen
from mfnet.export.statistics import hooked, probe, watch
from mfnet.progress import progress

Site = Factoring | ChannelRemoval
_TYPICAL_ERROR = 1e-4  # about what one layer may do; predictions are checked near it
_PROBED, _WATCHED, _CHECKED = 48, 112, 32  # samples


def _typical_width(site: Site) -> int:
    return min(site.error, key=lambda w: abs(math.log(site.error[w] / _TYPICAL_ERROR + 1e-12)))


class Sensitivities:
    def __init__(self, graph: Graph, images: Tensor) -> None:
        self._graph, self.branches = graph, Branches(graph)
        self.factorings = {n: found for n in graph.nodes() if (found := list(factorings(n)))}
        groups = [
            group
            for group in channels.groups(graph)
            if group.width > MULTIPLE and any(tensor.pixels > 1 for tensor in group.read)
        ]
        seen = {tensor: Seen() for group in groups for tensor in group.read}
        self._gather(seen, images)
        for found in progress(self.factorings.values(), "factoring"):
            for factoring in found:
                factoring.fit()
                release_freed_memory()
        # An offset cannot stand in for a channel at a zero-padded border.
        padded = {
            t
            for g in groups
            for conv, t in g.readers
            if getattr(conv.layer, "padding", 0) != (0, 0)
        }
        self.removals = {
            group: ChannelRemoval(
                [seen.pop(t).covariances(t.pixels, centred=t not in padded) for t in group.read]
            )
            for group in progress(groups, "ranking channels")
        }
        self._correct(images[-_CHECKED:])

    def _gather(self, seen: dict[Node, Seen], images: Tensor) -> None:
        def see(node: Node, inputs: list[Tensor], output: Tensor) -> None:
            self.branches.see(node, output)
            for factoring in self.factorings.get(node, ()):
                factoring.see(inputs[0].detach(), output.detach())
            if node in seen:
                seen[node].see(output)

        def step(node: Node, inputs: list[Tensor]) -> Tensor:
            for factoring in self.factorings.get(node, ()):
                inputs = [hooked(inputs[0], factoring.weigh_input)]
            output = apply(node, inputs)
            see(node, inputs, output)
            for factoring in self.factorings.get(node, ()):
                output = hooked(output, factoring.weigh)
            return hooked(output, seen[node].weigh) if node in seen else output

        for _ in probe(self._graph, images[:_PROBED], "measuring sensitivity", step):
            pass
        if len(images) > _PROBED:
            watch(self._graph, images[_PROBED:_WATCHED], "measuring layers", see)

    def _correct(self, images: Tensor) -> None:
        """Predictions treat pixels as independent. Errors that are alike over a region add up
        instead, so scale each site's errors to what one of its options really does."""
        sites: list[Site] = [
            *(f for found in self.factorings.values() for f in found),
            *self.removals.values(),
        ]
        tried = {site: _typical_width(site) for site in sites}
        merged = {f: f.merged(tried[f]) for found in self.factorings.values() for f in found}
        rebuilt: dict[Node, tuple[ChannelRemoval, Tensor, Tensor]] = {}
        for group, removal in self.removals.items():
            for index, tensor in enumerate(group.read):
                matrix, offset = removal.rebuilding(tried[removal], index)
                change = -torch.eye(group.width)
                change.index_add_(1, removal.kept(tried[removal]), matrix)
                rebuilt[tensor] = removal, change, offset
        sums: dict[Site, float] = defaultdict(float)

        def note_tensor(node: Node, output: Tensor, gradient: Tensor) -> None:
            site, change, offset = rebuilt[node]
            difference = F.linear(output.permute(0, 2, 3, 1), change, offset)
            sums[site] += float(
                (difference * gradient.permute(0, 2, 3, 1)).sum(dtype=torch.float32)
            )

        def note_weights(node: Node, name: str, gradient: Tensor) -> None:
            own = node.layer.get_parameter(name)
            for site in self.factorings[node]:
                sums[site] += float(((merged[site].get_parameter(name) - own) * gradient).sum())

        def step(node: Node, inputs: list[Tensor]) -> Tensor:
            if node in self.factorings:
                watched = {
                    name: hooked(value.detach(), partial(note_weights, node, name))
                    for name, value in node.layer.named_parameters()
                }
                output = functional_call(node.layer, watched, tuple(inputs))
            else:
                output = apply(node, inputs)
            output = self.branches.weigh(node, output)
            if node in rebuilt:
                return hooked(output, partial(note_tensor, node, output.detach()))
            return output

        measured: dict[Site, float] = defaultdict(float)
        for _ in probe(self._graph, images, "checking sensitivity", step):
            for site in sites:
                measured[site] += sums.pop(site, 0.0) ** 2 / len(images)
        for site, width in tried.items():
            factor = min(100.0, max(0.5, measured[site] / (site.error[width] + 1e-30)))
            site.error = {option: error * factor for option, error in site.error.items()}
