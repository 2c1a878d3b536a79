"""export-engine, also known as mfnet export"""

import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from mfnet.cli.process import keep_freed_memory
from mfnet.errors import InputError

_MODEL = (
    "A checkpoint, mfnet-s (the default), mfnet-v, FILE.pt2, package.module:factory, or a "
    "bundle to rebuild."
)


def _size(text: str) -> tuple[int, int]:
    """Height and width, from 416 or 512x288."""
    if not (sides := re.fullmatch(r"([0-9]+)(?:[xX]([0-9]+))?", text)):
        raise InputError(f"--size is {text}; give one side or WIDTHxHEIGHT, as in 416 or 512x288")
    return int(sides[2] or sides[1]), int(sides[1])


def _colours(option: str, text: str | None) -> list[float] | None:
    if text is None:
        return None
    try:
        values = [float(part) for part in text.strip("[]() ").replace(",", " ").split()]
    except ValueError:
        raise InputError(f"{option} is {text}; give numbers, as in 0.485,0.456,0.406") from None
    return values * 3 if len(values) == 1 else values


def export(
    model: Annotated[str | None, Argument(help=_MODEL)] = None,
    fp32: Annotated[bool, Option("--fp32", help="Full precision.")] = False,
    fp16: Annotated[bool, Option("--fp16", help="The default. On a CPU, its 16-bit type.")] = False,
    int8: Annotated[bool, Option("--int8", help="Needs --calibration.")] = False,
    slim: Annotated[bool, Option("--slim", help="Remove the work the masks do not need.")] = False,
    recover: Annotated[
        float, Option(metavar="MINUTES", help="With --slim: distil for this long, to slim more.")
    ] = 0,
    calibration: Annotated[
        Path | None, Option(help="Images to fit on; no labels needed. Default: none.")
    ] = None,
    validation: Annotated[
        Path | None,
        Option(help="Images to check parity on. Default: part of --calibration, else generated."),
    ] = None,
    target: Annotated[str, Option(help="auto, or one that `mfnet info` lists.")] = "auto",
    gpu: Annotated[
        str | None, Option(help="The card for tensorrt-rtx. Default: this machine's, else rtx3090.")
    ] = None,
    size: Annotated[
        str | None, Option(help="As 416 or 512x288. Default: the model's own, else 416.")
    ] = None,
    weights: Annotated[
        Path | None, Option(help="For package.module:factory. Default: those that it builds.")
    ] = None,
    ema: Annotated[
        bool | None, Option(help="Where a file has EMA and raw weights. Default: raw.")
    ] = None,
    output: Annotated[
        str | None,
        Option(help="The prediction's position or key among outputs. Default: the only one."),
    ] = None,
    probabilities: Annotated[
        bool, Option("--probabilities", help="The prediction is 0 to 1, not logits.")
    ] = False,
    mean: Annotated[str | None, Option(help="R,G,B on 0 to 1. Default: ImageNet's.")] = None,
    std: Annotated[str | None, Option(help="R,G,B on 0 to 1. Default: ImageNet's.")] = None,
    max_batch: Annotated[int | None, Option(help="The most frames in a batch. Default: 8.")] = None,
    max_drift: Annotated[
        float | None, Option(help="Budget: mean change of the map. Default: 0.001, 0.008 or 0.025.")
    ] = None,
    min_overlap: Annotated[
        float | None, Option(help="Budget: IoU with the eager mask. Default: 1 - 3 x the drift's.")
    ] = None,
    max_score_loss: Annotated[
        float | None, Option(help="Budget: S, E, weighted F. Default: 0.0005, 0.002 or 0.005.")
    ] = None,
    max_mae_rise: Annotated[
        float | None, Option(help="Budget: MAE. Default: 0.0002, 0.001 or 0.003.")
    ] = None,
    triton: Annotated[Path | None, Option(help="Also add it to this Triton repository.")] = None,
    bundle: Annotated[
        Path | None,
        Option(
            "--bundle", "-o", help="The folder to write. Default: bundles/MODEL-PRECISION-TARGET."
        ),
    ] = None,
) -> None:
    """Compile a network into a bundle, and check its masks.

    A budget's three defaults are for FP32, for FP16, and for INT8 or --slim.
    """
    if fp32 + fp16 + int8 > 1:
        raise InputError("choose one of --fp32, --fp16 and --int8")
    from mfnet.cli.summary import describe_bundle
    from mfnet.export.options import ExportOptions
    from mfnet.export.pipeline import export_bundles
    from mfnet.export.triton import check_servable, write_triton_model
    from mfnet.models.sources import ModelOptions
    from mfnet.parity.budget import given_limits

    keep_freed_memory()
    options = ExportOptions(
        folder=bundle,
        model=ModelOptions(
            weights=weights,
            ema=ema,
            size=None if size is None else _size(size),
            output=int(output) if output and re.fullmatch("-?[0-9]+", output) else output,
            probabilities=probabilities,
            mean=_colours("--mean", mean),
            std=_colours("--std", std),
        ),
        precision="fp32" if fp32 else "fp16" if fp16 else "int8" if int8 else None,
        slim=slim,
        recover=recover,
        calibration=calibration,
        validation=validation,
        target=target,
        gpu=gpu,
        max_batch=max_batch,
        limits=given_limits(
            drift=max_drift, overlap=min_overlap, score=max_score_loss, mae=max_mae_rise
        ),
    )
    if triton:
        check_servable(triton)
    bundles = export_bundles(model, options)
    for written in bundles:
        print(f"wrote {describe_bundle(written)}")
    if triton:
        print(f"wrote {write_triton_model(bundles[0], triton)}")
