import copy
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from mfnet import InputError, Segmenter, export_engine
from mfnet.benchmarks import suite
from mfnet.benchmarks.baselines import read, regressions
from mfnet.benchmarks.page import render_page
from mfnet.cli.benchmark import benchmark
from mfnet.errors import MfnetError
from mfnet.media.folders import find_samples
from mfnet.models.checkpoint import save_model
from tests.support.commands import mfnet
from tests.support.models import lively_model, write_dataset

MARKUP = "<img src=x onerror=alert(1)> [red]$x^$"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("benchmark")
    save_model(lively_model("cinet", interactions=1), folder / "model")
    export_engine(folder / "model", folder / MARKUP, precision="fp32", target="cpu")
    data = write_dataset(folder / "labelled", 4)
    Image.new("L", (128, 96)).save(data / "GT/3.png")
    for path in list(data.glob("*/0.*")):
        path.rename(path.with_stem(MARKUP))
    write_dataset(folder / "plain", 8, names=("Imgs",))
    options = "--data", "labelled", "--data", "plain", "--calibration", "plain", "--seconds", 0.01
    peers = "--peer", "openvino-nncf-int8", "--peer", "onnxruntime-int8"
    done = mfnet(
        "benchmark", MARKUP, *options, *peers, "--json", "r.json", "--html", "r.html", cwd=folder
    )
    assert MARKUP in done.stdout
    return folder


@pytest.fixture
def report(folder):
    return json.loads((folder / "r.json").read_text())


def test_the_report(report):
    bundle, eager, *peers = report["contenders"]
    assert (bundle["name"], eager["name"], len(peers)) == (MARKUP, "eager", 2)
    assert report["resized"] == {"labelled": 0, "plain": 0} and "stretched" in report["protocol"]
    assert bundle["peak_host_mb"] < eager["peak_host_mb"]
    assert "weighted_f" in bundle["parity"]["labelled"]["interval"]
    for peer in peers:
        low, high = (parity := peer["parity"]["plain"])["interval"]["drift"]
        assert bundle["parity"]["plain"]["change"]["drift"] < low < parity["change"]["drift"] < high


def test_names_stay_text_on_a_page_that_stands_alone(folder, report):
    page = (folder / "r.html").read_text()
    assert "<img src=x" not in page and "&lt;img src=x" in page
    alarms = report["contenders"][0]["accuracy"]["labelled"]["false_alarms"]
    charts, by_drift, by_label = 2, 4 * 5 + 4 * 4, (3 + alarms) * 4
    assert page.count("<img ") == page.count('<img src="data:') == charts + by_drift + by_label


def test_baselines(report):
    assert not regressions(report, report, 0.15)
    faster, closer, elsewhere = (copy.deepcopy(report) for _ in range(3))
    faster["contenders"][0]["throughput"] *= 1.3
    closer["contenders"][0]["parity"]["labelled"]["change"]["s_measure"] += 0.01
    elsewhere["machine"]["gpu"] = "another"
    for earlier, cause in (
        (faster, "throughput fell"),
        (closer, "S on labelled"),
        (elsewhere, "do not compare"),
    ):
        assert cause in regressions(earlier, report, 0.15)[0]


def test_an_edited_baseline_is_refused_before_any_work(report, tmp_path):
    del report["contenders"][0]["throughput"]
    (tmp_path / "old.json").write_text(json.dumps(report))
    with pytest.raises(InputError, match="lacks 'throughput'"):
        read(tmp_path / "old.json")


@pytest.fixture
def in_process(folder, monkeypatch):
    """Without the new processes that measure memory, which the command's own run has covered."""
    monkeypatch.chdir(folder)
    monkeypatch.setattr(suite, "footprint", lambda *_: {"device_used_bytes": None})


def test_models_and_sizes_are_compared_each_with_its_own_eager(in_process, built_in_bundle):
    bundles = [Path(MARKUP), built_in_bundle]
    plan = suite.Plan(bundles, [Path("labelled")], models=["model"], seconds=0.01)
    results = suite.run(plan)
    rows = results.report["contenders"]
    assert [row["name"] for row in rows[1::2]] == [f"eager ({bundle})" for bundle in bundles]
    assert [row["size"] for row in rows] == [(64, 64)] * 2 + [(192, 192)] * 2
    for bundle, row, eager in zip(bundles, rows[::2], rows[1::2], strict=True):
        assert row["eager"] == eager["name"] and row["parity"]["labelled"]["change"]["drift"] < 1e-3
        with Segmenter(bundle) as segmenter:
            pairs = [sample.read() for sample in find_samples(Path("labelled"))]
            masks = [(segmenter.predict(rgb) > 127, truth) for rgb, truth in pairs if truth.any()]
        ious = [(mask & truth).sum() / (mask | truth).sum() for mask, truth in masks]
        accuracy = row["accuracy"]["labelled"]
        assert (accuracy["objects"], accuracy["empty_pictures"]) == (3, 1)
        assert accuracy["iou"] == pytest.approx(np.mean(ious), abs=1e-3)
        assert [case["iou"] for case in accuracy["worst"]] == pytest.approx(sorted(ious), abs=1e-3)
        assert eager["accuracy"]["labelled"]["iou"] == pytest.approx(accuracy["iou"], abs=0.01)
    assert f"eager ({built_in_bundle})" in render_page(results)


def test_a_regression_fails_the_command(in_process, folder, report):
    report["contenders"][0]["throughput"] = 1e9
    (folder / "old.json").write_text(json.dumps(report))
    with pytest.raises(MfnetError, match="throughput fell"):
        benchmark([Path(MARKUP)], [Path("labelled")], seconds=0.01, baseline=Path("old.json"))


def test_the_wrong_checkpoint_is_refused(in_process):
    with pytest.raises(InputError, match="--checkpoint"):
        benchmark([Path(MARKUP)], model=["mfnet-s"])
