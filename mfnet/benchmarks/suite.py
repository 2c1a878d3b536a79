"""`mfnet benchmark`: bundles beside the eager model and the peers, in one run."""

import copy
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from mfnet.benchmarks import timing
from mfnet.benchmarks.eager import eager_model
from mfnet.benchmarks.footprint import footprint
from mfnet.benchmarks.machine import machine
from mfnet.benchmarks.peers import Peers, check_names
from mfnet.bundle import Bundle, Manifest
from mfnet.engines import cuda, targets
from mfnet.engines.base import Placement
from mfnet.errors import BackendUnavailableError, EngineError, InputError
from mfnet.export.data import INT8_SAMPLES, distinct_images, fitting_samples
from mfnet.export.graph.capture import capture
from mfnet.export.passes.rewrites import rewrite
from mfnet.export.statistics import layer_outputs
from mfnet.media.folders import find_samples
from mfnet.media.images import Pixels, resize_like_authors
from mfnet.media.scenes import camouflage_clip
from mfnet.metrics.scores import PROTOCOL
from mfnet.models.eager import true_fp32
from mfnet.models.predictor import Predictor
from mfnet.parity.budget import Budget
from mfnet.parity.divergence import first_divergence
from mfnet.parity.reference import (
    EagerReference,
    ValidationSample,
    generated_samples,
    samples_from_folder,
)
from mfnet.parity.verdict import Verdict
from mfnet.progress import log
from mfnet.runtime.segmenter import Segmenter, pipeline_for
from mfnet.timing import in_turns, latencies

REPORT_FORMAT = 1
FRAME_SHAPE = (1080, 1920)
_WORST = 4


@dataclass(frozen=True)
class Plan:
    bundles: Sequence[Path]
    datasets: Sequence[Path] = ()
    peers: list[str] | None = field(default_factory=list)  # None: all of them
    calibration: Path | None = None
    model: str | None = None  # and `weights`: where the eager model is, if not as recorded
    weights: Path | None = None
    seconds: float = 2
    placement: Placement = field(default_factory=Placement)
    find_layer: bool = False


@dataclass(frozen=True)
class _Contender:
    name: str
    kind: str  # bundle, eager or peer
    segmenter: Segmenter
    budget: Budget
    facts: dict[str, Any]


@dataclass(frozen=True)
class WorstCase:
    contender: str
    sample: ValidationSample
    drift: float
    eager: Pixels
    engine: Pixels


@dataclass
class Results:
    report: dict[str, Any]  # what --json writes
    verdicts: dict[str, dict[str, Verdict]] = field(default_factory=dict)  # by dataset, contender
    worst: dict[str, list[WorstCase]] = field(default_factory=dict)  # by dataset


def _eager_model(bundles: list[Bundle], plan: Plan) -> Predictor:
    def identity(m: Manifest) -> str:
        interface = {key: value for key, value in m.interface.items() if value}
        return repr((m.checkpoint["sha256"], m.checkpoint.get("ema"), m.size, interface))

    if len({identity(bundle.manifest) for bundle in bundles}) > 1:
        raise InputError("these bundles differ in model or size; benchmark them apart")
    return eager_model(bundles[0], plan.model, plan.weights)


def _peers(
    plan: Plan,
    model: Predictor,
    bundles: list[Bundle],
    gpu: bool,
    stack: ExitStack,
    skipped: dict[str, str],
) -> list[_Contender]:
    widest = max((bundle.manifest for bundle in bundles), key=lambda m: m.max_batch)
    size, batch = widest.size, widest.max_batch

    def samples() -> torch.Tensor:
        own = (Path(b.manifest.calibration) for b in bundles if b.manifest.calibration)
        if folder := plan.calibration or next(filter(Path.is_dir, own), None):
            return fitting_samples(distinct_images(folder), size, INT8_SAMPLES)
        log.warning(
            "no --calibration: INT8 peers calibrate on generated scenes, so judge their speed only"
        )
        return torch.stack(
            [torch.from_numpy(next(camouflage_clip(n, 1, size))[0]) for n in range(16)]
        )

    scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    catalogue = Peers(model, widest, plan.placement, scratch, samples).catalogue(gpu=gpu)
    check_names(plan.peers or [], list(catalogue))
    found = []
    for name in dict.fromkeys(["eager", *(catalogue if plan.peers is None else plan.peers)]):
        (precision, make), start = catalogue[name], time.perf_counter()
        log.info("preparing %s", name)
        try:
            with targets.as_engine_error(f"prepare {name}"):
                pipeline = pipeline_for(make(), size, batch, precision)
            segmenter = stack.enter_context(Segmenter.over(pipeline))
            segmenter.predict(next(camouflage_clip(0, 1))[0])
        except (BackendUnavailableError, EngineError) as error:
            if name in ("eager", *(plan.peers or ())):
                raise
            skipped[name] = str(error)
            continue
        facts = {"precision": precision, "build_seconds": time.perf_counter() - start}
        found.append(
            _Contender(
                name,
                "eager" if name == "eager" else "peer",
                segmenter,
                Budget.default(precision),
                facts,
            )
        )
    return found


def _batch_sizes(contender: _Contender, any_batch: bool) -> list[int]:
    if not any_batch:
        return [1]
    pipeline = contender.segmenter.pipeline
    if pipeline.upload_stream is not None:
        return sorted({min(2**n, pipeline.max_batch) for n in range(7)})
    # On a CPU, PyTorch gains nothing from a batch, and would compile again for each size.
    return (
        [1]
        if contender.name in ("eager", "torch-compile") and contender.kind != "bundle"
        else [1, 4]
    )


def _time(contenders: list[_Contender], manifest: Manifest, seconds: float) -> None:
    size = manifest.size
    frames = [rgb for rgb, _ in camouflage_clip(7, 4, FRAME_SHAPE)]
    trials = {
        (c.name, key): trial
        for c in contenders
        for key, trial in timing.trials_of(
            c.segmenter, frames, size, _batch_sizes(c, manifest.any_batch)
        ).items()
    }
    # Like trials are neighbours, so that the machine has least time to change between them.
    trials = dict(sorted(trials.items(), key=lambda item: str(item[0][1])))
    log.info("timing, in turns")
    samples = in_turns(trials, seconds)
    for c in contenders:
        c.facts.update(
            timing.figures({key: x for (name, key), x in samples.items() if name == c.name})
        )
        c.segmenter.pipeline.counters.reset()
        latencies(lambda c=c: c.segmenter.predict(frames[0]), seconds / 4)  # type: ignore[misc]
        stats = c.segmenter.stats
        c.facts["stage_ms"] = {k: 1000 * v / stats.frames for k, v in stats.stage_seconds.items()}


def _check_parity(
    results: Results, name: str, reference: EagerReference, contenders: list[_Contender]
) -> None:
    results.verdicts[name], results.worst[name] = {}, []
    for c in (c for c in contenders if c.kind != "eager"):
        log.info("parity of %s on %s", c.name, name)
        verdict = results.verdicts[name][c.name] = reference.verdict(c.segmenter, c.budget)
        drifts = verdict.changes()["drift"]
        order = drifts.argsort()[::-1][:_WORST].tolist()
        worst = [{"image": reference.samples[i].name, "drift": drifts[i]} for i in order]
        c.facts.setdefault("parity", {})[name] = verdict.record() | {"worst": worst}
        for i in order if c.kind == "bundle" else ():
            mask = c.segmenter.predict(reference.samples[i].read()[0])
            results.worst[name].append(
                WorstCase(c.name, reference.samples[i], drifts[i], reference.mask(i), mask)
            )


def _footprint(kind: str, bundle: Bundle, plan: Plan, gpu: bool) -> dict[str, Any]:
    placement = plan.placement
    before = cuda.used_bytes(placement.device) if gpu else 0
    model = plan.model, str(plan.weights) if plan.weights else None
    found = footprint(kind, str(bundle.folder), placement.device, placement.threads, *model)
    used = found.pop("device_used_bytes")
    return found | {"peak_device_mb": None if used is None else (used - before) / 2**20}


def _divergence(bundle: Bundle, model: Predictor, worst: WorstCase) -> str:
    image = resize_like_authors(worst.sample.read()[0], model.size)
    return first_divergence(bundle, image, layer_outputs(rewrite(capture(model)), image))


def run(plan: Plan) -> Results:
    bundles = [Bundle.open(path) for path in dict.fromkeys(plan.bundles)]
    datasets = {str(folder): samples_from_folder(folder) for folder in plan.datasets}
    model, size, placement = _eager_model(bundles, plan), bundles[0].manifest.size, plan.placement
    if placement.threads:
        torch.set_num_threads(placement.threads)
    report: dict[str, Any] = {
        "format": REPORT_FORMAT,
        "machine": machine(placement),
        "size": size,
        "protocol": PROTOCOL,
        "resized": {  # how many images were a few pixels off their masks
            str(folder): sum(sample.is_resized() for sample in find_samples(folder))
            for folder in plan.datasets
        },
        "skipped": {},
    }
    results = Results(report)
    with ExitStack() as stack:
        contenders = []
        for bundle in bundles:
            segmenter = Segmenter(bundle.folder, device=placement.device, threads=placement.threads)
            manifest = bundle.manifest
            facts = {"precision": manifest.precision, "gmacs": manifest.gmacs}
            budget = Budget.of(manifest.parity["budget"])
            contenders.append(
                _Contender(
                    str(bundle.folder), "bundle", stack.enter_context(segmenter), budget, facts
                )
            )
        gpu = any(c.segmenter.pipeline.upload_stream is not None for c in contenders)
        contenders += _peers(plan, model, bundles, gpu, stack, report["skipped"])
        _time(contenders, bundles[0].manifest, plan.seconds)
        reference = copy.deepcopy(model).to(f"cuda:{placement.device or 0}") if gpu else model
        for name, samples in (datasets or {"generated scenes": generated_samples()}).items():
            with true_fp32():
                masks = EagerReference(reference.mask, samples)
            _check_parity(results, name, masks, contenders)
        for c in contenders:
            c.facts["engine"] = c.segmenter.description
        eager = next(c for c in contenders if c.kind == "eager")
        eager.facts.update(_footprint("eager-gpu" if gpu else "eager", bundles[0], plan, gpu))
        for bundle, c in zip(bundles, contenders, strict=False):
            c.facts.update(_footprint("bundle", bundle, plan, gpu))
    for bundle, c in zip(bundles, contenders, strict=False) if plan.find_layer else ():
        worst = [w for found in results.worst.values() for w in found if w.contender == c.name]
        c.facts["divergence"] = _divergence(bundle, model, max(worst, key=lambda w: w.drift))
    report["contenders"] = [{"name": c.name, "kind": c.kind} | c.facts for c in contenders]
    return results


def misses(report: dict[str, Any]) -> list[str]:
    return [
        f"{row['name']} misses its budget on {dataset}: {', '.join(record['misses'])}"
        for row in report["contenders"]
        if row["kind"] == "bundle"
        for dataset, record in row["parity"].items()
        if record["misses"]
    ]
