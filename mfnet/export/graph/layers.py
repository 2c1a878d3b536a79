"""The layers that an inference graph is made of, beside PyTorch's own. Tensors are NCHW."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Conv = nn.Conv2d | nn.ConvTranspose2d


class FromBytes(nn.Module):
    """NxHxWx3 uint8 to NCHW, less the mean colour. The cast comes first, as TensorRT demands."""

    mean: Tensor

    def __init__(self, mean: Tensor) -> None:
        super().__init__()
        self.register_buffer("mean", mean.reshape(1, 3, 1, 1))

    @property
    def reach(self) -> tuple[float, float]:
        """How far below and above zero the result can be."""
        return float(self.mean.max()), 255 - float(self.mean.min())

    def forward(self, images: Tensor) -> Tensor:
        return images.to(self.mean.dtype).permute(0, 3, 1, 2) - self.mean


class FramedBytes(FromBytes):
    """The bytes themselves, in a frame of the mean colour that stands for a conv's padding."""

    def __init__(self, mean: Tensor, tall: int, wide: int) -> None:
        super().__init__(mean)
        self.frame = (wide, wide, tall, tall)

    @property
    def reach(self) -> tuple[float, float]:
        return 0, 255

    def forward(self, images: Tensor) -> Tensor:
        return F.pad(super().forward(images), self.frame) + self.mean


class Add(nn.Module):
    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return a + b


class Mul(nn.Module):
    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return a * b


class Concat(nn.Module):
    def forward(self, *parts: Tensor) -> Tensor:
        return torch.cat(parts, dim=1)


class Shift(nn.Module):
    def __init__(self, amount: float) -> None:
        super().__init__()
        self.amount = amount

    def forward(self, x: Tensor) -> Tensor:
        return x + self.amount


class Scale(nn.Module):
    """One constant factor a channel."""

    factors: Tensor

    def __init__(self, factors: Tensor) -> None:
        super().__init__()
        self.register_buffer("factors", factors.float().reshape(1, -1, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.factors.to(x.dtype)


class Offset(nn.Module):
    """One constant term a channel."""

    terms: Tensor

    def __init__(self, terms: Tensor) -> None:
        super().__init__()
        self.register_buffer("terms", terms.float().reshape(1, -1, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.terms.to(x.dtype)


class Slice(nn.Module):
    def __init__(self, start: int, stop: int) -> None:
        super().__init__()
        self.start, self.stop = start, stop

    def forward(self, x: Tensor) -> Tensor:
        return x[:, self.start : self.stop]


class Resize(nn.Module):
    def __init__(self, size: tuple[int, ...], mode: str, corners: bool | None) -> None:
        super().__init__()
        self.size, self.mode, self.corners = size, mode, corners

    def forward(self, x: Tensor) -> Tensor:
        return F.interpolate(x, size=self.size, mode=self.mode, align_corners=self.corners)


class Products(nn.Module):
    """rows @ x @ columns"""

    rows: Tensor
    columns: Tensor

    def __init__(self, rows: Tensor, columns: Tensor) -> None:
        super().__init__()
        self.register_buffer("rows", rows.contiguous())
        self.register_buffer("columns", columns.contiguous())

    def forward(self, x: Tensor) -> Tensor:
        return self.rows @ (x @ self.columns)


class ChannelNorm(nn.Module):
    """LayerNorm over the channels of each pixel, in FP32 at every precision."""

    weight: Tensor
    bias: Tensor

    def __init__(self, weight: Tensor, bias: Tensor, *, eps: float) -> None:
        super().__init__()
        self.register_buffer("weight", weight)
        self.register_buffer("bias", bias)
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        pixels, affine = x.permute(0, 2, 3, 1).float(), (self.weight.float(), self.bias.float())
        normed = F.layer_norm(pixels, self.weight.shape, *affine, self.eps)
        return normed.to(x.dtype).permute(0, 3, 1, 2)


class InverseDeviation(nn.Module):
    """One over the deviation of each pixel's channels."""

    def __init__(self, eps: float) -> None:
        super().__init__()
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        length, mean = torch.linalg.vector_norm(wide, dim=1, keepdim=True), wide.mean(1, True)
        variance = length * length / x.shape[1] - mean * mean
        return (variance.relu() + self.eps).rsqrt().to(x.dtype)


class GlobalMax(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.amax(dim=(2, 3), keepdim=True)


class GlobalMean(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.mean(dim=(2, 3), keepdim=True)


class ChannelMax(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.amax(dim=1, keepdim=True)


class ChannelAttention(nn.Module):
    """Mixes each head's value channels by the cosines between its query and key channels.

    The small matrix is divided by the norms, not the queries and keys. Sums over every pixel pass
    FP16's range, so the matrix is always worked out in FP32.
    """

    temperature: Tensor

    def __init__(self, temperature: Tensor) -> None:
        super().__init__()
        self.register_buffer("temperature", temperature.detach().clone())

    def _heads(self, x: Tensor) -> Tensor:
        heads = self.temperature.shape[0]
        return x.flatten(2).unflatten(1, (heads, x.shape[1] // heads))

    def matrix(self, query: Tensor, key: Tensor) -> Tensor:
        """N x heads x channels x channels; each row sums to 1."""
        q, k = self._heads(query).float(), self._heads(key).float()
        q_norm, k_norm = (torch.linalg.vector_norm(x, dim=3, keepdim=True) for x in (q, k))
        lengths = q_norm.clamp(min=1e-12) * k_norm.clamp(min=1e-12).transpose(2, 3)
        return (q @ k.transpose(2, 3) / lengths * self.temperature.float()).softmax(dim=3)

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        mixed = self.matrix(query, key).to(value.dtype) @ self._heads(value)
        return mixed.flatten(1, 2).unflatten(2, value.shape[2:])


_RECTIFIERS = (nn.ReLU, nn.LeakyReLU, nn.PReLU)
# f(s x) = s f(x) for a positive factor on each channel.
HOMOGENEOUS = (*_RECTIFIERS, nn.MaxPool2d, nn.AvgPool2d, Resize, GlobalMax, GlobalMean)
ACTIVATIONS = (
    *_RECTIFIERS,
    *(nn.GELU, nn.SiLU, nn.Hardswish, nn.Hardtanh, nn.Sigmoid, nn.Hardsigmoid),
)


def is_channelwise(layer: nn.Module) -> bool:
    """Whether each output channel is the same function of that input channel alone."""
    if isinstance(layer, nn.PReLU):
        return layer.num_parameters == 1
    return isinstance(layer, (*HOMOGENEOUS, *ACTIVATIONS, Shift))
