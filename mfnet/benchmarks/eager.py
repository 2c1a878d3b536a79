"""Finding the eager model that a bundle was made from."""

import shlex
from pathlib import Path

from mfnet.bundle import Bundle
from mfnet.errors import CheckpointError
from mfnet.models.predictor import Predictor
from mfnet.models.sources import ModelOptions, open_model
from mfnet.models.user_code import is_factory


def _recorded_source(bundle: Bundle) -> str | None:
    """Only a file of weights. A factory or a program is code, which a bundle may not start."""
    kind, path = bundle.manifest.checkpoint["kind"], bundle.manifest.checkpoint["path"]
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
