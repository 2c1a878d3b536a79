import json
import subprocess
import sys

import cv2
import numpy as np
import pytest

from mfnet import InputError
from mfnet.benchmarks.clip_files import find_clips
from mfnet.benchmarks.clips import clip_report
from mfnet.benchmarks.flicker import Flicker
from mfnet.engines.base import Placement
from mfnet.runtime.temporal import schedule
from tests.support import toy
from tests.support.clips import write_clip
from tests.support.commands import ROOT

WIDE = cv2.resize(np.random.default_rng(0).integers(0, 256, (12, 26, 3), np.uint8), (160, 72))
PAN = [WIDE[:, 2 * n : 2 * n + 96] for n in range(13)]


def write_frames(images, masks=None):
    for folder in filter(None, (images, masks)):
        folder.mkdir(parents=True)
    for n, rgb in enumerate(PAN):
        cv2.imwrite(images / f"{n}.jpg", rgb[..., ::-1])
        if masks:
            cv2.imwrite(masks / f"{n}.png", (toy.expected_mask(rgb) > 127) * np.uint8(255))


@pytest.fixture
def clips(tmp_path):
    write_frames(tmp_path / "a/Imgs", tmp_path / "a/GT")
    write_frames(tmp_path / "b/day1")
    write_clip(tmp_path / "c.mp4", range(8))
    return tmp_path


def test_clips_are_found_in_any_layout(clips):
    write_frames(clips / "d/JPEGImages/480p/cat", clips / "d/Annotations/480p/cat")
    found = {
        one.path.relative_to(clips).as_posix(): bool(one.read().truths) for one in find_clips(clips)
    }
    assert found == {"a": True, "b/day1": False, "c.mp4": False, "d/JPEGImages/480p/cat": True}
    assert [one.path for one in find_clips(clips / "a")] == [clips / "a"]
    with pytest.raises(InputError, match="no video and no folder of frames"):
        find_clips(clips / "missing")


def test_motion_is_no_flicker():
    flicker, masks = Flicker(PAN), list(map(toy.expected_mask, PAN))
    blinking = [mask // (1 + n % 2) for n, mask in enumerate(masks)]
    assert 3 * flicker(masks) < min(flicker([masks[0]] * 13), flicker(blinking))


def test_the_report_has_every_mode_and_the_scores_of_labelled_clips(clips, toy_bundle, monkeypatch):
    monkeypatch.setattr(schedule, "flow_seconds", lambda: 0)
    (report,) = clip_report([toy_bundle], [clips / "a", clips / "b"], 0.01, Placement(), still=True)
    modes, (labelled, unlabelled) = report["modes"], report["by_clip"].values()
    runs = [modes[name]["network_runs"] for name in ("off", "smooth", "fast", "fast, live")]
    assert runs == pytest.approx([1, 1, 3 / 13, 5 / 13])
    assert report["still_camera"]["fast"]["network_runs"] == pytest.approx(3 / 13)
    assert modes["off"]["drift"] == 0 < modes["fast"]["drift"]
    assert modes["fast"]["s_measure"] == pytest.approx(labelled["fast"]["s_measure"])
    assert "s_measure" not in unlabelled["skipping, as fast"]


def test_the_command_needs_no_pytorch(clips, toy_bundle):
    program = "import sys; sys.modules['torch'] = None; from mfnet.cli.main import mfnet; mfnet()"
    options = "--clips", clips, "--seconds", "0.01", "--json", clips / "found.json"
    command = sys.executable, "-c", program, "benchmark", toy_bundle, *options
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert "weighted F" in done.stdout and "skipping, as fast" in done.stdout, done.stderr
    assert len(json.loads((clips / "found.json").read_text())["clips"][0]["by_clip"]) == 3
