"""The eager model, and what generic toolchains make of the unmodified network.

Every peer takes the same bytes, returns the prediction alone, and runs in our runtime with the
same threads, so the figures differ by the engine and nothing else.
"""

import copy
import dataclasses
import logging
import sys
import threading
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mfnet.bundle import INPUT, ONNX, Bundle, Manifest, Precision
from mfnet.engines import cuda, onnxruntime, openvino, targets
from mfnet.engines.base import Engine, HostEngine, Placement
from mfnet.engines.pytorch import TorchEngine
from mfnet.errors import BackendUnavailableError, InputError
from mfnet.export.onnx_file import program_from_module, write_onnx
from mfnet.media.images import Floats, Pixels
from mfnet.models.eager import fast_autocast
from mfnet.models.predictor import Predictor


class _TorchOnCpu(HostEngine):
    def __init__(
        self, network: Callable[[Tensor], Tensor], description: str, *, mixed: bool
    ) -> None:
        self._network, self._mixed, self.description = network, mixed, description
        self._lock = threading.Lock()  # two callers would each start a thread for every core

    def run(self, images: Pixels, *, alone: bool = True) -> Floats:
        precision = fast_autocast(torch.device("cpu")) if self._mixed else torch.no_grad()
        with self._lock, torch.no_grad(), precision:
            return self._network(torch.from_numpy(images.copy())).numpy()


class Peers:
    """Makes peers' engines by name, for the batches in `manifest`. `samples` gives calibration
    images to those that need them."""

    def __init__(
        self,
        model: Predictor,
        manifest: Manifest,
        placement: Placement,
        scratch: Path,
        samples: Callable[[], Tensor],
    ) -> None:
        self._model, self._manifest, self._size = model, manifest, model.size
        self._placement, self._scratch, self._samples = placement, scratch, cache(samples)

    def catalogue(self, *, gpu: bool) -> dict[str, tuple[Precision, Callable[[], Engine]]]:
        """Each peer with the precision whose budget it is shown against."""
        if gpu:
            return {
                "eager": ("fp32", lambda: self._torch_on_gpu(torch.float32)),
                "eager-fp16": ("fp16", lambda: self._torch_on_gpu(torch.float16)),
                "torch-compile": ("fp16", lambda: self._torch_on_gpu(torch.float16, compiled=True)),
                "tensorrt-fp16": ("fp16", lambda: self._load(self.plain("fp16"), "tensorrt")),
                "onnxruntime-cuda": ("fp16", self._onnxruntime_cuda),
            }
        return {
            "eager": (
                "fp32",
                lambda: _TorchOnCpu(self._model, "PyTorch on the CPU", mixed=False),
            ),
            "torch-compile": ("fp16", self._compiled_on_cpu),
            "onnxruntime-fp32": ("fp32", lambda: self._load(self.plain("fp32"), "onnxruntime")),
            "onnxruntime-int8": (
                "int8",
                lambda: self._load(self.quantised(signed=False), "onnxruntime"),
            ),
            "openvino-bf16": (
                "fp16",
                lambda: self._on_openvino(self._openvino),
            ),
            "openvino-nncf-int8": ("int8", self._nncf),
        }

    def _copy(self, dtype: torch.dtype) -> Predictor:
        model = copy.deepcopy(self._model)
        model.network.to(dtype)
        return model

    def _bundle(self, name: str, precision: Precision) -> Bundle:
        (folder := self._scratch / name).mkdir(exist_ok=True)
        plain = dataclasses.replace(self._manifest, precision=precision, quantisation=None)
        return Bundle(folder, plain)

    def plain(self, precision: Precision) -> Bundle:
        """What torch.onnx.export gives."""
        bundle = self._bundle(precision, precision)
        if not (bundle.folder / ONNX).exists():
            dtype = torch.float16 if precision == "fp16" else torch.float32
            any_batch = self._manifest.any_batch
            program = program_from_module(self._copy(dtype), self._size, any_batch=any_batch)
            write_onnx(program, bundle.folder / ONNX)
        return bundle

    def quantised(self, *, signed: bool) -> Bundle:
        """By ONNX Runtime's quantiser: unsigned suits its CPU kernels, signed suits TensorRT."""
        from onnxruntime import quantization as q

        feed = ({INPUT: view[None].numpy()} for view in self._samples()[:32])

        class Reader(q.CalibrationDataReader):
            def get_next(self) -> dict[str, Pixels] | None:
                return next(feed, None)

        bundle = self._bundle(f"int8-{signed}", "int8")
        options = {"ActivationSymmetric": True, "QuantizeBias": False} if signed else {}
        logging.disable(logging.WARNING)  # it logs a line for every tensor that it leaves alone
        try:
            q.quantize_static(
                self.plain("fp32").folder / ONNX,
                bundle.folder / ONNX,
                Reader(),
                per_channel=True,
                activation_type=q.QuantType.QInt8 if signed else q.QuantType.QUInt8,
                op_types_to_quantize=["Conv"]
                if signed
                else ["Conv", "Add", "Relu", "MaxPool", "Concat", "Split"],
                extra_options=options,
            )
        finally:
            logging.disable(logging.NOTSET)
        return bundle

    def _load(self, bundle: Bundle, target: str) -> Engine:
        bundle.manifest.target = target
        targets.build(bundle, None)
        bundle.seal()
        return targets.load(bundle, self._placement)

    def _onnxruntime_cuda(self) -> Engine:
        if onnxruntime.missing() or not onnxruntime.has_cuda():
            raise BackendUnavailableError("it needs the onnxruntime-gpu extra")
        return self._load(self.plain("fp16"), "onnxruntime")

    @cached_property
    def _openvino(self) -> Any:
        targets.backend("cpu")
        return openvino.core().read_model(self.plain("fp32").folder / ONNX)

    def _on_openvino(self, model: Any) -> Engine:
        """With the choice of options that our INT8 bundles get."""
        compiler, threads = openvino.compiler_for(model.clone), self._placement.threads
        options = openvino.faster_options(compiler, {}, self._size)
        return openvino.OpenVinoEngine(compiler, options, threads)

    def _nncf(self) -> Engine:
        data = [view[None].numpy() for view in self._samples()]
        import nncf

        nncf.set_log_level(logging.ERROR)
        model = self._openvino.clone()
        model.reshape(data[0].shape)
        with redirect_stdout(sys.stderr):
            quantised = nncf.quantize(model, nncf.Dataset(data), subset_size=len(data))
        return self._on_openvino(quantised)

    def _compiled_on_cpu(self) -> Engine:
        from torch._inductor import config

        config.freezing = True  # folds batch norms and packs weights
        network = self._copy(torch.float32).to(memory_format=torch.channels_last)
        return _TorchOnCpu(
            torch.compile(network, dynamic=False), "torch.compile on the CPU", mixed=True
        )

    def _torch_on_gpu(self, dtype: torch.dtype, *, compiled: bool = False) -> Engine:
        with cuda.opening(self._placement.device) as device:
            network: Any = self._copy(dtype).to(f"cuda:{device.ordinal}")
            if dtype == torch.float16:
                network = network.to(memory_format=torch.channels_last)
            engine = TorchEngine(
                torch.compile(network) if compiled else network, self._size, device
            )
            engine.capturable = compiled
            return engine


def check_names(asked: list[str], known: list[str]) -> None:
    if unknown := [name for name in asked if name not in known]:
        raise InputError(f"the peer {unknown[0]!r} is unknown here; accepted: {', '.join(known)}")
