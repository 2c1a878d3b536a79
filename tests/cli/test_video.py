import json
import logging
import os
import signal
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from functools import partial

import av
import numpy as np
import pytest
from typer import Exit

from mfnet import InputError, Segmenter
from mfnet.cli import video as cli
from mfnet.progress import log
from tests.support.clips import assert_masks, picture, read_clip, write_clip
from tests.support.commands import command, mfnet


@pytest.fixture
def video(toy_bundle, monkeypatch, caplog):
    """The command, in this process."""
    monkeypatch.setattr(cli, "stop_on_signals", threading.Event)
    monkeypatch.setattr(log, "propagate", True)
    caplog.set_level(logging.INFO, log.name)

    def run(sources, output=None, **options):
        cli.video(toy_bundle, list(map(str, sources)), output and str(output), **options)

    return run


def records(path):
    return list(map(json.loads, path.read_text().splitlines()))


def test_a_rotated_pyav_frame_has_a_mask_over_its_stored_pixels(toy_bundle, tmp_path):
    with (
        av.open(write_clip(tmp_path / "in.mp4", range(2), rotation=90)) as clip,
        Segmenter(toy_bundle) as segmenter,
    ):
        assert_masks(segmenter.stream(clip.decode(video=0)), map(picture, range(2)))


def test_refusals_come_before_any_work(tmp_path):
    source = write_clip(tmp_path / "in.mp4", range(3))
    (link := tmp_path / "link.mp4").symlink_to(source)
    with pytest.raises(InputError, match="no alpha"):
        cli.video("no bundle", [str(source)], str(tmp_path / "o.mp4"), "cutout")
    with pytest.raises(InputError, match="is the input"):
        cli.video("no bundle", [str(source)], str(link))


def test_raw_frames_through_pipes(toy_bundle, video, tmp_path):
    frames, table = np.stack([picture(n) for n in range(9)]), tmp_path / "found.jsonl"
    options = "--frame-size", "64x48", "--detections", table
    done = mfnet("video", toy_bundle, "-", "-o", "-", *options, input=frames.tobytes(), text=False)
    assert_masks(np.frombuffer(done.stdout, np.uint8).reshape(9, 48, 64), frames)
    with pytest.raises(InputError, match="--overwrite"):  # a pipe cannot be read again
        video(["-"], detections=table)
    assert [record["frame"] for record in records(table)] == list(range(9))


def test_a_named_file_is_replaced_only_by_a_complete_result(video, tmp_path, caplog):
    source, output = write_clip(tmp_path / "in.mkv", range(90)), tmp_path / "out.mp4"
    output.write_text("older")
    video([source], output)
    source.write_bytes(source.read_bytes()[: source.stat().st_size // 2])
    with pytest.raises(InputError, match="truncated"):
        video([source], output)
    (part,) = tmp_path.glob("out.*.partial.mp4")
    assert f"wrote {len(read_clip(part)[0])} frames to {part}" in caplog.text
    assert len(read_clip(output)[0]) == 90


def test_one_videos_detections_resume(video, tmp_path, caplog):
    source, table = write_clip(tmp_path / "in.mp4", range(60)), tmp_path / "found.jsonl"
    video([source], detections=table)
    whole = table.read_bytes()
    assert [record["frame"] for record in records(table)] == list(range(60))
    table.write_bytes(whole[: len(whole) // 2])
    video([source], detections=table)
    assert table.read_bytes() == whole and "already done" not in caplog.text
    video([source], detections=table)
    assert table.read_bytes() == whole and "already done" in caplog.text
    video([source], tmp_path / "out.mp4", detections=table)
    assert table.read_bytes() == whole.replace(b"null", b'"out.mp4"')


def test_many_videos_resume_and_replace_nothing(video, tmp_path, caplog, capsys):
    clips = [write_clip(tmp_path / f"{n}.mkv", range(n)) for n in (3, 4)]
    (tmp_path / "bad.avi").write_text("no video")
    (tmp_path / "4.mp4").write_text("another film")
    table = tmp_path / "found.jsonl"
    run = partial(video, [tmp_path / "bad.avi", *clips], tmp_path, detections=table)
    with pytest.raises(InputError, match=r"4\.mp4 is not known to be ours"):
        run()
    assert not (tmp_path / "3.mp4").exists() and not table.exists()
    for overwrite in (True, False):
        with pytest.raises(Exit):
            run(overwrite=overwrite)
    assert "bad.avi" in caplog.text and "2 already done" in capsys.readouterr().out
    assert len(read_clip(tmp_path / "4.mp4")[0]) == 4
    assert [record["mask"] for record in records(table)] == ["3.mp4"] * 3 + ["4.mp4"] * 4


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
