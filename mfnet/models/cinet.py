"""CINet: cascaded multi-scale interaction. The sizes and the attention's equations are ours."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mfnet.models.blocks import Network
from mfnet.models.config import ModelConfig
from mfnet.models.layers import conv_bn, pointwise, resize_to


class AlignedAttention(nn.Module):
    """GAA: a coarse feature tells a finer one where, then what, to attend to.

    It has no batch norm, because one instance serves scales with unlike statistics.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.where = nn.Conv2d(width, 1, 3, padding=1)
        self.what = nn.Sequential(
            nn.Conv2d(width, width // 4, 1), nn.ReLU(), nn.Conv2d(width // 4, width, 1)
        )

    def forward(self, local: Tensor, coarse: Tensor) -> Tensor:
        spatial = torch.sigmoid(self.where(coarse.softmax(dim=1)))
        aligned = local * resize_to(spatial, local) + resize_to(coarse, local)
        summary = aligned.mean(dim=(2, 3), keepdim=True).softmax(dim=1)
        return aligned * torch.sigmoid(self.what(summary))


class Interaction(nn.Module):
    """One level of the cascade: each scale meets its two neighbours through one shared GAA."""

    def __init__(self, width: int, scales: int) -> None:
        super().__init__()
        self.attention = AlignedAttention(width)
        self.fuse = nn.ModuleList(conv_bn(width, width) for _ in range(scales))

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        fused = []
        for index, fuse in enumerate(self.fuse):
            x = features[index]
            mixed = x + self.attention(x, features[min(index + 1, len(features) - 1)])
            if index:  # the two finest scales are of one size
                finer = features[index - 1]
                mixed = mixed + (F.max_pool2d(finer, 2) if index > 1 else finer)
            fused.append(fuse(mixed))
        return fused


class CINet(Network):
    def __init__(self, config: ModelConfig, *, pretrained: bool = False) -> None:
        super().__init__(config, pretrained=pretrained)
        width, scales = config.decoder_width, len(self.channels)
        self.unify = nn.ModuleList(pointwise(channels, width) for channels in self.channels)
        self.cascade = nn.Sequential(
            *(Interaction(width, scales) for _ in range(config.interactions))
        )
        self.stages = nn.ModuleList(conv_bn(width, width) for _ in range(scales - 1))
        self.heads = nn.ModuleList(nn.Conv2d(width, 1, 1) for _ in range(scales - 1))

    def decode(self, features: list[Tensor]) -> tuple[list[Tensor], None]:
        pairs = zip(self.unify, features, strict=True)
        features = self.cascade([unify(feature) for unify, feature in pairs])
        x, maps = features[-1], []
        for index in reversed(range(len(self.stages))):
            x = self.stages[index](features[index] + resize_to(x, features[index]))
            maps.append(self.heads[index](x))
        return maps[::-1], None
