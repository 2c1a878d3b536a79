import cv2
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from mfnet import InputError
from mfnet.media.images import read_image, rgb_from_pillow
from tests.support.properties import seeded
from tests.support.toy import frame

RGB = frame(0)
GREY = np.repeat(RGB[..., :1], 3, axis=2)


@pytest.mark.parametrize(
    ("name", "image", "expected", "levels"),
    [
        ("grey.png", Image.fromarray(GREY[..., 0]), GREY, 0),
        ("sixteen.png", Image.fromarray(GREY[..., 0].astype(np.uint16) * 257), GREY, 0),
        ("sixteen.tif", Image.fromarray(GREY[..., 0].astype(np.uint16) * 257), GREY, 0),
        ("palette.png", Image.fromarray(GREY[..., 0]).convert("P"), GREY, 0),
        ("grey-alpha.png", Image.fromarray(GREY[..., 0]).convert("LA"), GREY, 0),
        ("bits.tif", Image.fromarray(GREY[..., 0] > 99), (GREY > 99) * 255, 0),
        ("integers.tif", Image.fromarray(GREY[..., 0].astype(np.int32)), GREY, 0),
        ("dark.png", Image.fromarray(GREY[..., 0].astype(np.uint16) // 20 * 257), GREY // 20, 0),
        ("dark.pgm", Image.fromarray(GREY[..., 0].astype(np.uint16) * 16), GREY // 16, 0),
        ("cmyk.jpg", Image.new("RGB", (9, 9), (200, 90, 20)).convert("CMYK"), (200, 90, 20), 2),
        (
            "clear.png",
            Image.fromarray(RGB // 128 * 99).convert("RGBA").quantize(),
            RGB // 128 * 99,
            0,
        ),
        ("alpha.PNG", Image.fromarray(RGB).convert("RGBA"), RGB, 0),
        ("cmyk é.tiff", Image.fromarray(RGB).convert("CMYK"), RGB, 0),
    ],
)
def test_ordinary_images(tmp_path, name, image, expected, levels):
    image.save(tmp_path / name)
    assert np.abs(read_image(tmp_path / name).astype(int) - expected).max() <= levels
    with Image.open(tmp_path / name) as opened:
        assert np.array_equal(rgb_from_pillow(opened), read_image(tmp_path / name))


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("picture", [GREY[..., 0], RGB], ids=["grey", "colour"])
def test_a_cameras_bits_in_a_sixteen_bit_file(tmp_path, bits, name, picture):
    samples = np.round(picture / 255 * (2**bits - 1)).astype(np.uint16)
    cv2.imwrite(path := tmp_path / name, np.atleast_3d(samples)[..., ::-1])
    assert (read_image(path) == np.atleast_3d(picture)).all()
    with Image.open(path) as opened:
        assert all((rgb_from_pillow(opened) == np.atleast_3d(picture)).all() for _ in range(2))


def test_sixteen_bit_tiffs_in_planes_or_in_negative(tmp_path):
    path, planes = tmp_path / "a.tif", np.moveaxis(RGB, 2, 0).astype(np.uint16)
    tifffile.imwrite(path, (255 - planes[0]) * 257, photometric="miniswhite")
    assert np.array_equal(read_image(path), GREY)
    tifffile.imwrite(path, planes * 257, photometric="rgb", planarconfig="separate")
    assert np.array_equal(read_image(path), RGB)
    tifffile.imwrite(path, planes * 16, photometric="rgb", planarconfig="separate")
    with pytest.raises(InputError, match="interleaved"):
        read_image(path)


@pytest.mark.parametrize("turn", range(1, 9))
def test_exif_orientation(tmp_path, turn):
    image = Image.fromarray(RGB)
    (exif := image.getexif())[0x0112] = turn
    expected = np.asarray(ImageOps.exif_transpose(image))
    for name in ("a.png", "a.tif", "a.webp"):
        image.save(tmp_path / name, exif=exif, lossless=True)
    Image.fromarray(RGB).convert("RGBA").save(tmp_path / "alpha.tif", exif=exif)
    tag = [(0x0112, "H", 1, turn)]
    tifffile.imwrite(tmp_path / "deep.tif", RGB.astype(np.uint16) * 16, extratags=tag)
    for path in tmp_path.iterdir():
        assert np.array_equal(read_image(path), expected), path


def test_the_awkward_pictures(shared):
    folder = shared / "awkward"
    assert read_image(folder / "odd-exif.jpg").shape == (40, 20, 3)
    assert np.array_equal(*(read_image(folder / f"{n}-bit.png") for n in ("eight", "twelve")))
    heic = read_image(folder / "phone.heic")
    assert heic.shape == (64, 64, 3) and np.abs(heic - np.array([200, 120, 40])).max() <= 2


def test_unreadable_exif_leaves_the_picture_as_stored(tmp_path):
    Image.fromarray(RGB).save(path := tmp_path / "a.png", exif=b"Exif\0\0no TIFF header")
    assert np.array_equal(read_image(path), RGB)


@pytest.mark.filterwarnings("ignore")
@seeded
@given(st.sampled_from(["jpg", "png", "tif", "webp", "gif", "bmp"]), st.integers(0, 10**6))
def test_a_damaged_file_is_read_or_named(tmp_path_factory, suffix, seed):
    (exif := Image.Exif()).update({0x0112: 6, 0x011A: 72.0})
    Image.fromarray(RGB).save(path := tmp_path_factory.mktemp("bad") / f"a.{suffix}", exif=exif)
    rng, content = np.random.default_rng(seed), np.fromfile(path, np.uint8)
    content[rng.integers(120, size=3)] = rng.integers(256, size=3)
    content.tofile(path)
    try:
        assert read_image(path).shape[2] == 3
    except InputError as error:
        assert path.name in str(error)


def test_truncated_and_oversized_images_are_named(tmp_path):
    Image.fromarray(RGB).save(path := tmp_path / "cut.jpg")
    path.write_bytes(path.read_bytes()[:900])
    Image.new("1", (20_000, 2)).save(tmp_path / "wide.png")
    for name, cause in (("cut.jpg", "truncated"), ("wide.png", "20000 x 2")):
        with pytest.raises(InputError, match=f"{name}.*{cause}"):
            read_image(tmp_path / name)
    with Image.open(path) as lazy, pytest.raises(InputError, match="truncated"):
        rgb_from_pillow(lazy)
