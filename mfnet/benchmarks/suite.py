"""`mfnet benchmark`: bundles beside their eager models and the peers, in one run."""

import copy
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from mfnet.benchmarks.accuracy import Dataset, judge
from mfnet.benchmarks.contenders import Contender, time_all
from mfnet.benchmarks.eager import Family, families_of
from mfnet.benchmarks.footprint import footprint
from mfnet.benchmarks.machine import machine
from mfnet.benchmarks.peers import Peers, check_names
from mfnet.bundle import Bundle
from mfnet.engines import cuda, targets
from mfnet.engines.base import Placement
from mfnet.errors import BackendUnavailableError, EngineError
from mfnet.export.data import INT8_SAMPLES, distinct_images, fitting_samples
from mfnet.export.graph.capture import capture
from mfnet.export.passes.rewrites import rewrite
from mfnet.export.statistics import layer_outputs
from mfnet.media.images import resize_like_authors
from mfnet.media.scenes import camouflage_clip
from mfnet.metrics.scores import PROTOCOL
from mfnet.models.eager import true_fp32
from mfnet.models.predictor import Predictor
from mfnet.parity.budget import Budget
from mfnet.parity.divergence import first_divergence
from mfnet.parity.reference import (
    EagerReference,
)
from mfnet.progress import log
from mfnet.runtime.segmenter import Segmenter, pipeline_for

REPORT_FORMAT = 1
FRAME_SHAPE = (1080, 1920)


@dataclass(frozen=True)
class Plan:
    bundles: Sequence[Path]
    datasets: Sequence[Path] = ()
    peers: list[str] | None = field(default_factory=list)  # None: all of them
    calibration: Path | None = None
    models: Sequence[str] = ()  # and `weights`: where eager models are, if not as recorded
    weights: Sequence[Path] = ()
    seconds: float = 2
    placement: Placement = field(default_factory=Placement)
    find_layer: bool = False


@dataclass(frozen=True)
class Results:
    report: dict[str, Any]  # what --json writes
    datasets: list[Dataset]


def _open(bundle: Bundle, placement: Placement, stack: ExitStack) -> Contender:
    segmenter = Segmenter(bundle.folder, device=placement.device, threads=placement.threads)
    stack.enter_context(segmenter)
    manifest, budget = bundle.manifest, Budget.of(bundle.manifest.parity["budget"])
    facts = {"precision": manifest.precision, "gmacs": manifest.gmacs}
    return Contender(str(bundle.folder), "bundle", segmenter, manifest, budget, facts)


def _peers(
    plan: Plan, family: Family, gpu: bool, stack: ExitStack, skipped: dict[str, str]
) -> list[Contender]:
    model, bundles = family.model, family.bundles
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
        log.info("preparing %s", shown := name + family.suffix)
        try:
            with targets.as_engine_error(f"prepare {name}"):
                pipeline = pipeline_for(make(), size, batch, precision)
            segmenter = stack.enter_context(Segmenter.over(pipeline))
            segmenter.predict(next(camouflage_clip(0, 1))[0])
        except (BackendUnavailableError, EngineError) as error:
            if name in ("eager", *(plan.peers or ())):
                raise
            skipped[shown] = str(error)
            continue
        facts = {"precision": precision, "build_seconds": time.perf_counter() - start}
        found.append(
            Contender(
                shown,
                "eager" if name == "eager" else "peer",
                segmenter,
                widest,
                Budget.default(precision),
                facts,
                pytorch=name in ("eager", "torch-compile"),
            )
        )
    return found


def _footprint(kind: str, bundle: Bundle, family: Family, plan: Plan, gpu: bool) -> dict[str, Any]:
    placement = plan.placement
    before = cuda.used_bytes(placement.device) if gpu else 0
    model = family.source, str(family.weights) if family.weights else None
    found = footprint(kind, str(bundle.folder), placement.device, placement.threads, *model)
    used = found.pop("device_used_bytes")
    return found | {"peak_device_mb": None if used is None else (used - before) / 2**20}


def _divergence(bundle: Bundle, model: Predictor, datasets: list[Dataset]) -> str:
    cases = (w for dataset in datasets for w in dataset.worst if w.contender == str(bundle.folder))
    image = resize_like_authors(max(cases, key=lambda w: w.drift).sample.read()[0], model.size)
    return first_divergence(bundle, image, layer_outputs(rewrite(capture(model)), image))


def _assess(
    family: Family, contenders: list[Contender], datasets: list[Dataset], plan: Plan, gpu: bool
) -> None:
    """All but speed. `contenders` are the family's bundles, then its eager model and its peers."""
    model, eager = family.model, contenders[len(family.bundles)]
    for c in contenders:
        c.facts.update(eager=eager.name, size=c.manifest.size, engine=c.segmenter.description)
    reference = copy.deepcopy(model).to(f"cuda:{plan.placement.device or 0}") if gpu else model
    for dataset in datasets:
        with true_fp32():
            masks = EagerReference(reference.mask, dataset.samples)
        judge(dataset, masks, contenders)
    kind = "eager-gpu" if gpu else "eager"
    eager.facts.update(_footprint(kind, family.bundles[0], family, plan, gpu))
    for bundle, c in zip(family.bundles, contenders, strict=False):
        c.facts.update(_footprint("bundle", bundle, family, plan, gpu))
        if plan.find_layer:
            c.facts["divergence"] = _divergence(bundle, model, datasets)


def run(plan: Plan) -> Results:
    bundles = [Bundle.open(path) for path in dict.fromkeys(plan.bundles)]
    datasets = [Dataset.at(path) for path in dict.fromkeys(plan.datasets)]
    families, placement = families_of(bundles, plan.models, plan.weights), plan.placement
    if placement.threads:
        torch.set_num_threads(placement.threads)
    sizes = {bundle.manifest.size for bundle in bundles}
    report: dict[str, Any] = {
        "format": REPORT_FORMAT,
        "machine": machine(placement),
        "size": sizes.pop() if len(sizes) == 1 else None,
        "protocol": PROTOCOL,
        # How many images were a few pixels off their masks.
        "resized": {d.name: sum(file.is_resized() for file in d.files) for d in datasets},
        "skipped": {},
    }
    datasets = datasets or [Dataset.generated()]
    with ExitStack() as stack:
        groups = [[_open(bundle, placement, stack) for bundle in f.bundles] for f in families]
        gpu = any(c.segmenter.pipeline.upload_stream is not None for g in groups for c in g)
        for family, group in zip(families, groups, strict=True):
            group += _peers(plan, family, gpu, stack, report["skipped"])
        contenders = [c for group in groups for c in group]
        time_all(contenders, FRAME_SHAPE, plan.seconds)
        for family, group in zip(families, groups, strict=True):
            _assess(family, group, datasets, plan, gpu)
    report["contenders"] = [{"name": c.name, "kind": c.kind} | c.facts for c in contenders]
    return Results(report, datasets)


def misses(report: dict[str, Any]) -> list[str]:
    return [
        f"{row['name']} misses its budget on {dataset}: {', '.join(record['misses'])}"
        for row in report["contenders"]
        if row["kind"] == "bundle"
        for dataset, record in row["parity"].items()
        if record["misses"]
    ]
