import dataclasses
import itertools
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import mfnet
from mfnet.cli.train import train as train_command
from mfnet.media.folders import find_samples
from mfnet.models.blocks import normalise
from mfnet.models.checkpoint import build_model, save_model
from mfnet.models.config import DINOV2, MODELS
from mfnet.training import batches, loop, losses, teacher
from mfnet.training.data import TrainingViews
from mfnet.training.recipe import RECIPES, Recipe
from tests.support.commands import mfnet as run
from tests.support.commands import refusal
from tests.support.models import lively_model, write_dataset

MASK = F.pad(torch.ones(1, 1, 24, 24), (20, 20, 20, 20))


def test_box_mean_is_average_pooling():
    x = torch.rand(2, 1, 40, 50)
    torch.testing.assert_close(losses.box_mean(x, 31), F.avg_pool2d(x, 31, 1, 15))


def test_hard_pixels_count_for_more():
    def loss_with_a_miss_at(y, x):
        logits = (MASK - 0.5) * 20
        logits[..., y, x] = 5
        return losses.total_loss([logits], MASK, edges=False, eroded=False)

    assert loss_with_a_miss_at(19, 32) > 2 * loss_with_a_miss_at(0, 0)


def test_eroded_supervision_spares_the_outline_of_side_outputs_only():
    maps = [torch.zeros_like(MASK, requires_grad=True) for _ in range(2)]
    losses.total_loss(maps, MASK, edges=False, eroded=True).backward()
    final, side = (x.grad[0, 0, 32] for x in maps)
    assert final.all() and side[:17].all() and not side[17:23].any() and side[23:41].all()


def test_the_defaults_are_the_papers():
    recipe = RECIPES["mfnet"]
    assert (recipe.batch, recipe.rate(0), MODELS["mfnet"].size) == (16, 1e-4, 416)
    assert recipe.rate(0.5) == pytest.approx(1e-4 * 0.5**0.9)


def test_targets_follow_their_pictures_and_empty_crops_are_empty(tmp_path):
    write_dataset(tmp_path, 4)
    for path in (tmp_path / "Imgs").iterdir():
        Image.open(tmp_path / "GT" / f"{path.stem}.png").convert("RGB").save(path)
    recipe = dataclasses.replace(RECIPES["mfnet-s"], empty_share=0.3, small_share=0.3)
    views = [TrainingViews(find_samples(tmp_path), [], 128, recipe)[n] for n in range(60)]
    assert all(np.mean((rgb[..., 1] > 100) != (target > 127)) < 0.03 for rgb, target in views)
    areas = np.array([np.mean(target > 127) for _, target in views])
    assert 8 < np.sum(areas == 0) < 30
    assert np.any((areas > 0) & (areas < 0.02)) and np.any(areas > 0.4)  # insets and close crops


def test_presence_is_taught_by_whether_the_target_has_an_object():
    model, images = lively_model(), torch.randn(2, 3, 64, 64)
    bias = model.presence.classify[-1].bias

    def gradient(masks):
        loss = losses.batch_loss(
            model, images, None, masks.expand(2, -1, -1, -1), RECIPES["mfnet-s"]
        )
        return torch.autograd.grad(loss, bias)[0].item()

    assert gradient(MASK) < 0 < gradient(0 * MASK)


def test_tokens_are_computed_once_a_sample_and_belong_to_their_pictures(tmp_path, monkeypatch):
    model, cpu = lively_model("mfnet-v", backbone=DINOV2), torch.device("cpu")
    recipe, computed = dataclasses.replace(RECIPES["mfnet-v"], batch=2), []
    views = TrainingViews(find_samples(write_dataset(tmp_path, 4)), [], 64, recipe)
    monkeypatch.setattr(model.backbone, "tokens", lambda x: computed.append(1) or x[..., :4, :4])
    monkeypatch.setattr(batches, "CACHED_SAMPLES", 4)
    whole = list(itertools.islice(batches.training_batches(model, views, recipe, 0, cpu), 40))
    assert len(computed) <= 40 * 2 // recipe.echoes + 2
    for images, _, tokens in whole:
        assert (tokens - normalise(images)[..., :4, :4]).abs().max() < 0.02  # BF16
    resumed = next(batches.training_batches(model, views, recipe, 39, cpu))
    torch.testing.assert_close(resumed, whole[39])


def test_mfnet_v_trains_on_labelled_and_taught_folders_together(tmp_path, caplog):
    data = [write_dataset(tmp_path / "labelled", 5), write_dataset(tmp_path / "more", 2, 50)]
    data[1] /= "Imgs"
    output, options = tmp_path / "model.safetensors", {"size": 128, "epochs": 1, "batch": 5}
    with caplog.at_level("INFO", "mfnet"):
        train_command(data, output, "mfnet-v", teacher=Path("mfnet-s"), holdout=0.2, **options)
    assert "training mfnet-v on 6 images" in caplog.text
    before, after = caplog.text.split("training mfnet-v")
    first, last = (float(re.findall(r"MAE ([\d.]+)", text)[-1]) for text in (before, after))
    assert first != last
    assert output.stat().st_size < 6_000_000  # the backbone did not change, so it is left out


def test_cinet_learns_trans10k_style_masks(tmp_path):
    data = write_dataset(tmp_path / "data", 24, names=("images", "masks"))
    for path in (data / "masks").iterdir():
        instances = np.array(Image.open(path).convert("RGB"))
        instances[:, :64, 1:] = 0
        Image.fromarray(instances).save(path)
    options = (
        "--backbone",
        "test_resnet",
        "--no-pretrained",
        "--size",
        64,
        "--batch",
        4,
        "--learning-rate",
        3e-3,
    )
    output = tmp_path / "model.safetensors"
    run("train", data, "--model", "cinet", *options, "--epochs", 20, "--merge-labels", "-o", output)
    unseen = find_samples(write_dataset(tmp_path / "unseen", 6, first=100))
    assert loop.validate(mfnet.load_model(output), unseen, False)["s_measure"] > 0.7
    assert "never overwritten" in refusal("train", data, "-o", output)


def test_a_killed_run_resumes_to_the_same_weights(tmp_path, monkeypatch):
    samples, recipe = (
        find_samples(write_dataset(tmp_path, 4)),
        Recipe(epochs=3, batch=2, freeze=True),
    )
    loop.train(whole := lively_model(dropout=0.5), samples, tmp_path / "whole", recipe)
    steps = iter(range(3))
    with monkeypatch.context() as patch, pytest.raises(StopIteration):
        patch.setattr(loop, "SAVE_EVERY_SECONDS", 0)
        patch.setattr(
            loop, "batch_loss", lambda *a, **k: (next(steps), losses.batch_loss(*a, **k))[1]
        )
        loop.train(lively_model(dropout=0.5), samples, tmp_path / "cut", recipe)
    with pytest.raises(mfnet.InputError, match="other settings"):
        loop.train(lively_model(), samples, tmp_path / "cut", recipe)
    loop.train(resumed := lively_model(dropout=0.5), samples, tmp_path / "cut", recipe)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict())


def test_resuming_notices_other_weights_teacher_or_data(tmp_path, monkeypatch):
    for name, first in (("data", 0), ("moved", 0), ("other", 5), ("relabelled", 0)):
        write_dataset(tmp_path / name, 2, first)
    Image.new("L", (128, 96)).save(tmp_path / "relabelled/GT/1.png")
    save_model(lively_model(), tmp_path / "first")
    (tuned := lively_model()).stages[0].head.bias.data += 1e-4
    save_model(tuned, tmp_path / "second")

    def train(data="data", init="first", teacher=tmp_path / "first"):
        model, samples = mfnet.load_model(tmp_path / init), find_samples(tmp_path / data)
        return loop.train(model, samples, tmp_path / "out", Recipe(1, batch=2), teacher=teacher)

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(loop, "batch_loss", lambda *a, **k: 1 / 0)
        train()
    for change, cause in (
        ({"data": "other"}, "another dataset"),
        ({"data": "relabelled"}, "another dataset"),
        ({"init": "second"}, "--init"),
        ({"teacher": tmp_path / "second"}, "another --teacher"),
        ({"teacher": None}, "another --teacher"),
    ):
        with pytest.raises(mfnet.InputError, match=cause):
            train(**change)
    assert train(data="moved")["steps"] == 1


def test_a_mask_a_few_pixels_off_is_trained_on_and_counted(tmp_path):
    write_dataset(tmp_path, 2)
    Image.open(path := tmp_path / "GT/1.png").crop((0, 0, 126, 95)).save(path)
    save_model(lively_model(), teacher := tmp_path / "teacher")
    samples, recipe = find_samples(tmp_path), Recipe(1, batch=2)
    notes = loop.train(
        lively_model(), samples, tmp_path / "out", recipe, validation=samples, teacher=teacher
    )
    assert (notes["resized"], notes["validation"]["images"]) == (1, 2)


def test_distilling_from_unlabelled_images_asks_the_teacher_once(tmp_path, monkeypatch):
    samples, asked = find_samples(write_dataset(tmp_path, 3, names=("Imgs",))), []
    with pytest.raises(mfnet.InputError, match="--teacher"):
        loop.train(lively_model(), samples, tmp_path / "a", Recipe())
    real = teacher.eager_mask
    monkeypatch.setattr(teacher, "eager_mask", lambda *a: asked.append(1) or real(*a))
    for name in "ab":
        notes = loop.train(
            lively_model(),
            samples,
            tmp_path / name,
            Recipe(None, 0.002, 2),
            teacher=Path("mfnet-s"),
        )
    assert len(asked) == 3 and notes["steps"] > 1


def test_weights_that_do_not_download_name_the_option(monkeypatch):
    def offline(*args, **kwargs):
        raise OSError("no route")

    monkeypatch.setattr("timm.create_model", offline)
    with pytest.raises(mfnet.InputError, match=r"res2net50d.*--backbone"):
        build_model(MODELS["mfnet"], pretrained=True)
