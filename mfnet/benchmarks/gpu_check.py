"""Everything that needs a GPU, in one run: `make gpu-check`."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from mfnet.benchmarks import suite, timing
from mfnet.benchmarks.soak import soak
from mfnet.bundle import Bundle
from mfnet.engines import cuda, targets
from mfnet.engines.base import DeviceEngine, Placement
from mfnet.errors import MfnetError
from mfnet.export.exporter import ExportOptions, export_checkpoint
from mfnet.media.scenes import camouflage_clip
from mfnet.progress import log
from mfnet.runtime.gpu import GpuPipeline
from mfnet.runtime.segmenter import Segmenter


def _tests() -> str:
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "tests/gpu"]
    done = subprocess.run(
        command, env=os.environ | {"MFNET_REQUIRE_GPU": "1"}, capture_output=True, text=True
    )
    if done.returncode:
        raise MfnetError(done.stdout[-3000:])
    return done.stdout.splitlines()[-1]


def _benchmark(bundles: list[Path], images: Path) -> dict[str, Any]:
    report = suite.run(suite.Plan(bundles, [images], peers=None, seconds=0.25)).report
    return report | {"problems": suite.misses(report)}


def _busy_share(folder: Path) -> dict[str, float]:
    """The stream's rate over the engine's alone: the share of the time that the GPU computes."""
    bundle, shares = Bundle.open(folder), {}
    size, batch = bundle.manifest.size, bundle.manifest.max_batch
    frames = [rgb for rgb, _ in camouflage_clip(7, 4, suite.FRAME_SHAPE)]
    for name in ("pinned", "pageable"):
        engine = targets.load(bundle, Placement(0))
        assert isinstance(engine, DeviceEngine)
        with Segmenter.over(GpuPipeline(engine, size, batch, pinned=name == "pinned")) as segmenter:
            trials = timing.trials_of(segmenter, frames, size, [batch])
            found = timing.figures(timing.in_turns(trials, 1))
        shares[name] = found["end_to_end_throughput"] / found["throughput"]
    return shares


def _soak(folder: Path) -> dict[str, Any]:
    with Segmenter(folder) as segmenter:
        found = soak(segmenter, 10_000, 4)
    return found | {"problems": found["wrong"] or not found["level"]}


def check(
    checkpoint: Path | None, images: Path, calibration: Path, save: Callable[[dict[str, Any]], None]
) -> bool:
    """`save` gets the report after every step, so one that fails or is cut short loses no other."""
    cuda.Device(0).close()
    report: dict[str, Any] = {"machine": suite.machine(Placement()), "failed": []}

    def step(name: str, work: Callable[[], Any]) -> Any:
        log.info("== %s", name)
        start, result = time.perf_counter(), None
        try:
            result = work()
            report[name] = {"result": result}
        except Exception as error:
            log.exception("%s failed", name)
            report[name] = {"error": str(error)}
        if result is None or (isinstance(result, dict) and result.get("problems")):
            report["failed"].append(name)
        report[name]["seconds"] = time.perf_counter() - start
        save(report)
        return result

    def export(options: ExportOptions) -> dict[str, Any]:
        return export_checkpoint(checkpoint, options)[0].manifest.parity

    step("tests", _tests)
    usable = [name for name, backend in targets.BACKENDS.items() if backend.runs_on_gpu()]
    wanted: list[tuple[str, Any, bool]] = [(name, "fp16", False) for name in usable]
    wanted += [(name, "fp16", True) for name in usable[:1]]
    wanted += [(name, "int8", True) for name in usable[:1] if name.startswith("tensorrt")]
    with tempfile.TemporaryDirectory() as scratch:
        bundles = []
        for target, precision, slim in wanted:
            folder = Path(scratch, f"{target}-{precision}{'-slim' * slim}")
            options = ExportOptions(
                precision, slim, calibration, target=target, max_batch=32, output=folder
            )
            if step(f"export {folder.name}", partial(export, options)):
                bundles.append(folder)
        step("benchmark", lambda: _benchmark(bundles, images))
        step("gpu busy share", lambda: _busy_share(bundles[0]))
        step("soak", lambda: _soak(bundles[0]))
    return not report["failed"]
