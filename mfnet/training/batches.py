"""A run's endless batches. Each depends on the seed and its step alone, so a run can resume."""

import itertools
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from mfnet.models.blocks import Network, normalise
from mfnet.models.dinov2 import TokenPyramid
from mfnet.models.eager import fast_autocast, has_bf16
from mfnet.training.data import TrainingViews
from mfnet.training.recipe import Recipe

# NxHxWx3 pictures, NxHxW targets, and the pictures' tokens if the backbone is a frozen transformer.
Batch = tuple[Tensor, Tensor, Tensor | None]

# Enough that a sample's uses lie far apart. At mfnet-v's size they take 1.5 GB in BF16.
CACHED_SAMPLES = 512


def _fresh_batches(
    views: TrainingViews, recipe: Recipe, first_step: int, device: torch.device
) -> Iterator[Batch]:
    loader = DataLoader(
        views,
        recipe.batch,
        sampler=itertools.count(first_step * recipe.batch),
        num_workers=4 if device.type == "cuda" else 0,
        pin_memory=device.type == "cuda",
    )
    for images, targets in loader:
        yield images.to(device), targets.to(device), None


def _echoed_batches(
    backbone: TokenPyramid,
    views: TrainingViews,
    recipe: Recipe,
    first_step: int,
    device: torch.device,
) -> Iterator[Batch]:
    """Data echoing: batches are drawn from a window of cached samples, which slides slowly.

    So each sample's tokens are computed once and used several times, and the cache does not grow
    with the dataset.
    """
    cache: dict[int, tuple[Tensor, Tensor, Tensor]] = {}
    kept_as = torch.bfloat16 if has_bf16(device) else torch.float32
    for step in itertools.count(first_step):
        end = step * recipe.batch // recipe.echoes + recipe.batch
        window = range(max(0, end - max(CACHED_SAMPLES, recipe.batch)), end)
        cache = {position: item for position, item in cache.items() if position in window}
        rng = np.random.default_rng([recipe.seed, step, 2])
        chosen = rng.choice(window, recipe.batch, replace=False).tolist()
        for position in set(chosen) - cache.keys():
            image, target = (torch.tensor(x) for x in views[position])
            with torch.no_grad(), fast_autocast(device):
                tokens = backbone.tokens(normalise(image[None].to(device)))[0]
            cache[position] = image, target, tokens.permute(1, 2, 0).to("cpu", kept_as)
        images, targets, tokens = default_collate([cache[position] for position in chosen])
        yield images.to(device), targets.to(device), tokens.to(device).permute(0, 3, 1, 2)


def training_batches(
    model: Network, views: TrainingViews, recipe: Recipe, first_step: int, device: torch.device
) -> Iterator[Batch]:
    if isinstance(model.backbone, TokenPyramid):
        return _echoed_batches(model.backbone, views, recipe, first_step, device)
    return _fresh_batches(views, recipe, first_step, device)
