"""Programs that fork, call back, interrupt, stall or overload: each works, or fails at once."""

import contextvars
import itertools
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

import cv2
import numpy as np
import pytest

import mfnet
from mfnet.runtime import admission, segmenter
from mfnet.runtime.futures import Condition
from mfnet.runtime.host import HostPipeline
from tests.support import toy
from tests.support.commands import ROOT
from tests.support.toy import Gated, assert_mask_of, frame

FORKING = """
import os, signal, sys, numpy, mfnet
from mfnet import Segmenter
rgb = numpy.zeros((8, 8, 3), "uint8")

def in_child(action):
    if not os.fork():
        signal.alarm(60)
        try:
            print(action().shape)
        except mfnet.MfnetError as error:
            print(error)
        sys.exit()
    assert os.wait()[1] == 0

in_child(lambda: Segmenter(sys.argv[1]).predict(rgb))
parents = Segmenter(sys.argv[1], max_delay_ms=600_000)
parents.predict(rgb)
in_child(lambda: parents.predict(rgb))
in_child(lambda: next(parents.stream(iter([rgb]))))
in_child(lambda: Segmenter(sys.argv[1]))
parents.close()
in_child(lambda: Segmenter(sys.argv[1]))
"""


def test_a_forked_child_works_or_is_told_the_remedy(toy_bundle):
    command = [sys.executable, "-c", FORKING, toy_bundle]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    before, *after = done.stdout.splitlines()
    assert (done.returncode, before) == (0, "(8, 8)"), done.stderr
    assert ["'spawn'" in line for line in after] == [True] * 4


def after(future, action):
    """The future of `action()`, called from a done-callback."""
    outcome = Future()

    def callback(_):
        try:
            outcome.set_result(action())
        except Exception as error:
            outcome.set_exception(error)

    future.add_done_callback(callback)
    return outcome


def test_every_callback_may_predict_and_stream(open_segmenter):
    ours = open_segmenter(gated := Gated(), max_batch=1, max_pending=4)

    def more():
        return [ours.predict(frame(7)), *ours.stream(map(frame, (8, 9)))]

    outcomes = [after(ours.submit(frame(n)), more) for n in range(4)]
    gated.open.set()
    for outcome in outcomes:
        for n, mask in zip((7, 8, 9), outcome.result(30), strict=True):
            assert_mask_of(mask, frame(n))


def test_a_callback_that_waits_for_a_future_is_refused(open_segmenter):
    ours = open_segmenter(gated := Gated(), max_delay_ms=60_000)
    futures = [ours.submit(frame(n)) for n in range(4)]  # one batch, answered in order
    outcome = after(futures[0], futures[3].result)
    futures[1].add_done_callback(lambda _: sys.exit())
    gated.open.set()
    assert "done-callback" in str(outcome.exception(30))
    assert_mask_of(futures[3].result(30), frame(3))


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_close_returns_after_interrupts_at_any_moment():
    ours = mfnet.Segmenter.over(HostPipeline(toy.ToyEngine(), toy.SIZE, 4, exact=False))
    rgb, armed = frame(0), False

    def interrupt(*_):
        if armed:
            raise KeyboardInterrupt

    previous = signal.signal(signal.SIGALRM, interrupt)
    try:
        for delay in np.random.default_rng(0).uniform(1e-5, 1e-3, 1500):
            # Condition.wait, interrupted as it lets go of its lock, raises RuntimeError.
            with suppress(KeyboardInterrupt, RuntimeError):
                armed = True
                signal.setitimer(signal.ITIMER_REAL, delay)
                for _ in range(20):
                    ours.submit(rgb).done()
                    ours.predict(rgb)
            armed = False
    finally:
        armed = False
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert_mask_of(ours.submit(rgb).result(30), rgb)
    closer = threading.Thread(target=ours.close, daemon=True)
    closer.start()
    closer.join(30)
    assert not closer.is_alive()


def test_an_interrupt_never_leaves_the_condition_locked():
    condition = Condition()
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for delay in np.random.default_rng(0).uniform(1e-5, 1e-4, 1000):
            with suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, delay)
                while True:
                    with condition:
                        pass
            assert not condition._is_owned()
    finally:
        signal.signal(signal.SIGALRM, previous)


@pytest.mark.parametrize("burst", [1, 3])
def test_a_finished_mask_does_not_wait_for_the_next_frame(open_segmenter, burst):
    answered = threading.Semaphore(0)

    def camera():
        for start in range(0, 4 * burst, burst):
            yield from map(frame, range(start, start + burst))
            assert all(answered.acquire(timeout=30) for _ in range(burst))

    for n, mask in enumerate(open_segmenter().stream(camera())):
        assert_mask_of(mask, frame(n))
        answered.release()
    assert n == 4 * burst - 1


def test_a_stalled_source_can_be_left(open_segmenter):
    stall = threading.Event()
    masks = open_segmenter().stream(frame(n) for n in range(9) if n < 2 or stall.wait(60))
    assert_mask_of(next(masks), frame(0))
    masks.close()
    stall.set()


def test_a_source_sees_the_callers_context_and_can_stay_on_its_thread(open_segmenter):
    ours, seed = open_segmenter(), contextvars.ContextVar("seed")
    seed.set(5)
    for mask in ours.stream(frame(seed.get()) for _ in range(3)):
        assert_mask_of(mask, frame(5))
    rows = sqlite3.connect(":memory:").execute("values (0), (1), (2)")
    assert len(list(ours.stream((frame(n) for (n,) in rows), same_thread=True))) == 3
    frames, copies = itertools.tee(time.sleep(0.02) or frame(n) for n in range(5))
    for rgb, mask in zip(copies, ours.stream(frames), strict=True):
        assert_mask_of(mask, rgb)


def test_streams_lose_nothing_where_submit_would_drop(open_segmenter):
    ours = open_segmenter(max_pending=3, when_full="drop")

    def watch(first):
        seeds = range(first, first + 25)
        for n, mask in zip(seeds, ours.stream(map(frame, seeds)), strict=True):
            assert_mask_of(mask, frame(n))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(watch, (0, 100, 200)))
    assert ours.stats.dropped == 0


@pytest.mark.parametrize("room", [3, 6])
def test_a_fast_camera_loses_its_own_frames(open_segmenter, room):
    ours = open_segmenter(gated := Gated(), max_pending=room, max_batch=1, when_full="drop")
    fast = [ours.submit(frame(0), camera="fast") for _ in range(2)]
    while not all(future.running() for future in fast):
        time.sleep(0.01)
    fast += [ours.submit(frame(0), camera="fast") for _ in range(10)]
    slow = ours.submit(frame(1), camera="slow")
    fast += [ours.submit(frame(0), camera="fast") for _ in range(30)]
    gated.open.set()
    assert_mask_of(slow.result(30), frame(1))
    assert sum(future.cancelled() for future in fast) == ours.stats.dropped == 43 - room


def test_large_frames_fill_the_queue_sooner(open_segmenter, monkeypatch):
    monkeypatch.setattr(admission, "MAX_PENDING_PIXELS", 2 * 50 * 70)
    ours = open_segmenter(gated := Gated(), max_pending=12)
    with ThreadPoolExecutor(1) as pool:
        calls = [pool.submit(ours.submit, frame(n, (50, 70))) for n in range(3)]
        calls[1].result(30)
        time.sleep(0.1)
        waited = not calls[2].done()
        gated.open.set()
        assert_mask_of(calls[2].result(30).result(30), frame(2))
    assert waited


def test_opencv_keeps_to_the_quota(open_segmenter, monkeypatch):
    before = cv2.getNumThreads()
    monkeypatch.setattr(segmenter, "usable_cores", lambda: 3)
    try:
        for threads, kept in ((16, 3), (1, 1)):
            cv2.setNumThreads(threads)
            open_segmenter()
            assert cv2.getNumThreads() == kept
    finally:
        cv2.setNumThreads(before)
