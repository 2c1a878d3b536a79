"""`mfnet.export_engine`: the export-engine command, from Python."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path

from mfnet.bundle import Precision
from mfnet.export.options import ExportOptions
from mfnet.export.pipeline import export_bundles
from mfnet.models.sources import ModelOptions, ModelSource
from mfnet.parity.budget import given_limits

PathName = str | PathLike[str]


def _path(name: PathName | None) -> Path | None:
    return None if name is None else Path(name)


def export_engine(
    model: ModelSource = None,
    bundle: PathName | None = None,
    *,
    size: int | tuple[int, int] | None = None,
    precision: Precision | None = None,
    slim: bool = False,
    recover: float = 0,
    target: str = "auto",
    gpu: str | None = None,
    calibration: PathName | None = None,
    validation: PathName | None = None,
    output: int | str | None = None,
    probabilities: bool = False,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    weights: PathName | None = None,
    ema: bool | None = None,
    max_batch: int | None = None,
    max_drift: float | None = None,
    min_overlap: float | None = None,
    max_score_loss: float | None = None,
    max_mae_rise: float | None = None,
) -> Path:
    """Compile `model` into the folder `bundle`, check its parity, and return that folder.

    The arguments are the options of export-engine. A module that is passed in is left as it was.

    Args:
        model: a module that takes normalised N x 3 x H x W RGB, or anything that the command
            takes. None is the built-in model.
        size: the network's input, as height and width.
        precision: "fp32", "fp16" (the default) or "int8".
        recover: minutes of label-free distillation, with `slim`.
        output: which of several outputs is the prediction, by position or key.
        probabilities: the prediction has been through a sigmoid or softmax.
        mean, std: of pixels scaled to 0..1. The default is ImageNet's.

    Raises:
        ParityError: no model met the budget, so nothing was written.
    """
    options = ExportOptions(
        folder=_path(bundle),
        model=ModelOptions(
            weights=_path(weights),
            ema=ema,
            size=(size, size) if isinstance(size, int) else size and (size[0], size[1]),
            output=output,
            probabilities=probabilities,
            mean=mean,
            std=std,
        ),
        precision=precision,
        slim=slim,
        recover=recover,
        calibration=_path(calibration),
        validation=_path(validation),
        target=target,
        gpu=gpu,
        max_batch=max_batch,
        limits=given_limits(
            drift=max_drift, overlap=min_overlap, score=max_score_loss, mae=max_mae_rise
        ),
    )
    return export_bundles(Path(model) if isinstance(model, PathLike) else model, options)[0].folder
