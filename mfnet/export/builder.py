"""Turning a graph or an ONNX file into a bundle's files, and running them."""

import dataclasses
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from mfnet.bundle import ONNX, PROGRAM, Bundle, Manifest, Precision
from mfnet.engines import onnxruntime, targets
from mfnet.engines.base import Backend, Engine, Placement
from mfnet.export.backend_configs import CONFIGS, BackendConfig
from mfnet.export.graph.nodes import Graph
from mfnet.export.onnx_file import program_from_graph, write_onnx
from mfnet.media.scenes import camouflage_scene
from mfnet.parity.strict_half import with_explicit_rounding
from mfnet.runtime.segmenter import Segmenter, pipeline_for
from mfnet.timing import latencies

_STAND_IN = "ONNX Runtime on the CPU, rounding as model.onnx says"
_STAND_IN_BATCH = 3  # not the size that the ONNX was traced at
_TIMING_SECONDS = 0.5


@dataclass
class BundleBuilder:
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
    def config(self) -> BackendConfig:
        return CONFIGS[self.backend.conventions]

    @property
    def runs_here(self) -> bool:
        return self.backend.runs_here(self.gpu)

    def _compile(self) -> None:
        targets.build(self.bundle, self.gpu)
        self.bundle.seal()

    def build(self, graph: Graph) -> None:
        for path in self.bundle.folder.iterdir():
            path.unlink()
        with targets.as_engine_error("write the network as ONNX"):
            program = program_from_graph(graph, half=self.config.is_half(self.manifest.precision))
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

    def _segmenter(self, engine: Engine, *, exact: bool = False) -> Segmenter:
        m = self.manifest
        exact = exact or m.exact_resize
        return Segmenter.over(pipeline_for(engine, m.size, m.max_batch, m.precision, exact=exact))

    def open(self) -> Segmenter:
        """On the target itself where that runs here and really rounds, else on a CPU stand-in."""
        if self.backend.rounds_here(self.manifest.precision, self.gpu):
            return self._segmenter(targets.load(self.bundle, Placement()))
        with targets.as_engine_error("check the ONNX on the CPU"):
            model = with_explicit_rounding(self.bundle.folder / ONNX)
            engine = onnxruntime.CpuEngine(model, min(_STAND_IN_BATCH, self.manifest.max_batch))
        engine.description = _STAND_IN
        # A GPU resizes by Pillow's own steps, not by the processor's quicker ones.
        return self._segmenter(engine, exact=self.backend.needs_gpu)

    def seconds(self) -> float:
        """The engine's time for one image, at its best."""
        scene = camouflage_scene(0, self.manifest.size)[0]
        with self._segmenter(targets.load(self.bundle, Placement())) as segmenter:
            batch = segmenter.pipeline.max_batch
            run = segmenter.pipeline.engine_only(np.stack([scene] * batch))
            run()
            return min(latencies(run, _TIMING_SECONDS)) / batch

    @contextmanager
    def scratch(self, precision: Precision) -> Iterator["BundleBuilder"]:
        """Another builder for the same target, whose files are thrown away."""
        with tempfile.TemporaryDirectory(dir=self.bundle.folder) as folder:
            limit = {"weight_limit": self.config.weight_limit} if precision == "int8" else None
            manifest = dataclasses.replace(self.manifest, precision=precision, quantisation=limit)
            yield BundleBuilder(Bundle(Path(folder), manifest), self.gpu)
