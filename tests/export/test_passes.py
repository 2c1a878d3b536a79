"""The graph passes: exact ones change nothing, lossy ones change little."""

import onnx
import pytest
import torch
from torch import nn

from mfnet.engines.onnxruntime import CpuEngine
from mfnet.export.backend_configs import OPENVINO
from mfnet.export.graph import convs, layers
from mfnet.export.graph.nodes import Graph, Node
from mfnet.export.graph.operators import Opaque
from mfnet.export.onnx_file import program_from_graph, write_onnx
from mfnet.export.passes import half, rewrites
from mfnet.export.passes.lowering import lower
from mfnet.export.passes.padding import pad_channels
from mfnet.export.passes.rewrites import rewrite
from mfnet.export.quantise.quantiser import Quantiser
from mfnet.models.blocks import normalise
from mfnet.models.config import ABLATIONS
from mfnet.parity.strict_half import with_explicit_rounding
from tests.support.graphs import Calls, captured, chain, equalised
from tests.support.models import lively_model, scenes

IMAGES = scenes(3, 96)


def assert_exact(graph, model):
    assert (graph(IMAGES) - model(normalise(IMAGES))[0]).abs().max() < 1e-3


@pytest.fixture(scope="module")
def traced(res2net):
    return captured(res2net, 96, rewritten=False)


@pytest.mark.parametrize(
    "rule",
    rewrites.RULES[: rewrites.RULES.index(rewrites.merge_chained_convs)],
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
    assert {layers.InverseDeviation, layers.Products} <= {type(n.layer) for n in lowered.nodes()}
    assert_exact(lowered, res2net)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("cinet", {}),
        ("mfnet-s", {"backbone": "mobilenetv3_large_100"}),
        *(("mfnet-s", ABLATIONS[row]) for row in (1, 8, 11)),
    ],
)
def test_the_same_passes_serve_other_networks(name, changes):
    model = lively_model(name, **changes)
    assert_exact(equalised(pad_channels(captured(model, 96), 32)), model)


def test_chained_convs_merge():
    graph = chain(nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 1, 1))
    assert len(rewrite(graph).nodes()) == 2
    torch.testing.assert_close(rewrite(graph)(IMAGES), graph(IMAGES), atol=1e-3, rtol=0)


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_pointwise_convs_go_before_enlarging(mode):
    def head(x, fine, coarse, pooled, fuse, last):
        parts = [coarse(x), fine(x), pooled(x).mean((2, 3), keepdim=True), x[..., ::4, ::4]]
        parts = [nn.functional.interpolate(part, (24, 24), mode=mode) for part in parts]
        return last(fuse(torch.cat(parts, 1)).relu())

    sizes = [(3, 8, 4, 4), (3, 8, 8, 8), (3, 8, 1), (27, 8, 1), (8, 1, 1)]
    model = Calls(head, *(nn.Conv2d(*size) for size in sizes))
    before = captured(model, 96, rewritten=False)
    after = rewrite(before)
    assert after.gmacs < before.gmacs
    torch.testing.assert_close(after(IMAGES), before(IMAGES), atol=1e-5, rtol=0)


def test_a_u_nets_doubling_and_head_are_lowered_exactly():
    def decoder(x, down, fuse, last):
        doubled = nn.functional.interpolate(down(x), scale_factor=2)
        return last(fuse(torch.cat([x, doubled, x.relu()], 1)).relu())

    sizes = [(3, 16, 2, 2), (22, 8, 3, 1, 1), (8, 1, 3, 1, 1)]
    graph = captured(Calls(decoder, *(nn.Conv2d(*size) for size in sizes)), 96)
    lowered = lower(graph, OPENVINO, "fp32")
    assert {nn.ConvTranspose2d, nn.PixelShuffle} <= {type(node.layer) for node in lowered.nodes()}
    torch.testing.assert_close(lowered(IMAGES), graph(IMAGES), atol=1e-5, rtol=0)


def test_tokens_stay_images_for_openvino():
    def block(x, patches, norm, widen, mix, narrow, last):
        tokens = patches(x).flatten(2).transpose(1, 2)
        image = widen(norm(tokens)).transpose(1, 2).unflatten(2, (8, 12))
        tokens = tokens + narrow(nn.functional.gelu(mix(image).flatten(2).transpose(1, 2)))
        return last(tokens.unflatten(1, (8, 12)).permute(0, 3, 1, 2))

    parts = nn.LayerNorm(8), nn.Linear(8, 16), nn.Conv2d(16, 16, 3, 1, 1), nn.Linear(16, 8)
    graph = captured(
        Calls(block, nn.Conv2d(3, 8, (12, 8), (12, 8)), *parts, nn.Conv2d(8, 1, 1)), 96
    )
    lowered = lower(graph, OPENVINO, "fp32")
    assert not any(isinstance(node.layer, Opaque) for node in lowered.nodes())
    torch.testing.assert_close(lowered(IMAGES), graph(IMAGES), atol=1e-5, rtol=0)


def run_half(graph, path):
    write_onnx(program_from_graph(graph, half=True), path)
    onnx.checker.check_model(path, full_check=True)
    return torch.from_numpy(CpuEngine(with_explicit_rounding(path), 3).run(IMAGES.numpy()))


def test_large_values_stay_in_fp32_and_the_check_would_see_them_overflow(tmp_path, monkeypatch):
    up, down = (
        convs.from_matrix(x) for x in (torch.full((1, 3), 3000.0), torch.full((1, 1), 1e-3))
    )
    graph = chain(up, nn.PReLU(), down, size=96)
    torch.testing.assert_close(
        run_half(graph, tmp_path / "model.onnx"), graph(IMAGES), atol=0.5, rtol=0
    )
    monkeypatch.setattr(half, "_SAFE_PEAK", float("inf"))
    assert not run_half(graph, tmp_path / "model.onnx").isfinite().all()


def test_hand_written_norms_and_softmax_do_not_overflow_in_fp16(tmp_path, monkeypatch):
    monkeypatch.setattr(half, "_SAFE_PEAK", float("inf"))  # whatever the probes show

    def normed(x, conv, last):
        y = 300 * conv(x)
        y = y / (y * y).mean((2, 3), keepdim=True).sqrt() + y / y.pow(2).sum(1, True).sqrt()
        weights = (15 * y.tanh()).exp()
        return last(y + weights / weights.sum(1, keepdim=True))

    graph = captured(Calls(normed, nn.Conv2d(3, 8, 1), nn.Conv2d(8, 1, 1)), 96)
    assert (run_half(graph, tmp_path / "model.onnx") - graph(IMAGES)).abs().mean() < 0.005


def test_attention_sums_do_not_overflow_in_fp16(tmp_path):
    source = chain(nn.Conv2d(3, 8, 1), size=96).output
    assert Graph(source, (96, 96))(IMAGES).square().sum((2, 3)).max() > 10 * 65504
    mixed = Node("mixed", layers.ChannelAttention(torch.ones(2, 1, 1)), [source] * 3)
    graph = Graph(mixed.then("one", layers.ChannelMax()), (96, 96)).measure()
    torch.testing.assert_close(
        run_half(graph, tmp_path / "model.onnx"), graph(IMAGES), atol=0.3, rtol=0
    )
    assert b"/site-packages/" not in (tmp_path / "model.onnx").read_bytes()


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_every_pixel_value_reaches_a_cpu_bundles_first_conv(precision):
    torch.manual_seed(0)
    graph = chain(nn.Conv2d(3, 8, 3, padding=1), size=96)
    images = torch.randint(256, IMAGES.shape, dtype=torch.uint8)
    lowered = lower(graph, OPENVINO, precision)
    inside = (lowered(images) - graph(images))[..., 1:-1, 1:-1]
    assert inside.abs().max() < 1e-3
    pixels = lowered.source.layer(images)
    if precision == "int8":  # calibrated on pictures with neither black nor white
        built = Quantiser(lowered, images // 4 + 96, OPENVINO).build()
        assert torch.equal(built.output.inputs[0].layer(pixels), pixels)
    assert torch.equal(pixels.bfloat16().float(), pixels)
