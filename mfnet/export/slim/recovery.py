"""Label-free distillation: a slimmed graph is trained to give the original's masks again."""

import itertools
import time
from collections import deque
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from mfnet.export.graph.nodes import Graph
from mfnet.export.slim.student import Student, Teacher
from mfnet.models.eager import best_device
from mfnet.progress import progress

Lesson = tuple[Tensor, Tensor]  # a batch of images, and the original's probabilities for them
_BATCH = {"cpu": 2, "cuda": 8}  # a processor has time for few images, so it takes more steps
_REPEATS = 3  # steps for each new lesson, since the original costs as much as a step
_KEPT_PIXELS = 60_000_000  # of the lessons that are repeated: 0.4 GB
_MEASURED = 8  # images that show both graphs the sizes of their tensors
_WARM_UP = 8  # steps
_MOST_RATE = 3e-3  # in the student's units
_LOSS_A_STEP = 1e-4  # the most that one step of one tensor may change the loss, to first order
_SQUARES_DECAY = 0.99
_NOISE = 0.05  # smaller differences in probability count by their square


class Recovery:
    """`sample(n)` gives the n-th augmented image, as HxWx3 bytes. `clock` gives seconds."""

    def __init__(
        self,
        original: Graph,
        sample: Callable[[int], Tensor],
        minutes: float,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.minutes, self._clock, self._device = minutes, clock, best_device()
        self._batch = _BATCH[self._device.type] if original.any_batch else 1
        self._samples = map(sample, itertools.count())
        self._measured = self._images(_MEASURED)
        self._teacher = Teacher(original, self._measured, self._device)
        kept = _KEPT_PIXELS // (self._batch * original.size[0] * original.size[1])
        self._kept: deque[Lesson] = deque(maxlen=max(1, kept))

    def _images(self, count: int) -> Tensor:
        return torch.stack(list(itertools.islice(self._samples, count)))

    def _lessons(self) -> Iterator[Lesson]:
        while True:
            images = self._images(self._batch).to(self._device)
            self._kept.append((images, self._teacher(images).sigmoid()))
            yield self._kept[-1]
            for index in torch.randperm(len(self._kept))[: _REPEATS - 1].tolist():
                yield self._kept[index]

    def train(self, graph: Graph, share: float) -> Graph | None:
        """For that share of the time. The result may be worse than `graph`; None if it diverged."""
        start, seconds = self._clock(), 60 * self.minutes * share
        student = Student(graph, self._measured, self._device)
        optimiser = torch.optim.Adam(
            [{"params": [tensor]} for tensor in student.parameters()],
            lr=0,
            betas=(0.9, _SQUARES_DECAY),
            eps=1e-12,
            fused=True,
        )
        for step, (images, wanted) in enumerate(progress(self._lessons(), "recovering"), 1):
            with torch.enable_grad():
                loss = F.smooth_l1_loss(student(images).sigmoid(), wanted, beta=_NOISE)
                torch.autograd.backward(loss)
            optimiser.step()
            optimiser.zero_grad()
            if (left := 1 - (self._clock() - start) / seconds) <= 0:
                break
            _set_rates(optimiser, left * min(1, step / _WARM_UP), step)
        finite = all(tensor.isfinite().all() for tensor in student.parameters())
        return student.graph() if finite else None


def _set_rates(optimiser: torch.optim.Adam, share: float, step: int) -> None:
    """The mask is a thousand times as sensitive to some layers as to others. At one rate, the
    noise of their steps would drown what the others learn."""
    groups = [group for group in optimiser.param_groups if group["params"][0] in optimiser.state]
    squares = [optimiser.state[group["params"][0]]["exp_avg_sq"] for group in groups]
    slopes = torch.stack([x.sum() * x.numel() for x in squares]) / (1 - _SQUARES_DECAY**step)
    rates = (_LOSS_A_STEP / slopes.sqrt()).clamp(max=_MOST_RATE).tolist()
    for group, rate in zip(groups, rates, strict=True):
        group["lr"] = share * rate
