"""Small networks that are none of ours, for tests to export."""

import torch
import torch.nn.functional as F
from torch import nn


class SmallTransformer(nn.Module):
    """For 96 x 96 input."""

    def __init__(self):
        super().__init__()
        self.patches, self.head = nn.Conv2d(3, 32, 8, 8), nn.Conv2d(32, 1, 1)
        self.positions = nn.Parameter(torch.randn(1, 144, 32) / 4)
        self.norm, self.qkv, self.project = nn.LayerNorm(32), nn.Linear(32, 96), nn.Linear(32, 32)
        self.mlp = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))

    def forward(self, images):
        x = self.patches(images).flatten(2).transpose(1, 2) + self.positions
        query, key, value = self.qkv(self.norm(x)).unflatten(2, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(query, key, value)
        x = x + self.project(mixed.transpose(1, 2).flatten(2))
        x = x + self.mlp(x)
        side = images.shape[2] // self.patches.stride[0]
        return self.head(x.transpose(1, 2).unflatten(2, (side, side)))


class Brightness(nn.Module):
    """Finds what is bright. It returns features, then the mask as a probability."""

    def __init__(self):
        super().__init__()
        self.features, self.head = nn.Conv2d(3, 16, 3, padding=1), nn.Conv2d(16, 1, 1)
        nn.init.uniform_(self.features.weight, 0, 0.1)
        nn.init.uniform_(self.head.weight, 0, 0.5)
        nn.init.constant_(self.head.bias, -1)

    def forward(self, x):
        features = self.features(x).relu()
        return {"features": features, "mask": self.head(features).sigmoid()}
