"""The transformer block of MFNet's higher branch, which attends over channels, not pixels."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class ChannelNorm(nn.LayerNorm):
    """LayerNorm over the channels of each pixel of an NCHW tensor."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class HeadMixing(nn.Module):
    """Mixes each head's value channels by the cosines between its query and key channels."""

    def __init__(self, heads: int) -> None:
        super().__init__()
        self.temperature = nn.Parameter(torch.ones(heads, 1, 1))

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        heads = len(self.temperature)
        q, k, v = (x.flatten(2).unflatten(1, (heads, -1)) for x in (query, key, value))
        cosines = F.normalize(q, dim=-1) @ F.normalize(k, dim=-1).transpose(-2, -1)
        return ((cosines * self.temperature).softmax(dim=-1) @ v).reshape(value.shape)


def _spread(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 1, bias=False),
        nn.Conv2d(outputs, outputs, 3, padding=1, groups=outputs, bias=False),
    )


class TransformerBlock(nn.Module):
    def __init__(self, width: int, heads: int, expansion: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = ChannelNorm(width), ChannelNorm(width)
        self.query, self.key, self.value = (_spread(width, width) for _ in range(3))
        self.mixing = HeadMixing(heads)
        self.project = nn.Conv2d(width, width, 1, bias=False)
        self.expand = _spread(width, 2 * expansion * width)
        self.contract = nn.Conv2d(expansion * width, width, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm1(x)
        x = x + self.project(self.mixing(self.query(normed), self.key(normed), self.value(normed)))
        halves = self.expand(self.norm2(x)).chunk(2, dim=1)
        return x + self.contract(F.gelu(halves[0]) * halves[1])
