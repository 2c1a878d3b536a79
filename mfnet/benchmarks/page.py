"""A report as one HTML page that needs no other file."""

import base64
import io
from importlib.resources import files
from typing import Any

import cv2
import jinja2
import matplotlib
import numpy as np
from matplotlib.figure import Figure

from mfnet.benchmarks.suite import Results, WorstCase
from mfnet.benchmarks.tables import notes, tables
from mfnet.media.images import Pixels
from mfnet.metrics.scores import mean_curve
from mfnet.parity.verdict import Verdict

_THUMBNAIL_WIDTH = 280


def _data_url(kind: str, content: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _speed_against_accuracy(axes: Any, report: dict[str, Any], dataset: str) -> None:
    for row in report["contenders"]:
        drift = row["parity"][dataset]["change"]["drift"] if "parity" in row else 0
        marker = "*" if row["kind"] == "bundle" else "o"
        axes.plot(
            row["throughput"],
            drift,
            marker,
            markersize=12 if marker == "*" else 7,
            label=" " + row["name"],
            clip_on=False,
        )
    axes.set(xlabel="images a second", ylabel="drift from eager", title="Speed against accuracy")
    axes.set(xlim=(0, None), ylim=(0, None))


def _curves(pr: Any, f: Any, report: dict[str, Any], verdicts: dict[str, Verdict]) -> None:
    for row in report["contenders"]:  # in one order, so a contender keeps its colour
        verdict = verdicts.get(row["name"])
        scores = (
            verdict.scores("candidate")
            if verdict
            else next(iter(verdicts.values())).scores("reference")
        )
        style = {"linestyle": "-" if verdict else "--", "linewidth": 1.2}
        pr.plot(mean_curve(scores, "recall"), mean_curve(scores, "precision"), **style)
        f.plot(np.arange(255, -1, -1), mean_curve(scores, "f_curve"), **style)
    pr.set(xlabel="recall", ylabel="precision", title="Precision and recall")
    f.set(xlabel="threshold", ylabel="F", title="F by threshold")


def _charts(results: Results, dataset: str) -> str:
    verdicts = results.verdicts[dataset]
    labelled = bool(next(iter(verdicts.values())).scores("reference"))
    with matplotlib.rc_context({"text.parse_math": False, "axes.grid": True, "grid.alpha": 0.3}):
        figure = Figure(figsize=(12 if labelled else 6, 4.2), layout="constrained")
        axes = figure.subplots(1, 3 if labelled else 1, squeeze=False)[0]
        _speed_against_accuracy(axes[0], results.report, dataset)
        if labelled:
            _curves(axes[1], axes[2], results.report, verdicts)
        figure.legend(loc="outside lower center", ncols=4 if labelled else 2, frameon=False)
        figure.savefig(content := io.BytesIO(), format="svg")
    return _data_url("svg+xml", content.getvalue())


def _thumbnail(picture: Pixels) -> str:
    height = min(2 * _THUMBNAIL_WIDTH, max(1, _THUMBNAIL_WIDTH * len(picture) // picture.shape[1]))
    small = cv2.resize(picture, (_THUMBNAIL_WIDTH, height), interpolation=cv2.INTER_AREA)
    return _data_url(
        "jpeg", cv2.imencode(".jpg", small, [cv2.IMWRITE_JPEG_QUALITY, 85])[1].tobytes()
    )


def _panels(worst: WorstCase) -> dict[str, str]:
    rgb, truth = worst.sample.read()
    pictures = {
        "image": cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR),
        "truth": None if truth is None else truth * np.uint8(255),
        "eager": worst.eager,
        "engine": worst.engine,
        "difference": cv2.applyColorMap(
            cv2.absdiff(worst.eager, worst.engine), cv2.COLORMAP_INFERNO
        ),
    }
    return {name: _thumbnail(picture) for name, picture in pictures.items() if picture is not None}


def render_page(results: Results) -> str:
    source = files("mfnet.benchmarks").joinpath("page.html").read_text(encoding="utf-8")
    datasets = [
        {"name": name, "charts": _charts(results, name), "worst": [(w, _panels(w)) for w in worst]}
        for name, worst in results.worst.items()
    ]
    template = jinja2.Environment(autoescape=True).from_string(source)
    return template.render(
        tables=tables(results.report), notes=notes(results.report), datasets=datasets
    )
