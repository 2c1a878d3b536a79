"""What a Segmenter promises, on a CPU engine and on the device double alike."""

import asyncio
import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import av
import cv2
import numpy as np
import pytest
import torch
from PIL import Image

import mfnet
from mfnet.benchmarks.soak import soak
from tests.support import toy
from tests.support.toy import Gated, assert_mask_of, frame


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("shape", [(1, 1), (3, 200), (64, 64), (97, 61), (480, 641)])
def test_a_mask_is_the_authors_at_any_size(open_segmenter, shape, exact):
    assert_mask_of(open_segmenter(exact=exact).predict(frame(1, shape)), frame(1, shape))


@pytest.mark.parametrize("exact", [True, False])
def test_every_kind_of_frame(open_segmenter, exact):
    segmenter, rgb = open_segmenter(exact=exact), frame(2)
    read_only = rgb.copy()
    read_only.flags.writeable = False
    spaced = np.repeat(rgb, 2, axis=1)[:, ::2]
    kinds = read_only, spaced, np.asfortranarray(rgb), Image.fromarray(rgb).convert("RGBA")
    for source in (*kinds, av.VideoFrame.from_ndarray(rgb), torch.from_numpy(rgb)):
        assert_mask_of(segmenter.predict(source), rgb)
    assert_mask_of(segmenter.predict(rgb[..., ::-1], format="bgr"), rgb)


@pytest.mark.parametrize(("format", "space"), [("nv12", "ITU709"), ("nv12-bt601", "ITU601")])
@pytest.mark.parametrize("exact", [True, False])
def test_nv12(open_segmenter, format, space, exact):
    rgb = cv2.GaussianBlur(frame(3, (120, 160)), (0, 0), 6)
    coded = av.VideoFrame.from_ndarray(rgb).reformat(
        format="nv12", dst_colorspace=space, dst_color_range="MPEG"
    )
    mask = open_segmenter(exact=exact).predict(coded.to_ndarray(), format=format)
    assert_mask_of(mask, rgb, levels=8)


@pytest.mark.parametrize(
    "bad",
    [
        np.zeros((8, 8, 3), np.float32),
        np.zeros((3, 8, 8), np.uint8),
        np.zeros((8, 8), np.uint8),
        np.zeros((0, 8, 3), np.uint8),
        np.broadcast_to(np.uint8(0), (10_000, 10_000, 3)),
        None,
        "a.jpg",
    ],
    ids=["float", "channels first", "grey", "empty", "huge", "none", "text"],
)
def test_a_bad_frame_fails_its_own_future_only(open_segmenter, bad):
    segmenter = open_segmenter()
    futures = [segmenter.submit(source) for source in (frame(0), bad, frame(1))]
    with pytest.raises(mfnet.InputError, match="accepted"):
        futures[1].result()
    assert_mask_of(futures[0].result(), frame(0))
    assert_mask_of(futures[2].result(), frame(1))
    assert segmenter.stats.failed == 1


def test_out_is_reused_and_checked(open_segmenter):
    segmenter, out = open_segmenter(), np.zeros((50, 140), np.uint8)[:, ::2]
    assert segmenter.predict(frame(4), out=out) is out
    assert_mask_of(out, frame(4))
    with pytest.raises(mfnet.InputError, match=r"uint8 of \(50, 70\)"):
        segmenter.predict(frame(4), out=np.zeros((70, 50), np.uint8))


def test_a_stream_keeps_order_with_mixed_sizes_and_results_stay_the_callers(open_segmenter):
    frames = [frame(n, (20 + n, 90 - n)) for n in range(60)]
    for mask, rgb in zip(list(open_segmenter().stream(frames)), frames, strict=True):
        assert_mask_of(mask, rgb)


def test_a_source_may_reuse_its_buffer(open_segmenter):
    def camera(buffer):
        for n in range(30):
            buffer[:] = frame(n)
            yield buffer

    for n, mask in enumerate(open_segmenter().stream(camera(frame(0)))):
        assert_mask_of(mask, frame(n))
    assert n == 29


def test_a_stream_reads_a_bounded_way_ahead_and_can_be_abandoned(open_segmenter):
    segmenter, read = open_segmenter(max_pending=5), []
    masks = segmenter.stream(read.append(n) or frame(n) for n in range(10**9))
    next(masks)
    masks.close()
    assert len(read) <= 5
    assert_mask_of(segmenter.predict(frame(9)), frame(9))


def test_a_stream_reads_on_while_its_caller_is_busy(open_segmenter):
    read = [threading.Event() for _ in range(9)]
    source = (event.set() or frame(n) for n, event in enumerate(read))
    for n, mask in enumerate(open_segmenter(max_pending=3).stream(source)):
        assert read[min(n + 2, 8)].wait(30)
        assert_mask_of(mask, frame(n))


def test_a_failing_source_loses_no_earlier_frame(open_segmenter):
    def source():
        yield from map(frame, range(3))
        raise OSError("unplugged")

    masks = []
    with pytest.raises(OSError, match="unplugged"):
        masks.extend(open_segmenter().stream(source()))
    assert len(masks) == 3


def test_threads_share_batches(open_segmenter):
    segmenter = open_segmenter(max_delay_ms=60_000)
    with ThreadPoolExecutor(4) as pool:
        masks = list(pool.map(lambda n: segmenter.submit(frame(n)).result(), range(4)))
    for n, mask in enumerate(masks):
        assert_mask_of(mask, frame(n))
    assert (segmenter.stats.batches, segmenter.stats.batch_fill) == (1, 1)


def test_masks_match_their_frames_under_load(open_segmenter):
    found = soak(open_segmenter(), 400, 8, (40, 56))
    assert (found["frames"], found["wrong"]) == (400, 0)


def test_submit_waits_when_full_and_close_wakes_it(open_segmenter):
    segmenter = open_segmenter(gated := Gated(), max_pending=2)
    accepted = [segmenter.submit(frame(n)) for n in range(2)]
    with ThreadPoolExecutor(2) as pool:
        third = pool.submit(segmenter.submit, frame(2))
        time.sleep(0.1)
        assert not third.done()
        pool.submit(segmenter.close)
        assert isinstance(third.exception(30), mfnet.ClosedError)
        gated.open.set()
    for n, future in enumerate(accepted):
        assert_mask_of(future.result(0), frame(n))


def test_dropping_loses_the_oldest_and_counts_them(open_segmenter):
    segmenter = open_segmenter(gated := Gated(), max_pending=4, max_batch=1, when_full="drop")
    futures = [segmenter.submit(frame(n)) for n in range(20)]
    gated.open.set()
    assert_mask_of(futures[-1].result(), frame(19))
    assert sum(future.cancelled() for future in futures) == segmenter.stats.dropped == 16


def test_closing_from_a_callback_does_not_hang(open_segmenter):
    segmenter, closed = open_segmenter(gated := Gated()), threading.Event()
    segmenter.submit(frame(0)).add_done_callback(lambda _: (segmenter.close(), closed.set()))
    gated.open.set()
    assert closed.wait(30)
    with pytest.raises(mfnet.ClosedError):
        segmenter.predict(frame(0))


def test_a_forgotten_segmenter_frees_its_threads(open_segmenter):
    others = set(threading.enumerate())
    open_segmenter().predict(frame(0))
    gc.collect()
    assert not [t for t in set(threading.enumerate()) - others if t.name == "mfnet-worker"]


def test_asyncio(open_segmenter):
    segmenter = open_segmenter(max_pending=2)

    async def main():
        first = await segmenter.submit(frame(0))
        return [
            first,
            *await asyncio.gather(*(segmenter.predict_async(frame(n)) for n in range(1, 9))),
        ]

    for n, mask in enumerate(asyncio.run(main())):
        assert_mask_of(mask, frame(n))


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_non_finite_output_is_an_error_for_that_frame(open_segmenter, value):
    def overflowing(images):
        logits = toy.network(images)
        logits[images.min(axis=(1, 2, 3)) == 255, 0, 5, 5] = value
        return logits

    segmenter = open_segmenter(overflowing, max_delay_ms=200)
    bad, good = segmenter.submit(np.full((64, 64, 3), 255, np.uint8)), segmenter.submit(frame(0))
    with pytest.raises(mfnet.EngineError, match="NaN or infinity"):
        bad.result()
    assert_mask_of(good.result(), frame(0))
    assert_mask_of(segmenter.predict(frame(1)), frame(1))
