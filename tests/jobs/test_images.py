import numpy as np
import pytest
from PIL import Image

from mfnet import Segmenter
from mfnet.jobs import images
from mfnet.jobs.files import Job
from mfnet.media.images import read_image
from mfnet.media.jpeg import read_reduced
from mfnet.runtime.host import HostPipeline
from tests.support import toy


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_a_large_jpeg_gets_its_whole_upright_mask(tmp_path, orientation, exact):
    job, exif = Job(tmp_path / "a.jpg", tmp_path / "a.png"), Image.Exif()
    exif[0x112] = orientation
    Image.fromarray(toy.frame(0, (603, 1001))).save(job.source, exif=exif)
    assert sorted(read_reduced(job.source, 128)[0].shape) == [3, 151, 251]
    with Segmenter.over(HostPipeline(toy.ToyEngine(), toy.SIZE, 1, exact=exact)) as segmenter:
        assert [outcome.error for outcome in images.predict_files(segmenter, [job])] == [None]
    mask = np.asarray(Image.open(job.output))
    toy.assert_mask_of(mask, read_image(job.source), levels=1 if exact else 8)


@pytest.mark.parametrize(("room", "most"), [(1, 1), (2 * 50 * 70, 2)])
def test_reading_ahead_is_bounded_by_pixels(segmenter, tmp_path, monkeypatch, room, most):
    monkeypatch.setattr(images, "_PIXELS_AT_ONCE", room)
    Image.fromarray(toy.frame(0, (50, 70))).save(source := tmp_path / "in.bmp")
    started = []
    monkeypatch.setattr(images, "read_image", lambda p: started.append(p) or read_image(p))
    jobs = [Job(source, tmp_path / f"{n}.png") for n in range(12)]
    for done, outcome in enumerate(images.predict_files(segmenter, jobs)):
        assert outcome.error is None and len(started) - done <= most
    assert len(started) == 12
