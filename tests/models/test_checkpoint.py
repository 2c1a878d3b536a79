import dataclasses

import numpy as np
import pytest
import safetensors.torch
import timm
import torch

import mfnet
from mfnet.media.images import resize_like_authors
from mfnet.metrics.scores import Scorer, summarise
from mfnet.models.blocks import normalise
from mfnet.models.checkpoint import build_model, save_model
from mfnet.models.config import ABLATIONS, DINOV2, MODELS
from mfnet.parity.reference import samples_from_folder
from tests.support.commands import ROOT
from tests.support.models import lively_model


@pytest.fixture(scope="module")
def state(unpacked):
    return torch.load(unpacked("seeded"))


@torch.no_grad()
def test_all_five_outputs_are_the_authors(shared, res2net):
    expected = np.load(shared / "checkpoints/mfnet-seeded-expected.npz")
    outputs = res2net(torch.from_numpy(expected["input"]).float())
    for name, output in zip(("logits", "side3", "side4", "side5", "edge"), outputs, strict=True):
        assert np.abs(output.numpy()[..., ::4, ::4] - expected[name]).max() < 1e-3


@torch.no_grad()
def test_the_trained_checkpoint_scores_as_published(shared, unpacked):
    """The paper stretches a map before it truncates it to 8 bits; our masks are rounded first."""
    model, found = mfnet.load_model(unpacked("camo")), []
    for case in samples_from_folder(shared / "data/CAMO/test"):
        rgb, truth = case.read()
        logits = model(normalise(torch.tensor(resize_like_authors(rgb, (416, 416))[None])))[0]
        p = torch.nn.functional.interpolate(logits, truth.shape, mode="bilinear")[0, 0].sigmoid()
        stretched = (p - p.min()) / (p.max() - p.min() + 1e-8)
        found.append(Scorer(truth)((stretched * 255).byte().numpy()))
    scores = [summarise(found)[name] for name in ("s_measure", "e_measure", "weighted_f", "mae")]
    assert scores == pytest.approx([0.7854, 0.7999, 0.6442, 0.1166], abs=0.001)


@pytest.mark.parametrize("form", ["module", "state_dict", "model", "half", "safetensors"])
def test_forms_of_the_authors_weights(tmp_path, state, res2net, form):
    path = tmp_path / "weights.pth"
    if form == "safetensors":
        safetensors.torch.save_file(state, path)
    elif form == "module":
        torch.save({f"module.{key}": value for key, value in state.items()}, path)
    elif form == "half":
        torch.save({key: value.half() for key, value in state.items()}, path)
    else:
        torch.save({form: state, "epoch": 3}, path)
    loaded = mfnet.load_model(path)
    assert loaded.config.backbone == "res2net50d"
    torch.testing.assert_close(
        list(loaded.parameters()), list(res2net.parameters()), rtol=1e-3, atol=1e-4
    )
    path.unlink()


def test_bad_checkpoints(tmp_path):
    model = lively_model()
    save_model(model, tmp_path / "whole")
    torch.save(model.backbone.state_dict(), tmp_path / "other")
    torch.save({"mfim5.conv1_1.conv.weight": torch.zeros(1)}, tmp_path / "partial")
    for name in ("whole", "other"):
        (tmp_path / f"cut {name}").write_bytes((tmp_path / name).read_bytes()[:200_000])
    (tmp_path / "empty").touch()
    model.stages[0].head.weight.data[0] = torch.nan
    save_model(model, tmp_path / "nan")
    causes = {"cut whole": "truncated", "cut other": "truncated", "empty": "truncated"}
    causes |= {
        "other": "neither",
        "partial": "lacks",
        "nan": r"head\.weight holds NaN",
        "absent": "no checkpoint",
    }
    for name, cause in causes.items():
        with pytest.raises(mfnet.CheckpointError, match=cause):
            mfnet.load_model(tmp_path / name)


@pytest.mark.parametrize("row", [*ABLATIONS, "cinet"])
@torch.no_grad()
def test_every_configuration_survives_saving(tmp_path, row):
    model = lively_model("cinet") if row == "cinet" else lively_model(**ABLATIONS[row])
    save_model(model, tmp_path / "model.safetensors")
    loaded, x = mfnet.load_model(tmp_path / "model.safetensors"), torch.randn(1, 3, 64, 96)
    assert loaded.config == model.config
    assert [tuple(y.shape) for y in loaded(x)] == [(1, 1, 64, 96)] * (4 + model.predicts_edges)
    torch.testing.assert_close(loaded(x), model(x))


def renamed(model):
    """As a training script saves it: a new dict, which has lost the stored configuration."""
    return {f"model._orig_mod.{key}": value for key, value in model.state_dict().items()}


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("mfnet", {}),
        ("mfnet-s", {"backbone": "mobilenetv3_small_050"}),
        ("mfnet-s", {**ABLATIONS[1], "presence": False}),
        ("mfnet-v", {"backbone": DINOV2}),
        ("cinet", {"interactions": 1}),
    ],
)
def test_our_networks_are_told_from_their_tensors(tmp_path, caplog, name, changes):
    config = dataclasses.replace(MODELS[name], **{"backbone": "resnet18"} | changes)
    model = build_model(config)
    torch.save({"state_dict": renamed(model)}, path := tmp_path / "last.ckpt")
    loaded = mfnet.load_model(path)
    assert loaded.config == config and f"size of {config.size}" in caplog.text
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())


def test_the_built_in_state_dict_loads_again(tmp_path):
    model = mfnet.load_model()
    safetensors.torch.save_file(model.state_dict(), path := tmp_path / "bare")
    assert mfnet.load_model(path).config == model.config


def test_a_saved_state_dict_keeps_what_tensors_cannot_tell(tmp_path):
    model = lively_model(size=96, **ABLATIONS[6])
    average = torch.optim.swa_utils.AveragedModel(model)
    average.module.stages[0].head.bias.data += 1
    torch.save({"net": model.state_dict(), "swa": average.state_dict()}, path := tmp_path / "w")
    for ema, expected in ((None, model), (True, average.module)):
        loaded = mfnet.load_model(path, ema=ema)
        assert loaded.config == model.config
        torch.testing.assert_close(list(loaded.parameters()), list(expected.parameters()))


def test_the_authors_weights_on_another_backbone(tmp_path, state):
    backbone = timm.create_model("res2net50_26w_4s").state_dict()
    head = {key: value for key, value in state.items() if not key.startswith("resnet.")}
    torch.save(head | {f"resnet.{k}": v for k, v in backbone.items()}, path := tmp_path / "w")
    assert mfnet.load_model(path).config.backbone == "res2net50_26w_4s"
    path.unlink()


@pytest.mark.parametrize("version", [1, 2])
@torch.no_grad()
def test_a_stored_checkpoint_gives_the_outputs_that_it_gave(version):
    folder = ROOT / f"tests/stored/checkpoint-format-{version}"
    model, expected = (
        mfnet.load_model(folder / "model.safetensors"),
        np.load(folder / "expected.npz"),
    )
    outputs = torch.cat(model(normalise(torch.from_numpy(expected["pixels"]))), dim=1)
    assert np.abs(outputs.numpy() - expected["outputs"]).max() < 1e-3
    assert model.config.size == 64
