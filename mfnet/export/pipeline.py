"""An export from start to end: capture, rewrite, search, check, write."""

from functools import partial
from pathlib import Path

import torch

from mfnet.bundle import Bundle, Manifest, Precision, check_replaceable, staging
from mfnet.engines import targets
from mfnet.errors import BackendUnavailableError, EngineError, InputError, ParityError
from mfnet.export.builder import BundleBuilder
from mfnet.export.candidates import Candidate, Candidates
from mfnet.export.check import ParityCheck, References
from mfnet.export.data import (
    BIAS_SAMPLES,
    SLIMMING_SAMPLES,
    DataSplit,
    fitting_samples,
    training_sample,
)
from mfnet.export.graph.capture import capture
from mfnet.export.options import ExportOptions
from mfnet.export.passes.rewrites import rewrite
from mfnet.export.rebuild import check_target, rebuild_bundle
from mfnet.export.search import Attempt, BackOff, nothing_written, search
from mfnet.export.slim.rates import measured_costs
from mfnet.export.slim.recovery import Recovery
from mfnet.export.slim.slimmer import Slimmer
from mfnet.models.sources import Model, ModelSource, open_model
from mfnet.parity.budget import Budget
from mfnet.progress import log

DEFAULT_BATCH = 8


def _note_speed(builder: BundleBuilder, chosen: Candidate, changes: dict[str, object]) -> None:
    changes["ranked_by"] = "measured time" if builder.runs_here else "arithmetic and traffic"
    if not builder.runs_here:
        return
    changes["milliseconds"] = own = 1000 * builder.seconds()
    if chosen.quantisation:
        with builder.scratch("fp16") as other:
            other.build(chosen.unquantised)
            changes["fp16_milliseconds"] = half = 1000 * other.seconds()
        if half < own:
            log.warning(
                "INT8 is slower than FP16 on this machine (%.1f ms against %.1f); "
                "export with --fp16 instead",
                own,
                half,
            )


class _Export:
    """The work that every target shares is done once, here; `write` does the rest for one."""

    def __init__(self, model: Model, options: ExportOptions, budget: Budget) -> None:
        self._model, self._options, self._budget = model, options, budget
        self._precision = options.precision or "fp16"
        self._int8, size = self._precision == "int8", model.predictor.size
        self._split = DataSplit.of(
            options.calibration, options.validation, size, int8=self._int8, slim=options.slim
        )
        self._graph = rewrite(capture(model.predictor))
        self._references = References.of(model.predictor, self._split)

    def _manifest(self, target: str) -> Manifest:
        model, options, any_batch = self._model, self._options, self._graph.any_batch
        return Manifest(
            model=model.name,
            backbone=model.backbone,
            checkpoint=model.origin,
            size=self._graph.size,
            max_batch=(options.max_batch or DEFAULT_BATCH) if any_batch else 1,
            precision=self._precision,
            target=target,
            gmacs=0,
            any_batch=any_batch,
            interface=model.interface,
            calibration=str(options.calibration.resolve()) if options.calibration else None,
        )

    def _slimmer(self, builder: BundleBuilder) -> Slimmer:
        tuning, size = self._references.tuning, self._graph.size
        if not (tuning and tuning.finds_objects()):
            raise InputError(
                "the model finds next to nothing in the calibration images, so slimming cannot be "
                "checked on them; give images with objects of the kind it was trained on"
            )
        samples = fitting_samples(self._split.calibration, size, SLIMMING_SAMPLES)
        unfitted = fitting_samples(self._split.bias_correction, size, BIAS_SAMPLES)
        costs = measured_costs(builder, samples) if builder.runs_here else builder.config.costs
        sample, minutes = (
            partial(training_sample, self._split.calibration, size),
            self._options.recover,
        )
        recovery = Recovery(self._graph, sample, minutes) if minutes else None
        return Slimmer(self._graph, samples, unfitted, tuning, costs, recovery)

    def _build(self, builder: BundleBuilder) -> None:
        slimmer = self._slimmer(builder) if self._options.slim else None
        images, tuning = self._split.calibration, self._references.tuning
        candidates = Candidates(self._graph, builder.config, self._precision, images, slimmer)
        check = ParityCheck(builder, self._references, self._budget)
        if tuning is None:  # there is nothing to choose
            only = candidates.make(Attempt())
            if (verdict := check.validate(only)).misses:
                raise nothing_written(only.label, verdict)
            return
        back_off = BackOff.within(
            self._budget, tuning.mean_probability, int8=self._int8, slim=bool(slimmer)
        )
        chosen = search(back_off, candidates.make, check.tune, check.validate)
        if chosen.slimming is not None:
            _note_speed(builder, chosen, chosen.slimming)
        elif slimmer:
            log.warning("this model tolerates no slimming within the budget")

    def write(self, target: str, folder: Path) -> Bundle:
        manifest = self._manifest(target)
        with staging(folder) as draft, torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.manual_seed(0)
            builder = BundleBuilder(Bundle(draft, manifest), self._options.gpu)
            try:
                self._build(builder)
            except ParityError:
                safer = builder.config.in_fp32
                if not safer or self._precision == "fp32" or self._options.slim:
                    raise
                log.warning("that missed the budget; trying FP32 arithmetic and an exact resize")
                manifest.engine, manifest.exact_resize = manifest.engine | safer, True
                self._build(builder)
            builder.bundle.seal()
        return Bundle(folder, manifest)


def _choose_targets(options: ExportOptions, precision: Precision) -> targets.Choice:
    if options.target == "auto":
        choice = targets.automatic(precision, options.gpu)
    else:
        choice = targets.Choice([options.target])
    if len(choice.candidates) == 1:
        check_target(choice.candidates[0], precision, options.gpu)
    return choice


@torch.inference_mode(False)  # sensitivities need gradients, whatever the caller has set
def export_bundles(source: ModelSource, options: ExportOptions) -> list[Bundle]:
    """The bundle asked for; and for `auto` with no GPU, a second one for an RTX 3090."""
    if isinstance(source, str | Path) and Path(source).is_dir():
        return [rebuild_bundle(Path(source), options)]
    precision = options.precision or "fp16"
    if (precision == "int8" or options.slim) and not options.calibration:
        flag = "--slim" if options.slim else "--int8"
        raise InputError(f"{flag} needs --calibration DIR, a folder of images like those to come")
    budget = Budget.default(precision, slimmed=options.slim, **options.limits)
    choice = _choose_targets(options, precision)
    model = open_model(source, options.model)
    log.info("model: %s", model.description)

    def folder_for(target: str) -> Path:
        if options.folder is None:
            return Path("bundles", f"{model.name}-{precision}-{target}")
        extra = target == choice.extra
        return Path(f"{options.folder.resolve()}-{target}") if extra else options.folder

    for target in filter(None, (choice.candidates[0], choice.extra)):
        check_replaceable(folder_for(target))
    export = _Export(model, options, budget)

    def write(target: str, *, optional: bool) -> Bundle | None:
        log.info("target: %s", target)
        try:
            check_target(target, precision, options.gpu)
            return export.write(target, folder_for(target))
        except (BackendUnavailableError, EngineError) as error:
            if not optional:
                raise
            log.warning("going on without %s: %s", target, error)
            return None

    last = choice.candidates[-1]
    tries = (write(target, optional=target != last) for target in choice.candidates)
    first = next(filter(None, tries))
    extra = write(choice.extra, optional=True) if choice.extra else None
    return [first, extra] if extra else [first]
