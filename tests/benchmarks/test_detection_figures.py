"""The figures of `measure tiles` and `measure detections`."""

import numpy as np
import pytest
from PIL import Image

from mfnet.benchmarks import detections, small_scenes, tiles
from tests.support.clips import write_clip


@pytest.fixture
def data(tmp_path):
    """Close-ups of a square that the toy network sees."""
    rgb, truth = np.full((120, 160, 3), (0, 0, 100), np.uint8), np.zeros((120, 160), np.uint8)
    rgb[40:70, 100:130], truth[40:70, 100:130] = (255, 128, 0), 255
    for name, pixels in (("Imgs", rgb), ("GT", truth)):
        (tmp_path / name).mkdir()
        Image.fromarray(pixels).save(tmp_path / name / "a.png")
    return tmp_path


def test_tile_figures(toy_bundle, data, monkeypatch):
    monkeypatch.setattr(small_scenes, "SHAPE", (600, 800))
    made = small_scenes.scene(tiles._labelled(data), np.random.default_rng(0))
    shares = [made.truth[window].sum() / made.truth.size for window in made.windows]
    assert len(shares) == 8 and min(shares) > 0.0005 and max(shares) < 0.0045
    assert (made.rgb[..., 0] > 127)[made.truth].mean() > 0.9
    found = tiles.tile_figures(toy_bundle, data, 1, 0, None)
    assert found["whole"]["iou"] < found["tiles"]["iou"] > 0.85
    assert (found["tiles"]["share_found"], found["tiles"]["false_alarms_when_empty"]) == (1, 0)


def test_detection_rates(toy_bundle, data, monkeypatch):
    monkeypatch.setattr(detections, "_ENGINE_SECONDS", 0.01)
    for source in (data, write_clip(data / "clip.mp4", range(3))):
        found = detections.detection_rates(toy_bundle, source, 1)
        assert found["floor"] < min(found["decoding_alone"], found["engine_alone"])
        assert found["share_of_floor"] == pytest.approx(found["running"] / found["floor"], abs=0.01)
