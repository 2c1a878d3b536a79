import copy
import json

import pytest

from mfnet import InputError
from mfnet.benchmarks.baselines import read, regressions
from mfnet.models.checkpoint import save_model
from tests.support.commands import mfnet, refusal
from tests.support.models import lively_model, write_dataset

MARKUP = "<img src=x onerror=alert(1)> [red]$x^$"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("benchmark")
    save_model(lively_model("cinet", interactions=1), folder / "model")
    mfnet("export", "model", "--fp32", "--target", "cpu", "-o", MARKUP, cwd=folder)
    data = write_dataset(folder / "labelled", 3)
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


def test_names_stay_text_on_a_page_that_stands_alone(folder):
    page = (folder / "r.html").read_text()
    assert "<img src=x" not in page and "&lt;img src=x" in page
    assert page.count("<img ") == page.count('<img src="data:') == 2 + 3 * 5 + 4 * 4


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


def test_a_regression_fails_the_command(folder, report):
    report["contenders"][0]["throughput"] = 1e9
    (folder / "old.json").write_text(json.dumps(report))
    assert "throughput fell" in refusal(
        "benchmark", MARKUP, "--seconds", 0.01, "--baseline", "old.json", cwd=folder
    )


def test_the_wrong_checkpoint_is_refused(folder):
    assert "--checkpoint" in refusal("benchmark", MARKUP, "--checkpoint", "mfnet-s", cwd=folder)
