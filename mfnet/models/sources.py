"""Opening whatever a user names as the model, as a Predictor."""

import copy
import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from mfnet.errors import CheckpointError, InputError
from mfnet.files import sha256
from mfnet.media.images import Size
from mfnet.models.blocks import Network
from mfnet.models.checkpoint import built_in_name, checkpoint_file, load_model
from mfnet.models.config import MAX_SIZE, ModelConfig, check_input_size
from mfnet.models.predictor import Predictor
from mfnet.models.user_code import Program, is_factory, network_from_factory
from mfnet.models.weights import read_state_dict
from mfnet.progress import log

ModelSource = nn.Module | str | PathLike[str] | None
_LEAST_SIDE = 16
_ENGINE_SUFFIXES = (".onnx", ".engine", ".plan", ".trt")


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    weights: Path | None = None
    ema: bool | None = None
    size: Size | None = None
    output: int | str | None = None
    probabilities: bool = False
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None

    def __post_init__(self) -> None:
        if self.size and not all(_LEAST_SIDE <= side <= MAX_SIZE for side in self.size):
            raise InputError(
                f"the size is {self.size[1]}x{self.size[0]}; accepted are sides of "
                f"{_LEAST_SIDE} to {MAX_SIZE}"
            )
        for name, values in (("mean", self.mean), ("std", self.std)):
            # Nobody means a mean or deviation above 1: it is in levels of 0 to 255.
            valid = values is None or (
                len(values) == 3 and all(math.isfinite(x) and abs(x) <= 1 for x in values)
            )
            if not valid or (name == "std" and values is not None and min(values) <= 0):
                raise InputError(
                    f"the {name} is {values}; give three numbers for pixels scaled to 0..1, "
                    "as in --mean 0.485,0.456,0.406 --std 0.229,0.224,0.225"
                )


@dataclass(frozen=True)
class Model:
    predictor: Predictor
    name: str
    backbone: str | None  # where it is one of ours
    origin: dict[str, Any]  # these two are as a manifest keeps them
    interface: dict[str, Any]

    @property
    def description(self) -> str:
        backbone = f" on {self.backbone}" if self.backbone else ""
        height, width = self.predictor.size
        source = self.origin["path"] or f"the {self.origin['kind']} weights"
        return f"{self.name}{backbone} at {width}x{height}, from {source}"


def _digest(network: nn.Module) -> str:
    """Of the weights alone, so that a module and a program saved from it have the same."""
    tensors = (x for x in network.state_dict().values() if isinstance(x, Tensor))
    floats = (x.contiguous().numpy() for x in tensors if x.is_floating_point())
    parts = {hashlib.sha256(values.tobytes()).digest() for values in floats}
    return hashlib.sha256(b"".join(sorted(parts))).hexdigest()


def _own_copy(network: nn.Module) -> nn.Module:
    # weight_norm leaves computed tensors on its modules, which deepcopy refuses.
    tensors = (x for m in network.modules() for x in vars(m).values() if isinstance(x, Tensor))
    return copy.deepcopy(network, {id(x): x.detach() for x in tensors if not x.is_leaf})


def _load_weights(network: nn.Module, path: Path, ema: bool | None) -> None:
    wanted = network.state_dict()
    state = read_state_dict(path, ema=ema, keys=wanted)
    for key, value in wanted.items():
        if key in state and state[key].shape != value.shape:
            raise CheckpointError(
                f"{key} is {list(state[key].shape)} in {path}, and must be {list(value.shape)}"
            )
    missing, surplus = network.load_state_dict(state, strict=False)
    if missing or surplus:
        problem = f"lacks {missing[0]}" if missing else f"has {surplus[0]}, and the network has not"
        raise CheckpointError(f"{path} {problem}; is it for this very network?")


def _network(source: ModelSource, options: ModelOptions) -> tuple[nn.Module, str, str | None]:
    """The network, the kind of its source, and what would name that source again."""
    if isinstance(source, nn.Module):
        return _own_copy(source), "module", None
    if source is None or built_in_name(source):
        return load_model(source), "built-in", None
    if isinstance(source, str) and is_factory(source):
        return network_from_factory(source), "factory", source
    path = Path(source)
    if path.suffix.lower() in _ENGINE_SUFFIXES:
        raise CheckpointError(
            f"{path} is already exported, and export needs the PyTorch network, to optimise it and "
            "to check parity against; give package.module:factory with --weights, or a .pt2"
        )
    if path.suffix.lower() == ".pt2":
        return Program(path), "program", str(path.resolve())
    return load_model(path, ema=options.ema), "checkpoint", str(path.resolve())


def _size(network: nn.Module, asked: Size | None) -> Size:
    if isinstance(network, Network):
        for side in asked or ():
            check_input_size(side)
        return asked or network.config.input_size
    if isinstance(network, Program) and network.size:
        if network.fixed_size and asked not in (None, network.size):
            height, width = network.size
            raise InputError(f"that program was exported at {width}x{height}; drop --size")
        return asked or network.size
    if asked is None:
        log.warning("no --size was given, so it is MFNet's; give the one that it was trained at")
    return asked or ModelConfig().input_size


def _name(network: nn.Module, source: ModelSource) -> str:
    if isinstance(network, Network):
        return network.config.name
    return Path(str(source)).stem if isinstance(network, Program) else type(network).__name__


def _checksum(network: nn.Module, source: ModelSource, kind: str) -> str:
    if isinstance(source, nn.Module) or kind in ("factory", "program"):
        return _digest(network)
    return sha256(checkpoint_file(source))


def open_model(source: ModelSource, options: ModelOptions) -> Model:
    """In FP32 and eval mode, on the CPU. A module that is passed in is copied."""
    network, kind, path = _network(source, options)
    if options.weights and kind not in ("factory", "module"):
        raise InputError("--weights goes with package.module:factory; this model has its own")
    if options.weights:
        _load_weights(network, options.weights, options.ema)
    elif kind == "factory":
        log.warning("no --weights were given, so they are whatever %s starts with", source)
    network = network.cpu().float().eval().requires_grad_(False)
    ours = network if isinstance(network, Network) else None
    interface: dict[str, Any] = {
        "output": 0 if ours and options.output is None else options.output,
        "probabilities": options.probabilities,
        "mean": None if options.mean is None else list(map(float, options.mean)),
        "std": None if options.std is None else list(map(float, options.std)),
    }
    origin = {
        "kind": kind,
        "path": path,
        "weights": str(options.weights.resolve()) if options.weights else None,
        "ema": options.ema,
        "sha256": _checksum(network, source, kind),
    }
    predictor = Predictor(network, _size(network, options.size), **interface).eval()
    backbone = ours.config.backbone if ours else None
    return Model(predictor, _name(network, source), backbone, origin, interface)
