import cv2
import numpy as np
import pytest
from matplotlib.image import imsave
from PIL import Image

from mfnet import InputError
from mfnet.media.labels import read_map, read_truth
from tests.support.toy import frame

TRUTH = np.zeros((32, 48), bool)
TRUTH[8:24, 16:40] = True
WHITE = TRUTH * np.uint8(255)
RING = cv2.dilate(WHITE, np.ones((5, 5))) > WHITE
VOC = np.where(RING, 255, TRUTH * 15).astype(np.uint8)
PHOTO = frame(0, TRUTH.shape)
# The share of each pixel that a disc covers.
DISC = cv2.resize(
    cv2.circle(np.zeros((768, 768), np.uint8), (370, 390), 250, 255, -1),
    (96, 96),
    interpolation=cv2.INTER_AREA,
)


def painted(background, colour):
    return np.array([background, colour], np.uint8)[TRUTH * 1]


def indexed(indices, colours):
    palette = np.zeros((256, 3), np.uint8)
    palette[list(colours)] = list(colours.values())
    image = Image.fromarray(indices)
    image.putpalette(palette.tobytes())
    return image


def saved(path, picture, **options):
    (picture if isinstance(picture, Image.Image) else Image.fromarray(picture)).save(
        path, **options
    )
    return path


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
        ("dim.jpg", TRUTH * np.uint8(128)),
        ("red.jpg", painted((0, 0, 0), (255, 0, 0))),
        ("dark red.jpg", painted((0, 0, 0), (128, 0, 0))),
        ("blue.jpg", painted((0, 0, 0), (0, 0, 255))),
        ("green.webp", painted((0, 0, 0), (0, 255, 0))),
        ("floats.tif", TRUTH.astype(np.float32)),
        ("many ids.png", instances(1, 2).astype(np.uint16) ** 9),
        ("speckled.png", np.where(np.eye(32, 48) > TRUTH, 1, WHITE).astype(np.uint8)),
        ("ignore.png", VOC),
        ("ignore in rgb.png", np.dstack([VOC] * 3)),
        ("voc.png", indexed(VOC, {15: (192, 128, 128), 255: (224, 224, 192)})),
        (
            "voc in rgb.png",
            indexed(VOC, {15: (192, 128, 128), 255: (224, 224, 192)}).convert("RGB"),
        ),
        ("white ignore.png", indexed(VOC, {15: (0, 128, 0), 255: (255, 255, 255)})),
        ("red 255.png", indexed(WHITE, {255: (255, 0, 0)})),
        ("white first.gif", indexed(np.uint8(~TRUTH), {0: (255, 255, 255)})),
        ("no palette.png", indexed(np.uint8(TRUTH), {0: (0, 0, 0)})),
        ("black ink.png", painted((255, 255, 255, 0), (0, 0, 0, 255))),
        ("tinted layer.png", painted((0, 0, 0, 0), (255, 0, 0, 100))),
        ("unused alpha.png", painted((0, 0, 0, 0), (255, 255, 255, 0))),
        ("clear margin.png", np.dstack([WHITE, np.pad(np.full((30, 46), 255, np.uint8), 1)])),
        ("cut-out.png", np.dstack([PHOTO, WHITE])),
        ("alpha.png", np.dstack([np.full((32, 48, 3), 255, np.uint8), TRUTH * np.uint8(255)])),
    ],
)
def test_masks_as_they_are_published(tmp_path, name, values):
    assert np.array_equal(read_truth(saved(tmp_path / name, values)), TRUTH)


def test_grey_instances_merge_on_request(tmp_path):
    Image.fromarray(instances(76, 255)).save(path := tmp_path / "grey.png")
    assert not np.array_equal(read_truth(path), TRUTH)
    assert np.array_equal(read_truth(path, merge_labels=True), TRUTH)


@pytest.mark.parametrize("name", ["colour-map.png", "red.jpg", "void-border.png"])
def test_the_awkward_masks(shared, name):
    clean = np.asarray(Image.open(shared / "awkward/mask-clean.png")) > 0
    assert np.array_equal(read_truth(shared / f"awkward/mask-{name}"), clean)


@pytest.mark.parametrize("colours", ["viridis", "gray", "magma"])
@pytest.mark.parametrize("values", [WHITE * 0, WHITE, instances(1, 1)], ids=["empty", "255", "1"])
def test_masks_through_a_colour_map(tmp_path, colours, values):
    imsave(path := tmp_path / "mask.png", values, cmap=colours)
    assert np.array_equal(read_truth(path), values > 0)


@pytest.mark.parametrize("colour", [(1, 1, 1), (1, 0, 0), (0, 0.5, 0.25), (1, 1, 1, 1)])
def test_smoothed_edges_are_cut_halfway(tmp_path, colour):
    found = read_truth(saved(tmp_path / "a.png", np.uint8(DISC[..., None] * np.array(colour))))
    assert found[DISC > 135].all() and not found[DISC < 120].any()


def test_class_numbers_in_sixteen_bit_colour(tmp_path):
    cv2.imwrite(path := tmp_path / "a.png", np.dstack([TRUTH.astype(np.uint16)] * 3))
    assert np.array_equal(read_truth(path), TRUTH)


@pytest.mark.parametrize(
    ("name", "values", "cause"),
    [
        ("on white.png", painted((255, 255, 255), (255, 0, 0)), "background is not black"),
        ("empty jet.png", painted((0, 0, 127), (0, 0, 127)), "background is not black"),
        ("trimap.png", np.where(RING, 3, 2 - TRUTH).astype(np.uint8), "1 to 3, with no 0"),
        ("ones.jpg", np.uint8(TRUTH), "lossy compression"),
        ("photo.png", frame(0, DISC.shape) * (DISC > 0)[..., None], "photograph"),
        ("hole.png", painted((0, 0, 0, 255), (0, 0, 0, 0)), "black or the transparent"),
        ("thin.png", np.where(np.eye(32, 48), 1, RING * 255).astype(np.uint8), "ignore"),
    ],
)
def test_masks_that_could_be_read_two_ways_are_refused(tmp_path, name, values, cause):
    with pytest.raises(InputError, match=f"{name}.*{cause}.*grey PNG"):
        read_truth(saved(tmp_path / name, values))


def test_maps_as_they_are_saved(tmp_path):
    cutout = np.dstack([frame(0, DISC.shape), DISC])
    for picture in (DISC, np.dstack([DISC] * 3), DISC.astype(np.uint16) * 257, cutout):
        assert np.array_equal(read_map(saved(tmp_path / "a.png", picture)), DISC)
    imsave(path := tmp_path / "b.png", TRUTH)
    assert np.array_equal(read_map(path), WHITE)
    imsave(path, DISC, cmap="jet")
    with pytest.raises(InputError, match="save it as grey"):
        read_map(path)
