from fractions import Fraction

import av
import numpy as np
import pytest

from mfnet.media.video import container
from tests.support.clips import read_clip, read_sound, write_clip


def test_sound_is_copied(process, tmp_path):
    source = write_clip(tmp_path / "in.mp4", range(30), audio="aac")
    assert "sound" not in str(process(source, tmp_path / "out.mp4").notes)
    assert np.array_equal(read_sound(tmp_path / "out.mp4"), read_sound(source))


@pytest.mark.parametrize("suffix", [".mp4", ".mov", ".mkv", ".webm"])
@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("in.ts", "aac"),
        ("in.mkv", "ac3"),
        ("in.mkv", "flac"),
        ("in.mkv", "libopus"),
        ("in.mov", "pcm_s16le"),
        ("in.mov", "pcm_alaw"),
    ],
)
def test_every_container_gets_the_sound(process, tmp_path, name, codec, suffix):
    source, output = write_clip(tmp_path / name, range(31), audio=codec), tmp_path / f"o{suffix}"
    result = process(source, output)
    assert (result.complete, len(read_clip(output)[0])) == (True, 31)
    assert len(read_sound(output)) == pytest.approx(48000, abs=3000)
    with av.open(source) as before, av.open(output) as after:
        converted = before.streams.audio[0].name != after.streams.audio[0].name
    assert converted == ("converted" in str(result.notes))


@pytest.mark.parametrize(
    ("name", "output", "render", "frames", "said"),
    [
        ("audio-stamp-repeats.mkv", "o.mp4", "overlay", 30, "repaired"),
        ("spatial-audio.mov", "o.mp4", "overlay", 30, "2 is left out: its codec, apple_apac"),
        ("opus.webm", "o.mov", "cutout", 30, "converted from opus to aac"),
        ("cut-inside-audio.mp4", "o.mp4", "overlay", 66, "damaged packets"),
        ("cut-inside-audio.mp4", "o.webm", "overlay", 66, "damaged packets"),
    ],
)
def test_awkward_sound(process, shared, tmp_path, name, output, render, frames, said):
    result = process(shared / "awkward" / name, tmp_path / output, render)
    assert (result.frames, len(read_clip(tmp_path / output)[0])) == (frames, frames)
    assert said in str(result.notes) and len(read_sound(tmp_path / output)) > 40000
    assert result.complete == ("cut" not in name)


@pytest.mark.parametrize("codec", ["aac", "ac3"])
@pytest.mark.parametrize("starts", [True, False], ids=["late", "never"])
def test_a_track_that_is_silent_at_the_start(process, tmp_path, codec, starts):
    source = write_clip(
        tmp_path / "in.mkv",
        range(360),
        audio=codec,
        sound_times=lambda index, pts: pts if starts and pts > 11 * 48000 else None,
    )
    process(source, tmp_path / "out.mp4")
    assert len(read_clip(tmp_path / "out.mp4")[0]) == 360
    with av.open(tmp_path / "out.mp4") as container:
        loud = [f.time for f in container.decode(audio=0) if np.abs(f.to_ndarray()).max() > 0.1]
    assert loud[2:3] == ([pytest.approx(11, abs=0.1)] if starts else [])


@pytest.mark.parametrize("suffix", [".mp4", ".webm"])
@pytest.mark.parametrize("second_start", [0, 10**6], ids=["restarts", "leaps"])
def test_sound_and_picture_stay_together_when_the_clock_jumps(
    process, tmp_path, second_start, suffix
):
    parts = [
        write_clip(tmp_path / f"{n}.ts", range(start, start + 60), audio="aac").read_bytes()
        for n, start in enumerate((30, second_start))
    ]
    (tmp_path / "in.ts").write_bytes(b"".join(parts))
    result = process(tmp_path / "in.ts", output := tmp_path / f"out{suffix}")
    times = read_clip(output)[0]
    assert len(times) == 120 and 0 < min(np.diff(times)) <= max(np.diff(times)) < 0.3
    with av.open(output) as container:
        heard = [frame.time for frame in container.decode(audio=0)]
    assert heard[-1] == pytest.approx(times[-1], abs=0.1)
    assert "clock jumps" in str(result.notes)


def test_sound_with_no_picture_in_sight_is_not_held_without_end(tmp_path, monkeypatch):
    clip, read = write_clip(tmp_path / "in.mkv", range(300), audio="aac"), []

    def is_picture(packet):
        read.append(packet)
        return packet.stream.type == "video"

    monkeypatch.setattr(container, "_LISTEN_BYTES", 50_000)
    with av.open(clip) as opened:
        container.ContainerSource(opened, "camera", Fraction(30), skip=is_picture)
    assert 10 < len(read) < 50  # of 770
