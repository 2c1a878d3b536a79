"""Everything that needs a GPU, in one run: `make gpu-check`."""

import logging
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image

from mfnet.benchmarks import suite, timing
from mfnet.benchmarks.machine import machine
from mfnet.benchmarks.redact import Redactor
from mfnet.benchmarks.soak import soak
from mfnet.bundle import Bundle, Precision
from mfnet.engines import cuda, nvidia, targets
from mfnet.engines.base import DeviceEngine, Placement
from mfnet.errors import BackendUnavailableError, InputError, MfnetError
from mfnet.export.options import ExportOptions
from mfnet.export.pipeline import export_bundles
from mfnet.media.scenes import camouflage_clip, camouflage_scene
from mfnet.progress import log
from mfnet.runtime.gpu import GpuPipeline
from mfnet.runtime.segmenter import Segmenter
from mfnet.timing import in_turns

Report = dict[str, Any]  # a step's has "problems" if it finished with a bad result


@dataclass(frozen=True)
class Inputs:
    checkpoint: Path | None = None  # the built-in model
    images: Path | None = None  # generated scenes
    calibration: Path | None = None  # other generated scenes, which suit only the built-in model


def _machine() -> Report:
    obstacles = {name: found.why_not_on_gpu() for name, found in targets.BACKENDS.items()}
    usable = [name for name, why in obstacles.items() if why is None]
    return machine(Placement()) | {
        "driver": str(nvidia.driver() or "none"),
        "usable": usable,
        "unusable": {name: why for name, why in obstacles.items() if why},
        "problems": [] if usable else [cuda.obstacle() or "no GPU backend is installed"],
    }


def _tests() -> Report:
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", "gpu", "tests/gpu"]
    done = subprocess.run(
        command, env=os.environ | {"MFNET_REQUIRE_GPU": "1"}, capture_output=True, text=True
    )
    if done.returncode:
        raise MfnetError(done.stdout + done.stderr)
    return {"summary": done.stdout.splitlines()[-1]}


def _export(checkpoint: Path | None, options: ExportOptions) -> Report:
    manifest = export_bundles(checkpoint, options)[0].manifest
    return {"engine": manifest.engine, "parity": manifest.parity}


def _benchmark(bundles: list[Path], images: Path | None, *, with_peers: bool) -> Report:
    datasets, peers = [images] if images else [], None if with_peers else list[str]()
    report = suite.run(suite.Plan(bundles, datasets, peers=peers, seconds=0.25)).report
    return report | {"problems": suite.misses(report)}


def _busy_share(folder: Path) -> Report:
    """The stream's rate over the engine's alone: the share of the time that the GPU computes."""
    bundle, report = Bundle.open(folder), Report()
    size, batch = bundle.manifest.size, bundle.manifest.max_batch
    frames = [rgb for rgb, _ in camouflage_clip(7, 4, suite.FRAME_SHAPE)]
    for name in ("pinned", "pageable"):
        engine = targets.load(bundle, Placement(0))
        assert isinstance(engine, DeviceEngine)
        pipeline = GpuPipeline(engine, size, batch, pinned=name == "pinned")
        with Segmenter.over(pipeline) as segmenter:
            trials = timing.trials_of(segmenter, frames, size, [batch])
            found = timing.figures(in_turns(trials, 1))
        report[name] = found["end_to_end_throughput"] / found["throughput"]
        report["problems"] = [pipeline.capture_error] if pipeline.capture_error else []
    return report


def _soak(folder: Path) -> Report:
    with Segmenter(folder) as segmenter:
        found = soak(segmenter, 10_000, 4)
    bad = found["wrong"] or not found["level"]
    return found | {"problems": ["masks were mixed up, or memory grew"] if bad else []}


def _show_progress() -> None:
    logging.basicConfig(format="%(message)s")
    log.setLevel(logging.INFO)


def _in_new_process(work: Callable[[], Report]) -> Report:
    """A crash, or a fault on the GPU, spoils a process for good. It must not spoil later steps."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, initializer=_show_progress) as pool:
        return pool.submit(work).result()


def _write_scenes(folder: Path) -> Path:
    folder.mkdir()
    for seed in range(1000, 1096):  # not those that parity is checked on
        Image.fromarray(camouflage_scene(seed)[0]).save(folder / f"{seed}.jpg", quality=95)
    return folder


def _variants(target: str, *, slimmed: bool) -> list[tuple[Precision, bool]]:
    """Precision and slimming."""
    quick = [each for each in targets.declared(target).precisions if slimmed and each != "fp32"]
    return [("fp16", False), *((each, True) for each in quick)]


def check(inputs: Inputs, save: Callable[[Report], None]) -> list[str]:
    """Returns the steps that failed. `save` gets the report after each step, so none is lost."""
    given = {label: path for label, path in vars(inputs).items() if path}
    if absent := [path for path in given.values() if not path.exists()]:
        raise InputError(f"{absent[0]} does not exist")
    report: Report = {"failed": []}

    def step(name: str, work: Callable[[], Report]) -> bool:
        log.info("== %s", name)
        start = time.perf_counter()
        try:
            report[name] = _in_new_process(work)
        except Exception as error:
            report[name] = {"problems": [str(error)], "traceback": traceback.format_exc()}
        report[name]["seconds"] = time.perf_counter() - start
        if problems := report[name].get("problems"):
            log.error("%s failed: %s", name, problems[0])
            report["failed"].append(name)
        save(redact(report))
        return not problems

    with tempfile.TemporaryDirectory() as scratch:
        redact = Redactor(given, Path(scratch))
        if not step("machine", _machine):
            raise BackendUnavailableError(
                f"nothing was checked: {report['machine']['problems'][0]}"
            )
        step("tests", _tests)
        calibration, usable, built = inputs.calibration, report["machine"]["usable"], list[Path]()
        if not calibration and not inputs.checkpoint:
            calibration = _write_scenes(Path(scratch, "scenes"))
        for target in usable:  # the best comes first, and only that one is slimmed
            bundles = []
            for precision, slim in _variants(target, slimmed=bool(calibration) and not built):
                folder = Path(scratch, f"{target}-{precision}{'-slim' * slim}")
                options = ExportOptions(
                    precision=precision,
                    slim=slim,
                    calibration=calibration,
                    target=target,
                    max_batch=32,
                    folder=folder,
                )
                if step(f"export {folder.name}", partial(_export, inputs.checkpoint, options)):
                    bundles.append(folder)
            if bundles:
                benchmark = partial(_benchmark, bundles, inputs.images, with_peers=not built)
                step(f"benchmark {target}", benchmark)
                step(f"busy share {target}", partial(_busy_share, bundles[0]))
                built += bundles
        if built:
            step("soak", partial(_soak, built[0]))
    return list(report["failed"])
