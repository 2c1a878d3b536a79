"""mfnet evaluate"""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from mfnet.errors import InputError
from mfnet.files import write_text

Json = Annotated[Path | None, Option("--json", help="Also write the figures to this file.")]


def evaluate(
    folders: Annotated[list[Path], Argument(metavar="PRED_DIR... GT_DIR")], json_file: Json = None
) -> None:
    """Score one or more folders of maps against their masks."""
    from mfnet.metrics.evaluate import evaluate_folders
    from mfnet.metrics.scores import PROTOCOL

    *predictions, truths = folders
    if not predictions:
        raise InputError("give a folder of maps, then the folder of masks")
    summaries = dict(zip(map(str, predictions), evaluate_folders(predictions, truths), strict=True))
    print(f"protocol: {PROTOCOL}")
    for name, summary in summaries.items():
        print(f"{name}: {summary['images']} images")
        print(
            "\n".join(f"  {key:11}{value:.4f}" for key, value in summary.items() if key != "images")
        )
    if json_file:
        content = summaries if len(summaries) > 1 else summaries[str(predictions[0])]
        write_text(json_file, json.dumps(content, indent=2) + "\n")
