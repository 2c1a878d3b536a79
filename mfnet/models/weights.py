"""Finding a network's state dict in whatever a training script saved.

Nesting and prefixes are one thing here: the file is flattened to dotted names, so that
{"state_dict": {"model.conv.weight": w}} holds a set of weights under `state_dict.model.`.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mfnet.errors import CheckpointError
from mfnet.models.tensor_files import HEADER, NOT_PLAIN, read_content
from mfnet.progress import log

# What DataParallel, torch.compile, FSDP and activation checkpointing put into names, at any depth.
_WRAPPERS = {"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
_COUNTERS = ("total_ops", "total_params", "n_averaged")  # thop's, and AveragedModel's
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_USUAL = r"state_dict|model(_state(_dict)?)?|net(work)?|student|weights|params"
_AVERAGED = r"(?<![a-z])(ema|swa|avg|averaged?|shadow)(?![a-z])|ema(?=model|net)"
_UNAVERAGED = r"online|(non?|without)_?ema"
_HOW_TO_CHOOSE = "; for the EMA weights, give --ema (--teacher-ema for a teacher) or ema=True"
_TRAINING_STATE = re.compile(r"optim|sched|scaler|loss|criterion|metric|callback|rng", re.I)


@dataclass(frozen=True)
class Weights:
    tensors: dict[str, Tensor]
    header: str | None  # the stored configuration, if the network is one of ours


def _leaves(content: Any, name: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """Every tensor and header under its dotted name. A pickle's containers can form cycles."""
    if isinstance(content, Tensor) or (isinstance(content, str) and name.endswith(f"{HEADER}.")):
        yield name.removesuffix("."), content
    elif isinstance(content, dict | list | tuple) and id(content) not in seen:
        seen.add(id(content))
        for key, value in content.items() if isinstance(content, dict) else enumerate(content):
            yield from _leaves(value, f"{name}{key}." if key != "" else name, seen)
        yield from _leaves(getattr(content, "_metadata", None), name, seen)


def _unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def _likely_keys(content: Any, seen: set[int]) -> set[str]:
    """The names in the largest dict of tensors, less the usual prefixes."""
    if not isinstance(content, dict | list | tuple) or id(content) in seen:
        return set()
    seen.add(id(content))
    items = list(content.items() if isinstance(content, dict) else enumerate(content))
    prefixes = re.compile(rf"^(({_USUAL}|\w*({_AVERAGED}|{_UNAVERAGED})\w*)\.)+", re.I)
    own = {
        prefixes.sub("", _unwrapped(key))
        for key, value in items
        if isinstance(key, str) and isinstance(value, Tensor) and not key.endswith(_COUNTERS)
    }
    inner = (value for key, value in items if not _TRAINING_STATE.search(str(key)))
    return max([own, *(_likely_keys(value, seen) for value in inner)], key=len)


def _fullest_prefixes(names: Collection[str], keys: Collection[str]) -> list[str]:
    """Where the most of `keys` are found. An average often has no batch norm statistics."""
    learnt = {key for key in keys if not key.endswith(_STATISTICS)}
    counts = Counter(
        name[:start]
        for name in names
        for start in (0, *(dot.end() for dot in re.finditer(r"\.", name)))
        if name[start:] in learnt
    )
    most = max(counts.values(), default=0)
    return [prefix for prefix, count in counts.items() if count == most]


def _is_average(prefix: str, sets: dict[str, dict[str, Any]]) -> bool:
    if "n_averaged" in sets[prefix]:
        return True
    if "current_model_state" in "".join(sets):  # Lightning puts the average in state_dict
        return "current_model_state" not in prefix
    return bool(re.search(_AVERAGED, prefix, re.I)) and not re.search(_UNAVERAGED, prefix, re.I)


def _under(prefix: str, leaves: dict[str, Any], prefixes: list[str]) -> dict[str, Any]:
    inner = tuple(other for other in prefixes if len(other) > len(prefix))
    return {
        name.removeprefix(prefix): value
        for name, value in leaves.items()
        if name.startswith(prefix) and not name.startswith(inner)
    }


def _alike(first: dict[str, Any], second: dict[str, Any]) -> bool:
    shared = (first.keys() & second.keys()) - {HEADER}
    return all(torch.equal(first[key], second[key]) for key in shared)


def _label(prefix: str) -> str:
    return repr(prefix.removesuffix(".")) if prefix else "the top level"


def _choose(path: Path, sets: dict[str, dict[str, Any]], ema: bool | None) -> dict[str, Any]:
    averages = [prefix for prefix in sets if _is_average(prefix, sets)]
    raw = [prefix for prefix in sets if prefix not in averages]
    averaged = not raw if ema is None else ema
    kind, offered = ("EMA", averages) if averaged else ("raw", raw)
    if not offered:
        raise CheckpointError(
            f"{path} holds no {kind} weights, only those under {_label(next(iter(sets)))}; "
            "leave out the choice of EMA"
        )
    usual = [prefix for prefix in offered if re.fullmatch(rf"(({_USUAL})\.)*", prefix, re.I)]
    chosen, *rivals = usual or offered
    if not all(_alike(sets[chosen], sets[rival]) for rival in rivals):
        raise CheckpointError(
            f"{path} holds several networks, under {' and '.join(map(_label, [chosen, *rivals]))}; "
            "save the one that you want in a file of its own"
        )
    if len(sets) > 1:
        others = " or ".join(_label(prefix) for prefix in sets if prefix != chosen)
        hint = _HOW_TO_CHOOSE if averages and not averaged else ""
        log.warning(
            "%s: using the %s weights under %s, not those under %s%s",
            *(path, kind, _label(chosen), others, hint),
        )
    if not averaged or not raw:
        return sets[chosen]
    # An average of the parameters alone runs with the raw network's statistics.
    borrowed = {k: v for k, v in sets[raw[0]].items() if k.endswith((*_STATISTICS, HEADER))}
    return borrowed | sets[chosen]


def _is_litter(key: str, value: Any) -> bool:
    """Whether an entry that the network does not ask for cannot be part of a larger one."""
    if not isinstance(value, Tensor) or key.endswith(_COUNTERS):
        return True
    return bool(_TRAINING_STATE.search(key.partition(".")[0])) or not ("." in key or value.ndim)


def read_weights(path: Path, *, ema: bool | None, keys: Collection[str] | None) -> Weights | None:
    """As `read_state_dict`, with the header. None if the file has tensors but none of `keys`."""
    content = read_content(path)
    try:
        leaves = dict(_leaves(content, "", set()))
        keys = _likely_keys(content, set()) if keys is None else keys
    except RecursionError as error:
        raise CheckpointError(f"{path} {NOT_PLAIN}") from error
    if not any(isinstance(value, Tensor) for value in leaves.values()):
        raise CheckpointError(f"{path} {NOT_PLAIN}")
    own = {_unwrapped(key): key for key in keys}
    if len(own) == len(keys):
        leaves = {_unwrapped(name): value for name, value in leaves.items()}
    else:  # the network itself has a part called `module`
        own = {key: key for key in keys}
    if not (prefixes := _fullest_prefixes(leaves, own)):
        return None
    found = _choose(path, {prefix: _under(prefix, leaves, prefixes) for prefix in prefixes}, ema)
    tensors = {own.get(k, k): v for k, v in found.items() if k in own or not _is_litter(k, v)}
    return Weights(tensors, header if isinstance(header := found.get(HEADER), str) else None)


def read_state_dict(
    path: Path, *, ema: bool | None = None, keys: Collection[str] | None = None
) -> dict[str, Tensor]:
    """The state dict in a safetensors or `torch.save` file, under any nesting and prefixes.

    Args:
        ema: True takes the EMA weights and False the raw ones. None takes the raw ones if the
            file has them.
        keys: the network's own keys, which say where its weights are. Missing and surplus
            tensors are not an error here: `load_state_dict` reports them.
    """
    if (weights := read_weights(path, ema=ema, keys=keys)) is None:
        raise CheckpointError(
            f"{path} holds none of this network's tensors; "
            "save them with torch.save(model.state_dict(), path)"
        )
    return weights.tensors
