"""Loading and saving weights. Loading downloads nothing and never unpickles code."""

import argparse
import dataclasses
import json
import pickle
from os import PathLike
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from mfnet.errors import CheckpointError, InputError, first_line
from mfnet.files import atomic_file
from mfnet.models import authors
from mfnet.models.blocks import Network
from mfnet.models.cinet import CINet
from mfnet.models.config import ModelConfig
from mfnet.models.mfnet import MFNet

FORMAT = 1
BUILT_IN = Path(__file__).with_name("mfnet-s.safetensors")
_ARCHITECTURES = {"mfnet": MFNet, "cinet": CINet}


def build_model(config: ModelConfig, *, pretrained: bool = False) -> Network:
    return _ARCHITECTURES[config.architecture](config, pretrained=pretrained)


def save_model(
    model: Network, path: Path, *, notes: dict[str, Any] | None = None, half: bool = False
) -> None:
    """Write safetensors that carry the model's configuration. `half` rounds kernels to FP16."""
    state = {
        key: (value.half() if half and value.ndim > 1 else value).cpu().contiguous()
        for key, value in model.state_dict().items()
    }
    header = {"format": FORMAT, "config": dataclasses.asdict(model.config), "notes": notes or {}}
    with atomic_file(path) as draft:
        draft.write_bytes(safetensors.torch.save(state, {"mfnet": json.dumps(header)}))


def _read(path: Path) -> tuple[Any, str | None]:
    with path.open("rb") as file:
        start = file.read(9)
    if start[8:] == b"{":  # a safetensors header, whatever the file is called
        with safetensors.safe_open(path, "pt") as stored:
            header = (stored.metadata() or {}).get("mfnet")
        return safetensors.torch.load_file(path), header
    with torch.serialization.safe_globals([argparse.Namespace]):
        return torch.load(path, map_location="cpu", weights_only=True), None


def _tensors(content: Any) -> dict[str, Tensor]:
    if not isinstance(content, dict):
        return {}
    for key in ("state_dict", "model", "model_state_dict"):
        if isinstance(content.get(key), dict):
            return _tensors(content[key])
    return {
        str(key).removeprefix("_orig_mod.").removeprefix("module."): value
        for key, value in content.items()
        if isinstance(value, Tensor)
    }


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


def load_model(path: str | PathLike[str] | None = None) -> Network:
    """The FP32 network in `path`, on the CPU and in eval mode. None is the built-in mfnet-s."""
    path = BUILT_IN if path is None else Path(path)
    if not path.is_file():
        raise CheckpointError(f"there is no checkpoint file at {path}")
    try:
        content, header = _read(path)
    except pickle.UnpicklingError as error:
        raise CheckpointError(
            f"{path} is not a file of plain tensors, and code is never unpickled; "
            "save it with torch.save(model.state_dict(), path)"
        ) from error
    except Exception as error:  # the readers raise a different type for each kind of damage
        raise CheckpointError(
            f"{path} is truncated or is not a checkpoint ({first_line(error)[:80]})"
        ) from error
    state = _tensors(content)
    try:
        if header is not None:
            config = _stored_config(header)
        elif any(key.startswith("mfim5.") for key in state):
            config, state = authors.translate(state)
        else:
            raise InputError("it holds neither MFNet's weights nor those of `mfnet train`")
        with torch.random.fork_rng(devices=[]):
            model = build_model(config)
        _check_weights(state, model)
    except (ValueError, KeyError, TypeError) as error:
        raise CheckpointError(f"cannot load {path}: {first_line(error)}") from error
    model.load_state_dict(state)
    return model.eval()
