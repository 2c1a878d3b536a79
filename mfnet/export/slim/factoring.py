"""Three ways to make one conv two, with a narrow tensor between them.

Each sees the conv as two steps, and projects what passes from one to the other on the directions
that the mask is most sensitive to.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from mfnet.export.graph import convs
from mfnet.export.graph.convs import is_dense, weights
from mfnet.export.graph.layers import Concat, Conv, Resize
from mfnet.export.graph.nodes import Node, macs
from mfnet.export.slim.subspaces import MULTIPLE, PIXELS, LowRank, Seen
from mfnet.export.statistics import products, some_patches

_WIDEST = 2048  # the time to factor goes as the cube of the width


class Factoring(ABC):
    """Shown the conv at work through `see` and `weigh`; `fit` then gives each rank an error."""

    def __init__(self, node: Node) -> None:
        self.node, self._seen = node, Seen()
        self.error: dict[int, float] = {}

    @property
    @abstractmethod
    def work(self) -> tuple[float, float]:
        """The MACs of the first and second conv, for each pair of channels that they connect."""

    @property
    def pixels(self) -> int:
        """Of the narrow tensor."""
        return self.node.pixels

    @property
    def most(self) -> int:
        """The largest rank at which the two are clearly less work than the one."""
        first, second = self.work
        each = first * self.node.inputs[0].channels + second * self.node.channels
        return int(0.85 * macs(self.node) / each) // MULTIPLE * MULTIPLE

    @property
    def _whole(self) -> float:
        return macs(self.node) / (self.node.inputs[0].channels * self.node.channels)

    @abstractmethod
    def see(self, x: Tensor, output: Tensor) -> None: ...

    def weigh(self, gradient: Tensor) -> None:  # noqa: B027
        """The gradient at the conv's output."""

    def weigh_input(self, gradient: Tensor) -> None:  # noqa: B027
        """The gradient that it passes back."""

    def fit(self, *, centred: bool = False) -> None:
        """An offset cannot stand in for a direction at a zero-padded border."""
        self._low = LowRank(self._seen.covariances(self.pixels, centred=centred), self.most)
        self.error, self._seen = self._low.error, Seen()

    @abstractmethod
    def convs(self, rank: int) -> tuple[Conv, Conv]: ...

    @abstractmethod
    def merged(self, rank: int) -> Conv:
        """The one conv that does what the two do."""


class NarrowOutput(Factoring):
    """The whole kernel to a few channels, then a 1x1 (Zhang et al., TPAMI 2016)."""

    @property
    def work(self) -> tuple[float, float]:
        return self._whole, self.node.pixels

    def see(self, x: Tensor, output: Tensor) -> None:
        self._seen.see(output)

    def weigh(self, gradient: Tensor) -> None:
        self._seen.weigh(gradient)

    def fit(self, *, centred: bool = True) -> None:
        super().fit(centred=centred)

    def convs(self, rank: int) -> tuple[Conv, Conv]:
        (up, down, mean), (kernel, bias) = self._low.factors(rank), weights(self.node.layer)
        first = convs.like(self.node.layer, torch.tensordot(down, kernel, 1), down @ (bias - mean))
        return first, convs.from_matrix(up, mean)

    def merged(self, rank: int) -> Conv:
        (kernel, bias), (up, mean) = map(weights, self.convs(rank))
        up = up.flatten(1)
        return convs.like(self.node.layer, torch.tensordot(up, kernel, 1), up @ bias + mean)


class NarrowInput(Factoring):
    """A 1x1 to a few channels, then the whole kernel."""

    @property
    def work(self) -> tuple[float, float]:
        return self.pixels, self._whole

    @property
    def pixels(self) -> int:
        return self.node.inputs[0].pixels

    def see(self, x: Tensor, output: Tensor) -> None:
        self._seen.see(x)

    def weigh_input(self, gradient: Tensor) -> None:
        self._seen.weigh(gradient)

    def _reading(self, matrix: Tensor) -> Conv:
        kernel, bias = weights(self.node.layer)
        return convs.like(self.node.layer, torch.einsum("oihw,in->onhw", kernel, matrix), bias)

    def convs(self, rank: int) -> tuple[Conv, Conv]:
        up, down, _ = self._low.factors(rank)
        return convs.from_matrix(down), self._reading(up)

    def merged(self, rank: int) -> Conv:
        up, down, _ = self._low.factors(rank)
        return self._reading(up @ down)


class ColumnsThenRows(Factoring):
    """A 3x1 and then a 1x3 (Jaderberg et al., BMVC 2014). Uncut, the first gives each of the
    kernel's columns its own channels, and the second shifts and adds them."""

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        conv = node.layer
        assert isinstance(conv, nn.Conv2d)
        (tall, wide), (above, beside) = conv.kernel_size, map(int, conv.padding)
        gaps = conv.dilation[0], conv.dilation[1]
        self._column = nn.Conv2d(1, 1, (tall, 1), 1, (above, 0), gaps, device="meta")
        self._row = nn.Conv2d(1, 1, (1, wide), 1, (0, beside), gaps, device="meta")
        # Columns from right to left, which is how the gradient's rows meet them.
        self._columns = weights(conv)[0].flip(3).permute(0, 3, 1, 2).flatten(2).flatten(0, 1)

    @property
    def work(self) -> tuple[float, float]:
        return self.pixels * self._column.kernel_size[0], self.pixels * self._row.kernel_size[1]

    def see(self, x: Tensor, output: Tensor) -> None:
        self._seen.values.add(products(some_patches(self._column, x, PIXELS).T, self._columns.T))

    def weigh(self, gradient: Tensor) -> None:
        self._seen.gradients.add(some_patches(self._row, gradient, 2 * PIXELS))

    def _kernels(self, rank: int) -> tuple[Tensor, Tensor]:
        up, down, _ = self._low.factors(rank)
        first = (down @ self._columns).unflatten(1, (self.node.inputs[0].channels, -1))
        return first, up.unflatten(0, (self.node.channels, -1)).flip(1).transpose(1, 2)

    def convs(self, rank: int) -> tuple[Conv, Conv]:
        (first, second), bias = self._kernels(rank), weights(self.node.layer)[1]
        return (
            convs.like(self._column, first[..., None]),
            convs.like(self._row, second[:, :, None], bias),
        )

    def merged(self, rank: int) -> Conv:
        kernel = torch.einsum("nih,onw->oihw", *self._kernels(rank))
        return convs.like(self.node.layer, kernel, weights(self.node.layer)[1])


def _is_separable(node: Node) -> bool:
    conv, source = node.layer, node.inputs[0]
    if not isinstance(conv, nn.Conv2d) or min(conv.kernel_size) == 1:
        return False
    # Lowering does better with a whole kernel after a nearest-neighbour resize.
    parts = source.inputs if isinstance(source.layer, Concat) else [source]
    if any(isinstance(part.layer, Resize) and part.layer.mode == "nearest" for part in parts):
        return False
    same_size = conv.stride == (1, 1) and source.shape[1:] == node.shape[1:]
    return same_size and conv.kernel_size[1] * node.channels <= _WIDEST


def factorings(node: Node) -> Iterator[Factoring]:
    """Those that could save time on `node`."""
    if not is_dense(node.layer) or node.pixels == 1 or macs(node) < 1e7:
        return
    found: list[Factoring] = [NarrowOutput(node)]
    if node.layer.kernel_size != (1, 1) and node.inputs[0].channels <= _WIDEST:
        found.append(NarrowInput(node))
    if _is_separable(node):
        found.append(ColumnsThenRows(node))
    yield from (factoring for factoring in found if factoring.most)
