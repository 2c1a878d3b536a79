"""`export-engine`: from a checkpoint, or from another bundle, to bundles that have been checked."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path

import torch

from mfnet.bundle import (
    MAX_BATCH,
    REFERENCE,
    Bundle,
    Manifest,
    Precision,
    check_replaceable,
    staging,
)
from mfnet.engines import targets
from mfnet.errors import InputError
from mfnet.export.judge import Judge
from mfnet.export.pictures import Pictures
from mfnet.export.rewrites import rewrite
from mfnet.export.search import Search
from mfnet.export.tracing import trace
from mfnet.export.triton import check_servable
from mfnet.export.workshop import Workshop
from mfnet.files import sha256
from mfnet.models.checkpoint import BUILT_IN, load_model
from mfnet.models.config import check_input_size
from mfnet.models.eager import best_device
from mfnet.parity.budget import Budget
from mfnet.parity.load_check import check_engine
from mfnet.progress import log

DEFAULT_BATCH = 8


@dataclass(frozen=True)
class ExportOptions:
    precision: Precision | None = None  # FP16, or the bundle's own
    slim: bool = False
    calibration: Path | None = None
    validation: Path | None = None
    target: str = "auto"
    gpu: str | None = None
    size: int | None = None  # the checkpoint's own
    max_batch: int | None = None
    output: Path | None = None
    triton: Path | None = None
    limits: dict[str, float] = field(default_factory=dict)  # changes to the default Budget

    def __post_init__(self) -> None:
        if self.size is not None:
            check_input_size(self.size)
        if self.max_batch is not None and not 1 <= self.max_batch <= MAX_BATCH:
            raise InputError(f"--max-batch is {self.max_batch}; accepted: 1 to {MAX_BATCH}")


def _targets(options: ExportOptions, precision: Precision) -> list[str]:
    names = [options.target]
    if options.target == "auto":
        choice = targets.automatic(precision, options.gpu)
        names = choice.candidates[:1] + ([choice.extra] if choice.extra else [])
        log.info("target: %s%s", names[0], ", and tensorrt-rtx for an RTX 3090" * (len(names) > 1))
    for name in names:
        targets.declared(name).check_buildable(precision, options.gpu)
        if not targets.declared(name).runs_here(options.gpu):
            targets.backend("onnxruntime")  # it stands in for the parity check
    if options.triton:
        check_servable(options.triton)
    return names


def export_checkpoint(checkpoint: Path | None, options: ExportOptions) -> list[Bundle]:
    """None is the built-in model. There are two bundles only for `auto` with no GPU."""
    precision = options.precision or "fp16"
    if (precision == "int8" or options.slim) and not options.calibration:
        flag = "--slim" if options.slim else "--int8"
        raise InputError(f"{flag} needs --calibration DIR, a folder of images like those to come")
    budget = Budget.default(precision, slimmed=options.slim, **options.limits)
    names = _targets(options, precision)
    model = load_model(checkpoint)
    config, size = model.config, (options.size or model.config.size,) * 2
    log.info(
        "model: %s on %s, from %s",
        config.name,
        config.backbone,
        checkpoint or "the built-in weights",
    )
    folders = [Path("bundles", f"{config.name}-{precision}-{name}") for name in names]
    if (first := options.output) is not None:
        folders = [first, *(Path(f"{first.resolve()}-{name}") for name in names[1:])]
    for folder in folders:
        check_replaceable(folder)
    pictures = Pictures.gather(options.calibration, options.validation, size)
    graph = rewrite(trace(model, size))
    judge = Judge(model.to(best_device()), pictures.cases, size)
    del model
    origin = {
        "path": str(checkpoint.resolve()) if checkpoint else None,
        "sha256": sha256(checkpoint or BUILT_IN),
    }

    bundles = []
    for name, folder in zip(names, folders, strict=True):
        batch = options.max_batch or DEFAULT_BATCH
        manifest = Manifest(config.name, config.backbone, origin, size, batch, precision, name, 0)
        manifest.calibration = str(options.calibration.resolve()) if options.calibration else None
        with staging(folder) as draft, torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.manual_seed(0)
            workshop = Workshop(Bundle(draft, manifest), options.gpu)
            Search(workshop, pictures, judge, budget, slim=options.slim).run(graph)
            workshop.bundle.seal()
        bundles.append(Bundle(folder, manifest))
    return bundles


def rebuild_bundle(folder: Path, options: ExportOptions) -> Bundle:
    """Build a bundle's ONNX again, for this machine or another target. It needs no checkpoint,
    so the result is checked against the stored answers, and keeps the original's verdict."""
    source = Bundle.open(folder)
    old = source.manifest
    fixed = options.slim, options.calibration, options.validation, options.limits
    if (
        any(fixed)
        or options.precision not in (None, old.precision)
        or options.size not in (None, old.size[0])
    ):
        raise InputError(
            f"{folder} is {old.precision} at size {old.size}, and a rebuild takes only --target, "
            "--gpu, --max-batch and -o; export the checkpoint to change the rest"
        )
    if options.target == "auto" and not options.gpu:
        options = dataclasses.replace(options, target=old.target)
    target = _targets(options, old.precision)[0]
    if targets.declared(target).source not in old.files:
        raise InputError(f"the {target} target cannot be built from ONNX; export the checkpoint")
    if old.quantisation and old.quantisation["rules"] != targets.declared(target).conventions:
        raise InputError(
            f"INT8 made for {old.target} does not suit {target}; export the checkpoint"
        )
    beside = folder if target == old.target else Path(f"{folder.resolve()}-{target}")
    output = options.output or beside
    manifest = dataclasses.replace(old, target=target, max_batch=options.max_batch or old.max_batch)
    with staging(output) as draft:
        workshop = Workshop(Bundle(draft, manifest), options.gpu)
        workshop.build_from(source)
        with workshop.open() as segmenter:
            check_engine(source, segmenter.pipeline, segmenter.predict)
            rebuilt = {"rebuild_executor": segmenter.description}
        (draft / REFERENCE).write_bytes(source.file(REFERENCE).read_bytes())
        manifest.parity = old.parity | rebuilt | {"engine_was_run": workshop.runs_here}
        workshop.bundle.seal()
    return Bundle(output, manifest)
