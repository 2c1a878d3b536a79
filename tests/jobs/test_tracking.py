from fractions import Fraction

import cv2
import numpy as np
import pytest

from mfnet.jobs.cuts import Cuts
from mfnet.jobs.files import Job, Selection
from mfnet.jobs.tracking import Tracker
from mfnet.jobs.video import VideoOptions, video_files
from mfnet.media.images import read_image
from mfnet.media.video.source import Picture
from tests.support.clips import write_clip


def box(x, y=0, side=20):
    return [x, y, x + side, y + side]


@pytest.mark.parametrize(("missing", "last_id"), [(0, 1), (25, 1), (35, 2)])
def test_a_moving_object_keeps_its_id_through_a_short_gap(missing, last_id):
    tracker, hidden = Tracker(), range(20, 20 + missing)
    ids = [tracker.ids([] if n in hidden else [box(4 * n)], n / 30) for n in range(60)]
    assert (ids[0], ids[-1]) == ([1], [last_id])


def test_objects_that_pass_each_other_keep_their_ids():
    tracker = Tracker()
    for n in range(40):
        assert tracker.ids([box(8 * n), box(320 - 8 * n, 5)], n / 30) == [1, 2]


def test_a_long_wait_between_frames_is_no_gap_and_a_speck_takes_no_id():
    tracker = Tracker()
    assert [tracker.ids([box(0, side=200)], time) for time in (0, 60)] == [[1], [1]]
    assert tracker.ids([box(90, 90)], 60.1) == [2]
    assert tracker.ids([box(90, 90), box(0, side=200)], 60.2) == [2, 1]


@pytest.mark.parametrize(("temporal", "pixels"), [("off", "yuv420p"), ("smooth", "yuv420p10le")])
def test_records_have_each_frames_time_and_no_id_crosses_a_cut(
    segmenter, tmp_path, monkeypatch, temporal, pixels
):
    def picture(n, shape):
        noise = np.random.default_rng(n // 5).integers(0, 90, (9, 16, 1), np.uint8)
        rgb = cv2.resize(noise.repeat(3, axis=2), shape[::-1], interpolation=cv2.INTER_NEAREST)
        rgb[30:60, 40 + n : 80 + n] = 255, 128, 0
        return rgb

    monkeypatch.setattr("tests.support.clips.picture", picture)
    times = [0, 30, 45, 200, 210, 700, 733, 4000, 4010, 4050]
    clip = write_clip(
        tmp_path / "in.mp4", times, base=Fraction(1, 1000), shape=(90, 160), pixels=pixels
    )
    options = VideoOptions(gpu=None, temporal=temporal, selection=Selection())
    (outcome,) = video_files(segmenter, [Job(clip, None, "in.mp4")], options)
    records = outcome.records
    assert [(r["frame"], round(r["time"] * 1000)) for r in records] == list(enumerate(times))
    assert [[one["id"] for one in r["objects"]] for r in records] == [[1]] * 5 + [[2]] * 5
    assert records[9]["objects"][0]["box"] == pytest.approx([49, 30, 89, 60], abs=3)


def test_cuts_are_found_in_real_clips_and_nowhere_else(shared):
    clips = sorted(path for path in (shared / "data/DAVIS").iterdir() if path.is_dir())
    paths = [path for clip in clips for path in sorted((clip / "Imgs").iterdir())[:8]]
    cuts = Cuts()
    found = [n for n, path in enumerate(paths) if cuts.is_cut(Picture(read_image(path), n, 1))]
    assert found == list(range(0, len(paths), 8))
