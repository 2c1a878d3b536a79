"""The one training loop, for every model, on a CPU or a GPU."""

import dataclasses
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from mfnet.errors import InputError, MfnetError
from mfnet.media.folders import Sample
from mfnet.metrics.objects import match, summarise_matches
from mfnet.metrics.scores import Scorer, summarise
from mfnet.models.blocks import Network, normalise
from mfnet.models.checkpoint import save_model
from mfnet.models.dinov2 import TokenPyramid
from mfnet.models.eager import best_device, eager_mask, fast_autocast
from mfnet.progress import log, progress
from mfnet.training.batches import training_batches
from mfnet.training.data import TrainingViews
from mfnet.training.losses import batch_loss
from mfnet.training.recipe import Recipe
from mfnet.training.run import Run
from mfnet.training.teacher import teacher_maps, teacher_name

SAVE_EVERY_SECONDS = 60.0
VALIDATIONS = 4


def validate(model: Network, samples: Sequence[Sample], merge_labels: bool) -> dict[str, float]:
    model.eval()
    scores, matches = [], []
    for sample in progress(samples, "validating"):
        rgb, truth = sample.read(merge_labels=merge_labels)
        if truth is None:
            raise InputError(f"validation needs masks, and {sample.image} has none")
        mask = eager_mask(model, rgb, model.config.input_size)
        scores.append(Scorer(truth)(mask))
        matches.append(match(mask, truth))
    summary = summarise(scores)
    log.info(
        "validation on %(images)d images: S %(s_measure).4f  E %(e_measure).4f  "
        "weighted F %(weighted_f).4f  MAE %(mae).4f  found %(found)d of %(objects)d objects  "
        "false alarms in %(false_alarms)d of %(empty_pictures)d empty images",
        summarise_matches(matches) | summary,
    )
    return summary


def _freeze(model: Network) -> list[nn.Module]:
    """Fix the backbone up to f2, and its depthwise kernels: most of a CPU's backward pass.

    Returns the batch norms among them, which must stay in eval mode.
    """
    if isinstance(model.backbone, TokenPyramid):
        return []  # what was pretrained is always fixed, and the rest is new
    parameters = list(model.backbone.parameters())
    f2 = model.eval().features(parameters[0].new_zeros(1, 3, 64, 64))[1]
    gradients = torch.autograd.grad(f2.sum(), parameters, allow_unused=True)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        depthwise = parameter.ndim == 4 and parameter.shape[1] == 1
        parameter.requires_grad_(gradient is None and not depthwise)
    norms = [m for m in model.backbone.modules() if isinstance(m, nn.BatchNorm2d)]
    return [norm for norm in norms if not norm.weight.requires_grad]


def train(
    model: Network,
    samples: Sequence[Sample],
    output: Path,
    recipe: Recipe,
    *,
    validation: Sequence[Sample] = (),
    teacher: Path | None = None,
    teacher_ema: bool | None = None,
    compiled: bool = False,
    half: bool = False,
) -> dict[str, Any]:
    """Train `model` in place, write it to `output`, and return the notes stored with it."""
    unlabelled = [sample for sample in samples if sample.mask is None]
    if teacher is None and unlabelled:
        raise InputError(
            f"found no masks for {unlabelled[0].image.parent}; put them in a GT/ or masks/ folder "
            "beside the images' folder, or give a --teacher"
        )
    if validation and validation[0].mask is None:
        raise InputError(f"validation needs masks, and {validation[0].image} has none")
    for sample in progress([*samples, *validation], "checking files"):
        sample.read(merge_labels=recipe.merge_labels)

    device = best_device()
    model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    frozen = _freeze(model) if recipe.freeze else []
    run = Run(
        model, recipe, samples, teacher_name(teacher, teacher_ema) if teacher else None, output
    )
    cache = output.parent / "teacher-maps"
    maps = teacher_maps(teacher, samples, cache, ema=teacher_ema) if teacher else []
    run.save()  # an unwritable output shows now, not after hours
    views = TrainingViews(samples, maps, model.config.size, recipe)
    batches = training_batches(model, views, recipe, run.step, device)

    loss_of: Any = batch_loss
    if compiled:
        # Otherwise a maximum is taken before rounding to BF16, and its gradient finds no pixel.
        options: dict[str, Any] = {"emulate_precision_casts": True}
        loss_of = torch.compile(batch_loss, dynamic=False, options=options)
    if validation and not run.step:
        log.info("before the first step:")
        validate(model, validation, recipe.merge_labels)
    log.info("training %s on %d images, on the %s", model.config.name, len(samples), device.type)
    saved, validated, clock = run.seconds, int(run.done * VALIDATIONS), 0.0
    with progress(None, "training", total=100) as bar:
        for images, targets, tokens in batches:
            if run.done >= 1:
                break
            model.train()
            for norm in frozen:
                norm.eval()
            torch.manual_seed(recipe.seed * 2**32 + run.step)
            for group in run.optimiser.param_groups:
                group["lr"] = recipe.rate(run.done)
            with fast_autocast(device):
                loss = loss_of(model, normalise(images), tokens, targets[:, None] / 255, recipe)
            if not loss.isfinite():
                raise MfnetError(f"the loss diverged at step {run.step}; lower --learning-rate")
            run.optimiser.zero_grad()
            loss.backward()
            run.optimiser.step()
            run.step += 1
            run.seconds += time.monotonic() - clock if clock else 0  # step 1 may compile
            clock = time.monotonic()
            bar.set_postfix_str(f"step {run.step}, loss {loss.item():.3f}", refresh=False)
            bar.update(min(100, int(100 * run.done)) - bar.n)
            if run.seconds - saved >= SAVE_EVERY_SECONDS:
                run.save()
                saved = run.seconds
            if validation and validated < int(run.done * VALIDATIONS) < VALIDATIONS:
                validated = int(run.done * VALIDATIONS)
                validate(model, validation, recipe.merge_labels)

    notes = {
        "recipe": dataclasses.asdict(recipe),
        "images": len(samples),
        "resized": sum(sample.is_resized() for sample in samples),
        "steps": run.step,
        "validation": validate(model, validation, recipe.merge_labels) if validation else None,
    }
    save_model(model.eval(), output, notes=notes, half=half)
    run.path.unlink()
    return notes
