"""Replacing a whole branch of a sum by its mean, where the mask hardly depends on it."""

from collections import defaultdict
from functools import partial

import torch
from torch import Tensor

from mfnet.export.backend_configs import Costs
from mfnet.export.costs import seconds
from mfnet.export.graph.layers import Add, Offset
from mfnet.export.graph.nodes import Graph, Node
from mfnet.export.statistics import hooked


class Branches:
    """Shown the graph at work through `see`, then through `weigh` during a probe."""

    def __init__(self, graph: Graph) -> None:
        users = graph.users()
        self._sums = {
            branch: node
            for node in graph.nodes()
            for branch in node.inputs
            if isinstance(node.layer, Add)
            and len(users[branch]) == 1
            and node.inputs[0].pixels == node.inputs[1].pixels
        }
        self._means: dict[Node, list[Tensor]] = defaultdict(list)
        self._changes: dict[Node, list[float]] = defaultdict(list)

    def see(self, node: Node, output: Tensor) -> None:
        if node in self._sums:
            self._means[node].append(output.detach().mean((2, 3), keepdim=True).float())

    def _mean(self, node: Node) -> Tensor:
        return torch.cat(self._means[node]).mean(0, keepdim=True)

    def _note(self, node: Node, output: Tensor, gradient: Tensor) -> None:
        self._changes[node].append(float(((self._mean(node) - output) * gradient).sum()))

    def weigh(self, node: Node, output: Tensor) -> Tensor:
        if node not in self._sums:
            return output
        return hooked(output, partial(self._note, node, output.detach()))

    def drop(self, graph: Graph, trade_off: float, costs: Costs) -> None:
        """Drop, in place and least error first, each branch whose time is worth its error."""
        estimates = {
            node: float(torch.tensor(x).square().mean()) for node, x in self._changes.items()
        }
        for branch in sorted(estimates, key=estimates.__getitem__):
            twins, before = graph.by_name(), seconds(graph, costs)
            total, twin = twins.get(self._sums[branch].name), twins.get(branch.name)
            # A branch that has lost channels no longer matches its mean.
            if total is None or twin is None or twin.shape != branch.shape or len(total.inputs) < 2:
                continue
            kept = total.layer, total.inputs
            total.become(Offset(self._mean(branch)), [n for n in total.inputs if n is not twin])
            if trade_off * (before - seconds(graph, costs)) <= estimates[branch]:
                total.become(*kept)
