"""Loading and saving weights. Loading never unpickles code."""

import dataclasses
import json
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from mfnet.errors import CheckpointError, InputError, first_line
from mfnet.files import atomic_file
from mfnet.models import authors, hub, recognise
from mfnet.models.blocks import Network
from mfnet.models.cinet import CINet
from mfnet.models.config import DINOV2, ModelConfig
from mfnet.models.mfnet import MFNet
from mfnet.models.tensor_files import HEADER
from mfnet.models.weights import Weights, read_weights
from mfnet.progress import log

FORMAT = 2  # format 1 has no presence head, and always holds its whole backbone
BUILT_IN = {
    name: Path(__file__).with_name(f"{name}.safetensors") for name in ("mfnet-s", "mfnet-v")
}
DEFAULT_MODEL = "mfnet-s"
_TRANSFORMER = "backbone.transformer."
_ARCHITECTURES = {"mfnet": MFNet, "cinet": CINet}
# One key that every such network has: the authors' MFNet, our MFNet, and CINet.
_AUTHORS_KEY = "mfim5.conv1_1.conv.weight"
_TELLING_KEYS = (_AUTHORS_KEY, "levels.3.shortcut.conv.weight", "unify.0.conv.weight")


def _header(model: Network, notes: dict[str, Any] | None = None) -> str:
    config = dataclasses.asdict(model.config)
    return json.dumps({"format": FORMAT, "config": config, "notes": notes or {}})


def _add_header(model: Network, state: object, prefix: str, metadata: dict[str, Any]) -> None:
    """`torch.save` keeps a state dict's metadata, so the input size travels with the tensors."""
    metadata[HEADER] = _header(model)


def build_model(config: ModelConfig, *, pretrained: bool = False) -> Network:
    model = _ARCHITECTURES[config.architecture](config, pretrained=pretrained)
    model.register_state_dict_post_hook(_add_header)
    return model


def _transformer_of(state: dict[str, Tensor]) -> dict[str, Tensor]:
    return {k.removeprefix(_TRANSFORMER): v for k, v in state.items() if k.startswith(_TRANSFORMER)}


def save_model(
    model: Network, path: Path, *, notes: dict[str, Any] | None = None, half: bool = False
) -> None:
    """Write safetensors that carry the model's configuration. `half` rounds kernels to FP16.

    DINOv2's weights are left out while they are the published ones.
    """
    state = model.state_dict()
    if hub.is_published(transformer := _transformer_of(state)):
        state = {k: v for k, v in state.items() if k.removeprefix(_TRANSFORMER) not in transformer}
    state = {
        key: (value.half() if half and value.ndim > 1 else value).cpu().contiguous()
        for key, value in state.items()
    }
    with atomic_file(path) as draft:
        draft.write_bytes(safetensors.torch.save(state, {HEADER: _header(model, notes)}))


def _stored_config(header: str) -> ModelConfig:
    stored = json.loads(header)
    if stored["format"] > FORMAT:
        raise InputError("it was written by a newer mfnet-deploy; upgrade this one")
    fields = {k: tuple(v) if isinstance(v, list) else v for k, v in stored["config"].items()}
    return ModelConfig(**fields)  # type: ignore[arg-type]


def _check_weights(state: dict[str, Tensor], model: Network) -> None:
    wanted = model.state_dict()
    for key, value in wanted.items():
        if key.endswith("num_batches_tracked"):
            state[key] = value  # training's counter; half-precision copies can overflow it
        elif key not in state:
            raise InputError(f"it lacks {key}")
        elif state[key].shape != value.shape:
            raise InputError(f"{key} is {list(state[key].shape)}, not {list(value.shape)}")
        elif not state[key].isfinite().all():
            raise InputError(f"{key} holds NaN or infinity; use an earlier checkpoint")
    if extra := sorted(state.keys() - wanted.keys()):
        raise InputError(f"{extra[0]} is no part of {model.config.name}")


def _identify(path: Path, weights: Weights) -> tuple[ModelConfig, dict[str, Tensor]]:
    """The configuration, and the tensors under our names."""
    if weights.header is not None:
        return _stored_config(weights.header), weights.tensors
    if _AUTHORS_KEY in weights.tensors:
        state = authors.translate(weights.tensors)
        return ModelConfig(backbone=recognise.backbone_of(state)), state
    config = recognise.config_of(weights.tensors, build_model)
    log.warning(
        "%s stores no configuration: reading it as %s on %s, at that model's usual size of %d",
        *(path, config.name, config.backbone, config.size),
    )
    return config, weights.tensors


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, TypeError) as error:
        raise CheckpointError(f"cannot load {path}: {first_line(error)}") from error


def built_in_name(source: object) -> str | None:
    """The built-in model that `source` means, if any. A file of the same name comes first."""
    if source is None:
        return DEFAULT_MODEL
    return str(source) if str(source) in BUILT_IN and not Path(str(source)).is_file() else None


def checkpoint_file(source: str | PathLike[str] | None) -> Path:
    name = built_in_name(source)
    return BUILT_IN[name] if name else Path(source or "")


def load_model(path: str | PathLike[str] | None = None, *, ema: bool | None = None) -> Network:
    """The FP32 network in `path`, on the CPU and in eval mode.

    "mfnet-s", the default, and "mfnet-v" are built in. A network on DINOv2 downloads that once.
    `ema` chooses between a file's EMA and raw weights. The default is raw, if it has them.
    """
    path = checkpoint_file(path)
    if (weights := read_weights(path, ema=ema, keys=_TELLING_KEYS)) is None:
        raise CheckpointError(
            f"cannot load {path}: it holds neither MFNet's weights nor those of `mfnet train`"
        )
    with _blaming(path), torch.random.fork_rng(devices=[]):
        config, state = _identify(path, weights)
        model = build_model(config)
    if config.backbone == DINOV2 and not _transformer_of(state):
        state |= {_TRANSFORMER + key: value for key, value in hub.dinov2_weights().items()}
    with _blaming(path):
        _check_weights(state, model)
    model.load_state_dict(state)
    return model.eval()
