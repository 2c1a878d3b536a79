"""Groups of channels that can be removed or added together, and doing so."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from mfnet.export.graph import convs
from mfnet.export.graph.convs import is_dense, is_depthwise, weights
from mfnet.export.graph.layers import Add, Concat, Mul, is_channelwise
from mfnet.export.graph.nodes import Graph, Node, Users


@dataclass(eq=False)
class Group:
    """Tensors whose n-th channels belong together, from the convs that make them to those that
    read them. A reader may see them as one part of a concatenation."""

    tensors: list[Node] = field(default_factory=list)
    readers: list[tuple[Node, Node]] = field(default_factory=list)  # a conv, and what it reads

    @property
    def width(self) -> int:
        return self.tensors[0].channels

    @property
    def read(self) -> list[Node]:
        """The tensors that convs read."""
        return list(dict.fromkeys(tensor for _, tensor in self.readers))


def _keeps_channels(node: Node) -> bool:
    layer = node.layer
    return is_depthwise(layer) or is_channelwise(layer) or isinstance(layer, Add | Mul)


def _only_convs_read(concat: Node, part: Node, users: Users) -> bool:
    once = concat.inputs.count(part) == 1
    return once and all(is_dense(user.layer) for user in users[concat])


def _grow(start: Node, users: Users) -> tuple[Group, bool]:
    """The group of `start`, and whether nothing else depends on its width."""
    group, closed = Group([start]), True
    for node in group.tensors:
        tied = []
        if _keeps_channels(node):
            tied += [source for source in node.inputs if source.channels == node.channels]
        elif not is_dense(node.layer):
            closed = False
        for user in users[node]:
            if is_dense(user.layer):
                group.readers.append((user, node))
            elif isinstance(user.layer, Concat) and _only_convs_read(user, node, users):
                group.readers += [(reader, node) for reader in users[user]]
            elif _keeps_channels(user) and user.channels == node.channels:
                tied.append(user)
            else:
                closed = False
        group.tensors += [other for other in dict.fromkeys(tied) if other not in group.tensors]
    return group, closed and bool(group.readers)


def groups(graph: Graph) -> Iterator[Group]:
    users, seen = graph.users(), set()
    for node in graph.nodes():
        if is_dense(node.layer) and node not in seen:
            group, closed = _grow(node, users)
            seen.update(group.tensors)
            if closed and group.width > 1:
                yield group


def span(reader: Node, tensor: Node) -> slice:
    """Which of `reader`'s input channels are `tensor`'s."""
    source = reader.inputs[0]
    before = [] if source is tensor else source.inputs[: source.inputs.index(tensor)]
    start = sum(part.channels for part in before)
    return slice(start, start + tensor.channels)


def resize(group: Group, selection: Tensor, reading: list[tuple[Tensor, Tensor]]) -> None:
    """Change the group's width in place.

    New channel n is old channel `selection[n]`, or is empty where that is the old width. For
    each reader, the old channels are taken to be `matrix @ new + offset`.
    """
    kernels = {reader: weights(reader.layer) for reader, _ in group.readers}
    edits = [(span(*pair), pair[0], fit) for pair, fit in zip(group.readers, reading, strict=True)]
    for part, reader, (matrix, offset) in sorted(edits, key=lambda edit: -edit[0].start):
        kernel, bias = kernels[reader]
        read = torch.einsum("oihw,in->onhw", kernel[:, part], matrix)
        bias = bias + kernel[:, part].sum((2, 3)) @ offset
        kernels[reader] = (
            torch.cat([kernel[:, : part.start], read, kernel[:, part.stop :]], 1),
            bias,
        )
    for reader, (kernel, bias) in kernels.items():
        reader.layer = convs.like(reader.layer, kernel, bias)
    for node in group.tensors:
        if is_dense(node.layer) or is_depthwise(node.layer):
            kernel, bias = weights(node.layer)
            kernel, bias = F.pad(kernel, (0, 0, 0, 0, 0, 0, 0, 1)), F.pad(bias, (0, 1))
            node.layer = convs.like(node.layer, kernel[selection], bias[selection])
        node.shape = (len(selection), *node.shape[1:])
