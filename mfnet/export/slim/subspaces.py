"""Two ways to make a tensor narrower, each with its estimated error at every width.

That error is the expected weighted squared change of the logits (see `statistics.probe`). It comes
from the tensor's own covariance and from the covariance of the mask's gradient there.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mfnet.export.memory import release_freed_memory
from mfnet.export.statistics import Moments, some_pixels

MULTIPLE = 16  # widths are multiples of this
PIXELS = 192  # sampled from each tensor of each image, and twice as many from its gradient


@dataclass(frozen=True)
class Covariances:
    """A tensor's second moments about `mean`, and its gradient's, summed over its pixels."""

    mean: Tensor
    values: Tensor
    gradients: Tensor


class Seen:
    """A tensor's values and its gradients, as they are gathered."""

    def __init__(self) -> None:
        self.values, self.gradients = Moments(), Moments()

    def see(self, x: Tensor) -> None:
        self.values.add(some_pixels(x, PIXELS))

    def weigh(self, gradient: Tensor) -> None:
        self.gradients.add(some_pixels(gradient, 2 * PIXELS))

    def covariances(self, pixels: int, *, centred: bool) -> Covariances:
        mean, values = self.values.mean, self.values.covariance
        if pixels == 1:  # with one sample an image, most correlations are chance
            values = (values + values.diag().diag()) / 2
        if not centred:
            mean, values = torch.zeros_like(mean), values.addr_(mean, mean)
        return Covariances(mean, values, self.gradients.second * pixels)


def _damped(matrix: Tensor, share: float) -> Tensor:
    return matrix + torch.eye(len(matrix)) * (share * matrix.diag().mean() + 1e-30)


class LowRank:
    """A conv's output, projected on the directions that matter most to the mask."""

    def __init__(self, covariances: Covariances, most: int) -> None:
        root = torch.linalg.cholesky(_damped(covariances.gradients, 0.01))
        energy, axes = torch.linalg.eigh((root.T @ covariances.values @ root).double())
        energy, axes = energy.flip(0).clamp(min=0).float(), axes.flip(1)[:, :most].float()
        size = energy[:most].clamp(min=float(energy[0]) * 1e-8 + 1e-36).sqrt()
        self._mean = covariances.mean
        self._down = (root @ axes / size).T  # to components of unit variance
        self._up = torch.linalg.solve_triangular(root.T, axes, upper=True) * size
        self.error = {
            rank: float(energy[rank:].sum()) for rank in range(MULTIPLE, most + 1, MULTIPLE)
        }

    def factors(self, rank: int) -> tuple[Tensor, Tensor, Tensor]:
        """`up`, `down` and `mean`, such that y is close to up @ down @ (y - mean) + mean."""
        return self._up[:, :rank], self._down[:rank], self._mean


class ChannelRemoval:
    """A group's channels, dropped least useful first. Readers rebuild them from the others."""

    def __init__(self, statistics: Sequence[Covariances]) -> None:
        self._means = [covariances.mean for covariances in statistics]
        width = len(statistics[0].mean)
        self._values = [_damped(covariances.values.double(), 1e-4) for covariances in statistics]
        inverses = [torch.linalg.inv(values) for values in self._values]
        weights = [_damped(covariances.gradients.double(), 0.01) for covariances in statistics]
        kept, total = torch.arange(width), 0.0
        self.error: dict[int, float] = {}
        self._kept: dict[int, Tensor] = {}
        while len(kept) > MULTIPLE:
            costs = sum(w.diag() / p.diag() for w, p in zip(weights, inverses, strict=True))
            count = 4 if len(kept) <= 256 else MULTIPLE * (1 + len(kept) // 512)
            ranked = torch.as_tensor(costs).argsort()
            gone, stay = ranked.tensor_split([len(kept) % count or count])
            for index, (p, w) in enumerate(zip(inverses, weights, strict=True)):
                residual = torch.linalg.inv(p[gone][:, gone])
                total += float((residual * w[gone][:, gone]).sum())
                rebuild = -residual @ p[gone][:, stay]
                inverses[index] = p[stay][:, stay] + p[stay][:, gone] @ rebuild
                cross = rebuild.T @ (w[gone][:, stay] + w[gone][:, gone] @ rebuild / 2)
                weights[index] = w[stay][:, stay] + cross + cross.T
            kept = kept[stay]
            release_freed_memory()
            if len(kept) % MULTIPLE == 0:
                self.error[len(kept)], self._kept[len(kept)] = total, kept.sort().values

    def kept(self, width: int) -> Tensor:
        return self._kept[width]

    def rebuilding(self, width: int, tensor: int) -> tuple[Tensor, Tensor]:
        """`matrix` and `offset`, such that that tensor is close to matrix @ kept + offset."""
        kept, values, mean = self._kept[width], self._values[tensor], self._means[tensor]
        matrix = torch.linalg.solve(values[kept][:, kept], values[kept]).T.float()
        return matrix, mean - matrix @ mean[kept]
