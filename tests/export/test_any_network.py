"""Exporting networks that are not ours, as users bring them."""

import json
import runpy
import shutil

import pytest
import torch

import mfnet
from mfnet.bundle import Bundle
from mfnet.engines import targets
from mfnet.export import pipeline
from mfnet.models.blocks import normalise
from mfnet.models.predictor import Predictor
from mfnet.parity.measures import drift
from tests.support import commands, networks, toy
from tests.support.models import scenes, write_dataset

SCENE = toy.frame(0, (90, 160))
MASK = {"output": "mask", "probabilities": True}


def smp(name, encoder):
    import segmentation_models_pytorch

    return getattr(segmentation_models_pytorch, name)(encoder, encoder_weights=None)


def lraspp():
    from torchvision.models.segmentation import lraspp_mobilenet_v3_large

    return lraspp_mobilenet_v3_large(weights_backbone=None, num_classes=2)


def assert_exports(network, folder, **options):
    """Its batch norms first see some images, or its output would be all but constant."""
    for norm in (m for m in network.modules() if isinstance(m, torch.nn.BatchNorm2d)):
        norm.momentum, norm.eps = 1.0, 0.1  # a larger epsilon tames channels that barely vary
    network.train()(normalise(scenes(8, 96)))
    mfnet.export_engine(network, folder, size=(64, 96), **options)
    assert network.training
    parity = Bundle.open(folder).manifest.parity
    assert not parity["misses"] and parity["change"]["drift"] > 0


@pytest.mark.parametrize(
    ("make", "target"),
    [
        (lambda: smp("Unet", "resnet18"), "cpu"),
        (lambda: smp("DeepLabV3Plus", "resnet18"), "tensorrt-rtx"),
        (lambda: smp("Segformer", "mit_b0"), "tensorrt-rtx"),
        (lraspp, "cpu"),
    ],
    ids=["Unet", "DeepLabV3+", "Segformer", "LR-ASPP"],
)
def test_networks_from_libraries(make, target, tmp_path):
    assert_exports(make(), tmp_path, target=target)


def test_sinet_v2(shared, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(shared / "networks/SINet-V2")
    from lib.Network_Res2Net_GRA_NCD import Network

    network = Network(imagenet_pretrained=False)
    assert_exports(network, tmp_path, target="cpu", precision="fp32", output=3)


def test_u2net(shared, tmp_path):
    network = runpy.run_path(shared / "networks/U-2-Net/u2net.py")["U2NETP"]()
    assert_exports(network, tmp_path, target="tensorrt-rtx", output=0, probabilities=True)


def assert_masks_match(folder, network, size, limit):
    expected = Predictor(network, size, **MASK).mask(SCENE)
    assert 0.05 < (expected > 127).mean() < 0.95
    with mfnet.Segmenter(folder) as segmenter:
        assert drift(segmenter.predict(SCENE), expected) < limit


def test_a_factory_with_weights_is_exported_benchmarked_and_run_without_its_code(tmp_path):
    network = networks.Brightness()
    torch.save({"state_dict": torch.nn.DataParallel(network).state_dict()}, tmp_path / "w.pth")
    code = shutil.copy(networks.__file__, tmp_path / "mine.py")
    write_dataset(tmp_path / "images", 8)
    model = "mine:Brightness", "--weights", "w.pth", "--output", "mask", "--probabilities"
    options = "--int8", "--calibration", "images", "--size", "80x45", "--target", "cpu"
    commands.mfnet("export", *model, *options, "-o", "b", cwd=tmp_path)

    benchmark = "benchmark", "b", "--seconds", 0.01, "--find-layer", "--json", "r.json"
    assert "add --model mine:Brightness" in commands.refusal(*benchmark, cwd=tmp_path)
    commands.mfnet(*benchmark, "--model", model[0], "--peer", "openvino-bf16", cwd=tmp_path)
    bundle, _, peer = json.loads((tmp_path / "r.json").read_text())["contenders"]
    assert bundle["divergence"].startswith("none of") and peer["name"] == "openvino-bf16"

    code.unlink()
    assert_masks_match(tmp_path / "b", network, (45, 80), 0.01)


@pytest.mark.parametrize("dynamic", [None, ({0: torch.export.Dim.DYNAMIC},)])
def test_a_saved_program(tmp_path, dynamic):
    network, example = networks.Brightness().eval(), torch.zeros(2 if dynamic else 1, 3, 40, 56)
    program = torch.export.export(network, (example,), dynamic_shapes=dynamic)
    torch.export.save(program, tmp_path / "mine.pt2")
    options = {"precision": "fp32", "target": "onnxruntime", **MASK}
    folder = mfnet.export_engine(tmp_path / "mine.pt2", tmp_path / "b", **options)
    assert Bundle.open(folder).manifest.max_batch == 8
    assert_masks_match(folder, network, (40, 56), 0.001)
    with pytest.raises(mfnet.InputError, match="exported at 56x40"):
        mfnet.export_engine(tmp_path / "mine.pt2", tmp_path / "b", size=64, **options)


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        ("model.onnx", {}, "needs the PyTorch network"),
        ("junk.pt2", {}, "torch.export.save"),
        ("training.pt2", {}, "training mode"),
        ("no.such.module:make", {}, "No module named 'no'"),
        ("torch.nn:Conv2d", {}, "no arguments"),
        ("builtins:dict", {}, "not an nn.Module"),
        ("tests.support.networks:Brightness", {"weights": "part.pth"}, "lacks head.bias"),
    ],
)
def test_what_is_not_a_network_is_named(model, options, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("model.onnx", "junk.pt2"):
        (tmp_path / name).write_text("junk")
    torch.save(dict(list(networks.Brightness().state_dict().items())[:-1]), "part.pth")
    if model == "training.pt2":
        program = torch.export.export(torch.nn.BatchNorm2d(3), (torch.zeros(1, 3, 32, 32),))
        torch.export.save(program, model)
    with pytest.raises(mfnet.CheckpointError, match=cause):
        mfnet.export_engine(model, "b", target="cpu", **options)
    assert not (tmp_path / "b").exists()


def test_a_black_engine_fails_even_where_the_model_finds_nothing(tmp_path, monkeypatch):
    network, options = networks.Brightness(), {"size": 32, "target": "cpu", "output": "mask"}
    network.head.bias -= 12
    network.forward = lambda x: {"mask": network.head(network.features(x).relu())}
    folder = mfnet.export_engine(network, tmp_path / "sound", **options)
    assert Bundle.open(folder).manifest.parity["status"] == "inconclusive"

    def blackened(graph):
        graph.output = graph.output.then("black", torch.nn.Hardtanh(-31, -30))
        return graph.measure()

    monkeypatch.setattr(pipeline, "rewrite", blackened)
    with pytest.raises(mfnet.ParityError, match="logits' overlap"):
        mfnet.export_engine(network, tmp_path / "black", **options)


def test_a_network_that_cannot_bear_bf16_runs_in_fp32(tmp_path):
    """Its signal rides on 100, where BF16's steps are 0.5 apart."""
    lift, lower = torch.nn.Conv2d(3, 8, 1), torch.nn.Conv2d(8, 1, 1, bias=False)
    lift.bias.fill_(100)
    lower.weight.copy_(torch.tensor([2.0, -2] * 4).view(1, 8, 1, 1))
    network = torch.nn.Sequential(lift, torch.nn.ReLU(), lower)
    # The budget leaves room for FP16 itself, which the ONNX is in.
    mfnet.export_engine(network, tmp_path, size=32, target="cpu", max_drift=0.04)
    with mfnet.Segmenter(tmp_path) as segmenter:
        assert "f32 floats" in segmenter.description


def test_auto_goes_on_to_the_next_target_and_a_named_one_does_not(tmp_path, monkeypatch, caplog):
    real_load = targets.load

    def load(bundle, placement):
        if bundle.manifest.target == "cpu":
            raise mfnet.EngineError("it would not start")
        return real_load(bundle, placement)

    monkeypatch.setattr(targets, "load", load)
    monkeypatch.setattr(targets, "automatic", lambda *_: targets.Choice(["cpu", "onnxruntime"]))
    monkeypatch.setattr(pipeline.log, "propagate", True)
    options = {"size": 32, "precision": "fp32", **MASK}
    folder = mfnet.export_engine(networks.Brightness(), tmp_path / "auto", **options)
    assert Bundle.open(folder).manifest.target == "onnxruntime"
    assert "without cpu: it would not start" in caplog.text
    with pytest.raises(mfnet.EngineError, match="would not start"):
        mfnet.export_engine(networks.Brightness(), tmp_path / "named", target="cpu", **options)
