import huggingface_hub
import pytest
import safetensors.torch
import torch

import mfnet
from mfnet.benchmarks.empty_frames import count_finds
from mfnet.media.folders import find_samples
from mfnet.models import hub
from mfnet.models.checkpoint import BUILT_IN, save_model
from mfnet.training.loop import validate
from tests.support.models import lively_model

CARD = BUILT_IN["mfnet-s"].with_name("MODEL_CARD.md").read_text()


def test_mfnet_s_scores_as_its_card_says(shared):
    summary = validate(mfnet.load_model(), find_samples(shared / "data/CAMO/test"), False)
    scores = [summary[name] for name in ("s_measure", "e_measure", "weighted_f", "mae")]
    row = next(line for line in CARD.splitlines() if line.startswith("| `mfnet-s` | 0."))
    assert scores == pytest.approx([float(cell) for cell in row.split("|")[2:6]], abs=0.001)
    assert BUILT_IN["mfnet-s"].stat().st_size <= 10_000_000


@pytest.mark.parametrize(("name", "count"), [("mfnet-s", 16), ("mfnet-v", 4)])
def test_they_tell_empty_scenes_from_objects(shared, name, count):
    samples = find_samples(shared / "data/CAMO/train")[:count]
    finds = count_finds(mfnet.load_model(name), samples)
    shares = {kind: x["found"] / x["of"] for kind, x in finds.items()}
    assert shares["empty crops"] < 0.5 < min(shares["whole pictures"], shares["object crops"])


@torch.no_grad()
def test_no_pixel_is_surer_than_the_picture():
    model, images = lively_model(), torch.randn(1, 3, 64, 64)
    model.stages[0].head.bias += 5
    assert model(images)[0].max() > 0
    model.presence.classify[-1].bias -= 20
    assert model(images)[0].max() < -10


def test_a_backbone_is_stored_only_once_it_is_no_longer_the_published_one(tmp_path):
    model = mfnet.load_model("mfnet-v")
    save_model(model, tmp_path / "head")
    model.backbone.transformer.norm.bias += 1
    save_model(model, tmp_path / "tuned")
    assert (tmp_path / "head").stat().st_size < 6e6 < 88e6 < (tmp_path / "tuned").stat().st_size
    torch.testing.assert_close(
        mfnet.load_model(tmp_path / "tuned").state_dict(), model.state_dict()
    )
    (tmp_path / "tuned").unlink()


def test_with_no_network_the_error_names_the_remedy(monkeypatch, caplog):
    def offline(*args, **kwargs):
        raise OSError("no route")

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *a, **k: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    with pytest.raises(mfnet.CheckpointError, match=r"cannot download.*hf download.*HF_HUB_CACHE"):
        mfnet.load_model("mfnet-v")
    assert f"downloading the backbone {hub.REPOSITORY}" in caplog.text


@pytest.mark.parametrize("content", [safetensors.torch.save({"x": torch.ones(1)}), b"<html>"])
def test_other_weights_under_the_backbones_name_are_refused(tmp_path, monkeypatch, content):
    (path := tmp_path / "model.safetensors").write_bytes(content)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *a, **k: str(path))
    with pytest.raises(mfnet.CheckpointError, match="checksum"):
        mfnet.load_model("mfnet-v")
