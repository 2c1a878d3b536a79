"""What every architecture has: normalised input, a backbone, and maps for output."""

from collections.abc import Sequence

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mfnet.errors import InputError, first_line
from mfnet.models.config import DEVIATION, DINOV2, MEAN, ModelConfig
from mfnet.models.dinov2 import TokenPyramid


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


def _timm_backbone(name: str, pretrained: bool) -> tuple[nn.Module, list[int]]:
    """It, and the channels of its five features."""
    if not timm.is_model(name):  # also keeps out names that timm would fetch
        raise InputError(f"--backbone {name} is not a timm model; try resnet50")
    try:
        backbone = timm.create_model(name, features_only=True, pretrained=pretrained)
    except Exception as error:
        raise InputError(
            f"cannot get {'ImageNet weights for ' if pretrained else ''}{name} "
            f"({first_line(error)[:80]}); choose another with --backbone, such as resnet50.a1_in1k"
        ) from error
    if backbone.feature_info.reduction() != [2, 4, 8, 16, 32]:
        raise InputError(f"--backbone {name} lacks features at strides 2 to 32")
    return backbone, backbone.feature_info.channels()


class Network(nn.Module):
    """A backbone and a head.

    `forward` takes normalised Nx3xHxW images and returns Nx1xHxW maps: the prediction's logits,
    then the side outputs' logits, then the edge probabilities if `predicts_edges`.
    """

    predicts_edges = False
    aligns_corners = False  # in enlarging the logits
    backbone: nn.Module

    def __init__(self, config: ModelConfig, *, pretrained: bool = False) -> None:
        super().__init__()
        self.config = config
        if config.backbone == DINOV2:
            self.backbone, self.channels = TokenPyramid(pretrained), list(TokenPyramid.CHANNELS)
        else:
            self.backbone, self.channels = _timm_backbone(config.backbone, pretrained)

    def features(self, images: Tensor, tokens: Tensor | None = None) -> list[Tensor]:
        """f1 to f5. The first two are of one size, and each later one is half the one before.

        `tokens` are a frozen transformer's for these images, where they are already known.
        """
        if isinstance(self.backbone, TokenPyramid):
            return self.backbone(images, tokens)
        stem, *stages = self.backbone(images)
        return [F.max_pool2d(stem, 3, 2, 1), *stages]

    def decode(self, features: list[Tensor]) -> tuple[list[Tensor], Tensor | None]:
        """The maps at their own sizes, and the Nx1x1x1 presence logit if the network has one."""
        raise NotImplementedError

    def enlarge(self, maps: list[Tensor], size: Sequence[int]) -> tuple[Tensor, ...]:
        corners = [self.aligns_corners] * len(maps)
        if self.predicts_edges:
            corners[-1] = False
        return tuple(
            F.interpolate(x, size, mode="bilinear", align_corners=aligned)
            for x, aligned in zip(maps, corners, strict=True)
        )

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        maps, presence = self.decode(self.features(images))
        if presence is not None:
            maps[0] = presence - F.relu(presence - maps[0])  # no pixel is surer than the picture
        return self.enlarge(maps, images.shape[2:])
