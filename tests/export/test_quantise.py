import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from mfnet.engines.onnxruntime import CpuEngine
from mfnet.export.backend_configs import OPENVINO, TENSORRT
from mfnet.export.graph import convs, layers
from mfnet.export.graph.nodes import Graph, Node
from mfnet.export.graph.operators import MatMul
from mfnet.export.onnx_file import program_from_graph, write_onnx
from mfnet.export.passes.lowering import lower
from mfnet.export.quantise import placement
from mfnet.export.quantise.qdq import Quantise, QuantisedConv
from mfnet.export.quantise.quantiser import Quantiser
from mfnet.export.quantise.weight_rounding import patch_reader, round_conv
from mfnet.export.statistics import Moments, some_patches
from mfnet.models.blocks import normalise
from tests.support.graphs import captured, chain
from tests.support.models import lively_model, scenes
from tests.support.networks import SmallTransformer

IMAGES, CALIBRATION = scenes(3, 96), scenes(16, 96, first=10)


@pytest.mark.parametrize(
    "make",
    [lambda: nn.Conv2d(3, 8, 3, padding=2, dilation=2), lambda: nn.ConvTranspose2d(3, 8, 4, 2, 1)],
)
def test_compensated_rounding_beats_the_nearest(make):
    conv, patches = make(), Moments()
    patches.add(some_patches(patch_reader(conv), normalise(scenes(8, 96, first=10)), 500))
    x = normalise(IMAGES)
    plain, compensated = (
        (round_conv(conv, torch.zeros(3), p, 127)(x) - conv(x)).std() for p in (None, patches)
    )
    assert compensated < 0.6 * plain


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Conv2d(8, 8, 3),
        lambda: nn.Conv2d(8, 8, 3, groups=8),
        lambda: nn.Conv2d(8, 4, 3, groups=2),
        lambda: nn.ConvTranspose2d(8, 4, 2, stride=2),
    ],
)
def test_rounding_keeps_each_channels_mean(make):
    torch.manual_seed(0)
    conv, means = make(), 5 * torch.rand(8)
    x = means.view(1, 8, 1, 1).expand(1, 8, 6, 6)
    found = round_conv(conv, means, None, 127)(x).mean((2, 3))
    torch.testing.assert_close(found, conv(x).mean((2, 3)), atol=1e-5, rtol=0)


@pytest.fixture(scope="module")
def small_graph():
    return captured(lively_model("cinet", interactions=1), 96)


def relative_error(found, expected):
    return float((found - expected).std() / expected.std())


@pytest.mark.parametrize("config", [TENSORRT, OPENVINO], ids=lambda config: config.name)
def test_float_fallback_trades_int8_for_accuracy(small_graph, config):
    lowered = lower(small_graph, config, "int8")
    quantiser = Quantiser(lowered, CALIBRATION, config)
    graphs = [quantiser.build(share) for share in (None, 0.5, 0.95)]
    counts = [sum(isinstance(n.layer, QuantisedConv) for n in g.nodes()) for g in graphs]
    errors = [relative_error(g(IMAGES), lowered(IMAGES)) for g in graphs]
    assert counts[0] > counts[1] > counts[2] > 0
    assert errors[0] < 0.1 and errors[1] < 0.85 * errors[0] and errors[2] < 0.5 * errors[0]


def test_equalisation_rescues_channels_of_unlike_ranges():
    first, second = nn.Conv2d(3, 16, 3), nn.Conv2d(16, 16, 3)
    gains = torch.logspace(0, -1.5, 16)
    first, second = convs.scale_outputs(first, gains), convs.scale_inputs(second, 1 / gains)
    graph = chain(first, nn.ReLU(), second, nn.ReLU(), nn.Conv2d(16, 1, 1), size=96)
    rounded = Quantiser(graph, CALIBRATION, TENSORRT).build()
    assert relative_error(rounded(IMAGES), graph(IMAGES)) < 0.025


@pytest.mark.parametrize("config", [TENSORRT, OPENVINO], ids=lambda config: config.name)
def test_a_transformers_linear_layers_and_products_are_int8(config, tmp_path):
    graph = captured(SmallTransformer(), 96)
    rounded = Quantiser(graph, CALIBRATION, config).build()
    write_onnx(program_from_graph(rounded, half=False), tmp_path / "model.onnx")
    nodes = onnx.load(tmp_path / "model.onnx").graph.node
    makers = {output: node.op_type for node in nodes for output in node.output}
    products = [[makers.get(x) for x in node.input] for node in nodes if node.op_type == "MatMul"]
    assert products.count(["DequantizeLinear"] * 2) == 5  # four Linear layers, and the scores
    assert len(products) == 6 and "Softmax" in products[2]  # over 144 tokens, so not rounded
    found = torch.from_numpy(CpuEngine(tmp_path / "model.onnx", 3).run(IMAGES.numpy()))
    assert relative_error(found, graph(IMAGES)) < 0.02


def test_attention_over_few_tokens_is_rounded_whole():
    network = SmallTransformer()
    network.patches, network.positions = nn.Conv2d(3, 32, 16, 16), nn.Parameter(torch.ones(36, 32))
    products = [n for n in captured(network, 96).nodes() if isinstance(n.layer, MatMul)]
    assert [placement.is_eligible(node, OPENVINO) for node in products] == [True, True]


RUN_ON_OPENVINO = """
import numpy, openvino
options = {"SNIPPETS_MODE": "DISABLE", "INFERENCE_PRECISION_HINT": "f32"}
model, images = openvino.Core().read_model("model.onnx"), numpy.load("images.npy")
model.reshape(images.shape)
numpy.save("logits.npy", openvino.Core().compile_model(model, "CPU", options)(images)[0])
"""


def on_openvino(graph, images, instructions, folder):
    write_onnx(program_from_graph(graph, half=False), folder / "model.onnx")
    np.save(folder / "images.npy", images.numpy())
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": instructions}
    subprocess.run([sys.executable, "-c", RUN_ON_OPENVINO], cwd=folder, env=environment, check=True)
    return torch.from_numpy(np.load(folder / "logits.npy"))


@pytest.mark.parametrize("instructions", ["ALL", "AVX2"])
def test_openvino_computes_the_int8_graph_that_was_simulated(tmp_path, instructions):
    """A conv of a signed conv and a PReLU, concatenated, as in the decoder."""
    stem = chain(nn.Conv2d(3, 32, 4, 4), nn.ReLU(), size=96).output

    def conv(source, inputs, outputs):
        layer = nn.Conv2d(inputs, outputs, 3, padding=1)
        return source.then("conv", convs.like(layer, *convs.weights(layer)))

    parts = [conv(stem, 32, 32), conv(stem, 32, 16).then("act", nn.PReLU())]
    both = Node("both", layers.Concat(), parts)
    graph = Quantiser(Graph(conv(both, 48, 16), (96, 96)).measure(), IMAGES, OPENVINO).build()
    assert relative_error(on_openvino(graph, IMAGES, instructions, tmp_path), graph(IMAGES)) < 0.01


def test_large_weights_never_overflow_without_vnni(tmp_path):
    """Every input is at its top level, and neighbouring channels' weights have opposite signs, so
    any other pairing of them would overflow."""
    white = torch.full((1, 96, 96, 3), 255, dtype=torch.uint8)
    source, parts = chain(nn.Conv2d(3, 1, 4, 4), size=96).output.inputs[0], []
    kinds = [(1, 1), (3, 1, 1), ((3, 1), 1, (1, 0)), ((1, 3), 1, (0, 1))]
    for width in (4, 16, 40):
        even = convs.like(nn.Conv2d(3, width, 4, 4), torch.ones(width, 3, 4, 4))
        full = source.then("even", even).then("relu", nn.ReLU())
        for conv in [nn.Conv2d(width, 16, *kind) for kind in kinds] + [
            nn.ConvTranspose2d(width, 16, 3, 1, 1)
        ]:
            signs = torch.randn(16, width // 2, 1, *conv.kernel_size).sign()
            kernel = torch.cat([signs, -0.9 * signs], 2).flatten(1, 2)
            parts.append(full.then("conv", convs.like(conv, kernel)))
    graph = Graph(Node("all", layers.Concat(), parts), (96, 96)).measure()
    graph = Quantiser(graph, white, OPENVINO).build()
    assert all(part.layer.levels.max() > 120 for part in graph.output.inputs)
    found, expected = on_openvino(graph, white, "AVX2", tmp_path), graph(white)
    assert (found - expected).abs().max() < 0.01 * expected.abs().max()


def test_placement_follows_tensorrts_rules(small_graph):
    graph = Quantiser(small_graph, IMAGES, TENSORRT).build()
    users, residuals = graph.users(), 0
    for node in graph.nodes():
        if isinstance(node.layer, QuantisedConv):
            assert isinstance(node.inputs[0].layer, Quantise)
        if isinstance(node.layer, Quantise):
            assert (node.layer.zero_point.dtype, node.layer.zero_point) == (torch.int8, 0)
            assert not any(isinstance(user.layer, nn.ReLU) for user in users[node])
            if isinstance(node.inputs[0].layer, layers.Concat):
                assert {part.layer for part in node.inputs[0].inputs} == {node.layer}
        if isinstance(node.layer, layers.Add) and node.name.startswith("backbone"):
            assert [type(source.layer) for source in node.inputs] == [QuantisedConv, Quantise]
            residuals += 1
    assert residuals
