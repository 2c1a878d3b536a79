"""DINOv2's small transformer, frozen, as a backbone with features at four sizes."""

from typing import Any

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mfnet.models import hub
from mfnet.models.config import DINOV2
from mfnet.models.layers import conv_bn, doubling, pointwise

_PATCH = 14
_BLOCKS = [2, 7, 9, 11]  # an early one for outlines, and three late ones for meaning


def _in_whole_patches(images: Tensor) -> Tensor:
    """Resized to the nearest grid of patches that can be halved twice."""
    size = [4 * _PATCH * round(side / (4 * _PATCH)) for side in images.shape[2:]]
    return F.interpolate(images, size, mode="bilinear")


class TokenPyramid(nn.Module):
    """f3 is the grid of tokens, f4 and f5 are strided from it, and f2 is enlarged from it.

    f1 comes straight from the picture, and has the detail within a patch.
    """

    CHANNELS = (16, 48, 128, 96, 96)

    def __init__(self, pretrained: bool) -> None:
        super().__init__()
        self.transformer: Any = timm.create_model(DINOV2, dynamic_img_size=True)
        self.transformer.requires_grad_(False)
        if pretrained:
            self.transformer.load_state_dict(hub.dinov2_weights())
        c1, c2, c3, c4, c5 = self.CHANNELS
        half_patch = nn.Conv2d(3, c1, _PATCH // 2, _PATCH // 2, bias=False)
        self.stem = nn.Sequential(half_patch, nn.BatchNorm2d(c1), nn.ReLU(), conv_bn(c1, c1))
        self.mix = nn.Sequential(
            nn.Dropout2d(0.1), pointwise(len(_BLOCKS) * self.transformer.embed_dim, c3)
        )
        self.finer = doubling(c3, c2 - c1)
        self.coarser = nn.ModuleList([conv_bn(c3, c4, stride=2), conv_bn(c4, c5, stride=2)])

    def tokens(self, images: Tensor) -> Tensor:
        """All that the frozen part computes, as an NCHW map."""
        return self._encode(_in_whole_patches(images))

    def _encode(self, images: Tensor) -> Tensor:
        for block in self.transformer.blocks:
            # In a CPU's BF16, plain products are twice as quick as PyTorch's fused attention.
            block.attn.fused_attn = images.is_cuda or not torch.is_autocast_enabled("cpu")
        blocks = self.transformer.forward_intermediates(
            images, _BLOCKS, norm=True, intermediates_only=True
        )
        return torch.cat(blocks, dim=1)

    def forward(self, images: Tensor, tokens: Tensor | None = None) -> list[Tensor]:
        images = _in_whole_patches(images)
        f1 = self.stem(images)
        f3 = self.mix(self._encode(images) if tokens is None else tokens)
        f4 = self.coarser[0](f3)
        return [f1, torch.cat([self.finer(f3), f1], dim=1), f3, f4, self.coarser[1](f4)]
