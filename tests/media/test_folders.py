import numpy as np
import pytest
from PIL import Image

from mfnet import InputError
from mfnet.media.folders import find_samples, list_images
from tests.support.models import write_dataset


@pytest.mark.parametrize(
    "names", [("Imgs", "GT"), ("im", "gt"), ("images", "masks"), ("DUTS-TR-Image", "DUTS-TR-Mask")]
)
def test_dataset_layouts(tmp_path, names):
    write_dataset(tmp_path, 3, first=9, names=names)
    (tmp_path / names[1] / "9.png").rename(tmp_path / names[1] / "9_mask.PNG")
    for litter in ("Thumbs.db", "._9.jpg", "notes.txt"):
        (tmp_path / names[0] / litter).write_text("x")
    (tmp_path / "labels").mkdir()
    (tmp_path / "labels/9.txt").write_text("0 0.5 0.5 0.1 0.1")
    pairs = [(sample.image.name, sample.mask.name) for sample in find_samples(tmp_path)]
    assert pairs == [("9.jpg", "9_mask.PNG"), ("10.jpg", "10.png"), ("11.jpg", "11.png")]


def test_dataset_faults_are_named(tmp_path):
    write_dataset(tmp_path, 2)
    Image.new("L", (5, 5)).save(tmp_path / "GT/0.png")
    with pytest.raises(InputError, match=r"0\.png is 5 x 5"):
        find_samples(tmp_path)[0].read()
    (tmp_path / "GT/1.png").unlink()
    with pytest.raises(InputError, match=r"pairs with .*1\.jpg"):
        find_samples(tmp_path)
    with pytest.raises(InputError, match="no images"):
        list_images(tmp_path)


def test_vocs_folders(tmp_path, caplog):
    write_dataset(tmp_path, 3, names=("JPEGImages", "SegmentationClass", "SegmentationObject"))
    (tmp_path / "Annotations").mkdir()
    (tmp_path / "Annotations/0.xml").write_text("<annotation/>")
    (tmp_path / "SegmentationClass/1.png").unlink()
    masks = [sample.mask for sample in find_samples(tmp_path)]
    assert masks == [tmp_path / f"SegmentationClass/{n}.png" for n in (0, 2)]
    assert "left out 1 of 3" in caplog.text
    assert len(find_samples(tmp_path, labels=False)) == 3


def test_a_picture_a_few_pixels_off_is_resized_to_its_mask_and_counted(tmp_path, caplog):
    write_dataset(tmp_path, 3)
    mask = Image.open(path := tmp_path / "GT/1.png").crop((0, 0, 126, 95))
    mask.save(path)
    rgb, truth = find_samples(tmp_path)[1].read()
    assert rgb.shape == (95, 126, 3) and np.array_equal(truth, np.asarray(mask) > 0)
    assert "1 of 3 images are a few pixels off" in caplog.text


def test_a_mask_on_its_side_is_refused_however_square(tmp_path):
    write_dataset(tmp_path, 1, shape=(96, 98))
    Image.open(path := tmp_path / "GT/0.png").transpose(Image.Transpose.ROTATE_90).save(path)
    with pytest.raises(InputError, match="upright"):
        find_samples(tmp_path)[0].read()
