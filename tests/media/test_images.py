import numpy as np
import pytest
from PIL import Image

from mfnet import InputError
from mfnet.media.folders import find_samples, list_images
from mfnet.media.images import read_image, read_truth
from mfnet.media.render import render
from tests.support.models import write_dataset
from tests.support.toy import frame

RGB = frame(0)
GREY = np.repeat(RGB[..., :1], 3, axis=2)
TRUTH = np.zeros((32, 48), bool)
TRUTH[8:24, 16:40] = True


@pytest.mark.parametrize(
    ("name", "image", "expected", "levels"),
    [
        ("grey.png", Image.fromarray(GREY[..., 0]), GREY, 0),
        ("sixteen.png", Image.fromarray(GREY[..., 0].astype(np.uint16) * 257), GREY, 0),
        ("sixteen.tif", Image.fromarray(GREY[..., 0].astype(np.uint16) * 257), GREY, 0),
        ("palette.png", Image.fromarray(GREY[..., 0]).convert("P"), GREY, 0),
        ("alpha.PNG", Image.fromarray(RGB).convert("RGBA"), RGB, 0),
        ("cmyk é.tiff", Image.fromarray(RGB).convert("CMYK"), RGB, 0),
    ],
)
def test_ordinary_images(tmp_path, name, image, expected, levels):
    image.save(tmp_path / name)
    assert np.abs(read_image(tmp_path / name).astype(int) - expected).max() <= levels


def test_exif_orientation(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(RGB)).save(tmp_path / "phone.png", exif=exif)
    assert np.array_equal(read_image(tmp_path / "phone.png"), RGB)


def test_truncated_and_oversized_images_are_named(tmp_path):
    Image.fromarray(RGB).save(path := tmp_path / "cut.jpg")
    path.write_bytes(path.read_bytes()[:900])
    Image.new("1", (20_000, 2)).save(tmp_path / "wide.png")
    for name, cause in (("cut.jpg", "truncated"), ("wide.png", "20000 x 2")):
        with pytest.raises(InputError, match=f"{name}.*{cause}"):
            read_image(tmp_path / name)


def instances(*labels):
    """TRUTH, with its left and right halves under two labels."""
    halves = np.where(np.arange(48) < 28, 1, 2) * TRUTH
    return np.array([np.zeros_like(labels[0]), *labels], np.uint8)[halves]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("bits.png", TRUTH),
        ("ones.png", TRUTH.astype(np.uint8)),
        ("bytes.png", TRUTH * np.uint8(255)),
        ("words.png", TRUTH * np.uint16(65535)),
        ("rgb.jpg", np.dstack([TRUTH * np.uint8(255)] * 3)),
        ("ids.png", instances(1, 2)),
        ("trans10k.png", instances((255, 0, 0), (255, 255, 255))),
        ("davis.png", instances((128, 0, 0), (0, 192, 0))),
        ("alpha.png", np.dstack([np.full((32, 48, 3), 255, np.uint8), TRUTH * np.uint8(255)])),
    ],
)
def test_masks_as_they_are_published(tmp_path, name, values):
    Image.fromarray(values).save(tmp_path / name)
    assert np.array_equal(read_truth(tmp_path / name), TRUTH)


def test_grey_instances_merge_on_request(tmp_path):
    Image.fromarray(instances(76, 255)).save(path := tmp_path / "grey.png")
    assert not np.array_equal(read_truth(path), TRUTH)
    assert np.array_equal(read_truth(path, merge_labels=True), TRUTH)


@pytest.mark.parametrize(
    "names", [("Imgs", "GT"), ("images", "masks"), ("DUTS-TR-Image", "DUTS-TR-Mask")]
)
def test_dataset_layouts(tmp_path, names):
    write_dataset(tmp_path, 3, first=9, names=names)
    (tmp_path / names[1] / "9.png").rename(tmp_path / names[1] / "9_mask.PNG")
    for litter in ("Thumbs.db", "._9.jpg", "notes.txt"):
        (tmp_path / names[0] / litter).write_text("x")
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


def test_rendering():
    rgb, mask = frame(1, (150, 40)), frame(2, (150, 40))[..., 0].copy()
    assert np.array_equal(render(rgb, mask, "cutout"), np.dstack([rgb, mask]))
    alpha = 0.55 * mask[..., None] / 255
    assert (
        np.abs(render(rgb, mask, "overlay") - (rgb * (1 - alpha) + alpha * (255, 48, 160))).max()
        <= 1
    )
