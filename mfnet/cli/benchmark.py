"""mfnet benchmark"""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from mfnet.cli.evaluate import Json
from mfnet.cli.process import keep_freed_memory
from mfnet.errors import InputError, MfnetError
from mfnet.files import write_text


def _write_json(path: Path | None, report: dict[str, Any]) -> None:
    if path:
        write_text(path, json.dumps(report, indent=2) + "\n")


def benchmark(
    bundles: Annotated[list[Path], Argument(help="Bundles of any models, sizes and precisions.")],
    data: Annotated[
        list[Path] | None,
        Option(help="Pictures, masks, COCO or YOLO; repeatable. Default: generated scenes."),
    ] = None,
    clips: Annotated[
        list[Path] | None,
        Option(help="Videos or frame folders, to compare the temporal modes on; repeatable."),
    ] = None,
    still: Annotated[bool, Option("--still", help="With --clips: a still camera too.")] = False,
    peers: Annotated[bool, Option("--peers", help="Time the generic toolchains too.")] = False,
    peer: Annotated[list[str] | None, Option(help="Time just this peer; repeatable.")] = None,
    calibration: Annotated[Path | None, Option(help="For INT8 peers. Default: a bundle's.")] = None,
    model: Annotated[
        list[str] | None,
        Option(
            "--model",
            "--checkpoint",
            help="An eager model that is code or has moved; repeatable. Default: the export's.",
        ),
    ] = None,
    weights: Annotated[
        list[Path] | None, Option(help="For a factory; repeatable. Default: the export's.")
    ] = None,
    seconds: Annotated[float, Option(min=0.01, help="For each figure of each contender.")] = 2,
    device: Annotated[int | None, Option(help="Which GPU. Default: the first.")] = None,
    threads: Annotated[int | None, Option(min=1, help="For every contender. Default: all.")] = None,
    json_file: Json = None,
    html: Annotated[Path | None, Option(help="Write a report with the worst pictures.")] = None,
    baseline: Annotated[Path | None, Option(help="An earlier --json; fail on regression.")] = None,
    tolerance: Annotated[float, Option(min=0, help="The slowdown that is no regression.")] = 0.15,
    find_layer: Annotated[bool, Option("--find-layer", help="Name where a miss starts.")] = False,
) -> None:
    """Compare bundles' speed, parity and accuracy.

    Each is checked against its own eager model, and against the labels if --data has them. Exits 1
    on a missed budget or a regression.
    """
    from mfnet.engines.base import Placement

    keep_freed_memory()
    placement = Placement(device, threads)
    on_clips: dict[str, Any] = {}
    if still and not clips:
        raise InputError("--still is made from clips; add --clips DIR")
    if clips:
        from mfnet.benchmarks.clip_tables import clip_tables
        from mfnet.benchmarks.clips import clip_report

        on_clips["clips"] = clip_report(bundles, clips, seconds, placement, still=still)
        print(clip_tables(on_clips["clips"]))
        if not (data or peers or peer or html or baseline or find_layer):  # these need PyTorch
            _write_json(json_file, on_clips)
            return
    from mfnet.benchmarks import baselines, suite, tables

    earlier = baselines.read(baseline) if baseline else None
    plan = suite.Plan(
        bundles=bundles,
        datasets=data or [],
        peers=peer or (None if peers else []),
        calibration=calibration,
        models=model or [],
        weights=weights or [],
        seconds=seconds,
        placement=placement,
        find_layer=find_layer,
    )
    results = suite.run(plan)
    tables.show(results.report)
    _write_json(json_file, results.report | on_clips)
    if html:
        from mfnet.benchmarks.page import render_page

        write_text(html, render_page(results))
    problems = suite.misses(results.report)
    if earlier:
        problems += baselines.regressions(earlier, results.report, tolerance)
    if problems:
        raise MfnetError("; ".join(problems))
