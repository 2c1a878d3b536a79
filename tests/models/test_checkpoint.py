import numpy as np
import pytest
import safetensors.torch
import torch

import mfnet
from mfnet.export.judge import Judge
from mfnet.export.pictures import cases_from_folder
from mfnet.media.images import resize_like_authors
from mfnet.metrics.parity import Budget
from mfnet.metrics.scores import Scorer, summarise
from mfnet.models.blocks import normalise
from mfnet.models.checkpoint import BUILT_IN, save_model
from mfnet.models.config import ABLATIONS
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


def camo_scores(shared, model):
    judge = Judge(model, cases_from_folder(shared / "data/CAMO/test"), model.config.size)
    masks = map(judge.reference, range(len(judge.cases)))
    scores = judge.compare(masks, Budget.default("fp32")).record()["reference"]
    return [scores[name] for name in ("s_measure", "e_measure", "weighted_f", "mae")]


@torch.no_grad()
def test_the_trained_checkpoint_scores_as_published(shared, unpacked):
    """The paper stretches a map before it truncates it to 8 bits; our masks are rounded first."""
    model, found = mfnet.load_model(unpacked("camo")), []
    for case in cases_from_folder(shared / "data/CAMO/test"):
        rgb, truth = case.read()
        logits = model(normalise(torch.tensor(resize_like_authors(rgb, (416, 416))[None])))[0]
        p = torch.nn.functional.interpolate(logits, truth.shape, mode="bilinear")[0, 0].sigmoid()
        stretched = (p - p.min()) / (p.max() - p.min() + 1e-8)
        found.append(Scorer(truth)((stretched * 255).byte().numpy()))
    scores = [summarise(found)[name] for name in ("s_measure", "e_measure", "weighted_f", "mae")]
    assert scores == pytest.approx([0.7854, 0.7999, 0.6442, 0.1166], abs=0.001)


def test_the_built_in_model_scores_as_its_card_says(shared):
    card = BUILT_IN.with_name("MODEL_CARD.md").read_text()
    row = next(line for line in card.splitlines() if line.startswith("| CAMO test"))
    stated = [float(cell) for cell in row.split("|")[3:7]]
    assert camo_scores(shared, mfnet.load_model()) == pytest.approx(stated, abs=0.001)
    assert BUILT_IN.stat().st_size <= 10_000_000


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


class Bomb:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_code_is_never_unpickled(tmp_path):
    torch.save({"state_dict": Bomb(tmp_path / "ran")}, tmp_path / "bomb.pth")
    with pytest.raises(mfnet.CheckpointError, match="never unpickled"):
        mfnet.load_model(tmp_path / "bomb.pth")
    assert not (tmp_path / "ran").exists()


def test_bad_checkpoints(tmp_path):
    model = lively_model()
    save_model(model, tmp_path / "whole")
    torch.save(model.state_dict(), tmp_path / "other")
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
