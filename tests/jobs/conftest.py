from fractions import Fraction

import pytest

from mfnet import Segmenter
from mfnet.jobs.video import VideoOptions, process_video
from mfnet.media.video.inputs import open_source


@pytest.fixture(scope="session")
def segmenter(toy_bundle):
    with Segmenter(toy_bundle) as opened:
        yield opened


@pytest.fixture
def process(segmenter):
    def run(source, output, render="overlay", **options):
        opened = open_source(str(source), rate=Fraction(30), **options)
        return process_video(segmenter, opened, output, VideoOptions(render, crf=8, gpu=None))

    return run
