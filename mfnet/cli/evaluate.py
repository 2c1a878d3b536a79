"""mfnet evaluate"""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from mfnet.errors import InputError
from mfnet.files import write_text

Json = Annotated[Path | None, Option("--json", help="Also write the figures to this file.")]


def evaluate(
    folders: Annotated[
        list[Path],
        Argument(
            metavar="PRED_DIR... GT_DIR",
            help="Folders of maps, then a folder of masks or a labelled dataset.",
        ),
    ],
    json_file: Json = None,
    merge_labels: Annotated[bool, Option(help="Every non-zero label is foreground.")] = False,
) -> None:
    """Score folders of maps against their labels."""
    from mfnet.metrics.evaluate import evaluate_folders
    from mfnet.metrics.scores import PROTOCOL

    *predictions, truths = folders
    if not predictions:
        raise InputError("give a folder of maps, then the folder of masks")
    found = evaluate_folders(predictions, truths, merge_labels=merge_labels)
    protocol = PROTOCOL.replace("cut above 128", "cut above 0") if merge_labels else PROTOCOL
    print(f"protocol: {protocol}")
    records = {}
    for folder, summary in zip(predictions, found, strict=True):
        resized = f", {summary['resized']} resized to their masks" if summary["resized"] else ""
        print(f"{folder}: {summary['images']} images{resized}")
        for key, value in summary.items():
            if key not in ("images", "resized"):
                print(f"  {key:11}{value:.4f}")
        records[str(folder)] = {**summary, "protocol": protocol}
    if json_file:
        content = records if len(records) > 1 else records[str(predictions[0])]
        write_text(json_file, json.dumps(content, indent=2) + "\n")
