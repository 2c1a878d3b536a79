"""A network so simple that tests can work out its masks for themselves, and a bundle of it."""

import threading

import numpy as np
import onnx
import torch
from PIL import Image

from mfnet.bundle import ONNX, REFERENCE, Bundle, Manifest
from mfnet.engines import targets
from mfnet.engines.base import HostEngine
from mfnet.parity.answers import Answers

SIZE = 64, 64
MIX = np.array([0.03, 0.01, -0.02], np.float32)  # no symmetry between red and blue
TEXT = """
<ir_version: 9, opset_import: ["": 20]>
toy (uint8[batch, 64, 64, 3] images) => (float[batch, 1, 64, 64] logits)
<float[3, 1] mix = {0.03, 0.01, -0.02}, float bias = {-2.5}> {
    floats = Cast <to = 1> (images)
    mixed = MatMul (floats, mix)
    shifted = Add (mixed, bias)
    logits = Transpose <perm = [0, 3, 1, 2]> (shifted)
}"""


def network(images):
    return (images @ MIX - 2.5)[:, None]


def expected_mask(rgb):
    small = np.asarray(
        Image.fromarray(np.ascontiguousarray(rgb)).resize(SIZE[::-1], Image.BILINEAR)
    )
    logits = torch.nn.functional.interpolate(
        torch.tensor(network(small[None])), rgb.shape[:2], mode="bilinear"
    )
    return (logits[0, 0].sigmoid() * 255).round().byte().numpy()


def assert_mask_of(mask, rgb, levels=4):
    """One level of rounding in each colour of the resized frame moves the mask by up to four."""
    assert (mask.shape, mask.dtype) == (rgb.shape[:2], np.uint8)
    assert np.abs(mask.astype(int) - expected_mask(rgb)).max() <= levels


def frame(seed, shape=(50, 70)):
    rng = np.random.default_rng(seed)
    blocks = Image.fromarray(rng.integers(0, 256, (4, 5, 3), np.uint8))
    smooth = np.asarray(blocks.resize(shape[::-1], Image.BILINEAR)).astype(int)
    return (smooth + rng.integers(-20, 20, smooth.shape)).clip(0, 255).astype(np.uint8)


class Gated:
    """A network that waits to be let through."""

    def __init__(self):
        self.entered, self.open = threading.Event(), threading.Event()

    def __call__(self, images):
        self.entered.set()
        assert self.open.wait(30)
        return network(images)


class ToyEngine(HostEngine):
    description, max_batch = "a toy", 4

    def __init__(self, function=network):
        self.function = function

    def run(self, images, *, alone=True):
        return self.function(images)


def write_bundle(folder, target="cpu"):
    folder.mkdir()
    onnx.save(onnx.parser.parse_model(TEXT), folder / ONNX)
    Answers.of(network, SIZE).write(folder / REFERENCE)
    manifest = Manifest(
        "toy", "none", {"kind": "module", "path": None, "sha256": ""}, SIZE, 4, "fp32", target, 0
    )
    manifest.parity = {
        "status": "pass",
        "images": 3,
        "change": {"drift": 0},
        "budget": {"score": 0.0005, "mae": 0.0002, "drift": 0.001},
        "data": "scenes",
        "executor": "NumPy",
        "engine_was_run": False,
    }
    bundle = Bundle(folder, manifest)
    targets.build(bundle, None)
    bundle.seal()
    return folder
