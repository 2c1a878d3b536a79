"""Layers that both architectures are made of."""

from collections import OrderedDict
from collections.abc import Sequence

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mfnet.errors import InputError, first_line
from mfnet.models.config import DEVIATION, MEAN, ModelConfig


class Normalisation(nn.Module):
    """NxHxWx3 uint8 RGB to the Nx3xHxW float32 that a network takes.

    `mean` and `std` are for pixels scaled to 0..1, and are ImageNet's by default.
    """

    mean: Tensor  # these two are in levels of 0 to 255
    deviation: Tensor

    def __init__(
        self, mean: Sequence[float] | None = None, std: Sequence[float] | None = None
    ) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(MEAN if mean is None else mean) * 255.0)
        self.register_buffer("deviation", torch.tensor(DEVIATION if std is None else std) * 255.0)

    def forward(self, images: Tensor) -> Tensor:
        return ((images.float() - self.mean) / self.deviation).permute(0, 3, 1, 2)


def normalise(images: Tensor) -> Tensor:
    return Normalisation().to(images.device)(images)


def resize_to(x: Tensor, like: Tensor, *, corners: bool = False) -> Tensor:
    return F.interpolate(x, size=like.shape[2:], mode="bilinear", align_corners=corners)


def conv_bn(
    inputs: int,
    outputs: int,
    kernel: int | tuple[int, int] = 3,
    *,
    dilation: int = 1,
    bias: bool = False,
    act: type[nn.Module] = nn.ReLU,
) -> nn.Sequential:
    tall, wide = (kernel, kernel) if isinstance(kernel, int) else kernel
    padding = (tall // 2 * dilation, wide // 2 * dilation)
    conv = nn.Conv2d(inputs, outputs, kernel, padding=padding, dilation=dilation, bias=bias)
    return nn.Sequential(OrderedDict(conv=conv, bn=nn.BatchNorm2d(outputs), act=act()))


def pointwise(inputs: int, outputs: int) -> nn.Sequential:
    return conv_bn(inputs, outputs, 1, bias=True)


class Network(nn.Module):
    """A timm backbone and a head.

    `forward` takes normalised Nx3xHxW images and returns Nx1xHxW maps: the prediction's logits,
    then the side outputs' logits, then the edge probabilities if `predicts_edges`.
    """

    predicts_edges = False

    def __init__(self, config: ModelConfig, *, pretrained: bool = False) -> None:
        super().__init__()
        self.config = config
        if not timm.is_model(config.backbone):  # also keeps out names that timm would fetch
            raise InputError(f"--backbone {config.backbone} is not a timm model; try resnet50")
        try:
            self.backbone = timm.create_model(
                config.backbone, features_only=True, pretrained=pretrained
            )
        except Exception as error:
            raise InputError(
                f"cannot get {'ImageNet weights for ' if pretrained else ''}{config.backbone} "
                f"({first_line(error)[:80]}); choose another with --backbone, "
                "such as resnet50.a1_in1k"
            ) from error
        info = self.backbone.feature_info
        self.channels: list[int] = info.channels()
        if info.reduction() != [2, 4, 8, 16, 32]:
            raise InputError(f"--backbone {config.backbone} lacks features at strides 2 to 32")

    def features(self, images: Tensor) -> list[Tensor]:
        """f1 to f5, at 1/4, 1/4, 1/8, 1/16 and 1/32. f1 is the stem after its max pool."""
        stem, *stages = self.backbone(images)
        return [F.max_pool2d(stem, 3, 2, 1), *stages]
