import os
import signal
import subprocess
import time
from contextlib import contextmanager, suppress

import av
import numpy as np
import pytest

from mfnet import Segmenter
from tests.support.clips import assert_masks, picture, read_clip, write_clip
from tests.support.commands import command, mfnet, refusal


@pytest.fixture
def video(toy_bundle):
    return lambda source, output, *more, **options: mfnet(
        "video", toy_bundle, source, "-o", output, *more, **options
    )


def test_a_rotated_pyav_frame_has_a_mask_over_its_stored_pixels(toy_bundle, tmp_path):
    with (
        av.open(write_clip(tmp_path / "in.mp4", range(2), rotation=90)) as clip,
        Segmenter(toy_bundle) as segmenter,
    ):
        assert_masks(segmenter.stream(clip.decode(video=0)), map(picture, range(2)))


def test_refusals_come_before_any_work(tmp_path):
    source = write_clip(tmp_path / "in.mp4", range(3))
    (link := tmp_path / "link.mp4").symlink_to(source)
    assert "no alpha" in refusal(
        "video", "no bundle", source, "-o", tmp_path / "o.mp4", "--render", "cutout"
    )
    assert "is the input" in refusal("video", "no bundle", source, "-o", link)


def test_raw_frames_through_pipes(video):
    frames = np.stack([picture(n) for n in range(9)])
    done = video("-", "-", "--frame-size", "64x48", input=frames.tobytes(), text=False)
    assert_masks(np.frombuffer(done.stdout, np.uint8).reshape(9, 48, 64), frames)


def test_a_named_file_is_replaced_only_by_a_complete_result(video, tmp_path):
    source, output = write_clip(tmp_path / "in.mkv", range(90)), tmp_path / "out.mp4"
    output.write_text("older")
    video(source, output)
    source.write_bytes(source.read_bytes()[: source.stat().st_size // 2])
    errors = video(source, output, status=1).stderr
    (part,) = tmp_path.glob("out.*.partial.mp4")
    assert f"wrote {len(read_clip(part)[0])} frames to {part}" in errors and "truncated" in errors
    assert len(read_clip(output)[0]) == 90


def test_many_videos_resume_and_replace_nothing(toy_bundle, tmp_path):
    clips = [write_clip(tmp_path / f"{n}.mkv", range(n)) for n in (3, 4)]
    (tmp_path / "bad.avi").write_text("no video")
    (tmp_path / "4.mp4").write_text("another film")
    arguments = "video", toy_bundle, tmp_path / "bad.avi", *clips, "-o", tmp_path
    assert "4.mp4 is not known to be ours" in refusal(*arguments)
    assert not (tmp_path / "3.mp4").exists()
    assert "bad.avi" in mfnet(*arguments, "--overwrite", status=1).stderr
    assert "2 already done" in mfnet(*arguments, status=1).stdout
    assert len(read_clip(tmp_path / "4.mp4")[0]) == 4


def playable_frames(folder):
    count = 0
    for path in folder.glob("[!.]*"):
        with suppress(av.FFmpegError, IndexError), av.open(path) as container:
            for _ in container.decode(video=0):
                count += 1
    return count


@contextmanager
def recording(bundle, folder, output):
    """The command, with ten seconds of a recording that goes on, once it has written some."""
    data = write_clip(folder / "clip.ts", range(300), audio="aac", keys=30)
    os.mkfifo(camera := folder / "camera.ts")
    (folder / "out").mkdir()
    with subprocess.Popen(command("video", bundle, camera, "-o", folder / "out" / output)) as job:
        try:
            with camera.open("wb", buffering=0) as pipe:
                pipe.write(data.read_bytes())
                deadline = time.monotonic() + 120
                while playable_frames(folder / "out") < 100:
                    assert job.poll() is None and time.monotonic() < deadline
                    time.sleep(0.05)
                yield job
        finally:
            job.kill()


@pytest.mark.parametrize(
    ("number", "output", "status"),
    [
        (signal.SIGINT, ".", 130),
        (signal.SIGHUP, "camera.mp4", 130),
        (signal.SIGKILL, "camera.mp4", -9),
        (signal.SIGKILL, "camera.mkv", -9),
    ],
)
def test_a_recording_plays_however_it_is_ended(toy_bundle, tmp_path, number, output, status):
    with recording(toy_bundle, tmp_path, output) as job:
        job.send_signal(number)
        assert job.wait(60) == status
    (written,) = (tmp_path / "out").glob("camera.m??")
    assert len(read_clip(written)[0]) >= 100
