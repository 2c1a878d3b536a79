"""mfnet train"""

import dataclasses
import logging
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from mfnet.cli.process import keep_freed_memory
from mfnet.errors import InputError


def _given(**options: object) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _model_option(description: str, **limits: Any) -> Any:
    """An option whose default depends on the model."""
    return Option(help=description, show_default="the model's", **limits)


def train(
    data: Annotated[
        list[Path], Argument(help="Datasets: images with masks, COCO JSON or YOLO polygons.")
    ],
    output: Annotated[Path, Option("--output", "-o", help="The .safetensors file to write.")],
    model: Annotated[
        Literal["mfnet", "mfnet-s", "mfnet-v", "cinet"] | None,
        Option(help="The network. mfnet-v learns quickest.", show_default="mfnet, or --init's"),
    ] = None,
    backbone: Annotated[str | None, _model_option("A timm model name.")] = None,
    pretrained: Annotated[bool, Option(help="Download the backbone's published weights.")] = True,
    init: Annotated[
        str | None,
        Option(help="Fine-tune this checkpoint, mfnet-s or mfnet-v.", show_default="none"),
    ] = None,
    ema: Annotated[
        bool | None, Option(help="--init's EMA weights, or its raw ones.", show_default="raw")
    ] = None,
    teacher: Annotated[Path | None, Option(help="Distil from this checkpoint, or mfnet-v.")] = None,
    teacher_ema: Annotated[
        bool | None, Option(help="Likewise for --teacher.", show_default="raw")
    ] = None,
    ablation: Annotated[
        int | None, Option(min=1, max=11, help="A row of the paper.", show_default="4, the whole")
    ] = None,
    size: Annotated[int | None, _model_option("The side of the square input.")] = None,
    epochs: Annotated[int | None, _model_option("Passes over the images.")] = None,
    minutes: Annotated[
        float | None, Option(help="Fit the schedule into this time.", show_default="no limit")
    ] = None,
    batch: Annotated[int | None, _model_option("Samples in a step.")] = None,
    learning_rate: Annotated[float | None, _model_option("The peak of the schedule.")] = None,
    strong_augmentation: Annotated[
        bool | None, _model_option("Zoom, turn, recolour and blur, as well as flip.")
    ] = None,
    empty_share: Annotated[
        float | None, _model_option("Share of object-free crops.", min=0, max=1)
    ] = None,
    small_share: Annotated[
        float | None, _model_option("Share of samples shrunk into an empty scene.", min=0, max=1)
    ] = None,
    freeze: Annotated[bool | None, _model_option("Fix the backbone's early layers.")] = None,
    eroded: Annotated[bool | None, _model_option("CINet's eroded deep supervision.")] = None,
    merge_labels: Annotated[bool, Option(help="Every non-zero label is foreground.")] = False,
    validation: Annotated[
        Path | None, Option(help="Validate on this dataset.", show_default="--holdout")
    ] = None,
    holdout: Annotated[
        float, Option(min=0, max=0.5, help="Validate on this share of DATA.")
    ] = 0.05,
    seed: Annotated[int, Option(min=0, max=2**31, help="Of the weights and the samples.")] = 0,
    compiled: Annotated[bool, Option("--compile", help="Use torch.compile.")] = False,
    half: Annotated[bool, Option("--half", help="Store the kernels in FP16.")] = False,
) -> None:
    """Train or fine-tune a model. Repeat the command to resume a run that was stopped."""
    import torch

    from mfnet.media.folders import find_samples
    from mfnet.models.checkpoint import build_model, checkpoint_file, load_model
    from mfnet.models.config import ABLATIONS, MODELS
    from mfnet.training import loop
    from mfnet.training.data import hold_back
    from mfnet.training.recipe import RECIPES

    keep_freed_memory()
    logging.getLogger("timm").setLevel(logging.ERROR)  # it lists the classifier that we drop
    if output.exists():
        raise InputError(f"{output} exists and is never overwritten; choose another -o")
    if (ema is not None and not init) or (teacher_ema is not None and not teacher):
        raise InputError("--ema needs --init, and --teacher-ema needs --teacher")
    if teacher and not checkpoint_file(teacher).is_file():
        raise InputError(f"there is no checkpoint file at {teacher}")
    samples, held = [], find_samples(validation, split="val") if validation else []
    for found in (find_samples(folder, split="train") for folder in data):
        kept, held_back = hold_back(found, holdout if found[0].mask and not validation else 0)
        samples += kept
        held += held_back
    torch.manual_seed(seed)
    if init:
        network = load_model(None if init == "built-in" else init, ema=ema)
        if backbone or ablation or model not in (None, network.config.name):
            raise InputError(f"--init fixes the network, here {network.config.name}; drop the rest")
        network.config = dataclasses.replace(network.config, **_given(size=size))
    else:
        if ablation and model == "cinet":
            raise InputError("--ablation rows are MFNet's; drop it or --model cinet")
        changes = _given(backbone=backbone, size=size) | ABLATIONS[ablation or 4]
        config = dataclasses.replace(MODELS[model or "mfnet"], **changes)
        network = build_model(config, pretrained=pretrained)
    settings = _given(
        batch=batch,
        learning_rate=learning_rate,
        strong_augmentation=strong_augmentation,
        empty_share=empty_share,
        small_share=small_share,
        freeze=freeze,
        eroded=eroded,
        merge_labels=merge_labels,
        seed=seed,
    )
    if epochs is not None or minutes is not None:
        settings |= {"epochs": epochs, "minutes": minutes}
    recipe = dataclasses.replace(RECIPES[network.config.name], **settings)
    notes = loop.train(
        network,
        samples,
        output,
        recipe,
        validation=held,
        teacher=teacher,
        teacher_ema=teacher_ema,
        compiled=compiled,
        half=half,
    )
    print(f"wrote {output} after {notes['steps']} steps")
