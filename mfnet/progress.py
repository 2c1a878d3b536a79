"""Progress for long jobs. It follows the `mfnet` logger, so an embedding program sees none."""

import logging
import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

log = logging.getLogger("mfnet")


def progress(items: Iterable[Any] | None, label: str, total: int | None = None) -> "tqdm[Any]":
    pause = 0.2 if sys.stderr.isatty() else 20  # keeps log files short
    return tqdm(
        items,
        desc=label,
        total=total,
        leave=False,
        disable=not log.isEnabledFor(logging.INFO),
        mininterval=pause,
        delay=pause,
    )
