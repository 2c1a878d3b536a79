"""The GPU pipeline through the real cuda-bindings, over a stub of the driver's library."""

import os
import subprocess
import sys

import numpy as np
import pytest

from tests.support import toy
from tests.support.commands import ROOT, mfnet
from tests.support.device_double import compile_for_host

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the stub is a Linux library")

SCRIPT = """
import ctypes, sys
from types import SimpleNamespace
import numpy as np
import mfnet
from mfnet.engines import cuda
from mfnet.engines.base import DeviceEngine
from mfnet.runtime.gpu import KERNELS, GpuPipeline

class Toy(DeviceEngine):
    def __init__(self, device):
        self.device, self.description = device, device.description
        (self.kernel,) = device.kernels(KERNELS, ["toy"])

    def bind(self, batch, images, logits):
        count, stream = batch * 64 * 64, self.device.compute
        return lambda: cuda.launch(self.kernel, count, 1, stream, images, logits, count)

frames = np.load("frames.npy")
with cuda.opening(0) as device:
    engine, memory = Toy(device), device.buffer()
    memory.array(frames[1].shape)[...] = frames[1]
face = frames[1].__array_interface__ | {"data": (memory.address, False)}
with mfnet.Segmenter.over(GpuPipeline(engine, (64, 64), 4)) as segmenter:
    pinned, out = segmenter.empty(frames[0].shape), segmenter.empty(frames[0].shape[:2])
    pinned[...] = frames[0]
    assert cuda.is_pinned(pinned) and not cuda.is_pinned(frames[0])
    segmenter.predict(pinned, out=out)
    on_gpu = segmenter.predict(SimpleNamespace(__cuda_array_interface__=face))
    np.save("masks.npy", [out, on_gpu, *segmenter.stream(frames[2:])])
    print(segmenter.description, segmenter.pipeline.capture_error, cuda.used_bytes(0), sep="\\n")
print(cuda.compute_capability(), ctypes.CDLL("libcuda.so.1").blocks_in_use())
"""


@pytest.fixture(scope="module")
def stub(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    source = (ROOT / "tests/support/libcuda_stub.cpp").read_text()
    compile_for_host(folder / "libcuda.so.1", source)
    return os.environ | {"LD_LIBRARY_PATH": str(folder), "STUB_CUDA_VERSION": "13000"}


def test_pinned_pageable_and_gpu_frames(stub, tmp_path):
    frames = [toy.frame(seed) for seed in range(12)]
    np.save(tmp_path / "frames.npy", frames)
    command = [sys.executable, "-c", SCRIPT]
    done = subprocess.run(
        command, env=stub, cwd=tmp_path, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    description, *facts = done.stdout.splitlines()
    assert description.startswith("Stub 3090, with ") and description.endswith("CUDA 13.0")
    assert facts == ["None", str(2**33), "86 2"]  # only the two pinned arrays are left
    for mask, rgb in zip(np.load(tmp_path / "masks.npy"), frames, strict=True):
        toy.assert_mask_of(mask, rgb)


def test_info_names_an_old_driver(stub):
    printed = mfnet("info", env=stub | {"STUB_CUDA_VERSION": "12040"}).stdout
    assert "CUDA 12.4, which is too old; install NVIDIA driver 580 or later" in printed
