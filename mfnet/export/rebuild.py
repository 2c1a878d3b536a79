"""Building a bundle's ONNX again, for this machine or another target, with no model at hand."""

import dataclasses
import shutil
from pathlib import Path

from mfnet.bundle import REFERENCE, Bundle, Manifest, Precision, staging
from mfnet.engines import targets
from mfnet.errors import InputError
from mfnet.export.builder import BundleBuilder
from mfnet.export.options import ExportOptions
from mfnet.models.sources import ModelOptions
from mfnet.parity.load_check import check_engine


def check_target(target: str, precision: Precision, gpu: str | None) -> None:
    """Raise unless a bundle for it can be both built and checked here."""
    backend = targets.declared(target)
    backend.check_buildable(precision, gpu)
    if not backend.runs_here(gpu):
        targets.backend("onnxruntime")  # it stands in for the parity check


def _check_options(folder: Path, old: Manifest, options: ExportOptions) -> None:
    if (
        any((options.slim, options.calibration, options.validation, options.limits))
        or options.precision not in (None, old.precision)
        or options.model not in (ModelOptions(), ModelOptions(size=old.size))
    ):
        raise InputError(
            f"{folder} is {old.precision} at {old.size[1]}x{old.size[0]}, and a rebuild takes only "
            "--target, --gpu, --max-batch and -o; export the model to change the rest"
        )
    if not old.any_batch and options.max_batch not in (None, 1):
        raise InputError(f"the network in {folder} takes one image at a time; drop --max-batch")


def _target(old: Manifest, options: ExportOptions) -> str:
    target = options.target
    if target == "auto":
        for_card = options.gpu and targets.automatic(old.precision, options.gpu).candidates[0]
        target = for_card or old.target
    check_target(target, old.precision, options.gpu)
    backend = targets.declared(target)
    if backend.source not in old.files:
        raise InputError(f"the {target} target cannot be built from ONNX; export the model")
    if old.quantisation and old.quantisation["rules"] != backend.conventions:
        raise InputError(f"INT8 made for {old.target} does not suit {target}; export the model")
    return target


def rebuild_bundle(folder: Path, options: ExportOptions) -> Bundle:
    """The result is checked against the stored answers, and keeps the original's verdict."""
    source = Bundle.open(folder)
    old = source.manifest
    _check_options(folder, old, options)
    target = _target(old, options)
    beside = folder if target == old.target else Path(f"{folder.resolve()}-{target}")
    output = options.folder or beside
    manifest = dataclasses.replace(old, target=target, max_batch=options.max_batch or old.max_batch)
    with staging(output) as draft:
        builder = BundleBuilder(Bundle(draft, manifest), options.gpu)
        builder.build_from(source)
        with builder.open() as segmenter:
            check_engine(source, segmenter.pipeline, segmenter.predict)
        shutil.copyfile(source.file(REFERENCE), draft / REFERENCE)
        ran = {"rebuild_executor": segmenter.description, "engine_was_run": builder.runs_here}
        manifest.parity = old.parity | ran
        builder.bundle.seal()
    return Bundle(output, manifest)
