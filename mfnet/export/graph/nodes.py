"""The inference graph that every export pass works on. It knows no architecture."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from mfnet.export.graph.layers import ChannelAttention, Conv, FromBytes
from mfnet.export.graph.operators import MatMul, Opaque
from mfnet.media.images import Size


@dataclass(eq=False, repr=False)
class Node:
    """One layer's output. A pass rewrites a node in place, so its users need not be told."""

    name: str
    layer: nn.Module
    inputs: list["Node"] = field(default_factory=list)
    shape: tuple[int, ...] = ()  # without the batch, as of the last `Graph.measure`

    @property
    def channels(self) -> int:
        return self.shape[0] if self.shape else 0

    @property
    def pixels(self) -> int:
        return math.prod(self.shape[1:])

    @property
    def elements(self) -> int:
        return self.channels * self.pixels

    @property
    def is_image(self) -> bool:
        return len(self.shape) == 3

    def become(self, layer: nn.Module, inputs: Sequence["Node"]) -> None:
        self.layer, self.inputs = layer, list(inputs)

    def then(self, suffix: str, layer: nn.Module) -> "Node":
        """A new node that applies `layer` to this one."""
        return Node(f"{self.name}.{suffix}", layer, [self], self.shape)


Users = dict[Node, list[Node]]
Step = Callable[[Node, list[Tensor]], Tensor]


def apply(node: Node, inputs: list[Tensor]) -> Tensor:
    output: Tensor = node.layer(*inputs)
    return output


def ancestry(outputs: Sequence[Node]) -> list[Node]:
    """The nodes that `outputs` need, each after its inputs."""
    order: dict[Node, None] = {}
    stack = list(reversed(outputs))
    while stack:
        if waiting := [source for source in stack[-1].inputs if source not in order]:
            stack.extend(reversed(waiting))
        else:
            order[stack.pop()] = None
    return list(order)


def walk(
    outputs: Sequence[Node], images: Tensor, step: Step = apply
) -> Iterator[tuple[Node, Tensor]]:
    """Each node that `outputs` need, with its value for NxHxWx3 bytes. `step` may watch or
    replace each node's work."""
    nodes = ancestry(outputs)
    last_user = {source: node for node in nodes for source in node.inputs}
    values: dict[Node, Tensor] = {}
    for node in nodes:
        values[node] = step(node, [values[source] for source in node.inputs] or [images])
        for source in node.inputs:
            if last_user[source] is node:
                values.pop(source, None)
        yield node, values[node]


def macs(node: Node) -> int:
    """Multiply-accumulates for one image."""
    if isinstance(node.layer, MatMul):
        return node.elements * node.layer.depth
    if isinstance(node.layer, ChannelAttention):
        return 2 * node.pixels * node.channels**2 // len(node.layer.temperature)
    if not isinstance(node.layer, Conv):
        return 0
    grid = node.inputs[0] if isinstance(node.layer, nn.ConvTranspose2d) else node
    return node.layer.weight.numel() * grid.pixels


@dataclass
class Graph:
    """N x H x W x 3 RGB bytes in, N x 1 x H x W logits out."""

    output: Node
    size: Size
    any_batch: bool = True  # False: the network's own code takes one image at a time

    def __call__(self, images: Tensor, step: Step = apply) -> Tensor:
        return next(x for node, x in walk([self.output], images, step) if node is self.output)

    def nodes(self) -> list[Node]:
        return ancestry([self.output])

    @property
    def source(self) -> Node:
        return next(node for node in self.nodes() if isinstance(node.layer, FromBytes))

    def users(self) -> Users:
        users: Users = defaultdict(list)
        for node in self.nodes():
            for source in node.inputs:
                users[source].append(node)
        return users

    def measure(self) -> "Graph":
        """Refresh every shape, by running an empty batch, and make every name unique."""
        names: set[str] = set()

        def step(node: Node, inputs: list[Tensor]) -> Tensor:
            while node.name in names:
                node.name += "+"
            names.add(node.name)
            if isinstance(node.layer, Opaque):
                output = torch.empty(0, *node.layer.shape)
            else:
                output = apply(node, inputs)
            node.shape = tuple(output.shape[1:])
            return output

        self(torch.zeros(0, *self.size, 3, dtype=torch.uint8), step)
        return self

    def copy(self) -> "Graph":
        """New nodes with the same names. Layers are shared: passes replace, never edit, them."""
        twins: dict[Node, Node] = {}
        for node in self.nodes():
            twins[node] = Node(node.name, node.layer, [twins[n] for n in node.inputs], node.shape)
        return Graph(twins[self.output], self.size, self.any_batch)

    def by_name(self) -> dict[str, Node]:
        return {node.name: node for node in self.nodes()}

    @property
    def gmacs(self) -> float:
        return sum(map(macs, self.nodes())) / 1e9
