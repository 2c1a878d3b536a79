"""Watching a graph run: moments of its tensors, and how much the mask depends on them."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mfnet.export.graph.nodes import Graph, Node, Step, apply, evaluate
from mfnet.export.graph.operators import is_float
from mfnet.media.images import Floats, Pixels
from mfnet.models.eager import fast_autocast
from mfnet.progress import progress


def _gram(rows: Tensor) -> Tensor:
    """In FP32. BF16 rows are multiplied as BF16, which loses nothing and is far quicker."""
    matmul: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before = matmul.fp32_precision
    matmul.fp32_precision = "bf16" if rows.dtype == torch.bfloat16 else before
    try:
        with torch.autocast("cpu", enabled=False):
            wide = rows.float()
            return wide.T @ wide
    finally:
        matmul.fp32_precision = before


class Moments:
    """The running mean and second moment of vectors."""

    def __init__(self) -> None:
        self._count, self._sum, self._products = 0, torch.zeros(()), torch.zeros(())
        self._waiting: list[Tensor] = []

    def add(self, rows: Tensor) -> None:
        self._waiting.append(rows.detach())
        if sum(map(len, self._waiting)) >= 2048:  # few large products beat many small ones
            self._flush()

    def _flush(self) -> None:
        if self._waiting:
            rows, self._waiting = torch.cat(self._waiting), []
            self._products = _gram(rows).add_(self._products)
            self._count, self._sum = self._count + len(rows), self._sum + rows.float().sum(0)

    @property
    def mean(self) -> Tensor:
        self._flush()
        return self._sum / self._count

    @property
    def second(self) -> Tensor:
        self._flush()
        return self._products / self._count

    @property
    def covariance(self) -> Tensor:
        return self.second - torch.outer(self.mean, self.mean)


def some_pixels(x: Tensor, count: int) -> Tensor:
    """Up to `count` random pixels an image, as rows of channels."""
    rows = x.detach().permute(0, 2, 3, 1).flatten(1, 2)
    if rows.shape[1] > count:
        rows = rows[:, torch.randint(rows.shape[1], (count,))]
    return rows.flatten(0, 1)


def some_patches(conv: nn.Conv2d, x: Tensor, count: int) -> Tensor:
    """Up to `count` of the patches that `conv` reads in each image, as flat as its kernel."""
    if conv.kernel_size == (1, 1):
        return some_pixels(x, count)
    tall, wide = (int(side) for side in conv.padding)
    x = F.pad(x, (wide, wide, tall, tall))
    for axis, (side, step, gap) in enumerate(
        zip(conv.kernel_size, conv.stride, conv.dilation, strict=True)
    ):
        x = x.unfold(2 + axis, (side - 1) * gap + 1, step)[..., ::gap]
    places = torch.randperm(x.shape[2] * x.shape[3])[:count]
    return (
        x[:, :, places // x.shape[3], places % x.shape[3]].transpose(1, 2).flatten(0, 1).flatten(1)
    )


def quick_arithmetic() -> torch.autocast:
    """Statistics do not need FP32, and BF16 halves their time."""
    return fast_autocast(torch.device("cpu"))


def batches(images: Tensor, label: str, size: int) -> Iterator[Tensor]:
    yield from progress(images.split(size), label)


@torch.no_grad()
def watch(
    graph: Graph,
    images: Tensor,
    label: str,
    see: Callable[[Node, list[Tensor], Tensor], None],
    outputs: list[Node] | None = None,
) -> None:
    """Call `see(node, inputs, output)` for every node, or for those that `outputs` need."""

    def step(node: Node, inputs: list[Tensor]) -> Tensor:
        output = apply(node, inputs)
        see(node, inputs, output)
        return output

    with quick_arithmetic():
        for batch in batches(images, label, 2 if graph.any_batch else 1):
            evaluate(outputs or [graph.output], batch, step)


@torch.no_grad()
def layer_outputs(graph: Graph, image: Pixels) -> dict[str, Floats]:
    """Every layer's FP32 result for one image, by name and in order."""
    found = {}

    def step(node: Node, inputs: list[Tensor]) -> Tensor:
        if is_float(output := apply(node, inputs)):
            found[node.name] = output.numpy()
        return output

    graph(torch.tensor(image[None]), step)
    return found


def probe(graph: Graph, images: Tensor, label: str, step: Step) -> Iterator[None]:
    """Backpropagate a random projection of each image's mask, yielding after each image.

    For a small change d of any tensor with gradient g, the mean of (g . d)^2 is then the mean
    squared change of the logits, each weighted by p (1 - p). `step` hooks what it wants.
    """
    for image in batches(images, label, 1):
        with torch.enable_grad(), quick_arithmetic():
            logits = graph(image, step).float()
            p = logits.detach().sigmoid()
            signs = torch.randn_like(p).sign()
            if logits.requires_grad:  # else nothing was hooked
                logits.backward(signs * (p * (1 - p) / p.numel()).sqrt())
        yield


def hooked(x: Tensor, hook: Callable[[Tensor], None]) -> Tensor:
    """`x`, such that `hook` gets the gradient that flows back through this use of it."""
    view = x.view_as(x) if x.requires_grad else x.detach().requires_grad_()
    view.register_hook(hook)
    return view
