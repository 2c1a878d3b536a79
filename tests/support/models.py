"""Small networks and generated datasets."""

import dataclasses

import numpy as np
import torch
from PIL import Image

from mfnet.media.scenes import camouflage_scene
from mfnet.models.blocks import normalise
from mfnet.models.checkpoint import build_model
from mfnet.models.config import MODELS

TINY = {"backbone": "test_resnet", "size": 64}


def scenes(count, size, first=0):
    seeds = range(first, first + count)
    return torch.from_numpy(np.stack([camouflage_scene(n, (size, size))[0] for n in seeds]))


@torch.no_grad()
def lively_model(name="mfnet-s", **changes):
    """Random weights, with batch norms that have seen images, so every layer matters."""
    torch.manual_seed(0)
    model = build_model(dataclasses.replace(MODELS[name], **TINY | changes))
    for norm in (m for m in model.modules() if isinstance(m, torch.nn.BatchNorm2d)):
        norm.momentum = 1.0
        norm.weight.uniform_(0.5, 1)
        norm.bias.uniform_(-0.2, 0.5)
    if model.config.presence:
        model.presence.classify[-1].bias += 3  # or it would cap most of the prediction
    model.train()(normalise(scenes(8, 96)))
    return model.eval()


@torch.no_grad()
def redundant_cinet():
    """Half of its decoder's channels are dead, so there is something to slim."""
    model = lively_model("cinet", interactions=1)
    for block in (*model.unify, *model.cascade[0].fuse, *model.stages):
        block.bn.weight[32:] = block.bn.bias[32:] = 0
    model.heads[0].bias -= model(normalise(scenes(4, 64)))[0].median()  # so that it finds things
    return model


def write_dataset(folder, count, first=0, shape=(96, 128), names=("Imgs", "GT")):
    for name in names:
        (folder / name).mkdir(parents=True)
    for seed in range(first, first + count):
        rgb, truth = camouflage_scene(seed, shape)
        Image.fromarray(rgb).save(folder / names[0] / f"{seed}.jpg", quality=95)
        for name in names[1:]:
            Image.fromarray(truth).save(folder / name / f"{seed}.png")
    return folder
