"""The CPU engines on other processors, in containers, and when their bundle changes."""

import json
import os
import platform
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import mfnet
from mfnet.bundle import BLOB, ONNX, Bundle
from mfnet.engines import host, openvino, openvino_cpu, targets
from mfnet.engines.base import Placement
from tests.support import toy

IMAGES = np.stack([toy.frame(seed, toy.SIZE) for seed in range(2)])
# The second conv multiplies 32 channels of up to 255 by weights of 127, and gives their mean.
FULL_RANGE = """
<ir_version: 9, opset_import: ["": 20]>
wide (uint8[batch, 64, 64, 3] images) => (float[batch, 1, 64, 64] logits)
<float one = {1}, uint8 zero = {0}, float step = {0.000246063}> {
    floats = Cast <to = 1> (images)
    planes = Transpose <perm = [0, 3, 1, 2]> (floats)
    red = Conv (planes, spread)
    levels = QuantizeLinear (red, one, zero)
    rounded = DequantizeLinear (levels, one, zero)
    kernel = DequantizeLinear (weights, step)
    logits = Conv (rounded, kernel)
}"""
ELSEWHERE = """
import json, sys, numpy
from mfnet.bundle import Bundle
from mfnet.engines import targets
from mfnet.engines.base import Placement

for folder in sys.argv[1:]:
    engine = targets.load(Bundle.open(folder), Placement())
    logits = engine.run(numpy.full((1, 64, 64, 3), 240, "uint8"))
    print(json.dumps([engine.description, float(logits.mean())]))
"""


def load(folder):
    return targets.load(Bundle.open(folder), Placement())


def rebuilt(folder, model, **changes):
    bundle = Bundle.open(folder)
    vars(bundle.manifest).update(changes)
    onnx.save(model, folder / ONNX)
    targets.build(bundle, None)
    bundle.seal()
    return folder


def full_range_bundle(folder, quantisation):
    model, spread = onnx.parser.parse_model(FULL_RANGE), np.zeros((32, 3, 1, 1), np.float32)
    spread[:, 0] = 1
    for name, array in (("spread", spread), ("weights", np.full((1, 32, 1, 1), 127, np.int8))):
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return rebuilt(toy.write_bundle(folder), model, precision="int8", quantisation=quantisation)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="about x86 processors")
def test_full_range_int8_is_right_without_vnni(tmp_path):
    stored = full_range_bundle(tmp_path / "stored", {"rules": "openvino"})
    mislabelled = full_range_bundle(tmp_path / "mislabelled", {"weight_limit": 63})
    done = subprocess.run(
        [sys.executable, "-c", ELSEWHERE, stored, mislabelled],
        env=os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    (description, right), (_, saturated) = map(json.loads, done.stdout.splitlines())
    assert right == pytest.approx(240, abs=0.1)
    assert saturated == pytest.approx(129, abs=1)  # so 7-bit bundles do run in INT8 there
    assert "(AVX2), with f32 floats, and INT8 in floating point" in description
    assert done.stderr.count("a new export") == 1
    here = load(stored)
    assert ("floating point" in here.description) == (
        not any(name in host.processor() for name in ("vnni", "amx"))
        or "ONEDNN_MAX_CPU_ISA" in os.environ
    )
    assert here.run(np.full_like(IMAGES[:1], 240)).mean() == pytest.approx(240, abs=1)


@pytest.mark.parametrize("target", ["cpu", "onnxruntime"])
def test_the_description_names_the_version_and_the_processor(tmp_path, target):
    bundle = Bundle.open(toy.write_bundle(tmp_path / "bundle", target))
    description = load(bundle.folder).description
    assert bundle.manifest.engine["library"] in description
    assert openvino_cpu.machine()["cpu"] in description


@pytest.mark.parametrize(
    ("change", "tried"),
    [({}, True), ({"instructions": "AVX"}, False), ({"library": "OpenVINO 1"}, False)],
)
def test_a_blob_is_for_the_machine_that_made_it(tmp_path, monkeypatch, change, tried):
    bundle = Bundle.open(toy.write_bundle(tmp_path / "bundle"))
    bundle.manifest.engine |= change
    (bundle.folder / BLOB).write_bytes(b"OpenVINO refuses this")
    bundle.seal()
    uses, from_blob = [], openvino._compiler_from_blob
    monkeypatch.setattr(openvino, "_compiler_from_blob", lambda b: uses.append(b) or from_blob(b))
    assert np.allclose(load(bundle.folder).run(IMAGES[:1]), toy.network(IMAGES[:1]), atol=1e-4)
    assert bool(uses) == tried


@pytest.mark.parametrize("kind", ["cpu", "cpu with no blob", "onnxruntime"])
def test_an_open_engine_outlives_its_bundle(tmp_path, monkeypatch, kind):
    monkeypatch.chdir(tmp_path)
    bundle = Bundle.open(toy.write_bundle(tmp_path / "bundle", kind.split()[0]))
    if kind == "cpu with no blob":
        bundle.manifest.engine["cpu"] = "another"
        bundle.seal()
    engine = load("bundle")
    shutil.rmtree(bundle.folder)
    rebuilt(toy.write_bundle(bundle.folder), onnx.parser.parse_model(toy.TEXT.replace("2.5", "9.")))
    monkeypatch.chdir("/")
    for batch, alone in ((1, False), (2, True), (1, True)):
        logits = engine.run(IMAGES[:batch], alone=alone)
        assert np.allclose(logits, toy.network(IMAGES[:batch]), atol=1e-4)


def test_a_file_overwritten_in_place_is_never_run(tmp_path):
    engine = load(folder := toy.write_bundle(tmp_path / "bundle"))
    rebuilt(folder, onnx.parser.parse_model(toy.TEXT.replace("2.5", "9.")))
    assert np.allclose(engine.run(IMAGES[:1], alone=False), toy.network(IMAGES[:1]), atol=1e-4)
    with pytest.raises(mfnet.BundleError, match="overwritten"):
        engine.run(IMAGES)


@pytest.mark.parametrize(("throughput", "loads"), [(False, [1, 2]), (True, [2])])
def test_for_throughput_only_the_queues_model_is_loaded(toy_bundle, monkeypatch, throughput, loads):
    core, loaded = openvino.core(), []

    def import_model(blob, device, options):
        loaded.append(options["NUM_STREAMS"])
        real = core.import_model(blob, device, options)
        return SimpleNamespace(  # which has its two threads on one core too
            create_infer_request=real.create_infer_request,
            get_property=lambda name: 2 if "THREADS" in name else real.get_property(name),
        )

    bundle = Bundle.open(toy_bundle)
    monkeypatch.setattr(openvino, "core", lambda: SimpleNamespace(import_model=import_model))
    engine = targets.load(bundle, Placement(threads=2, throughput=throughput))
    for alone in (True, False):
        assert np.allclose(engine.run(IMAGES[:1], alone=alone), toy.network(IMAGES[:1]), atol=1e-4)
    assert loaded == loads


def test_threads_follow_the_cpu_quota(tmp_path, toy_bundle, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(host, "usable_cores", lambda: 1)
    assert load(toy_bundle).streams == 1
    session = load(toy.write_bundle(tmp_path / "bundle", "onnxruntime"))._session
    assert session.get_session_options().intra_op_num_threads == 1
    assert host.thread_count(3) == 3
