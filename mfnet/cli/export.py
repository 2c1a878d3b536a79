"""export-engine, also known as mfnet export"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from mfnet.cli.process import keep_freed_memory
from mfnet.errors import InputError


def export(
    checkpoint: Annotated[
        Path | None, Argument(help="Weights, or a bundle to rebuild. Default: the built-in model.")
    ] = None,
    fp32: Annotated[bool, Option("--fp32")] = False,
    fp16: Annotated[bool, Option("--fp16", help="The default. On a CPU, its 16-bit type.")] = False,
    int8: Annotated[bool, Option("--int8", help="Needs --calibration.")] = False,
    slim: Annotated[bool, Option("--slim", help="Remove the work the masks do not need.")] = False,
    calibration: Annotated[Path | None, Option(help="Images to fit on; no labels needed.")] = None,
    validation: Annotated[Path | None, Option(help="Images to check parity on.")] = None,
    target: Annotated[
        str, Option(help="auto, tensorrt, tensorrt-rtx, onnxruntime, torch or cpu.")
    ] = "auto",
    gpu: Annotated[str | None, Option(help="The card for tensorrt-rtx, e.g. rtx3090.")] = None,
    size: Annotated[int | None, Option(help="Default: the checkpoint's (MFNet: 416).")] = None,
    max_batch: Annotated[int | None, Option(help="Default: 8.")] = None,
    max_drift: Annotated[float | None, Option(help="Budget: mean change of the map.")] = None,
    max_score_loss: Annotated[float | None, Option(help="Budget: S, E, weighted F.")] = None,
    max_mae_rise: Annotated[float | None, Option(help="Budget: MAE.")] = None,
    triton: Annotated[Path | None, Option(help="Also add it to this Triton repository.")] = None,
    output: Annotated[Path | None, Option("--output", "-o", help="The bundle to write.")] = None,
) -> None:
    """Compile a checkpoint into a bundle, and check that it still gives the right masks."""
    if fp32 + fp16 + int8 > 1:
        raise InputError("choose one of --fp32, --fp16 and --int8")
    from mfnet.cli.summary import describe_bundle
    from mfnet.export.exporter import ExportOptions, export_checkpoint, rebuild_bundle
    from mfnet.export.triton import write_triton_model

    keep_freed_memory()
    limits = {"drift": max_drift, "score": max_score_loss, "mae": max_mae_rise}
    options = ExportOptions(
        precision="fp32" if fp32 else "fp16" if fp16 else "int8" if int8 else None,
        slim=slim,
        calibration=calibration,
        validation=validation,
        target=target,
        gpu=gpu,
        size=size,
        max_batch=max_batch,
        output=output,
        triton=triton,
        limits={name: limit for name, limit in limits.items() if limit is not None},
    )
    if checkpoint is not None and checkpoint.is_dir():
        bundles = [rebuild_bundle(checkpoint, options)]
    else:
        bundles = export_checkpoint(checkpoint, options)
    for bundle in bundles:
        print(f"wrote {describe_bundle(bundle)}")
    if triton:
        print(f"wrote {write_triton_model(bundles[0], triton)}")
