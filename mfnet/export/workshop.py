"""Turning a graph or an ONNX file into a bundle's files, and running them to be judged."""

import dataclasses
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from mfnet.bundle import ONNX, PROGRAM, REFERENCE, Bundle, Manifest, Precision
from mfnet.engines import onnxruntime, targets
from mfnet.engines.base import Backend, Engine, Placement
from mfnet.export.graph import Graph
from mfnet.export.judge import Judge
from mfnet.export.onnx_file import program_from_graph, write_onnx
from mfnet.export.profiles import PROFILES
from mfnet.export.strict_half import with_explicit_rounding
from mfnet.media.scenes import camouflage_scene
from mfnet.parity.answers import Answers
from mfnet.parity.budget import Budget
from mfnet.parity.verdict import Verdict
from mfnet.runtime.segmenter import Segmenter, pipeline_for

_STAND_IN = "ONNX Runtime on the CPU, rounding as model.onnx says"


@dataclass
class Workshop:
    """A bundle in the making. Each `build` replaces the files of the one before."""

    bundle: Bundle
    gpu: str | None

    @property
    def manifest(self) -> Manifest:
        return self.bundle.manifest

    @property
    def backend(self) -> Backend:
        return targets.declared(self.manifest.target)

    @property
    def runs_here(self) -> bool:
        return self.backend.runs_here(self.gpu)

    def _clear(self) -> None:
        for path in self.bundle.folder.iterdir():
            path.unlink()

    def _compile(self) -> None:
        targets.build(self.bundle, self.gpu)
        self.bundle.seal()

    def build(self, graph: Graph) -> None:
        manifest = self.manifest
        around = manifest.precision == "int8" and PROFILES[self.backend.conventions].half_around
        self._clear()
        program = program_from_graph(graph, half=around or manifest.precision == "fp16")
        if self.backend.source == PROGRAM:
            for node in program.graph.nodes:  # these hold this machine's paths
                node.meta.pop("stack_trace", None)
            torch.export.save(program, self.bundle.folder / PROGRAM)
        write_onnx(program, self.bundle.folder / ONNX)
        self._compile()

    def build_from(self, source: Bundle) -> None:
        for name in {ONNX, self.backend.source}:
            shutil.copyfile(source.file(name), self.bundle.folder / name)
        self._compile()

    def _segmenter(self, engine: Engine) -> Segmenter:
        m = self.manifest
        return Segmenter.over(pipeline_for(engine, m.size, m.max_batch, m.precision))

    def open(self) -> Segmenter:
        """On the target itself where that runs here and really rounds, else on a CPU stand-in."""
        manifest = self.manifest
        if self.backend.rounds_here(manifest.precision, self.gpu):
            return self._segmenter(targets.load(self.bundle, Placement()))
        model = with_explicit_rounding(self.bundle.folder / ONNX)
        engine = onnxruntime.CpuEngine(model, min(3, manifest.max_batch))
        engine.description = _STAND_IN
        return self._segmenter(engine)

    def check(self, judge: Judge, budget: Budget, pictures: str) -> Verdict:
        """Judge what was built, and note the verdict in the manifest."""
        with self.open() as segmenter:
            verdict = judge.verdict(segmenter, budget)
            Answers.of(segmenter.pipeline.logits, self.manifest.size).write(
                self.bundle.folder / REFERENCE
            )
        ran = {
            "data": pictures,
            "executor": segmenter.description,
            "engine_was_run": self.runs_here,
        }
        self.manifest.parity = verdict.record() | ran
        return verdict

    def seconds(self) -> float:
        """The engine's time for one image, at its best."""
        size = self.manifest.size
        with self._segmenter(targets.load(self.bundle, Placement())) as segmenter:
            batch = segmenter.pipeline.max_batch
            run = segmenter.pipeline.engine_only(np.stack([camouflage_scene(0, size)[0]] * batch))
            times = []
            for _ in range(20):
                start = time.perf_counter()
                run()
                times.append(time.perf_counter() - start)
        return min(times) / batch

    @contextmanager
    def scratch(self, precision: Precision) -> Iterator["Workshop"]:
        """Another workshop for the same target, whose files are thrown away."""
        with tempfile.TemporaryDirectory(dir=self.bundle.folder) as folder:
            manifest = dataclasses.replace(self.manifest, precision=precision)
            yield Workshop(Bundle(Path(folder), manifest), self.gpu)
