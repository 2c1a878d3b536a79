"""The figures of `measure video` and `measure photos`, without the programs that they start."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from mfnet import EngineError
from mfnet.benchmarks import photos, video
from mfnet.benchmarks.programs import python_seconds
from tests.support import toy
from tests.support.models import write_dataset


@pytest.fixture
def frames(tmp_path):
    return write_dataset(tmp_path / "clip", 3, names=("Imgs",)) / "Imgs"


def test_video_figures(toy_bundle, frames, monkeypatch):
    monkeypatch.setattr(video, "eager_model", lambda *_: SimpleNamespace(mask=toy.expected_mask))
    monkeypatch.setattr(video, "SIZES", {"small": (96, 64)})
    monkeypatch.setattr(video, "_ENGINE_SECONDS", 0.01)
    monkeypatch.setattr(video, "python_seconds", lambda *_: 2)
    monkeypatch.setattr(video, "footprint", lambda *_: {"startup_seconds": 1})
    found = video.video_figures(video.VideoPlan(toy_bundle, frames, 4, 0.01, ["ultrafast"], 1))
    rates, beside = found["small"], found["small"]["ultrafast_floor"]
    assert rates["ultrafast"] == 4 / 2 and "veryfast" not in rates
    assert beside["floor"] < beside["codecs_alone"]
    assert beside["share_of_floor"] == pytest.approx(beside["running"] / beside["floor"])


def test_photo_figures_leave_out_the_start(toy_bundle, frames, monkeypatch):
    def seconds(*arguments):
        return 3 + len(list(Path(arguments[4]).iterdir())) / 10

    monkeypatch.setattr(photos, "python_seconds", seconds)
    monkeypatch.setattr(photos, "_ENGINE_SECONDS", 0.01)
    found = photos.photo_figures(toy_bundle, frames, 22)
    assert (found["running"], found["whole_command"]) == pytest.approx((10, 5))


def test_a_program_that_fails_gives_its_reason():
    with pytest.raises(EngineError, match=r"fails: no bundle$"):
        python_seconds("-c", "raise SystemExit('starting\\nno bundle')")
