import json

import numpy as np
import py_sod_metrics as oracle
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.ndimage import gaussian_filter

from mfnet.metrics.scores import Scorer, summarise
from tests.support.commands import mfnet, refusal
from tests.support.properties import seeded

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")


def assert_as_oracle(prediction, truth):
    results = {}
    for kind in (
        oracle.Smeasure,
        oracle.Emeasure,
        oracle.Fmeasure,
        oracle.WeightedFmeasure,
        oracle.MAE,
    ):
        metric = kind()
        metric.step(prediction, truth * np.uint8(255))
        results |= metric.get_results()
    e, f = results["em"], results["fm"]
    expected = {"s_measure": results["sm"], "weighted_f": results["wfm"], "mae": results["mae"]}
    expected |= {"e_measure": e["curve"].mean(), "e_max": e["curve"].max(), "e_adaptive": e["adp"]}
    expected |= {"f_mean": f["curve"].mean(), "f_max": f["curve"].max(), "f_adaptive": f["adp"]}
    found = summarise([Scorer(truth)(prediction)])
    if np.isnan(expected["s_measure"]):  # it averages an empty quadrant, which we give no weight
        assert 0 <= found.pop("s_measure") <= 1
        del expected["s_measure"]
    assert found == pytest.approx(expected | {"images": 1}, abs=1e-6)


@pytest.mark.parametrize("name", ["CODToolbox", "PraNet-ClinicDB"])
def test_published_maps(shared, tmp_path, name):
    folder = shared / "data/metrics" / name
    done = mfnet("evaluate", folder / "preds", folder / "GT", "--json", tmp_path / "scores.json")
    expected = json.loads((folder / "expected.json").read_text())
    found = json.loads((tmp_path / "scores.json").read_text())
    assert f"protocol: {found.pop('protocol')}" in done.stdout
    assert found == pytest.approx(expected | {"resized": 0}, abs=1e-6)


@seeded
@given(st.integers(0, 10**6), st.integers(4, 60), st.integers(4, 60), st.floats(0.02, 0.98))
def test_random_maps(seed, height, width, cover):
    rng = np.random.default_rng(seed)
    field = gaussian_filter(rng.normal(size=(height, width)), 2)
    truth = field > np.quantile(field, 1 - cover)
    prediction = (truth * 120 + rng.integers(10, 120, truth.shape)).astype(np.uint8)
    assert_as_oracle(prediction, truth)


@pytest.mark.parametrize(
    "place", [np.s_[:0], np.s_[:], np.s_[5, 7], np.s_[0, 0], np.s_[-1, -1], np.s_[:, -1]]
)
@pytest.mark.parametrize("kind", ["noise", "black", "white", "exact"])
def test_empty_full_and_one_pixel_masks(place, kind):
    truth = np.zeros((12, 17), bool)
    truth[place] = True
    noise = np.random.default_rng(0).integers(0, 256, truth.shape, np.uint8)
    maps = {
        "noise": noise,
        "black": noise * 0,
        "white": noise | 255,
        "exact": truth * np.uint8(255),
    }
    assert_as_oracle(maps[kind], truth)


def test_an_unpaired_or_misshapen_map_is_named(tmp_path):
    for name in ("maps/a.png", "masks/a.png", "masks/b.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new("L", (8, 8)).save(tmp_path / name)
    assert "b.png" in refusal("evaluate", tmp_path / "maps", tmp_path / "masks")
    Image.new("L", (30, 8)).save(tmp_path / "maps/b.png")
    assert "b.png is 30 x 8" in refusal("evaluate", tmp_path / "maps", tmp_path / "masks")
