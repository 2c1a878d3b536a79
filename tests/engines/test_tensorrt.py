"""Real sm_86 plans, built with no GPU; and the calls that only a GPU would make."""

import inspect
import shutil
import sys
from unittest import mock

import pytest
import tensorrt_rtx as trt

import mfnet
from mfnet.bundle import PLAN, Bundle
from mfnet.engines import targets, tensorrt, tensorrt_rtx
from tests.support.commands import mfnet as run
from tests.support.commands import refusal


@pytest.fixture
def rtx_bundle(toy_bundle, tmp_path):
    run(
        "export",
        toy_bundle,
        "--target",
        "tensorrt-rtx",
        "--gpu",
        "rtx3090",
        "-o",
        tmp_path / "my rtx",
    )
    return tmp_path / "my rtx"


def test_a_plan_is_rebuilt_from_its_bundle_alone(rtx_bundle):
    (rtx_bundle / PLAN).write_bytes(b"junk")
    assert f"export-engine '{rtx_bundle}' --target tensorrt-rtx" in refusal("info", rtx_bundle)
    run("export", rtx_bundle)
    assert Bundle.open(rtx_bundle).file(PLAN).stat().st_size > 1000


@pytest.mark.parametrize("change", [{"library": "TensorRT-RTX 1.0"}, {"capability": 89}])
def test_a_plan_from_elsewhere_names_the_rebuild_command(rtx_bundle, double, change):
    bundle = Bundle.open(rtx_bundle)
    bundle.manifest.engine |= change
    bundle.seal()
    with pytest.raises(mfnet.BundleError, match=r"built for .* rebuild it with: export-engine"):
        mfnet.Segmenter(rtx_bundle)
    assert not double.live


def test_running_a_plan_uses_only_what_tensorrt_has(rtx_bundle, double, monkeypatch):
    runtime, engine, context = (
        mock.Mock(spec_set=k) for k in (trt.Runtime, trt.ICudaEngine, trt.IExecutionContext)
    )
    runtime.deserialize_cuda_engine.return_value = engine
    engine.create_runtime_config.return_value = mock.Mock(spec_set=trt.IRuntimeConfig)
    engine.create_execution_context.return_value = context
    engine.device_memory_size_v2 = 1024
    monkeypatch.setattr(trt, "Runtime", lambda logger: runtime)
    # This plan computes nothing, which the check on first load must notice.
    with pytest.raises(mfnet.ParityError):
        mfnet.Segmenter(rtx_bundle)
    assert [call.args[1][0] for call in context.set_input_shape.call_args_list] == [1, 2, 4]
    context.execute_async_v3.return_value = False
    with pytest.raises(mfnet.EngineError, match="could not enqueue"):
        mfnet.Segmenter(rtx_bundle)
    assert not double.live and not double.memory


def test_polygraphy_is_called_as_it_expects(toy_bundle, tmp_path, double, monkeypatch):
    from polygraphy.backend import trt as polygraphy

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setitem(sys.modules, "tensorrt", trt)
    signature = inspect.signature(polygraphy.EngineBytesFromNetwork)

    def build(*args, **kwargs):
        given = signature.bind(*args, **kwargs).arguments
        assert tuple(given["config"].profiles[0]["images"].max) == (4, 64, 64, 3)
        assert given["save_timing_cache"].startswith(str(tmp_path))
        return b"plan"

    monkeypatch.setattr(polygraphy, "engine_bytes_from_network", build)
    bundle = Bundle.open(shutil.copytree(toy_bundle, tmp_path / "bundle"))
    assert tensorrt.build(bundle, None)["gpu"] == "Double"
    assert (bundle.folder / PLAN).read_bytes() == b"plan"


@pytest.mark.parametrize(
    ("name", "number"), [("rtx3090", 86), ("RTX 4070 Ti", 89), ("sm_120", 120)]
)
def test_card_names(name, number):
    assert tensorrt_rtx.capability(name) == number


def test_auto_adds_an_rtx_bundle_only_without_a_gpu(double):
    assert targets.automatic("int8").candidates[-3:] == ["tensorrt-rtx", "cpu", "onnxruntime"]
    assert targets.automatic("int8").extra is None
    double.gpus = 0
    assert targets.automatic("int8") == targets.Choice(["cpu", "onnxruntime"], "tensorrt-rtx")
