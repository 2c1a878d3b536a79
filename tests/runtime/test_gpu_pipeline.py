"""What only the GPU path does, on the device double."""

import re
import time

import numpy as np
import pytest
from cuda.bindings.driver import CUresult
from hypothesis import given
from hypothesis import strategies as st

import mfnet
from mfnet.engines import cuda
from mfnet.media.images import resize_like_authors
from mfnet.runtime.gpu import GpuPipeline
from mfnet.runtime.shrinking import shrink
from tests.support import toy
from tests.support.device_double import DlpackArray, DoubleEngine, GpuArray, Stream
from tests.support.properties import seeded
from tests.support.toy import assert_mask_of, frame


def start(double, network=toy.network, ordinal=0, **options):
    engine = DoubleEngine(double, network, toy.SIZE, ordinal)
    return mfnet.Segmenter.over(GpuPipeline(engine, toy.SIZE, 6, **options))


def on_gpu(double, rgb, **options):
    array = GpuArray(double, rgb.shape, **options)
    array.host[:] = rgb
    return array


def test_both_resizes_are_pillows(double):
    seen = []
    with start(double, lambda images: seen.append(images[0].copy()) or toy.network(images)) as gpu:

        @seeded
        @given(st.integers(1, 400), st.integers(1, 400))
        def check(height, width):
            rgb = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
            gpu.predict(rgb)
            expected = resize_like_authors(rgb, toy.SIZE).astype(int)
            assert np.abs(seen[-1] - expected).max() <= 1
            for rows_first in (True, False):  # each of its two passes may round the other way
                assert np.abs(shrink(rgb, toy.SIZE, rows_first=rows_first) - expected).max() <= 2

        check()


@pytest.mark.parametrize("pinned", [True, False])
def test_batches_replay_graphs(double, pinned):
    with start(double, pinned=pinned) as segmenter:
        double.replays = 0  # each graph is tried once at the start
        for n, mask in enumerate(segmenter.stream(map(frame, range(40)))):
            assert_mask_of(mask, frame(n))
        assert double.replays == segmenter.stats.batches < 40


def test_the_double_exposes_a_missing_wait(double):
    with start(double) as segmenter:
        double.cuStreamWaitEvent = lambda *arguments: (0,)
        with pytest.raises((AssertionError, mfnet.EngineError)):
            for n, mask in enumerate(segmenter.stream(map(frame, range(60)))):
                assert_mask_of(mask, frame(n))


def test_gpu_frames_and_masks_stay_on_the_device(double):
    source, out = on_gpu(double, frame(1)[..., ::-1]), GpuArray(double, (50, 70))
    with start(double) as segmenter:
        double.cuMemcpyHtoDAsync = None
        assert segmenter.predict(source, format="bgr", out=out) is out
    assert_mask_of(out.host, frame(1))


def test_pinned_arrays_are_read_before_reuse_and_written_in_place(double, monkeypatch):
    with start(double) as segmenter:
        source, outs = segmenter.empty((50, 70, 3)), segmenter.empty((12, 50, 70))
        copy, copied, futures = np.copyto, [], []
        monkeypatch.setattr(np, "copyto", lambda a, b: (copied.append(a.dtype), copy(a, b)))
        for n, out in enumerate(outs):
            source[...] = frame(n)
            futures.append(segmenter.submit(source, out=out))
    assert np.uint8 not in copied
    for n, future in enumerate(futures):
        assert np.shares_memory(future.result(), outs[n])
        assert_mask_of(outs[n], frame(n))


def test_strided_views_of_pinned_arrays(double):
    with start(double) as segmenter:
        source, out = segmenter.empty((50, 70, 3)), segmenter.empty((70, 50))
        source[...] = frame(3)[..., ::-1]
        segmenter.predict(source[..., ::-1], out=out.T)
    assert_mask_of(out.T, frame(3))


def test_pinned_memory_lives_as_long_as_its_last_view(double):
    with start(double) as segmenter:
        row = segmenter.empty((4, 5))[2]
        with pytest.raises(mfnet.InputError, match="1 or more"):
            segmenter.empty((0, 5))
    assert double.find(row.ctypes.data)
    del row
    assert not double.memory
    assert not double.live


def test_few_buffers_stage_every_frame(double):
    with start(double) as segmenter:
        for n, mask in enumerate(segmenter.stream(map(frame, range(40)))):
            assert_mask_of(mask, frame(n))
        pinned = [block.size for block, ordinal in double.memory.values() if ordinal is None]
    assert sum(size >= frame(0).size for size in pinned) == 2


def test_dlpack_with_strides(double):
    planar = on_gpu(double, frame(2).transpose(2, 0, 1))
    planar.host = planar.host.transpose(1, 2, 0)
    with start(double) as segmenter:
        assert_mask_of(segmenter.predict(source := DlpackArray(planar)), frame(2))
        assert source.streams == [segmenter.pipeline.upload_stream]


@pytest.mark.parametrize("named_by", ["argument", "array", "nobody"])
def test_a_frame_is_read_after_its_producer_and_before_its_reuse(double, named_by):
    handle = cuda.LEGACY_STREAM if named_by == "nobody" else double.make(Stream(0))
    source = GpuArray(double, (50, 70, 3), stream=handle if named_by == "array" else None)
    with start(double) as segmenter:
        futures = []
        for n in range(8):
            double.stream(handle).put(
                lambda n=n: (time.sleep(0.02), np.copyto(source.host, frame(n)))
            )
            futures.append(
                segmenter.submit(source, cuda_stream=handle if named_by == "argument" else None)
            )
    for n, future in enumerate(futures):
        assert_mask_of(future.result(), frame(n))


def test_the_chosen_gpu(double):
    with start(double, ordinal=1) as segmenter:
        assert_mask_of(segmenter.predict(on_gpu(double, frame(0), ordinal=1)), frame(0))
        with pytest.raises(mfnet.InputError, match="device=0"):
            segmenter.predict(on_gpu(double, frame(0), ordinal=0))
    assert not double.contexts
    with pytest.raises(mfnet.BackendUnavailableError, match="GPU 2"):
        start(double, ordinal=2)


def test_a_cpu_bundle_refuses_gpu_memory(double, toy_bundle):
    with mfnet.Segmenter(toy_bundle) as segmenter, pytest.raises(mfnet.InputError, match="CPU"):
        segmenter.predict(on_gpu(double, frame(0)))


def test_the_double_checks_calls_against_the_real_bindings(double):
    with pytest.raises((TypeError, AssertionError)):
        cuda.call("cuMemAlloc", "many bytes")


@pytest.mark.parametrize("size", [(32, 96), (96, 32)])
def test_a_rectangular_input(double, monkeypatch, size):
    monkeypatch.setattr(toy, "SIZE", size)
    frames = [frame(n, (40 + 30 * n, 200 - 20 * n)) for n in range(8)]
    with start(double) as segmenter:
        for mask, rgb in zip(segmenter.stream(frames), frames, strict=True):
            assert_mask_of(mask, rgb)


def test_the_widest_frame_shrinks_as_in_pillow(double):
    seen, size = [], (8, 2048)
    rgb = np.random.default_rng(0).integers(0, 256, (3, 16_384, 3), np.uint8)
    engine = DoubleEngine(double, lambda x: seen.append(x[0].copy()) or toy.network(x), size)
    with mfnet.Segmenter.over(GpuPipeline(engine, size, 1)) as segmenter:
        segmenter.predict(rgb)
    assert np.abs(seen[-1].astype(int) - resize_like_authors(rgb, size)).max() <= 1


class Synchronising(DoubleEngine):
    def bind(self, batch, images, logits):
        enqueue = super().bind(batch, images, logits)
        return lambda: (enqueue(), cuda.call("cuStreamSynchronize", self.device.compute))


@pytest.mark.parametrize(
    ("kind", "failing", "cause"),
    [
        (Synchronising, None, "cuStreamSynchronize failed with .*CAPTURE_UNSUPPORTED"),
        (DoubleEngine, "cuGraphInstantiate", "cuGraphInstantiate failed with .*NOT_SUPPORTED"),
        (DoubleEngine, "cuGraphLaunch", "cuGraphLaunch failed with .*NOT_SUPPORTED"),
    ],
)
def test_a_failed_capture_falls_back_and_keeps_its_cause(double, caplog, kind, failing, cause):
    double.failing[failing] = CUresult.CUDA_ERROR_NOT_SUPPORTED
    pipeline = GpuPipeline(kind(double, toy.network, toy.SIZE), toy.SIZE, 4)
    with mfnet.Segmenter.over(pipeline) as segmenter:
        for n, mask in enumerate(segmenter.stream(map(frame, range(10)))):
            assert_mask_of(mask, frame(n))
    (warning,) = caplog.messages
    assert re.search(cause, warning)
    assert not double.live and not double.memory


def test_too_little_memory_to_start(double):
    double.capacity = 100_000
    with pytest.raises(mfnet.EngineError, match=r"OUT_OF_MEMORY; .*smaller batch"):
        start(double)
    assert not double.live and not double.memory


def test_a_frame_too_large_for_the_gpu_fails_alone(double):
    with start(double) as segmenter:
        double.capacity = double.used + 2**20
        futures = [segmenter.submit(rgb) for rgb in (frame(0), frame(1, (900, 2000)), frame(2))]
    assert "OUT_OF_MEMORY" in str(futures[1].exception())
    for n in (0, 2):
        assert_mask_of(futures[n].result(), frame(n))
    assert not double.live and not double.memory


def test_growing_frames_free_nothing_and_seldom_allocate(double):
    with start(double) as segmenter:
        segmenter.predict(frame(0, (100, 100)))
        before = double.calls["cuMemAlloc"]
        for height in range(100, 200, 3):
            assert_mask_of(segmenter.predict(frame(0, (height, 100))), frame(0, (height, 100)))
        assert double.calls["cuMemFree"] == double.calls["cuMemFreeHost"] == 0
        assert double.calls["cuMemAlloc"] - before < 12  # of 68, if each size had its own
