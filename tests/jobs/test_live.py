import time
from fractions import Fraction

import numpy as np
import pytest

from mfnet.jobs.relay import Relay
from mfnet.media.video import inputs
from mfnet.media.video.container import without_password
from mfnet.media.video.source import Picture, Source
from tests.support.cameras import rtsp_camera, serving_folder, write_playlist
from tests.support.clips import picture, read_clip, write_clip


def test_rtsp_works_without_udp_and_is_reconnected(process, tmp_path, monkeypatch):
    monkeypatch.setattr(inputs, "STALL_SECONDS", 2)
    hangs_up, stalls = (45, 0), (45, 30)
    with rtsp_camera([hangs_up, stalls, hangs_up]) as address:
        url = f"rtsp://user:secret@{address}/camera"
        result = process(url, tmp_path / "out.mp4", reconnect_seconds=2)
    times = read_clip(tmp_path / "out.mp4")[0]
    assert (result.frames + result.dropped, result.gaps, len(times)) == (135, 2, result.frames)
    assert min(np.diff(times)) > 0
    assert "did not come back" in result.problem and "secret" not in result.problem


@pytest.mark.parametrize(
    "rest",
    [
        "admin:se@cret@camera:554/main",
        "admin:se/cr?et@camera:554/main",
        "secret@camera:554",
        "camera:554/user=admin_password=secret_channel=1.sdp",
        "camera:554?token=secret",
    ],
)
def test_messages_name_only_a_urls_host(rest):
    assert without_password(f"rtsp://{rest}") == "rtsp://camera:554"


@pytest.mark.parametrize(
    ("answers", "frames", "gaps"),
    [
        ([[0, 1], [0, 1, 2, 3], [2, 3, 4]], 150, 0),
        ([[0, 1], None, None, [0, 1, 2], [1, 2, 3, 4]], 150, 0),
        ([[0, 1], None, None, [0, 1, 2, 3, 4]], 150, 0),
        ([[0, 1], [4]], 90, 1),
    ],
    ids=["bursts", "an outage", "finished during an outage", "segments expired"],
)
def test_hls_gives_every_frame_that_is_listed_once(process, tmp_path, answers, frames, gaps):
    playlist, answers = tmp_path / "live.m3u8", list(answers)
    options = {"hls_time": "1", "hls_list_size": "0"}
    write_clip(playlist, range(150), keys=30, options=options)

    def next_answer(path):
        if path.endswith(".m3u8") and answers:
            playlist.unlink(missing_ok=True)
            if segments := answers.pop(0):
                write_playlist(playlist, segments, finished=not answers)

    with serving_folder(tmp_path, next_answer) as address:
        url = f"http://{address}/live.m3u8"
        result = process(url, tmp_path / "out.mp4", reconnect_seconds=60)
    assert (result.frames, result.gaps, result.complete) == (frames, gaps, not gaps)
    assert len(read_clip(tmp_path / "out.mp4")[0]) == frames


def test_a_finished_playlist_says_if_a_segment_is_missing(process, tmp_path):
    options = {"hls_time": "1", "hls_list_size": "0"}
    write_clip(tmp_path / "film.m3u8", range(90), keys=30, options=options)
    with serving_folder(tmp_path) as address:
        assert process(f"http://{address}/film.m3u8", tmp_path / "out.mp4").complete
        (tmp_path / "film1.ts").unlink()
        result = process(f"http://{address}/film.m3u8", tmp_path / "out.mp4")
    assert result.frames == 60 and "missing" in result.problem


def test_a_file_at_a_url_is_not_live_even_with_no_duration(process, tmp_path):
    write_clip(tmp_path / "in.h264", range(20))
    with serving_folder(tmp_path) as address:
        assert process(f"http://{address}/in.h264", tmp_path / "out.mp4").complete
    assert len(read_clip(tmp_path / "out.mp4")[0]) == 20


class Burst(Source):
    def __init__(self, rate, live):
        super().__init__()
        self.rate, self.time_base, self.live = rate, 1 / rate, live
        self.slack_seconds = float(5 / rate)

    def __iter__(self):
        rgb = picture(0)
        for pts in range(40):
            yield Picture(rgb, pts, 1)
            yield "sound"


@pytest.mark.parametrize(
    ("rate", "live", "drops"), [(1000, True, True), (1, True, False), (1000, False, False)]
)
def test_only_a_live_source_that_outruns_its_reader_loses_pictures(rate, live, drops):
    source = Burst(Fraction(rate), live)
    relay = Relay(iter(source), source, lambda: False)
    items = [time.sleep(0.01) or item for item in relay]
    times = [item.pts for item in items if item != "sound"]
    assert (len(times) + relay.dropped, relay.dropped > 0) == (40, drops)
    assert (times[-1], items.count("sound")) == (39, 40)
