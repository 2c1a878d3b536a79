"""`mfnet benchmark`: bundles beside the eager model and the peers, in one run."""

import copy
import os
import platform
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from mfnet.benchmarks import timing
from mfnet.benchmarks.footprint import footprint
from mfnet.benchmarks.peers import Peers, check_names
from mfnet.bundle import Bundle
from mfnet.engines import cuda, targets
from mfnet.engines.base import Placement
from mfnet.errors import BackendUnavailableError, CheckpointError, EngineError, InputError
from mfnet.export.judge import Judge
from mfnet.export.pictures import Case, Pictures, cases_from_folder, generated_cases
from mfnet.files import sha256
from mfnet.media.images import Pixels, Size
from mfnet.media.scenes import camouflage_clip
from mfnet.models.blocks import Network
from mfnet.models.checkpoint import BUILT_IN, load_model
from mfnet.parity.budget import Budget
from mfnet.parity.verdict import Verdict
from mfnet.progress import log
from mfnet.runtime.segmenter import Segmenter, pipeline_for

REPORT_FORMAT = 1
FRAME_SHAPE = (1080, 1920)
_PACKAGES = (
    "mfnet-deploy",
    "torch",
    "openvino",
    "nncf",
    "onnxruntime",
    "onnxruntime-gpu",
    "tensorrt",
    "tensorrt-rtx",
)
_WORST = 4


@dataclass(frozen=True)
class Plan:
    bundles: Sequence[Path]
    datasets: Sequence[Path] = ()
    peers: list[str] | None = field(default_factory=list)  # None: all of them
    calibration: Path | None = None
    checkpoint: Path | None = None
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
    case: Case
    drift: float
    eager: Pixels
    engine: Pixels


@dataclass
class Results:
    report: dict[str, Any]  # what --json writes
    verdicts: dict[str, dict[str, Verdict]] = field(default_factory=dict)  # by dataset, contender
    worst: dict[str, list[WorstCase]] = field(default_factory=dict)  # by dataset


def machine(placement: Placement) -> dict[str, Any]:
    versions, processor = {"python": platform.python_version()}, platform.processor()
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    with suppress(OSError, IndexError):
        processor = (
            Path("/proc/cpuinfo").read_text().split("model name")[1].splitlines()[0].strip("\t :")
        )
    return {
        "cpu": processor,
        "threads": placement.threads or os.cpu_count(),
        "gpu": cuda.gpu_name(placement.device or 0) if cuda.gpu_count() else None,
        "system": platform.system(),
        "versions": versions,
    }


def _checkpoint(bundles: list[Bundle], given: Path | None) -> Path:
    first = bundles[0].manifest
    if len({(b.manifest.checkpoint["sha256"], b.manifest.size) for b in bundles}) > 1:
        raise InputError("these bundles differ in checkpoint or size; benchmark them apart")
    path = given or Path(first.checkpoint["path"] or BUILT_IN)
    if not path.is_file() or sha256(path) != first.checkpoint["sha256"]:
        raise CheckpointError(
            f"{path} is missing, or is not the checkpoint that {bundles[0].folder} was made from; "
            "name that one with --checkpoint"
        )
    return path


def _peers(
    plan: Plan,
    model: Network,
    bundles: list[Bundle],
    gpu: bool,
    stack: ExitStack,
    skipped: dict[str, str],
) -> list[_Contender]:
    size, batch = bundles[0].manifest.size, max(b.manifest.max_batch for b in bundles)

    def views() -> torch.Tensor:
        own = (Path(b.manifest.calibration) for b in bundles if b.manifest.calibration)
        if folder := plan.calibration or next(filter(Path.is_dir, own), None):
            return Pictures.gather(folder, None, size).views(128)
        log.warning(
            "no --calibration: INT8 peers calibrate on generated scenes, so judge their speed only"
        )
        return torch.stack(
            [torch.from_numpy(next(camouflage_clip(n, 1, size))[0]) for n in range(16)]
        )

    scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    catalogue = Peers(model, size, batch, plan.placement, scratch, views).catalogue(gpu=gpu)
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


def _batch_sizes(contender: _Contender) -> list[int]:
    pipeline = contender.segmenter.pipeline
    if pipeline.upload_stream is not None:
        return sorted({min(2**n, pipeline.max_batch) for n in range(7)})
    # On a CPU, PyTorch gains nothing from a batch, and would compile again for each size.
    return (
        [1]
        if contender.name in ("eager", "torch-compile") and contender.kind != "bundle"
        else [1, 4]
    )


def _time(contenders: list[_Contender], size: Size, seconds: float) -> None:
    frames = [rgb for rgb, _ in camouflage_clip(7, 4, FRAME_SHAPE)]
    trials = {
        (c.name, key): trial
        for c in contenders
        for key, trial in timing.trials_of(c.segmenter, frames, size, _batch_sizes(c)).items()
    }
    # Like trials are neighbours, so that the machine has least time to change between them.
    trials = dict(sorted(trials.items(), key=lambda item: str(item[0][1])))
    log.info("timing, in turns")
    samples = timing.in_turns(trials, seconds)
    for c in contenders:
        c.facts.update(
            timing.figures({key: x for (name, key), x in samples.items() if name == c.name})
        )
        c.segmenter.pipeline.counters.reset()
        timing.latencies(lambda c=c: c.segmenter.predict(frames[0]), seconds / 4)  # type: ignore[misc]
        stats = c.segmenter.stats
        c.facts["stage_ms"] = {k: 1000 * v / stats.frames for k, v in stats.stage_seconds.items()}


def _judge(results: Results, name: str, judge: Judge, contenders: list[_Contender]) -> None:
    results.verdicts[name], results.worst[name] = {}, []
    for c in (c for c in contenders if c.kind != "eager"):
        log.info("parity of %s on %s", c.name, name)
        verdict = results.verdicts[name][c.name] = judge.verdict(c.segmenter, c.budget)
        drifts = verdict.changes()["drift"]
        order = drifts.argsort()[::-1][:_WORST].tolist()
        worst = [{"image": judge.cases[i].name, "drift": drifts[i]} for i in order]
        c.facts.setdefault("parity", {})[name] = verdict.record() | {"worst": worst}
        for i in order if c.kind == "bundle" else ():
            mask = c.segmenter.predict(judge.cases[i].read()[0])
            results.worst[name].append(
                WorstCase(c.name, judge.cases[i], drifts[i], judge.reference(i), mask)
            )


def _footprint(
    kind: str, path: Path, size: Size, placement: Placement, gpu: bool
) -> dict[str, Any]:
    before = cuda.used_bytes(placement.device) if gpu else 0
    found = footprint(kind, str(path), size, placement.device, placement.threads)
    used = found.pop("device_used_bytes")
    return found | {"peak_device_mb": None if used is None else (used - before) / 2**20}


def run(plan: Plan) -> Results:
    bundles = [Bundle.open(path) for path in dict.fromkeys(plan.bundles)]
    datasets = {str(folder): cases_from_folder(folder) for folder in plan.datasets}
    checkpoint, size, placement = (
        _checkpoint(bundles, plan.checkpoint),
        bundles[0].manifest.size,
        plan.placement,
    )
    if placement.threads:
        torch.set_num_threads(placement.threads)
    report: dict[str, Any] = {
        "format": REPORT_FORMAT,
        "machine": machine(placement),
        "size": size,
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
        model = load_model(checkpoint)
        contenders += _peers(plan, model, bundles, gpu, stack, report["skipped"])
        _time(contenders, size, plan.seconds)
        reference = copy.deepcopy(model).to(f"cuda:{placement.device or 0}") if gpu else model
        for name, cases in (datasets or {"generated scenes": generated_cases()}).items():
            _judge(results, name, Judge(reference, cases, size), contenders)
        for c in contenders:
            c.facts["engine"] = c.segmenter.description
            if c.kind == "bundle":
                c.facts.update(_footprint("bundle", Path(c.name), size, placement, gpu))
            elif c.kind == "eager":
                c.facts.update(
                    _footprint("eager-gpu" if gpu else "eager", checkpoint, size, placement, gpu)
                )
    for bundle, c in zip(bundles, contenders, strict=False) if plan.find_layer else ():
        from mfnet.benchmarks.divergence import first_divergence

        worst = [w for found in results.worst.values() for w in found if w.contender == c.name]
        c.facts["divergence"] = first_divergence(
            bundle, model, max(worst, key=lambda w: w.drift).case.read()[0]
        )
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
