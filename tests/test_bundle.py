import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

import mfnet
from mfnet.bundle import MANIFEST, ONNX, Bundle, staging
from tests.support.commands import ROOT
from tests.support.toy import assert_mask_of, frame, network


@pytest.fixture
def bundle(toy_bundle, tmp_path):
    return shutil.copytree(toy_bundle, tmp_path / "bundle")


def test_a_format_1_bundle_still_opens():
    """Stored once. A later format must read or migrate it; never make it again."""
    with mfnet.Segmenter(ROOT / "tests/stored/bundle-format-1") as segmenter:
        assert_mask_of(segmenter.predict(frame(0)), frame(0))


def test_a_format_2_bundle_still_opens():
    """The same network, at 48 x 32. Stored once, like the other."""
    rgb = frame(0, (32, 48))
    with mfnet.Segmenter(ROOT / "tests/stored/bundle-format-2") as segmenter:
        mask = segmenter.predict(rgb)
    expected = 255 / (1 + np.exp(-network(rgb[None])[0, 0]))
    assert np.abs(mask - expected).max() <= 1


def test_a_rebuilt_format_1_bundle_loses_nothing(tmp_path):
    stored = ROOT / "tests/stored/bundle-format-1"
    rebuilt = Bundle.open(mfnet.export_engine(stored, tmp_path / "new")).manifest
    old = Bundle.open(stored).manifest
    assert (rebuilt.format, rebuilt.size, rebuilt.checkpoint) == (2, (64, 64), old.checkpoint)
    assert rebuilt.parity["change"] == old.parity["change"]
    assert rebuilt.files.items() > old.files.items()
    with mfnet.Segmenter(tmp_path / "new") as segmenter:
        assert_mask_of(segmenter.predict(frame(0)), frame(0))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        (ONNX, "junk", "model.onnx is missing or damaged"),
        (MANIFEST, '{"format": 1, "si', "damaged"),
        (MANIFEST, "[]", "damaged"),
        (MANIFEST, json.dumps({"format": 99}), "newer"),
    ],
)
def test_damage_is_named(bundle, name, content, cause):
    (bundle / name).write_text(content)
    with pytest.raises(mfnet.BundleError, match=cause):
        mfnet.Segmenter(bundle)


def test_a_bundle_survives_a_failed_and_a_killed_export(bundle):
    with pytest.raises(ZeroDivisionError), staging(bundle) as draft:
        (draft / ONNX).write_text(str(1 / 0))
    script = (
        "import os, mfnet.bundle as b\nwith b.staging(b.Path('bundle')): os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", script], cwd=bundle.parent).returncode == -9
    assert Bundle.open(bundle).file(ONNX)
    with staging(bundle) as draft:
        (draft / "new").touch()
    assert [path.name for path in bundle.parent.rglob("*")] == ["bundle", "new"]


@pytest.mark.parametrize("is_bundle", [True, False])
def test_other_peoples_files_are_never_replaced(bundle, is_bundle):
    (bundle / "thesis.txt").write_text("mine")
    if not is_bundle:
        (bundle / MANIFEST).write_text('{"name": "a web app"}')
    with pytest.raises(mfnet.BundleError, match="-o"), staging(bundle):
        pass
    assert (bundle / "thesis.txt").read_text() == "mine"
