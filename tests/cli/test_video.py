import signal
import subprocess
import threading
import time
from fractions import Fraction
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import av
import numpy as np
import pytest
from PIL import Image

from mfnet import Segmenter
from mfnet.jobs.video import VideoOptions, process_video
from mfnet.media.video_in import FolderSource, Picture, Source
from mfnet.runtime.host import HostPipeline
from tests.support import toy
from tests.support.clips import picture, read_clip, read_sound, write_clip
from tests.support.commands import command, mfnet, refusal


@pytest.fixture
def video(toy_bundle):
    return lambda source, output, *more, **options: mfnet(
        "video", toy_bundle, source, "-o", output, *more, **options
    )


def assert_masks(masks, pictures):
    for mask, rgb in zip(masks, pictures, strict=True):
        assert np.abs(mask.astype(int) - toy.expected_mask(rgb)).mean() < 6  # 4:2:0 costs 4


@pytest.mark.parametrize(
    "clip",
    [
        {"times": range(0, 20020, 1001), "base": Fraction(1, 30000)},
        {"times": [0, 30, 45, 200, 210, 700, 733], "base": Fraction(1, 1000)},
        {"times": range(5), "shape": (49, 65), "pixels": "yuv444p"},
        {"times": range(5), "pixels": "yuv420p10le"},
        {"times": range(5), "full_range": True},
        {"times": range(5), "rotation": -90},
    ],
    ids=["ntsc", "variable rate", "odd size", "10-bit", "full range", "phone"],
)
def test_every_frame_keeps_its_time_and_gets_its_mask(video, tmp_path, clip):
    source = write_clip(tmp_path / "in: é.mp4", **clip)
    video(source, tmp_path / "out.mp4", "--render", "mask", "--crf", 8)
    times, masks = read_clip(tmp_path / "out.mp4")
    assert times == read_clip(source)[0]
    shown = (picture(n, clip.get("shape", (48, 64))) for n in range(len(clip["times"])))
    assert_masks(masks, [np.rot90(rgb, clip.get("rotation", 0) // 90) for rgb in shown])


def test_a_rotated_pyav_frame_has_a_mask_over_its_stored_pixels(toy_bundle, tmp_path):
    with (
        av.open(write_clip(tmp_path / "in.mp4", range(2), rotation=90)) as clip,
        Segmenter(toy_bundle) as segmenter,
    ):
        assert_masks(segmenter.stream(clip.decode(video=0)), map(picture, range(2)))


def test_a_tag_that_is_not_utf_8_does_not_matter(video, tmp_path):
    source = write_clip(tmp_path / "in.mp4", range(3))
    assert b"VideoHandler" in source.read_bytes()
    source.write_bytes(source.read_bytes().replace(b"VideoHandler", b"Vid\xe9oHandler"))
    video(source, tmp_path / "out.mp4")
    assert len(read_clip(tmp_path / "out.mp4")[0]) == 3


def test_audio_is_copied(video, tmp_path):
    video(source := write_clip(tmp_path / "in.mp4", range(30), audio="aac"), tmp_path / "out.mp4")
    assert np.array_equal(read_sound(tmp_path / "out.mp4"), read_sound(source))


def test_audio_that_a_container_cannot_hold_is_converted(video, tmp_path):
    video(write_clip(tmp_path / "in.mov", range(31), audio="pcm_s16le"), tmp_path / "out.webm")
    assert len(read_sound(tmp_path / "out.webm")) == pytest.approx(48000, abs=1000)


@pytest.mark.parametrize("suffix", [".mov", ".mkv"])
def test_a_cut_out_from_a_frame_folder(video, tmp_path, suffix):
    for n in range(12):
        Image.fromarray(picture(n, (49, 65))).save(tmp_path / f"frame{n}.png")
    video(tmp_path, output := tmp_path / f"out{suffix}", "--render", "cutout")
    frames, originals = (
        np.stack(read_clip(output, "rgba")[1]),
        np.stack([picture(n, (49, 65)) for n in range(12)]),
    )
    assert_masks(frames[..., 3], originals)
    assert np.abs(frames[..., :3].astype(int) - originals).mean() < 2


def test_refusals_come_before_any_work(tmp_path):
    source = write_clip(tmp_path / "in.mp4", range(3))
    (link := tmp_path / "link.mp4").symlink_to(source)
    assert "no alpha" in refusal(
        "video", "no bundle", source, "-o", tmp_path / "o.mp4", "--render", "cutout"
    )
    assert "is the input" in refusal("video", "no bundle", source, "-o", link)


@pytest.mark.parametrize(
    ("name", "options"), [("in.mkv", None), ("in.mp4", {"movflags": "faststart"})]
)
def test_a_truncated_video_gives_what_can_be_read(video, tmp_path, name, options):
    source = write_clip(tmp_path / name, range(90), options=options)
    source.write_bytes(source.read_bytes()[: source.stat().st_size // 2])
    errors = video(source, tmp_path / "out.mp4", status=1).stderr
    count = len(read_clip(tmp_path / "out.mp4")[0])
    assert 30 < count < 60 and f"truncated: it ended after {count} frames" in errors


def test_raw_frames_through_pipes(video):
    frames = np.stack([picture(n) for n in range(9)])
    done = video("-", "-", "--frame-size", "64x48", input=frames.tobytes(), text=False)
    assert_masks(np.frombuffer(done.stdout, np.uint8).reshape(9, 48, 64), frames)


def test_ctrl_c_leaves_a_playable_file(toy_bundle, tmp_path):
    arguments = command(
        "video", toy_bundle, "-", "-o", tmp_path / "out.mp4", "--frame-size", "640x480"
    )
    with subprocess.Popen(arguments, stdin=subprocess.PIPE) as job:
        job.stdin.write(picture(0, (480, 640)).tobytes() * 40)
        job.send_signal(signal.SIGINT)
        assert job.wait(60) == 130
    assert len(read_clip(tmp_path / "out.mp4")[0]) > 10


def test_a_url(video, tmp_path):
    write_clip(tmp_path / "in.mkv", range(20))
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        video(f"http://127.0.0.1:{server.server_port}/in.mkv", tmp_path / "out.mp4")
        server.shutdown()
    assert len(read_clip(tmp_path / "out.mp4")[0]) == 20


def test_many_videos_resume(toy_bundle, tmp_path):
    clips = [write_clip(tmp_path / f"{n}.mkv", range(n)) for n in (3, 4)]
    (tmp_path / "bad.mp4").write_text("no video")
    arguments = "video", toy_bundle, tmp_path / "bad.mp4", *clips, "-o", tmp_path / "out"
    assert "bad.mp4" in mfnet(*arguments, status=1).stderr
    assert "2 already done" in mfnet(*arguments, status=1).stdout
    assert len(read_clip(tmp_path / "out/4.mp4")[0]) == 4


@pytest.mark.parametrize("live", [True, False])
def test_only_a_live_source_drops_frames(tmp_path, live):
    class Camera(Source):
        rate, time_base = Fraction(30), Fraction(1, 30)

        def __iter__(self):
            return (Picture(rgb, n, 1) for n, rgb in enumerate([picture(0)] * 100))

    source, engine = Camera(), toy.ToyEngine(lambda images: time.sleep(0.02) or toy.network(images))
    source.live = live
    with Segmenter.over(HostPipeline(engine, toy.SIZE, 4, exact=False)) as segmenter:
        result = process_video(segmenter, source, tmp_path / "out.mp4", VideoOptions())
    times = read_clip(tmp_path / "out.mp4")[0]
    assert (len(times), result.frames + result.dropped, result.dropped > 0) == (
        result.frames,
        100,
        live,
    )
    assert times[-1] == pytest.approx(99 / 30, abs=0.001)


def test_an_engine_failure_keeps_the_frames_before_it(tmp_path):
    for n in range(8):
        Image.fromarray(picture(n) * np.uint8(n != 5)).save(tmp_path / f"{n}.png")
    engine = toy.ToyEngine(lambda images: toy.network(images) + (0 if images.any() else np.nan))
    with Segmenter.over(HostPipeline(engine, toy.SIZE, 1, exact=False)) as segmenter:
        source = FolderSource(tmp_path, Fraction(30))
        result = process_video(segmenter, source, tmp_path / "out.mp4", VideoOptions())
    assert "frame 6: the engine gave NaN" in result.problem
    assert len(read_clip(tmp_path / "out.mp4")[0]) == 5
