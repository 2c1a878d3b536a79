"""NVDEC and NVENC through PyAV, on a real GPU."""

import numpy as np
import pytest

pytestmark = pytest.mark.gpu
pytest.importorskip("av")
SHAPE = (360, 640)  # above the smallest that the cards take


@pytest.fixture
def render(tmp_path):
    """The notes, times and pictures of a clip that is rendered on that GPU, or in software."""
    from mfnet import Segmenter
    from mfnet.jobs.video import VideoOptions, process_video
    from mfnet.media.video.inputs import open_source
    from mfnet.runtime.host import HostPipeline
    from tests.support import toy
    from tests.support.clips import read_clip, write_clip

    clip = write_clip(tmp_path / "in.mp4", range(30), shape=SHAPE)

    def run(kind, *, decode_on=None, encode_on=None):
        output, options = tmp_path / "out.mp4", VideoOptions(kind, crf=8, gpu=encode_on)
        with Segmenter.over(HostPipeline(toy.ToyEngine(), toy.SIZE, 4, exact=False)) as segmenter:
            source = open_source(str(clip), gpu=decode_on)
            result = process_video(segmenter, source, output, options)
        times, pictures = read_clip(output, "rgb24")
        return result.notes[-1], times, np.array(pictures, int)

    return run


@pytest.mark.parametrize("kind", ["overlay", "mask"])
@pytest.mark.parametrize(("role", "name"), [("decode_on", "NVDEC"), ("encode_on", "h264_nvenc")])
def test_the_card_gives_what_software_does(render, kind, role, name):
    used, times, pictures = render(kind, **{role: 0})
    _, expected_times, expected = render(kind)
    assert times == expected_times
    assert np.abs(pictures - expected).mean() < 3
    if name == "h264_nvenc" and name not in used:
        pytest.skip("NVENC does not open on this card (the A100 and H100 have none)")
    assert name in used
