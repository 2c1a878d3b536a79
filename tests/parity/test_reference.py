"""The check must be able to fail."""

import shutil

import cv2
import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import mfnet
from mfnet.bundle import ONNX, Bundle
from mfnet.engines import targets
from mfnet.export.statistics import layer_outputs
from mfnet.media.images import resize_like_authors
from mfnet.media.scenes import camouflage_scene
from mfnet.models.predictor import Predictor
from mfnet.parity.budget import Budget
from mfnet.parity.divergence import first_divergence
from mfnet.parity.reference import EagerReference, ValidationSample
from mfnet.runtime import host
from tests.support.commands import refusal
from tests.support.graphs import captured

SAMPLES = [ValidationSample(str(n), lambda n=n: camouflage_scene(n, (900, 1200))) for n in range(6)]
LAYER = "backbone.blocks.2.0.conv_pwl"


@pytest.fixture(scope="module")
def reference():
    return EagerReference(Predictor(mfnet.load_model(), (192, 192), output=0).mask, SAMPLES)


def verdict(reference, folder, precision):
    with mfnet.Segmenter(folder) as segmenter:
        return reference.verdict(segmenter, Budget.default(precision))


def test_rounding_in_an_empty_scene_is_no_miss():
    rgb, truth = camouflage_scene(0)
    blank = np.zeros(truth.shape, np.uint8)
    exact, rounded = [(truth > 0) * np.uint8(255), blank], blank.copy()
    rounded[::20] = 1
    samples = [ValidationSample("", lambda mask=mask: (rgb, mask > 0)) for mask in exact]
    answers = iter(exact)
    reference = EagerReference(lambda _: next(answers), samples)
    assert reference.compare([exact[0], rounded], Budget.default("fp32")).status == "pass"


def test_a_sound_bundle_passes(reference, built_in_bundle):
    assert verdict(reference, built_in_bundle, "fp32").status == "pass"


def test_a_wrong_resize_fails(reference, built_in_bundle, monkeypatch):
    monkeypatch.setattr(host, "resize_like_authors", lambda rgb, size: cv2.resize(rgb, size))
    assert verdict(reference, built_in_bundle, "fp16").status == "fail"


def test_one_damaged_layer_fails_and_is_found(reference, built_in_bundle, tmp_path):
    bundle = Bundle.open(shutil.copytree(built_in_bundle, tmp_path / "damaged"))
    model = onnx.load(bundle.folder / ONNX)
    kernel = next(
        n.input[1] for n in model.graph.node if n.output[0] == "/" + LAYER.replace(".", "/")
    )
    tensor = next(t for t in model.graph.initializer if t.name == kernel)
    tensor.CopyFrom(
        numpy_helper.from_array(np.roll(numpy_helper.to_array(tensor), 1, axis=1), kernel)
    )
    onnx.save(model, bundle.folder / ONNX)
    targets.build(bundle, None)
    bundle.seal()
    assert verdict(reference, bundle.folder, "int8").status == "fail"
    image = resize_like_authors(SAMPLES[0].read()[0], (192, 192))
    layers = layer_outputs(captured(mfnet.load_model(), 192), image)
    assert first_divergence(bundle, image, layers).startswith(LAYER)
    assert "misses its budget" in refusal("benchmark", bundle.folder, "--seconds", 0.01)

    bundle.manifest.parity["executor"] = "another machine"
    bundle.seal()
    with pytest.raises(mfnet.ParityError, match="other masks"):
        mfnet.Segmenter(bundle.folder)
