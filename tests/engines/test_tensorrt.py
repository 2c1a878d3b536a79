"""Real sm_86 plans, built with no GPU; and the calls that only a GPU would make."""

import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import tensorrt_rtx as trt

import mfnet
from mfnet.bundle import PLAN, Bundle
from mfnet.engines import plans, tensorrt, tensorrt_rtx
from tests.support import toy
from tests.support.commands import mfnet as run
from tests.support.commands import refusal
from tests.support.device_double import view


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def rtx_bundle(tmp_path):
    return toy.write_bundle(tmp_path / "my rtx", "tensorrt-rtx")


@pytest.fixture
def library(double, monkeypatch):
    """TensorRT-RTX's classes as mocks that have only the real ones' names. Plans run the toy."""
    found = SimpleNamespace(contexts=[], loggers=[])
    kinds = trt.Runtime, trt.ICudaEngine, trt.IRuntimeConfig, trt.IRuntimeCache
    found.runtime, found.engine, config, found.cache = (mock.Mock(spec_set=k) for k in kinds)

    def make_context(config):
        found.contexts.append(context := mock.Mock(spec_set=trt.IExecutionContext))

        def execute(stream):
            shape = context.set_input_shape.call_args.args[1]
            addresses = dict(call.args for call in context.set_tensor_address.call_args_list)
            images = view(addresses["images"], shape)
            logits = view(addresses["logits"], (shape[0], 1, *shape[1:3]), np.float32)
            double.enqueue(stream, lambda: np.copyto(logits, toy.network(images)))
            return True

        context.execute_async_v3.side_effect = execute
        return context

    found.runtime.deserialize_cuda_engine.return_value = found.engine
    found.engine.create_runtime_config.return_value = config
    found.engine.create_execution_context.side_effect = make_context
    found.engine.device_memory_size_v2, found.engine.num_optimization_profiles = 1024, 2
    config.create_runtime_cache.return_value = found.cache
    found.cache.serialize.return_value = b"kernels"
    monkeypatch.setattr(trt, "Runtime", lambda log: found.loggers.append(log) or found.runtime)
    return found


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


@pytest.mark.parametrize("profiles", [1, 2])
def test_one_frame_takes_its_own_profile_if_the_plan_has_one(rtx_bundle, double, library, profiles):
    library.engine.num_optimization_profiles = profiles
    with mfnet.Segmenter(rtx_bundle) as segmenter:
        toy.assert_mask_of(segmenter.predict(toy.frame(0)), toy.frame(0))
        assert f"{trt.__version__} on Double, with driver 580.65.06" in segmenter.description
    chosen = {
        context.set_input_shape.call_args.args[1][0]: [
            call.args[0] for call in context.set_optimization_profile_async.call_args_list
        ]
        for context in library.contexts
    }
    assert chosen == {1: [1] if profiles == 2 else [], 2: [], 4: []}
    assert not double.live and not double.memory


def test_engines_share_the_builders_logger_and_a_kernel_cache(rtx_bundle, library, cache_folder):
    for _ in range(2):
        mfnet.Segmenter(rtx_bundle).close()
    assert library.loggers == [plans.logger(trt)] * 2
    library.cache.deserialize.assert_called_once_with(b"kernels")
    (path,) = cache_folder.glob("*/*/*")
    path.write_bytes(path.read_bytes()[:-1])
    mfnet.Segmenter(rtx_bundle).close()
    library.cache.deserialize.assert_called_once()


def test_a_cache_folder_that_cannot_be_made_is_no_error(rtx_bundle, library, cache_folder):
    cache_folder.write_text("a file")
    with mfnet.Segmenter(rtx_bundle) as segmenter:
        toy.assert_mask_of(segmenter.predict(toy.frame(0)), toy.frame(0))


def test_a_failure_carries_what_tensorrt_logged(rtx_bundle, double, library):
    def fail(plan):
        library.loggers[0].log(trt.ILogger.ERROR, "Cuda Runtime (out of memory)")

    library.runtime.deserialize_cuda_engine.side_effect = fail
    with pytest.raises(mfnet.EngineError, match=r"load the plan on Double: .*\(out of memory\)"):
        mfnet.Segmenter(rtx_bundle)
    assert not double.live and not double.memory


@pytest.fixture
def builds(monkeypatch):
    """Notes each build's profiles and settings. It then goes ahead, if `real`."""
    found = SimpleNamespace(profiles=[], real=True)
    add = trt.IBuilderConfig.add_optimization_profile
    build = trt.Builder.build_serialized_network

    def note_profile(config, profile):
        found.profiles.append([shape[0] for shape in profile.get_shape("images")])
        return add(config, profile)

    def note_build(builder, network, config):
        found.tf32 = config.get_flag(trt.BuilderFlag.TF32)
        found.level = config.builder_optimization_level
        return build(builder, network, config) if found.real else b"plan"

    monkeypatch.setattr(trt.IBuilderConfig, "add_optimization_profile", note_profile)
    monkeypatch.setattr(trt.Builder, "build_serialized_network", note_build)
    return found


@pytest.mark.parametrize(("precision", "tf32"), [("fp32", False), ("fp16", True)])
def test_rtx_plans_have_two_profiles_and_fp32_is_not_tf32(rtx_bundle, builds, precision, tf32):
    bundle = Bundle.open(rtx_bundle)
    bundle.manifest.precision = precision
    both = tensorrt_rtx.build(bundle, "rtx3090")
    assert (builds.profiles, builds.tf32, builds.level) == ([[1, 4, 4], [1, 1, 1]], tf32, 5)
    bundle.manifest.max_batch = 1
    single = tensorrt_rtx.build(bundle, "rtx3090")
    assert (both["profiles"], single["profiles"]) == (2, 1)
    assert 0 < both["kernels"] < 2 * single["kernels"]  # only one profile's are counted


def test_polygraphy_builds_with_both_profiles(rtx_bundle, double, builds, monkeypatch):
    """TensorRT-RTX stands in for TensorRT, up to the calls that need a GPU."""
    from polygraphy.backend.trt import util

    monkeypatch.setitem(sys.modules, "tensorrt", trt)
    given, timings = [], mock.Mock(spec_set=trt.ITimingCache)
    timings.serialize.return_value = b"timings"
    config = trt.IBuilderConfig
    monkeypatch.setattr(config, "create_timing_cache", lambda _, old: given.append(old) or timings)
    monkeypatch.setattr(config, "set_timing_cache", lambda _, cache, ignore_mismatch: True)
    builds.real, bundle = False, Bundle.open(rtx_bundle)
    assert tensorrt.build(bundle, None)["gpu"] == "Double"
    assert (builds.profiles, builds.tf32) == ([[1, 4, 4], [1, 1, 1]], False)
    assert (bundle.folder / PLAN).read_bytes() == b"plan"
    assert util.TRT_LOGGER is None
    tensorrt.build(bundle, None)
    assert given[-1] == b"timings"


@pytest.mark.parametrize(
    ("name", "number"), [("rtx3090", 86), ("RTX 4070 Ti", 89), ("sm_120", 120)]
)
def test_card_names(name, number):
    assert tensorrt_rtx.capability(name) == number
