import shutil
from types import SimpleNamespace

import cv2
import numpy as np
import onnx
import pytest

import mfnet
from mfnet.bundle import ONNX, REFERENCE, Bundle
from mfnet.engines import targets
from mfnet.media.images import resize_like_authors
from mfnet.parity.answers import Answers, mask_of
from mfnet.parity.load_check import check_engine
from tests.support import toy


def small_object(images):
    """Finds the brightest 2% of each picture."""
    logits = np.stack([cv2.GaussianBlur(x[0], (0, 0), 3)[None] for x in toy.network(images)])
    return 200 * (logits - np.quantile(logits, 0.98, axis=(2, 3), keepdims=True))


def finds_nothing(images):
    return 4 * toy.network(images) - 30


@pytest.fixture
def bundle(toy_bundle, tmp_path):
    bundle = Bundle.open(shutil.copytree(toy_bundle, tmp_path / "bundle"))
    bundle.manifest.parity["budget"] = {"score": 0.005, "mae": 0.003, "drift": 0.025}
    return bundle


def store(bundle, network, format=2):
    answers, path = Answers.of(network, toy.SIZE), bundle.folder / REFERENCE
    if format == 1:
        np.savez(path, images=answers.scenes, masks=answers.masks)
    else:
        answers.write(path)
    bundle.seal()


def check(bundle, network, spoil_mask=lambda mask: mask):
    def predict(rgb):
        logits = network(resize_like_authors(rgb, toy.SIZE)[None])[0, 0]
        return spoil_mask(mask_of(cv2.resize(logits, rgb.shape[1::-1])))

    engine = SimpleNamespace(description="an engine", batch_sizes=(1, 2, 4, 8), logits=network)
    check_engine(bundle, engine, predict)


FAULTS = {
    "black": lambda x: np.full_like(x, -30),
    "white": lambda x: np.full_like(x, 30),
    "inverted": np.negative,
    "shifted": lambda x: np.roll(x, 12, axis=3),
    "not a number": lambda x: x * np.nan,
}


@pytest.mark.parametrize(
    ("network", "format"), [(small_object, 1), (small_object, 2), (finds_nothing, 2)]
)
def test_wrong_engines_are_refused_and_noisy_ones_are_not(bundle, network, format):
    store(bundle, network, format)
    rng = np.random.default_rng(0)
    check(bundle, lambda x: network(x) + rng.normal(0, 0.1, (len(x), 1, *toy.SIZE)))
    for fault in FAULTS.values():
        with pytest.raises(mfnet.ParityError, match="other masks"):
            check(bundle, lambda images, fault=fault: fault(network(images)))


@pytest.mark.parametrize(("batch", "place"), [(2, 1), (4, 3), (8, 0), (8, 7)])
def test_one_bad_place_in_one_batch_size_is_found(bundle, batch, place):
    def network(images):
        logits = small_object(images)
        if len(images) == batch:
            logits[place] = -30
        return logits

    store(bundle, small_object)
    with pytest.raises(mfnet.ParityError, match=f"in a batch of {batch}"):
        check(bundle, network)


def test_wrong_resizing_around_a_sound_engine_is_found(bundle):
    store(bundle, small_object)
    with pytest.raises(mfnet.ParityError, match="with resizing"):
        check(bundle, small_object, lambda mask: mask[::-1, ::-1].copy())


def test_format_1_with_blank_masks_is_checked_against_its_onnx(bundle):
    text = toy.TEXT.replace("0.03, 0.01, -0.02", "0.12, 0.04, -0.08").replace("-2.5", "-40.0")
    onnx.save(onnx.parser.parse_model(text), bundle.folder / ONNX)
    store(bundle, finds_nothing, format=1)
    check(bundle, finds_nothing)
    with pytest.raises(mfnet.ParityError, match="logits"):
        check(bundle, lambda images: FAULTS["black"](finds_nothing(images)))


def test_the_check_runs_unless_this_very_executor_ran_it(bundle):
    targets.build(bundle, None)
    bundle.seal()
    with mfnet.Segmenter(bundle.folder) as segmenter:
        bundle.manifest.parity["executor"] = here = segmenter.description
    store(bundle, small_object)  # not what the engine computes
    mfnet.Segmenter(bundle.folder).close()
    bundle.manifest.parity["executor"] = here.replace("OpenVINO", "OpenVINO 1999")
    bundle.seal()
    with pytest.raises(mfnet.ParityError):
        mfnet.Segmenter(bundle.folder)
