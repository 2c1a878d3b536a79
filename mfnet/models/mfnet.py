"""MFNet (Liu et al., 2023) as its authors' release computes it, with the paper's ablations."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mfnet.models.blocks import Network
from mfnet.models.config import ModelConfig
from mfnet.models.layers import conv_bn, doubling, pointwise, resize_to
from mfnet.models.transformer import TransformerBlock


class AsymmetricConv(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.square, self.ver, self.hor = (
            conv_bn(width, width, kernel, act=nn.Identity) for kernel in ((3, 3), (3, 1), (1, 3))
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.square(x) + self.ver(x) + self.hor(x)


class EdgeGuidance(nn.Module):
    """EGM: edge probabilities from a fine and a coarse feature."""

    def __init__(self, fine: int, coarse: int, widths: tuple[int, ...]) -> None:
        super().__init__()
        self.fine, self.coarse = pointwise(fine, widths[0]), pointwise(coarse, widths[1])
        self.fuse = conv_bn(sum(widths), widths[1])
        self.head = nn.Conv2d(widths[1], 1, 1)

    def forward(self, fine: Tensor, coarse: Tensor) -> Tensor:
        both = torch.cat([resize_to(self.coarse(coarse), fine), self.fine(fine)], dim=1)
        return torch.sigmoid(self.head(self.fuse(both)))


class ChannelGate(nn.Module):
    def __init__(self, width: int, kernel: int) -> None:
        super().__init__()
        hidden = max(width // 16, 8)
        self.look = conv_bn(width, width, kernel)
        self.squeeze = nn.Conv2d(width, hidden, 1, bias=False)
        self.excite = nn.Conv2d(hidden, width, 1, bias=False)

    def forward(self, x: Tensor, edges: Tensor | None) -> Tensor:
        guided = x if edges is None else x * (resize_to(edges, x) + 1)
        peaks = self.look(guided).amax(dim=(2, 3), keepdim=True)
        return x * torch.sigmoid(self.excite(F.relu(self.squeeze(peaks))))


class Pyramid(nn.Module):
    """SRPC: a chain of ever wider convs over the quarters of a feature."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        quarter = width // 4
        self.enter = pointwise(inputs, width)
        first = nn.Sequential(AsymmetricConv(quarter), nn.BatchNorm2d(quarter), nn.ReLU())
        self.steps = nn.ModuleList(
            [first, *(conv_bn(quarter, quarter, dilation=d) for d in (2, 3, 4))]
        )
        self.merge = pointwise(width, width)
        self.leave = conv_bn(width, width)

    def forward(self, x: Tensor) -> Tensor:
        whole = self.enter(x)
        p = whole.chunk(4, dim=1)
        q1 = self.steps[0](p[0] + p[1])
        q2 = self.steps[1](q1 + p[1] + p[2])
        q3 = self.steps[2](q2 + p[2] + p[3])
        q4 = self.steps[3](q3 + p[3])
        return self.leave(whole + self.merge(torch.cat([q1, q2, q3, q4], dim=1)))


class Integration(nn.Module):
    """MFIM: one level's feature, weighted by what the levels below and above it see."""

    def __init__(self, config: ModelConfig, channels: list[int], level: int) -> None:
        super().__init__()
        inputs, width = channels[level], config.widths[level - 1]
        self.level = level
        self.shortcut = pointwise(inputs, width)
        self.gate = self.pyramid = self.spatial = self.reduce = self.transformer = None
        if config.current_branch:
            self.gate = ChannelGate(inputs, config.gate_kernel)
            self.pyramid = Pyramid(inputs, width)
        if config.adjacent_branches:
            self.spatial = nn.Conv2d(1, 1, 7, padding=3, bias=False)
            if level + 1 < len(channels):
                self.reduce = pointwise(channels[level + 1], width)
                self.transformer = TransformerBlock(width, config.heads, config.expansion)

    def forward(self, features: list[Tensor], edges: Tensor | None) -> Tensor:
        x = features[self.level]
        gated = self.gate(x, edges) if self.gate else x
        shortcut = self.shortcut(gated)
        current = self.pyramid(gated) if self.pyramid else shortcut
        if self.spatial:
            lower = features[self.level - 1]
            lower = F.max_pool2d(lower, 2) if self.level > 1 else lower
            weight = torch.sigmoid(self.spatial(lower.amax(dim=1, keepdim=True))) + 1
            if self.reduce and self.transformer:
                higher = resize_to(self.reduce(features[self.level + 1]), x, corners=True)
                weight = weight + self.transformer(higher)
            current = current * weight
        return current + shortcut if self.pyramid else current


class Refinement(nn.Module):
    """CARM: fuses a level with the stage before it and doubles the resolution."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width, kind = config.decoder_width, config.refinement
        self.join = None if kind == "none" else conv_bn(2 * width, width)
        self.fuse = conv_bn(width, width)
        self.branches = nn.ModuleList()
        if kind == "context":
            dilated = conv_bn(width, width, dilation=3, bias=True, act=nn.PReLU)
            self.branches.extend([AsymmetricConv(width), dilated])
        elif kind == "plain":
            self.branches.extend(conv_bn(width, width) for _ in range(2))
        self.merge = conv_bn(2 * width, width) if self.branches else None
        self.dropout = nn.Dropout(config.dropout)
        self.up = doubling(width, width)
        self.head = nn.Conv2d(width, 1, 3, padding=1)

    def forward(self, lateral: Tensor, previous: Tensor) -> tuple[Tensor, Tensor]:
        joined = self.join(torch.cat([lateral, previous], dim=1)) if self.join else lateral
        x = self.fuse(previous + joined)
        # The release multiplies by a softmax over one channel here, which is always 1.
        if self.merge:
            x = self.merge(torch.cat([branch(x) for branch in self.branches], dim=1))
        x = self.up(self.dropout(x))
        return x, self.head(x)


class Presence(nn.Module):
    """Whether the picture holds an object at all. This is no part of the paper's network.

    The mean of the deepest feature tells what kind of picture it is, and the peaks of a decoder
    stage tell of an object too small to move that mean.
    """

    def __init__(self, deep: int, decoded: int, hidden: int = 64) -> None:
        super().__init__()
        self.classify = nn.Sequential(
            nn.Dropout(0.2),
            nn.Conv2d(deep + decoded, hidden, 1),
            nn.ReLU(),
            nn.Conv2d(hidden, 1, 1),
        )

    def forward(self, deep: Tensor, decoded: Tensor) -> Tensor:
        mean, peaks = deep.mean(dim=(2, 3), keepdim=True), decoded.amax(dim=(2, 3), keepdim=True)
        return self.classify(torch.cat([mean, peaks], dim=1))


class MFNet(Network):
    aligns_corners = True

    def __init__(self, config: ModelConfig, *, pretrained: bool = False) -> None:
        super().__init__(config, pretrained=pretrained)
        self.predicts_edges = bool(config.edge_levels)
        if self.predicts_edges:
            fine, coarse = (self.channels[level - 1] for level in config.edge_levels)
            self.edges = EdgeGuidance(fine, coarse, config.edge_widths)
        self.levels = nn.ModuleList(Integration(config, self.channels, i) for i in range(1, 5))
        self.laterals = nn.ModuleList(pointwise(w, config.decoder_width) for w in config.widths)
        self.stages = nn.ModuleList(Refinement(config) for _ in config.widths)
        self.presence = None
        if config.presence:
            self.presence = Presence(self.channels[-1], config.decoder_width)

    def decode(self, features: list[Tensor]) -> tuple[list[Tensor], Tensor | None]:
        maps, edges = [], None
        decoded: list[Tensor] = []
        if self.predicts_edges:
            edges = self.edges(*(features[level - 1] for level in self.config.edge_levels))
            maps.append(edges)
        for index in reversed(range(len(self.levels))):
            lateral = self.laterals[index](self.levels[index](features, edges))
            stage, logits = self.stages[index](lateral, decoded[-1] if decoded else lateral)
            decoded.append(stage)
            maps.append(logits)
        return maps[::-1], self.presence(features[-1], decoded[2]) if self.presence else None
