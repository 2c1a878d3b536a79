"""Telling which network a state dict is of, from the names and shapes of its tensors."""

import dataclasses
from collections.abc import Callable, Mapping

import timm
import torch
from torch import Tensor, nn

from mfnet.errors import InputError
from mfnet.models.config import ABLATIONS, DINOV2, MODELS, ModelConfig

# Building every timm model to compare it would take minutes, so these are the common ones that
# have features at strides 2 to 32. No two have the same tensors.
BACKBONES = (
    *("res2net50d", "resnet50", "efficientnet_b0"),
    *("res2net101d", "res2net50_26w_4s", "res2net101_26w_4s"),
    *(f"resnet{depth}{stem}" for depth in (18, 34, 101, 152) for stem in ("", "d")),
    *("resnet50d", "resnet26", "resnet26d", "resnet10t", "resnet14t", "wide_resnet50_2"),
    *("resnext50_32x4d", "seresnet50", "seresnext50_32x4d", "resnest50d", "densenet121"),
    *(f"efficientnet_b{scale}" for scale in range(1, 6)),
    *("efficientnet_lite0", "efficientnetv2_rw_s", "mobilenetv2_100", "mobilenetv3_large_100"),
    *("mobilenetv3_small_100", "mobilenetv3_small_050", "mobilenetv4_conv_small", "ghostnet_100"),
    *("regnety_008", "regnety_016", "regnety_032", "test_resnet", "test_efficientnet"),
)


def _shapes(state: Mapping[str, Tensor]) -> set[tuple[str, torch.Size]]:
    return {(k, v.shape) for k, v in state.items() if not k.endswith("num_batches_tracked")}


def _likeness(module: nn.Module, state: Mapping[str, Tensor]) -> float:
    """1 if they have the same tensors, 0 if they share none."""
    ours, theirs = _shapes(module.state_dict()), _shapes(state)
    return len(ours & theirs) / len(ours | theirs)


def backbone_of(state: Mapping[str, Tensor]) -> str:
    """The timm name. A near miss is returned too, so that loading can name the odd tensor."""
    part = {k.removeprefix("backbone."): v for k, v in state.items() if k.startswith("backbone.")}
    if not part:
        raise InputError("it lacks the backbone's weights")
    scores = {}
    for name in BACKBONES:
        with torch.device("meta"):
            scores[name] = _likeness(timm.create_model(name, features_only=True), part)
        if scores[name] == 1:
            return name
    if max(scores.values()) < 0.9:
        raise InputError(
            "its backbone cannot be told from its tensors; give the file that `mfnet train` wrote, "
            "or one from torch.save(model.state_dict(), path) with the keys unchanged"
        )
    return max(scores, key=scores.__getitem__)


def config_of(
    state: Mapping[str, Tensor], build: Callable[[ModelConfig], nn.Module]
) -> ModelConfig:
    """The one of the networks that `mfnet train` makes which fits best, at its default size."""
    if "unify.0.conv.weight" in state:
        levels = {key.split(".")[1] for key in state if key.startswith("cascade.")}
        base, rows = MODELS["cinet"], [{"interactions": len(levels)}]
    elif "backbone.transformer.cls_token" in state:
        base, rows = MODELS["mfnet-v"], [{}, *ABLATIONS.values()]
    else:
        small = len(state["levels.3.shortcut.conv.weight"]) == MODELS["mfnet-s"].widths[3]
        base, rows = MODELS["mfnet-s" if small else "mfnet"], [{}, *ABLATIONS.values()]
    base = dataclasses.replace(base, presence=any(key.startswith("presence.") for key in state))
    if base.backbone != DINOV2 and (backbone := backbone_of(state)) != base.backbone.split(".")[0]:
        base = dataclasses.replace(base, backbone=backbone)
    scores = {}
    for row in rows:
        config = dataclasses.replace(base, **row)  # type: ignore[arg-type]
        with torch.device("meta"):
            scores[config] = _likeness(build(config), state)
        if scores.get(base) == 1:
            return base
    if list(scores.values()).count(1) > 1:
        raise InputError("its tensors fit several ablations; give the file `mfnet train` wrote")
    return max(scores, key=scores.__getitem__)
