"""Real sm_86 plans of the whole MFNet, built with no GPU."""

import pytest

from mfnet.bundle import ONNX
from mfnet.engines import tensorrt_rtx
from mfnet.export.backend_configs import TENSORRT
from mfnet.export.onnx_file import program_from_graph, write_onnx
from mfnet.export.passes import half
from mfnet.export.passes.lowering import lower
from mfnet.export.quantise.qdq import QuantisedConv
from mfnet.export.quantise.quantiser import Quantiser
from tests.support.graphs import captured
from tests.support.models import scenes


@pytest.fixture(scope="module")
def whole(res2net):
    return captured(res2net, 96)


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_convs_have_the_precision_asked_for(whole, tmp_path, precision, monkeypatch):
    monkeypatch.setattr(half, "_SAFE_PEAK", float("inf"))  # untrained weights give large values
    graph = lower(whole, TENSORRT, precision)
    if precision == "int8":
        graph = Quantiser(graph, scenes(4, 96), TENSORRT).build()
    write_onnx(program_from_graph(graph, half=True), tmp_path / ONNX)
    shapes = [(n, 96, 96, 3) for n in (1, 8, 8)]
    plan, kernels = tensorrt_rtx.plan_from_onnx(tmp_path / ONNX, shapes, 86)
    (tmp_path / ONNX).unlink()
    types = [kernel.input_types[0] for kernel in kernels if kernel.is_conv]
    assert len(plan) > 50_000_000 and len(types) > 100
    assert set(types) == ({"Half"} if precision == "fp16" else {"Int8", "Half"})
    if precision == "int8":
        rounded = [n.layer for n in graph.nodes() if isinstance(n.layer, QuantisedConv)]
        assert types.count("Int8") >= sum(not conv.transposed for conv in rounded) > 60
