"""Finding the eager model that each bundle was made from."""

import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from mfnet.bundle import Bundle
from mfnet.errors import CheckpointError, InputError
from mfnet.models.checkpoint import built_in_name
from mfnet.models.predictor import Predictor
from mfnet.models.sources import ModelOptions, open_model
from mfnet.models.user_code import is_factory


def _recorded_source(bundle: Bundle) -> str | None:
    """Only a file of weights. A factory or a program is code, which a bundle may not start."""
    kind, path = bundle.manifest.checkpoint["kind"], bundle.manifest.checkpoint["path"]
    if kind == "built-in":
        return built_in_name(bundle.manifest.model)
    if kind == "module":
        raise CheckpointError(
            f"{bundle.folder} was exported from Python; name its network with "
            "--model package.module:factory --weights FILE, or --model FILE.pt2"
        )
    if kind in ("factory", "program"):
        raise CheckpointError(
            f"{bundle.folder} was made from code, which is run only if you name it: "
            f"add --model {shlex.quote(path)}"
        )
    if path and (Path(path).suffix.lower() == ".pt2" or not Path(path).is_file()):
        raise CheckpointError(
            f"{bundle.folder} was made from {path}, which is not there; name it with --checkpoint"
        )
    return path


def eager_model(bundle: Bundle, source: str | None, weights: Path | None) -> Predictor:
    """`source` and `weights` are the user's word on where it is now, if they gave it."""
    manifest, origin = bundle.manifest, bundle.manifest.checkpoint
    if not weights and origin.get("weights") and is_factory(source or ""):
        weights = Path(origin["weights"])
    options = ModelOptions(
        weights=weights, ema=origin.get("ema"), size=manifest.size, **manifest.interface
    )
    model = open_model(source or _recorded_source(bundle), options)
    if model.origin["sha256"] != origin["sha256"]:
        raise CheckpointError(
            f"{model.origin['path'] or 'the built-in model'} has not the weights that "
            f"{bundle.folder} was made from; name those with --checkpoint, or --model and --weights"
        )
    return model.predictor


@dataclass(frozen=True)
class Family:
    """The bundles of one model at one size."""

    bundles: list[Bundle]
    model: Predictor
    source: str | None  # and `weights`: what `eager_model` needs to find it again
    weights: Path | None
    suffix: str  # which tells its eager model and its peers from another family's


def _identity(bundle: Bundle) -> str:
    manifest, origin = bundle.manifest, bundle.manifest.checkpoint
    interface = {key: value for key, value in manifest.interface.items() if value}
    return repr((origin["sha256"], origin.get("ema"), manifest.size, interface))


def _places(
    bundle: Bundle, models: Sequence[str], weights: Sequence[Path], alone: bool
) -> Iterator[tuple[str | None, Path | None]]:
    """Where its model may be, likeliest first. With one family, what the user names is for it."""
    if alone:
        yield from product(models or (None,), weights or (None,))
        return
    own = [name for name in models if name == bundle.manifest.checkpoint["path"]]
    for source in dict.fromkeys([*own, None, *models]):
        yield from product([source], [None, *weights] if is_factory(source or "") else [None])


def _family(
    bundles: list[Bundle], models: Sequence[str], weights: Sequence[Path], alone: bool
) -> Family:
    errors, suffix = [], "" if alone else f" ({bundles[0].folder})"
    for place in _places(bundles[0], models, weights, alone):
        try:
            return Family(bundles, eager_model(bundles[0], *place), *place, suffix)
        except InputError as error:
            errors.append(error)
    raise errors[0]


def families_of(
    bundles: Sequence[Bundle], models: Sequence[str], weights: Sequence[Path]
) -> list[Family]:
    """`models` and `weights` may be in any order: a bundle knows its own by their checksum."""
    groups = defaultdict(list)
    for bundle in bundles:
        groups[_identity(bundle)].append(bundle)
    return [_family(group, models, weights, len(groups) == 1) for group in groups.values()]
