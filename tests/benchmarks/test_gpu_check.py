"""The order of gpu-check's steps, and what its report may hold."""

import json
import os
from concurrent.futures import BrokenExecutor
from functools import partial
from pathlib import Path

import pytest

import mfnet
from mfnet.benchmarks import gpu_check
from mfnet.benchmarks.redact import Redactor


@pytest.fixture
def in_process(monkeypatch):
    monkeypatch.setattr(gpu_check, "_in_new_process", lambda work: work())


def test_a_failed_step_is_reported_and_loses_no_other(double, in_process, monkeypatch):
    def export(checkpoint, options):
        assert checkpoint is None and len(list(options.calibration.iterdir())) > 8
        if options.target == "torch":
            raise RuntimeError("no compiler")
        return {}

    monkeypatch.setattr(gpu_check, "_machine", lambda: {"usable": ["tensorrt", "torch"]})
    monkeypatch.setattr(gpu_check, "_export", export)
    for name in ("_tests", "_benchmark", "_busy_share", "_soak"):
        monkeypatch.setattr(gpu_check, name, lambda *arguments, **options: {})
    saved = []
    assert gpu_check.check(gpu_check.Inputs(), saved.append) == ["export torch-fp16"]
    assert saved[-1]["export torch-fp16"]["problems"] == ["no compiler"]
    assert '"<checkout>/mfnet/benchmarks/' in saved[-1]["export torch-fp16"]["traceback"]
    assert {"export tensorrt-int8-slim", "benchmark tensorrt", "soak"} <= saved[-1].keys()
    assert "benchmark torch" not in saved[-1]


def test_a_machine_with_no_gpu_is_told_why(double, in_process):
    double.version, saved = None, []
    with pytest.raises(mfnet.BackendUnavailableError, match="no NVIDIA GPU"):
        gpu_check.check(gpu_check.Inputs(), saved.append)
    assert saved[-1]["failed"] == ["machine"]


def test_a_crash_ends_only_its_step(monkeypatch):
    monkeypatch.setattr(gpu_check, "_show_progress", os.getpid)  # spares importing PyTorch
    with pytest.raises(BrokenExecutor):
        gpu_check._in_new_process(partial(os._exit, 1))


def test_a_report_holds_no_path_or_name_of_the_users(tmp_path, monkeypatch):
    home = tmp_path / "Jane Doe"
    (photo := home / "secret site/Imgs/patient 7.jpg").parent.mkdir(parents=True)
    photo.touch()
    (home / "acme.pth").touch()
    monkeypatch.chdir(home)
    for name, value in (("HOME", home), ("LOGNAME", "jdoe")):
        monkeypatch.setenv(name, str(value))
    given = {"images": Path("secret site"), "checkpoint": home / "acme.pth"}
    report = {
        "secret site": {"worst": [{"image": photo.name, "drift": 0.5}]},
        "problems": [
            f"cannot read {photo}, or {photo.relative_to(home)}, or {home / 'acme.pth'}",
            f"'{home}/projects/x.so' and /tmp/torchinductor_jdoe/a.py are jdoe's",
        ],
        "engine": "3 images/s from /scratch/tensorrt-fp16",
    }
    redacted = Redactor(given, Path("/scratch"))(report)
    for private in ("Jane", "jdoe", "secret", "patient", "acme", "projects", tmp_path.name):
        assert private not in json.dumps(redacted)
    assert redacted["<images>"]["worst"][0]["drift"] == 0.5
    assert redacted["engine"] == "3 images/s from <scratch>/tensorrt-fp16"
