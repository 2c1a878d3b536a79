"""What can be asked of an export, checked before any work."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import get_args

from mfnet.bundle import MAX_BATCH, Precision
from mfnet.errors import InputError
from mfnet.models.sources import ModelOptions


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    folder: Path | None = None
    model: ModelOptions = field(default_factory=ModelOptions)
    precision: Precision | None = None  # FP16, or a rebuilt bundle's own
    slim: bool = False
    recover: float = 0  # minutes of distillation after slimming
    calibration: Path | None = None
    validation: Path | None = None
    target: str = "auto"
    gpu: str | None = None
    max_batch: int | None = None
    limits: dict[str, float] = field(default_factory=dict)  # changes to the default Budget

    def __post_init__(self) -> None:
        if self.precision not in (None, *get_args(Precision)):
            raise InputError(f"the precision is {self.precision!r}; accepted: fp32, fp16, int8")
        if not 0 <= self.recover < math.inf:
            raise InputError(f"--recover is {self.recover}; give minutes, 0 or more")
        if self.recover and not self.slim:
            raise InputError("--recover wins back what slimming loses; add --slim, or drop it")
        if self.max_batch is not None and not 1 <= self.max_batch <= MAX_BATCH:
            raise InputError(f"--max-batch is {self.max_batch}; accepted: 1 to {MAX_BATCH}")
