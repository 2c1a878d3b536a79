"""What `auto`, `mfnet info` and a named target do on machines of each kind."""

import dataclasses
import sys

import pytest
from cuda.bindings.driver import CUresult

import mfnet
from mfnet.bundle import Bundle
from mfnet.cli.info import info
from mfnet.engines import cuda, nvidia, targets
from mfnet.engines.base import Placement


def replace(monkeypatch, name, **changes):
    backend = dataclasses.replace(targets.BACKENDS[name], **changes)
    monkeypatch.setitem(targets.BACKENDS, name, backend)


def test_auto_tries_the_gpu_first_and_says_what_it_passed_over(double, monkeypatch, caplog):
    replace(monkeypatch, "tensorrt", missing=lambda: "it is not installed")
    with caplog.at_level("INFO", "mfnet"):
        choice = targets.automatic("int8")
    assert choice.candidates[0] == "tensorrt-rtx"
    assert set(choice.candidates[1:]) == {"cpu", "onnxruntime"}
    assert choice.extra is None
    assert caplog.messages == ["tensorrt cannot use the GPU: it is not installed"]


def test_auto_adds_an_rtx_bundle_only_where_there_is_no_gpu_and_it_can_be_checked(
    double, monkeypatch, caplog
):
    double.version = None
    assert targets.automatic("int8") == targets.Choice(["cpu", "onnxruntime"], "tensorrt-rtx")
    assert not caplog.messages
    replace(monkeypatch, "onnxruntime", missing=lambda: "it is not installed")
    assert targets.automatic("int8") == targets.Choice(["cpu"])


def old_driver(double, monkeypatch):
    double.version = nvidia.Driver(12_040, "550.120")
    return "driver 550.120 for CUDA 12.4, which is too old; install NVIDIA driver 580 or later"


def no_extra(double, monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    return 'cuda.bindings is not installed; in the checkout: pip install ".[cuda]"'


def old_driver_and_no_extra(double, monkeypatch):
    no_extra(double, monkeypatch)
    return old_driver(double, monkeypatch)


def awaiting_a_restart(double, monkeypatch):
    double.failing["cuInit"] = CUresult.CUDA_ERROR_SYSTEM_DRIVER_MISMATCH
    return "restart the machine"


@pytest.mark.parametrize(
    "fault", [old_driver, no_extra, old_driver_and_no_extra, awaiting_a_restart]
)
def test_the_real_obstacle_is_named_everywhere(fault, double, monkeypatch, caplog, capsys):
    cause = fault(double, monkeypatch)
    assert targets.automatic("fp16").candidates[0] == "cpu"
    assert cause in caplog.text
    info()
    assert cause in capsys.readouterr().out
    replace(monkeypatch, "tensorrt", missing=lambda: None)
    for use in (
        lambda: cuda.Device(0),
        lambda: targets.backend("tensorrt").check_buildable("fp16"),
    ):
        with pytest.raises(mfnet.BackendUnavailableError) as raised:
            use()
        assert cause in str(raised.value)


def test_a_library_that_does_not_load_is_passed_over(double, monkeypatch):
    def broken(gpu):
        raise OSError("libcudnn.so.9: cannot open shared object file")

    replace(monkeypatch, "torch", gpu_obstacle=broken)
    assert "torch" not in targets.automatic("fp16").candidates
    assert "libcudnn.so.9" in targets.backend("torch").why_not_on_gpu()


@pytest.mark.parametrize(
    "error",
    [
        OSError("libnvinfer.so.11 is the cause"),
        RuntimeError("Exception from src/core.cpp:217:\nA check failed:\nthe cause"),
    ],
)
def test_a_librarys_failure_is_an_engine_error_with_its_cause(error, toy_bundle, monkeypatch):
    def load(bundle, placement):
        raise error

    replace(monkeypatch, "cpu", load=load)
    with pytest.raises(mfnet.EngineError, match=r"^cannot load [^\n]* the cause$"):
        targets.load(Bundle.open(toy_bundle), Placement())
