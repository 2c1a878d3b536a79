"""Choosing one split of a dataset that has several."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from mfnet.errors import InputError
from mfnet.progress import log

Split = Literal["train", "val"]
_WORD = re.compile(r"(?<![a-z])(train|val|test)(id|idation|ing)?(?![a-z])")


def split_named(name: str) -> str | None:
    """train, val or test, from a name such as instances_val2017 or Validation."""
    found = _WORD.search(name.lower())
    return found[1] if found else None


def choose(dataset: Path, splits: Mapping[Path, str | None], wanted: Split | None) -> Path:
    """Splits are never mixed, and the test split is used only if it is named."""
    fitting = [path for path, name in splits.items() if wanted and name == wanted]
    if len(fitting) != 1:
        raise InputError(
            f"{dataset} is in parts; name the one to use: {', '.join(map(str, splits))}"
        )
    log.info("using %s", fitting[0])
    return fitting[0]
