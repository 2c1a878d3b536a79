"""Cheap surrogates for parts that do a great deal of work to produce a few numbers an image.

A gate's conv only feeds a global max pool, so a few of its channels and the peaks of its input
predict the rest. An attention matrix often varies so little that its mean will do.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from mfnet.export.backend_configs import Costs
from mfnet.export.costs import seconds
from mfnet.export.graph import convs
from mfnet.export.graph.convs import is_dense, is_pointwise, weights
from mfnet.export.graph.layers import ChannelAttention, Concat, GlobalMax, Mul, Scale
from mfnet.export.graph.nodes import Graph, Node, Users, apply
from mfnet.export.passes.rewrites import rewrite
from mfnet.export.statistics import Moments, hooked, probe, watch

Edit = Callable[[dict[str, Node]], None]


@dataclass(frozen=True)
class Surrogate:
    site: str
    label: str
    error: float  # see statistics.probe; estimated on images that it was not fitted to
    edit: Edit  # of a copy of the graph, given its nodes by name


@dataclass(frozen=True)
class _Gate:
    """source -> look -> ReLU -> pool -> squeeze -> ... -> factors; product = source x factors"""

    look: Node
    pool: Node
    squeeze: Node
    product: Node

    @property
    def source(self) -> Node:
        return self.product.inputs[0]

    @classmethod
    def at(cls, pool: Node, users: Users) -> "_Gate | None":
        if not (isinstance(pool.layer, GlobalMax) and isinstance(pool.inputs[0].layer, nn.ReLU)):
            return None
        chain = [pool.inputs[0].inputs[0]]
        while len(users[chain[-1]]) == 1 and len(chain[-1].inputs) == 1:
            chain.append(users[chain[-1]][0])
        product = chain[-1]
        if not (
            isinstance(product.layer, Mul) and product.inputs[1] is chain[-2] and len(chain) > 4
        ):
            return None
        fits = is_dense(chain[0].layer) and is_pointwise(chain[3].layer)
        return cls(chain[0], pool, chain[3], product) if fits else None


def _estimated_error(errors: Tensor, sensitivity: Tensor) -> float:
    return float(((errors @ sensitivity.to(errors)) * errors).sum(1).mean())


def _ridge(
    blocks: list[Tensor], targets: Tensor, sensitivity: Tensor
) -> tuple[Tensor, Tensor, float]:
    """Matrix, offset and error of the regression with the least leave-one-out error."""
    scales = torch.cat([x.var(0).sum().clamp(min=1e-12).rsqrt().expand(x.shape[1]) for x in blocks])
    features, count = torch.cat(blocks, 1).double(), len(targets)
    centred = targets.double() - targets.mean(0)
    u, s, vh = torch.linalg.svd((features - features.mean(0)) * scales, full_matrices=False)
    projected, fits = u.T @ centred, []
    for strength in (0.01, 0.1, 0.3, 1, 3, 10):
        damped = s / (s**2 + strength * len(blocks))
        leverage = 1 / count + u**2 @ (s * damped)
        errors = (centred - (u * s * damped) @ projected) / (1 - leverage)[:, None]
        fits.append((_estimated_error(errors, sensitivity), damped))
    error, damped = min(fits, key=lambda fit: fit[0])
    matrix = ((vh.T * damped) @ projected).T * scales
    return matrix, targets.mean(0) - matrix @ features.mean(0), error


def _fit_gate(
    gate: _Gate, kept: Tensor, matrix: Tensor, offset: Tensor, twins: dict[str, Node]
) -> None:
    features = twins[gate.source.name].then("peaks", GlobalMax())
    if len(kept):
        twins[gate.look.name].layer = convs.select_outputs(gate.look.layer, kept)
        features = Node(f"{gate.pool.name}.both", Concat(), [features, twins[gate.pool.name]])
    twins[gate.squeeze.name].become(convs.from_matrix(matrix, offset), [features])


def _fix_gate(gate: _Gate, factors: Tensor, twins: dict[str, Node]) -> None:
    twins[gate.product.name].become(Scale(factors), [twins[gate.source.name]])


def _fix_attention(node: Node, matrix: Tensor, twins: dict[str, Node]) -> None:
    twin = twins[node.name]
    twin.become(convs.from_matrix(torch.block_diag(*matrix)), twin.inputs[2:])


class Surrogates:
    """Fits every surrogate once; `choose` then picks the best set for an amount of error."""

    def __init__(self, graph: Graph, images: Tensor, costs: Costs) -> None:
        self._graph, self._costs, users = graph, costs, graph.users()
        self._gates = [gate for node in graph.nodes() if (gate := _Gate.at(node, users))]
        self._attentions = [
            node for node in graph.nodes() if isinstance(node.layer, ChannelAttention)
        ]
        self._options: list[Surrogate] = []
        if self._gates or self._attentions:
            self._record(images)
            self._weigh(images[-48:])

    def _record(self, images: Tensor) -> None:
        sources = {gate.source for gate in self._gates}
        vectors = {n for g in self._gates for n in (g.pool, g.product.inputs[1])}
        seen: dict[Node, list[Tensor]] = defaultdict(list)

        def see(node: Node, inputs: list[Tensor], output: Tensor) -> None:
            if node in vectors or node in sources:
                seen[node].append(output.permute(0, 2, 3, 1).flatten(1, 2).amax(1).float())
            elif isinstance(node.layer, ChannelAttention):
                seen[node].append(node.layer.matrix(*inputs[:2]).float())

        factors = [gate.product.inputs[1] for gate in self._gates]
        watch(self._graph, images[:32], "watching attention", see, factors + self._attentions)
        if factors and len(images) > 32:
            watch(self._graph, images[32:], "watching gates", see, factors)
        self._seen = {node: torch.cat(parts) for node, parts in seen.items()}

    def _weigh(self, images: Tensor) -> None:
        sensitivities = {gate.squeeze: Moments() for gate in self._gates}
        means = {node: self._seen[node].mean(0) for node in self._attentions}
        estimates = dict.fromkeys(means, 0.0)

        def note(node: Node, error: Tensor, gradient: Tensor) -> None:
            estimates[node] += float((error * gradient).sum(dtype=torch.float32)) ** 2 / len(images)

        def step(node: Node, inputs: list[Tensor]) -> Tensor:
            output = apply(node, inputs)
            if node in sensitivities:
                return hooked(output, lambda gradient: sensitivities[node].add(gradient.flatten(1)))
            if not isinstance(node.layer, ChannelAttention):
                return output
            with torch.no_grad():
                change = means[node] - node.layer.matrix(*inputs[:2])
                error = change @ inputs[2].flatten(2).unflatten(1, change.shape[1:3])
            return hooked(output, partial(note, node, error.reshape(output.shape)))

        for _ in probe(self._graph, images, "weighing surrogates", step):
            pass
        for node in self._attentions:
            edit = partial(_fix_attention, node, means[node])
            self._options.append(Surrogate(node.name, "fixed attention", estimates[node], edit))
        for gate in self._gates:
            self._options += self._fitted(gate, sensitivities[gate.squeeze].second)

    def _fitted(self, gate: _Gate, sensitivity: Tensor) -> list[Surrogate]:
        kernel, bias = weights(gate.squeeze.layer)
        squeeze, pooled = kernel.flatten(1), self._seen[gate.pool]
        influence = pooled.var(0) * ((squeeze.T @ sensitivity) * squeeze.T).sum(1)
        ranked = influence.argsort(descending=True)
        error = _estimated_error((pooled - pooled.mean(0)) @ squeeze.T, sensitivity)
        edit = partial(_fix_gate, gate, self._seen[gate.product.inputs[1]].mean(0))
        options = [Surrogate(gate.look.name, "constant gate", error, edit)]
        for count in (0, *(n for n in (16, 32, 64, 128, 256, 512) if n <= len(ranked) // 2)):
            kept = ranked[:count]
            # The kept channels count as they did; the regression stands in for the others.
            rest = pooled @ squeeze.T + bias - pooled[:, kept] @ squeeze[:, kept].T
            blocks = [self._seen[gate.source], *([pooled[:, kept]] if count else [])]
            matrix, offset, error = _ridge(blocks, rest, sensitivity)
            matrix[:, gate.source.channels :] += squeeze[:, kept]
            label = f"gate fitted from {count} of {len(ranked)} channels"
            edit = partial(_fit_gate, gate, kept, matrix, offset)
            options.append(Surrogate(gate.look.name, label, error, edit))
        return options

    def _edited(self, chosen: Sequence[Surrogate]) -> Graph:
        graph = self._graph.copy()
        twins = graph.by_name()
        for surrogate in chosen:
            surrogate.edit(twins)
        return graph.measure()

    def apply(self, chosen: Sequence[Surrogate]) -> Graph:
        return rewrite(self._edited(chosen))

    def choose(self, error: float) -> tuple[Surrogate, ...]:
        """The set that saves most time within `error`, by one trade-off weight for every site."""
        whole = seconds(self._graph, self._costs)
        saving = {o: whole - seconds(self._edited([o]), self._costs) for o in self._options}
        for trade_off in torch.logspace(0, -5, 101).tolist():
            gain = {o: trade_off * saving[o] / whole - o.error for o in self._options}
            best = {o.site: o for o in sorted(gain, key=gain.__getitem__) if gain[o] > 0}
            if sum(option.error for option in best.values()) <= error:
                return tuple(best[site] for site in sorted(best))
        return ()
