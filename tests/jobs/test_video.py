import io
import sys
from fractions import Fraction
from types import SimpleNamespace

import av
import numpy as np
import pytest
from PIL import Image

from mfnet import InputError, Segmenter
from mfnet.jobs.video import VideoOptions, process_video
from mfnet.media.render import render
from mfnet.media.video import codecs
from mfnet.media.video.inputs import FolderSource, open_source
from mfnet.runtime.host import HostPipeline
from mfnet.runtime.temporal import schedule
from tests.support import toy
from tests.support.clips import assert_masks, picture, read_clip, write_clip


@pytest.mark.parametrize(
    "clip",
    [
        {"times": range(0, 20020, 1001), "base": Fraction(1, 30000)},
        {"times": [0, 30, 45, 200, 210, 700, 733, 4000], "base": Fraction(1, 1000)},
        {"times": range(300, 380)},
        {"times": range(1)},
        {"times": range(5), "shape": (49, 65), "pixels": "yuv444p"},
        {"times": range(5), "pixels": "yuv420p10le"},
        {"times": range(5), "full_range": True},
    ],
    ids=["ntsc", "variable rate", "late", "one frame", "odd size", "10-bit", "full range"],
)
@pytest.mark.parametrize("kind", ["mask", "overlay"])
def test_every_frame_keeps_its_time_and_gets_its_mask(process, tmp_path, clip, kind):
    source = write_clip(tmp_path / "in: é.mp4", **clip)
    assert process(source, tmp_path / "out.mp4", kind).complete
    times, frames = read_clip(tmp_path / "out.mp4", "gray" if kind == "mask" else "rgb24")
    original_times, originals = read_clip(source, "rgb24")
    assert times == original_times
    if kind == "mask":
        assert_masks(frames, originals)
        return
    for frame, rgb in zip(frames, originals, strict=True):
        error = np.abs(frame - render(rgb, toy.expected_mask(rgb), kind).astype(int))
        assert np.median(error) < 4  # 4:2:0 blurs the outlines


@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize("rotation", [0, 90, 180, -90])
@pytest.mark.parametrize("pixels", ["yuv420p", "yuv422p10le"])
def test_video_is_turned_as_players_show_it(process, tmp_path, rotation, mirror, pixels):
    source = write_clip(
        tmp_path / "in.mp4", range(2), rotation=rotation, mirror=mirror, pixels=pixels
    )
    process(source, tmp_path / "out.mp4", "mask")
    shown = [np.rot90(picture(n), rotation // 90)[:, :: -1 if mirror else 1] for n in range(2)]
    assert_masks(read_clip(tmp_path / "out.mp4")[1], shown)


def test_a_tag_that_is_not_utf_8_does_not_matter(process, tmp_path):
    source = write_clip(tmp_path / "in.mp4", range(3))
    assert b"VideoHandler" in source.read_bytes()
    source.write_bytes(source.read_bytes().replace(b"VideoHandler", b"Vid\xe9oHandler"))
    process(source, tmp_path / "out.mp4")
    assert len(read_clip(tmp_path / "out.mp4")[0]) == 3


@pytest.mark.parametrize("suffix", [".mov", ".mkv"])
def test_a_cut_out_from_a_frame_folder(process, tmp_path, suffix):
    originals = np.stack([picture(n, (49, 65)) for n in range(12)])
    for n, rgb in enumerate(originals):
        Image.fromarray(rgb).save(tmp_path / f"frame{n}.png")
    process(tmp_path, output := tmp_path / f"out{suffix}", "cutout")
    frames = np.stack(read_clip(output, "rgba")[1])
    assert_masks(frames[..., 3], originals)
    assert np.abs(frames[..., :3].astype(int) - originals).mean() < 2


CONTAINERS = {
    "mkv": {"options": {"cluster_time_limit": "300"}},
    "mp4": {"options": {"movflags": "faststart"}},
    "avi": {"codec": "mpeg4"},
    "flv": {},
    "ts": {},
}


@pytest.mark.parametrize("start", [0, 300])
@pytest.mark.parametrize("ending", CONTAINERS)
def test_a_file_is_called_truncated_only_if_it_is(process, tmp_path, ending, start):
    source = write_clip(tmp_path / f"in.{ending}", range(start, start + 90), **CONTAINERS[ending])
    assert process(source, tmp_path / "whole.mp4").complete
    source.write_bytes(source.read_bytes()[: source.stat().st_size * 3 // 5 | 1])
    result = process(source, tmp_path / "out.mp4")
    count = len(read_clip(tmp_path / "out.mp4")[0])
    assert 20 < count < 70 and f"truncated: it ended after {count} frames" in result.problem


@pytest.mark.parametrize("ending", CONTAINERS)
def test_frames_lost_in_the_middle_are_reported(process, tmp_path, ending):
    source = write_clip(tmp_path / f"in.{ending}", range(90), keys=10, **CONTAINERS[ending])
    data = bytearray(source.read_bytes())
    data[len(data) // 2 : len(data) // 2 + 2500] = bytes(2500)
    source.write_bytes(data)
    result = process(source, tmp_path / "out.mp4")
    assert 60 < len(read_clip(tmp_path / "out.mp4")[0]) == result.frames < 90
    assert result.problem


def test_awkward_files(process, shared, tmp_path):
    awkward, output = shared / "awkward", tmp_path / "out.mp4"
    assert process(awkward / "long-subtitle.mkv", output).complete
    assert "ended after 45 frames" in process(awkward / "cut-late-clock.mp4", output).problem
    assert len(read_clip(output)[0]) == 45
    process(awkward / "mirrored.mp4", output, "mask")
    mask = read_clip(output)[1][0]
    assert mask[4, -4] > 128 > max(mask[4, 4], mask[-4, 4], mask[-4, -4])
    with pytest.raises(InputError, match="the codec brhq, which has no decoder"):
        process(awkward / "unknown-codec.mov", output)


def test_frames_from_before_zero_play(process, tmp_path):
    options = {"avoid_negative_ts": "disabled"}
    source = write_clip(tmp_path / "in.ts", range(-60, -30), options=options)
    assert process(source, tmp_path / "out.mp4").frames == 30
    assert set(np.diff(read_clip(tmp_path / "out.mp4")[0])) == {Fraction(1, 30)}


@pytest.mark.parametrize(("kind", "channels"), [("mask", 1), ("overlay", 3), ("cutout", 4)])
def test_raw_frames_keep_the_first_size(process, tmp_path, monkeypatch, kind, channels):
    parts = [write_clip(tmp_path / f"{n}.h264", range(3), shape=(n, 64)) for n in (48, 96)]
    (tmp_path / "in.h264").write_bytes(b"".join(part.read_bytes() for part in parts))
    monkeypatch.setattr(sys, "stdout", SimpleNamespace(buffer=io.BytesIO()))
    process(tmp_path / "in.h264", "-", kind)
    assert len(sys.stdout.buffer.getvalue()) == 6 * 48 * 64 * channels


def test_an_engine_failure_keeps_the_frames_before_it(tmp_path):
    for n in range(8):
        Image.fromarray(picture(n) * np.uint8(n != 5)).save(tmp_path / f"{n}.png")
    engine = toy.ToyEngine(lambda images: toy.network(images) + (0 if images.any() else np.nan))
    with Segmenter.over(HostPipeline(engine, toy.SIZE, 1, exact=False)) as segmenter:
        source = FolderSource(tmp_path, Fraction(30))
        result = process_video(segmenter, source, tmp_path / "out.mp4", VideoOptions())
    assert "frame 6: the engine gave NaN" in result.problem
    assert len(read_clip(tmp_path / "out.mp4")[0]) == 5


def test_software_takes_over_where_nvidia_codecs_do_not_open(segmenter, tmp_path, monkeypatch):
    missing_card = 99
    source = open_source(str(write_clip(tmp_path / "in.mp4", range(3))), gpu=missing_card)
    monkeypatch.setattr(codecs, "_gpu_opens", lambda gpu: True)  # so that NVENC itself must refuse
    result = process_video(segmenter, source, tmp_path / "out.mp4", VideoOptions(gpu=missing_card))
    assert result.notes == ("decoded by software, encoded by libx264",)
    assert len(read_clip(tmp_path / "out.mp4")[0]) == 3


def test_nvenc_knows_every_option_that_it_is_given():
    if "h264_nvenc" not in av.codecs_available:
        pytest.skip("this PyAV was built without NVENC")
    known = av.CodecContext.create("h264_nvenc", "w").supported_options
    options = {option.name: option for option in (*known.generic, *known.private)}
    for preset in codecs.PRESETS:
        given = codecs.Encoding(preset).options("h264_nvenc")
        assert given.keys() <= options.keys()
        assert given["preset"] in [choice.name for choice in options["preset"].choices]


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("temporal", ["smooth", "fast"])
def test_temporal_modes_give_each_frame_its_mask(tmp_path, temporal, live, monkeypatch):
    monkeypatch.setattr(schedule, "flow_seconds", lambda: 0)  # or the toy would be quicker
    scenes = [picture(n // 12) for n in range(24)]  # two still ones, with a cut between them
    for n, rgb in enumerate(scenes):
        Image.fromarray(rgb).save(tmp_path / f"{n}.png")
    source, options = FolderSource(tmp_path, Fraction(30)), VideoOptions("mask", temporal=temporal)
    source.live, source.slack_seconds = live, 600
    with Segmenter.over(HostPipeline(toy.ToyEngine(), toy.SIZE, 4, exact=False)) as segmenter:
        assert process_video(segmenter, source, tmp_path / "out.mp4", options).complete
        assert (segmenter.stats.frames < 24) == (temporal == "fast")
    assert_masks(read_clip(tmp_path / "out.mp4")[1], scenes)
