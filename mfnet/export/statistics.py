"""Watching a graph run: moments of its tensors, and how much the mask depends on them."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mfnet.export.graph.nodes import Graph, Node, Step, apply, walk
from mfnet.export.graph.operators import is_float
from mfnet.export.memory import release_freed_memory
from mfnet.media.images import Floats, Pixels
from mfnet.models.eager import fast_autocast, has_bf16
from mfnet.progress import progress

_BATCH_PIXELS = 700_000  # four images of 416
_WAITING_ROWS = 768  # few large products beat many small ones, but hundreds of tensors wait at once


def products(a: Tensor, b: Tensor) -> Tensor:
    """a.T @ b, summed in FP32. Where the processor has BF16 it multiplies in that, which is far
    quicker, and loses nothing on rows that were computed in BF16."""
    matmul: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before = matmul.fp32_precision
    matmul.fp32_precision = "bf16" if has_bf16(torch.device("cpu")) else before
    try:
        with torch.autocast("cpu", enabled=False):
            return a.float().T @ b.float()
    finally:
        matmul.fp32_precision = before


class Moments:
    """The running mean and covariance of vectors. Each lot is centred before it is multiplied,
    so that a large mean costs no precision."""

    def __init__(self) -> None:
        self._scatter = torch.zeros(())
        self._counts: list[int] = []
        self._means: list[Tensor] = []
        self._waiting: list[Tensor] = []

    def add(self, rows: Tensor) -> None:
        self._waiting.append(rows.detach())
        if sum(map(len, self._waiting)) >= _WAITING_ROWS:
            self._flush()

    def _flush(self) -> None:
        if self._waiting:
            rows, self._waiting = torch.cat(self._waiting).float(), []
            self._counts.append(len(rows))
            self._means.append(rows.mean(0))
            rows -= self._means[-1]
            scatter = products(rows, rows)
            self._scatter = self._scatter.add_(scatter) if self._scatter.ndim else scatter

    @property
    def mean(self) -> Tensor:
        self._flush()
        return torch.tensor(self._counts).float() @ torch.stack(self._means) / sum(self._counts)

    @property
    def covariance(self) -> Tensor:
        mean = self.mean
        apart = (torch.stack(self._means) - mean) * torch.tensor(self._counts).sqrt()[:, None]
        return torch.addmm(self._scatter, apart.T, apart).div_(sum(self._counts))

    @property
    def second(self) -> Tensor:
        return self.covariance.addr_(self.mean, self.mean)


def pixels_at(x: Tensor, places: Tensor) -> Tensor:
    """Images x places x channels. Places count along the rows."""
    return x.detach().permute(0, 2, 3, 1).flatten(1, 2)[:, places]


def some_pixels(x: Tensor, count: int) -> Tensor:
    """Up to `count` random pixels an image, as rows of channels."""
    return pixels_at(x, torch.randperm(x[0, 0].numel())[:count]).flatten(0, 1)


def _windows(conv: nn.Conv2d, x: Tensor) -> Tensor:
    tall, wide = (int(side) for side in conv.padding)
    x = F.pad(x, (wide, wide, tall, tall)) if tall or wide else x
    geometry = zip(conv.kernel_size, conv.stride, conv.dilation, strict=True)
    for axis, (side, stride, gap) in enumerate(geometry):
        x = x.unfold(2 + axis, (side - 1) * gap + 1, stride)[..., ::gap]
    return x.permute(0, 2, 3, 1, 4, 5)


def patches_at(conv: nn.Conv2d, x: Tensor, places: Tensor) -> Tensor:
    """Images x places of `conv`'s output x what it reads there, as flat as its kernel."""
    windows = _windows(conv, x)
    return windows[:, places // windows.shape[2], places % windows.shape[2]].flatten(2)


def some_patches(conv: nn.Conv2d, x: Tensor, count: int) -> Tensor:
    """Up to `count` random patches an image, as rows."""
    _, height, width, *_ = _windows(conv, x[:0]).shape
    return patches_at(conv, x, torch.randperm(height * width)[:count]).flatten(0, 1)


def quick_arithmetic() -> torch.autocast:
    """Statistics do not need FP32, and BF16 halves their time."""
    return fast_autocast(torch.device("cpu"))


def batches(graph: Graph, images: Tensor, label: str) -> Iterator[Tensor]:
    """A few at a time, because PyTorch lays every kernel out anew for each call."""
    size = min(4, max(1, _BATCH_PIXELS // math.prod(graph.size))) if graph.any_batch else 1
    for batch in progress(images.split(size), label):
        release_freed_memory()
        yield batch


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
        for batch in batches(graph, images, label):
            for _ in walk(outputs or [graph.output], batch, step):
                pass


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
    for image in progress(images.split(1), label):
        release_freed_memory()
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
