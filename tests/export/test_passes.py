"""The graph passes: exact ones change nothing, lossy ones change little."""

import onnx
import pytest
import torch
from torch import nn

from mfnet.engines import openvino
from mfnet.engines.onnxruntime import CpuEngine
from mfnet.export import convs, layers, rewrites
from mfnet.export.channels import pad_channels
from mfnet.export.equalise import equalise
from mfnet.export.graph import Graph, Node
from mfnet.export.lowering import lower
from mfnet.export.onnx_file import program_from_graph, write_onnx
from mfnet.export.profiles import OPENVINO, TENSORRT
from mfnet.export.qdq import Quantise, QuantisedConv
from mfnet.export.quantise import Quantiser
from mfnet.export.rewrites import rewrite
from mfnet.export.rounding import round_conv
from mfnet.export.statistics import Moments, some_patches
from mfnet.export.strict_half import with_explicit_rounding
from mfnet.export.tracing import trace
from mfnet.models.blocks import normalise
from mfnet.models.config import ABLATIONS
from tests.support.models import lively_model, scenes

IMAGES = scenes(3, 96)


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def assert_exact(graph, model):
    assert (graph(IMAGES) - model(normalise(IMAGES))[0]).abs().max() < 1e-3


def equalised(graph):
    graph = graph.copy()
    readers = [node for node in graph.nodes() if isinstance(node.layer, layers.Conv)]
    torch.manual_seed(0)
    equalise(
        graph, readers, {node: torch.rand(node.channels) for node in (r.inputs[0] for r in readers)}
    )
    return graph


@pytest.fixture(scope="module")
def traced(res2net):
    return trace(res2net, (96, 96))


@pytest.mark.parametrize(
    "rule",
    [r for r in rewrites.RULES if r is not rewrites.merge_chained_convs],
    ids=lambda r: r.__name__,
)
def test_each_rewrite_is_exact_on_res2net(res2net, traced, rule):
    before = rewrite(traced, [other for other in rewrites.RULES if other is not rule])
    after = rewrite(before)
    assert [repr(n.layer) for n in after.nodes()] != [repr(n.layer) for n in before.nodes()]
    assert_exact(after, res2net)


def test_padding_and_equalisation_are_exact_on_res2net(res2net, traced):
    padded = pad_channels(rewrite(traced), 32)
    widths = {n.channels for n in padded.nodes() if ".convs." in n.name}
    assert widths == {32, 64, 128, 224}
    assert_exact(padded, res2net)
    assert_exact(equalised(padded), res2net)
    lowered = lower(traced, OPENVINO, "fp32")
    assert {layers.InverseSpread, layers.Products} <= {type(n.layer) for n in lowered.nodes()}
    assert_exact(lowered, res2net)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("cinet", {}),
        ("mfnet-s", {"backbone": "efficientnet_b0"}),
        ("mfnet-s", {"backbone": "mobilenetv3_large_100"}),
        *(("mfnet-s", ABLATIONS[row]) for row in (1, 5, 8, 9, 11)),
    ],
)
def test_the_same_passes_serve_other_networks(name, changes):
    model = lively_model(name, **changes)
    assert_exact(equalised(pad_channels(rewrite(trace(model, (96, 96))), 32)), model)


def chain(*steps, size=64):
    node = Node("images", layers.FromBytes())
    for index, layer in enumerate(steps):
        node = node.then(
            str(index),
            convs.like(layer, *convs.weights(layer)) if isinstance(layer, nn.Conv2d) else layer,
        )
    return Graph(node, (size, size)).measure()


def test_chained_convs_merge():
    graph = chain(nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 1, 1))
    assert len(rewrite(graph).nodes()) == 2
    torch.testing.assert_close(rewrite(graph)(IMAGES), graph(IMAGES), atol=1e-3, rtol=0)


def run_half(graph, path):
    write_onnx(program_from_graph(graph, half=True), path)
    onnx.checker.check_model(path, full_check=True)
    return torch.from_numpy(CpuEngine(with_explicit_rounding(path), 3).run(IMAGES.numpy()))


def test_the_fp16_check_sees_overflow(tmp_path):
    up, down = (
        convs.from_matrix(x) for x in (torch.full((1, 3), 3000.0), torch.full((1, 1), 1e-3))
    )
    graph = chain(up, nn.PReLU(), down, size=96)
    assert graph(IMAGES).isfinite().all()
    assert not run_half(graph, tmp_path / "model.onnx").isfinite().all()


def test_attention_sums_do_not_overflow_in_fp16(tmp_path):
    source = chain(nn.Conv2d(3, 8, 1), size=96).output
    assert Graph(source, (96, 96))(IMAGES).square().sum((2, 3)).max() > 10 * 65504
    mixed = Node("mixed", layers.Attention(torch.ones(2, 1, 1)), [source] * 3)
    graph = Graph(mixed.then("one", layers.ChannelMax()), (96, 96)).measure()
    torch.testing.assert_close(
        run_half(graph, tmp_path / "model.onnx"), graph(IMAGES), atol=0.3, rtol=0
    )
    assert b"/site-packages/" not in (tmp_path / "model.onnx").read_bytes()


def test_compensated_rounding_beats_the_nearest():
    torch.manual_seed(0)
    conv, patches = nn.Conv2d(3, 8, 3, padding=2, dilation=2), Moments()
    patches.add(some_patches(conv, normalise(scenes(8, 96, first=10)), 500))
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
        lambda: nn.ConvTranspose2d(8, 4, 2, stride=2),
    ],
)
def test_rounding_keeps_each_channels_mean(make):
    torch.manual_seed(0)
    conv, means = make(), 5 * torch.rand(8)
    x = means.view(1, 8, 1, 1).expand(1, 8, 6, 6)
    found = round_conv(conv, means, None, 127)(x).mean((2, 3))
    torch.testing.assert_close(found, conv(x).mean((2, 3)), atol=1e-5, rtol=0)


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_every_pixel_value_reaches_a_cpu_bundles_first_conv(precision):
    torch.manual_seed(0)
    graph = chain(nn.Conv2d(3, 8, 3, padding=1), size=96)
    images = torch.randint(256, IMAGES.shape, dtype=torch.uint8)
    lowered = lower(graph, OPENVINO, precision)
    inside = (lowered(images) - graph(images))[..., 1:-1, 1:-1]
    assert inside.abs().max() < 1e-3
    pixels = lowered.nodes()[0].layer(images)
    if precision == "int8":  # calibrated on pictures with neither black nor white
        built = Quantiser(lowered, images // 4 + 96, OPENVINO).build()
        assert torch.equal(built.output.inputs[0].layer(pixels), pixels)
    assert torch.equal(pixels.bfloat16().float(), pixels)


@pytest.fixture(scope="module")
def small_graph():
    return rewrite(trace(lively_model(), (96, 96)))


@pytest.mark.parametrize("profile", [TENSORRT, OPENVINO], ids=lambda p: p.name)
def test_sparing_layers_trades_int8_for_accuracy(small_graph, profile):
    quantiser = Quantiser(small_graph, scenes(16, 96, first=10), profile)
    graphs = [quantiser.build(spare) for spare in (0, 0.95)]
    counts = [sum(isinstance(n.layer, QuantisedConv) for n in g.nodes()) for g in graphs]
    errors = [(g(IMAGES) - small_graph(IMAGES)).std() for g in graphs]
    assert counts[0] > counts[1] > 0
    assert errors[1] < errors[0] < 0.5 * small_graph(IMAGES).std()


def test_openvino_computes_the_int8_graph_that_was_simulated(tmp_path):
    """A conv of a signed conv and a PReLU, concatenated, as in the decoder."""
    torch.manual_seed(0)
    stem = chain(nn.Conv2d(3, 32, 4, 4), nn.ReLU(), size=96).output

    def conv(source, inputs, outputs):
        layer = nn.Conv2d(inputs, outputs, 3, padding=1)
        return source.then("conv", convs.like(layer, *convs.weights(layer)))

    parts = [conv(stem, 32, 32), conv(stem, 32, 16).then("act", nn.PReLU())]
    both = Node("both", layers.Concat(), parts)
    graph = Quantiser(Graph(conv(both, 48, 16), (96, 96)).measure(), IMAGES, OPENVINO).build()
    write_onnx(program_from_graph(graph, half=False), tmp_path / "model.onnx")
    compiler = openvino.compiler_for(lambda: openvino.core().read_model(tmp_path / "model.onnx"))
    found = openvino.OpenVinoEngine(compiler, openvino.NO_SNIPPETS, None).run(IMAGES.numpy())
    assert (torch.from_numpy(found) - graph(IMAGES)).norm() < 0.01 * graph(IMAGES).norm()


def test_placement_follows_tensorrts_rules(small_graph):
    graph = Quantiser(small_graph, IMAGES, TENSORRT).build()
    users, residuals = graph.users(), 0
    for node in graph.nodes():
        if isinstance(node.layer, QuantisedConv):
            assert isinstance(node.inputs[0].layer, Quantise)
        if isinstance(node.layer, Quantise):
            assert (node.layer.zero.dtype, node.layer.zero) == (torch.int8, 0)
            assert not any(isinstance(user.layer, nn.ReLU) for user in users[node])
            if isinstance(node.inputs[0].layer, layers.Concat):
                assert {part.layer for part in node.inputs[0].inputs} == {node.layer}
        if isinstance(node.layer, layers.Add) and node.name.startswith("backbone"):
            assert [type(source.layer) for source in node.inputs] == [QuantisedConv, Quantise]
            residuals += 1
    assert residuals
