"""The temporal modes, on scenes whose right masks are known."""

import threading
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest

import mfnet
from mfnet.runtime.temporal import schedule
from mfnet.runtime.temporal.schedule import FILE_GAP, LIVE_GAP
from tests.support.device_double import GpuArray

SHAPE = 144, 256
MODES = [("smooth", None), ("fast", None), ("fast", 0), ("fast", 1)]
every_mode = pytest.mark.parametrize(("temporal", "lookahead"), MODES)
on_cpu = pytest.mark.parametrize("open_segmenter", ["cpu"], indirect=True)


@pytest.fixture(autouse=True)
def free_flow(monkeypatch):
    """The toy network is quicker than any optical flow."""
    monkeypatch.setattr(schedule, "flow_seconds", lambda: 0)


def finds_red(images):
    return ((images[..., 0].astype(np.float32) - images[..., 1] - 50) / 5)[:, None]


def scene(seed, left=None, side=40, pan=0, noise=0):
    """Grey texture, with a red square whose left edge is at `left`."""
    coarse = np.random.default_rng(seed).integers(30, 150, (18, 64), np.uint8)
    grey = cv2.resize(coarse, (512, 144), interpolation=cv2.INTER_CUBIC)[:, pan : pan + 256]
    rgb = np.dstack([grey] * 3).astype(float)
    if left is not None:
        square = cv2.resize(coarse[:4, :4], (side, side))
        rgb[50 : 50 + side, left : left + side] = square[..., None] / 2 + (170, 70, 70)
    return (
        (rgb + np.random.default_rng(noise).normal(0, 5 * bool(noise), rgb.shape))
        .clip(0, 255)
        .astype(np.uint8)
    )


def walk(seed, count, start=20):
    return [scene(seed, start + 3 * n, pan=n) for n in range(count)]


def overlap(mask, other):
    return ((mask > 127) & (other > 127)).sum() / max(1, ((mask > 127) | (other > 127)).sum())


def run(segmenter, frames, temporal, lookahead=None):
    """The masks, and how many times the network ran."""
    before = segmenter.stats.frames
    masks = list(segmenter.stream(frames, temporal=temporal, lookahead=lookahead))
    return masks, segmenter.stats.frames - before


@pytest.mark.parametrize(
    ("temporal", "lookahead", "runs"),
    [("smooth", None, 21), ("fast", None, 5), ("fast", 0, 7), ("fast", 3, 6)],
)
def test_masks_follow_a_moving_object(open_segmenter, temporal, lookahead, runs):
    segmenter, frames = open_segmenter(finds_red, exact=False), walk(0, 21)

    def one_buffer(buffer):
        for rgb in frames:
            buffer[:] = rgb
            yield buffer

    masks, counted = run(segmenter, one_buffer(scene(0)), temporal, lookahead)
    assert counted == runs
    overlaps = list(map(overlap, masks, segmenter.stream(frames)))
    assert len(masks) == 21 and np.mean(overlaps) > 0.9  # repeating each third mask gives 0.87


@every_mode
@on_cpu
def test_flicker_is_halved(open_segmenter, temporal, lookahead):
    def unsteady(images):
        jitter = [np.random.default_rng(image.sum()).normal() for image in images]
        return np.zeros_like(finds_red(images)) + np.float32(jitter)[:, None, None, None]

    segmenter, frames = open_segmenter(unsteady), walk(0, 25)
    plain, steady = (
        np.abs(np.diff([np.median(m) for m in run(segmenter, frames, mode, lookahead)[0]])).mean()
        for mode in ("off", temporal)
    )
    assert steady < plain / 2


@every_mode
@pytest.mark.parametrize("change", ["cut", "size"])
@on_cpu
def test_nothing_crosses_a_cut_or_a_change_of_size(open_segmenter, temporal, lookahead, change):
    segmenter, first = open_segmenter(finds_red), walk(0, 9)
    second = walk(1, 6, 150) if change == "cut" else [rgb[:-2] for rgb in walk(0, 15)[9:]]
    together = run(segmenter, first + second, temporal, lookahead)[0]
    apart = [
        mask for shot in (first, second) for mask in run(segmenter, shot, temporal, lookahead)[0]
    ]
    assert all(np.array_equal(*pair) for pair in zip(together, apart, strict=True))
    assert np.abs(together[9].astype(int) - segmenter.predict(second[0])).max() <= 1


@pytest.mark.parametrize(("lookahead", "gap"), [(None, FILE_GAP), (0, LIVE_GAP)])
@pytest.mark.parametrize("arrival", [13, 29, 45])
@on_cpu
def test_a_still_scene_is_cheap_and_a_newcomer_is_found(open_segmenter, lookahead, gap, arrival):
    segmenter = open_segmenter(finds_red)
    empty = [scene(0, noise=n + 1) for n in range(arrival)]
    visited = [scene(0, 2 * n, side=9, noise=n + 100) for n in range(14)]
    assert run(segmenter, empty, "fast", lookahead)[1] <= 4
    masks = run(segmenter, empty + visited, "fast", lookahead)[0]
    assert max(mask.max() for mask in masks[:arrival]) < 5
    for n in range(gap - 1, 14):
        assert masks[arrival + n][50:59, 2 * n : 2 * n + 9].max() > 127


@on_cpu
@every_mode
def test_a_sure_background_does_not_outvote_a_newcomer(open_segmenter, temporal, lookahead):
    segmenter = open_segmenter(lambda images: np.where(finds_red(images) > -8, 4, np.float32(-40)))
    frames = [scene(0, noise=n + 1) for n in range(5 + FILE_GAP)]
    for rgb in frames[5:]:
        rgb[60:76, 100:116, 0] += 20
    assert run(segmenter, frames, temporal, lookahead)[0][-1][68, 108] > 127


@on_cpu
def test_what_flow_cannot_explain_brings_key_frames_sooner(open_segmenter):
    segmenter, frames = open_segmenter(finds_red), walk(0, 19)
    calm = run(segmenter, frames, "fast")[1]
    for rgb in frames[::2]:
        rgb[100:135, 200:240] = 255
    assert calm < run(segmenter, frames, "fast")[1] < len(frames)


@pytest.mark.parametrize("temporal", ["smooth", "fast"])
@pytest.mark.parametrize("same_thread", [False, True])
def test_a_live_mask_waits_for_no_later_frame(open_segmenter, temporal, same_thread):
    answered, frames = threading.Semaphore(0), walk(0, 8)

    def camera():
        for rgb in frames:
            yield rgb
            assert answered.acquire(timeout=30)

    options = {"temporal": temporal, "lookahead": 0, "same_thread": same_thread}
    masks = open_segmenter(finds_red).stream(camera(), **options)
    assert len([answered.release() for _ in masks]) == 8


@pytest.mark.parametrize("lookahead", [0, 2, 9])
@on_cpu
def test_reading_ahead_is_bounded(open_segmenter, lookahead):
    segmenter, read = open_segmenter(finds_red, max_pending=1), []
    frames = (read.append(n) or rgb for n, rgb in enumerate(walk(0, 20)))
    for n, _ in enumerate(segmenter.stream(frames, temporal="fast", lookahead=lookahead)):
        assert len(read) <= n + 1 + lookahead
    assert n == 19


def test_cameras_that_share_a_segmenter_keep_their_own_state(open_segmenter):
    segmenter, clips = open_segmenter(finds_red), [walk(n, 14, 50 * n) for n in range(3)]
    alone = [run(segmenter, clip, "fast")[0] for clip in clips]
    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(lambda clip: run(segmenter, iter(clip), "fast")[0], clips))
    assert np.array_equal(together, alone)


def test_fast_is_off_where_flow_costs_more_than_the_engine(open_segmenter, monkeypatch):
    monkeypatch.setattr(schedule, "flow_seconds", lambda: 1000)
    segmenter, frames = open_segmenter(finds_red), walk(0, 12)
    plain = run(segmenter, frames, "off")[0]
    masks, runs = run(segmenter, frames, "fast")
    assert runs == 12 and np.array_equal(masks, plain)


@pytest.mark.parametrize("fault", ["source", "frame", "engine"])
def test_a_failure_loses_no_earlier_frame(open_segmenter, fault):
    def network(images):
        return np.where(images[:, :1, :1, :1] == 255, np.nan, finds_red(images)).astype(np.float32)

    def source():
        *frames, last = walk(0, FILE_GAP + 1)
        last[:8, :8] = 255
        yield from frames
        yield {"frame": "a.jpg", "engine": last}.get(fault) if fault != "source" else int("x")

    masks = []
    with pytest.raises((ValueError, mfnet.EngineError), match=r"literal|accepted|NaN"):
        masks.extend(open_segmenter(network).stream(source(), temporal="fast"))
    assert len(masks) == FILE_GAP


@pytest.mark.parametrize("open_segmenter", ["gpu"], indirect=True)
def test_frames_in_gpu_memory_are_read_on_the_callers_thread(open_segmenter, double):
    segmenter, frames, threads = open_segmenter(finds_red, exact=False), walk(0, 9), set()
    array = GpuArray(double, (*SHAPE, 3))

    def on_gpu():
        for rgb in frames:
            threads.add(threading.current_thread())
            array.host[:] = rgb
            yield array

    assert np.array_equal(run(segmenter, on_gpu(), "fast")[0], run(segmenter, frames, "fast")[0])
    assert threads == {threading.current_thread()}
    double.memory.pop(array.host.ctypes.data)


@pytest.mark.parametrize("shape", [(1, 1), (2, 900), (700, 5)])
@on_cpu
def test_any_shape_of_frame(open_segmenter, shape):
    frames = [cv2.resize(rgb, shape[::-1]) for rgb in walk(0, 5)]
    assert [mask.shape for mask in run(open_segmenter(), frames, "fast")[0]] == [shape] * 5


@pytest.mark.parametrize("options", [{"temporal": "on"}, {"lookahead": -1}, {"lookahead": 0.5}])
@on_cpu
def test_bad_options_are_refused_at_once(open_segmenter, options):
    with pytest.raises(mfnet.InputError, match=next(iter(options))):
        open_segmenter().stream([], **options)
