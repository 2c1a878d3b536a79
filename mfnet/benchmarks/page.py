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

from mfnet.benchmarks.accuracy import Dataset, WorstCase
from mfnet.benchmarks.suite import Results
from mfnet.benchmarks.tables import notes, tables
from mfnet.media.images import Pixels
from mfnet.metrics.scores import mean_curve

_THUMBNAIL_WIDTH = 280
# As BGR: background, extra, missed, and found.
_ERRORS = np.array([(0, 0, 0), (0, 150, 255), (255, 130, 30), (200, 200, 200)], np.uint8)


def _data_url(kind: str, content: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _speed_against_accuracy(axes: Any, rows: list[dict[str, Any]], dataset: Dataset) -> None:
    labelled = any(dataset.scores.values())
    for row in rows:
        drift = row["parity"][dataset.name]["change"]["drift"] if "parity" in row else 0
        marker = "*" if row["kind"] == "bundle" else "o"
        axes.plot(
            row["throughput"],
            row["accuracy"][dataset.name]["iou"] if labelled else drift,
            marker,
            markersize=12 if marker == "*" else 7,
            label=" " + row["name"],
            clip_on=False,
        )
    ylabel = "IoU with the labels" if labelled else "drift from eager"
    axes.set(xlabel="images a second", ylabel=ylabel, title="Speed against accuracy")
    axes.set(xlim=(0, None), ylim=(0, 1 if labelled else None))


def _curves(pr: Any, f: Any, rows: list[dict[str, Any]], dataset: Dataset) -> None:
    for row in rows:  # in one order, so a contender keeps its colour
        scores = dataset.scores[row["name"]]
        style = {"linestyle": "--" if row["kind"] == "eager" else "-", "linewidth": 1.2}
        pr.plot(mean_curve(scores, "recall"), mean_curve(scores, "precision"), **style)
        f.plot(np.arange(255, -1, -1), mean_curve(scores, "f_curve"), **style)
    pr.set(xlabel="recall", ylabel="precision", title="Precision and recall")
    f.set(xlabel="threshold", ylabel="F", title="F by threshold")


def _charts(rows: list[dict[str, Any]], dataset: Dataset) -> str:
    labelled = any(dataset.scores.values())
    with matplotlib.rc_context({"text.parse_math": False, "axes.grid": True, "grid.alpha": 0.3}):
        figure = Figure(figsize=(12 if labelled else 6, 4.2), layout="constrained")
        axes = figure.subplots(1, 3 if labelled else 1, squeeze=False)[0]
        _speed_against_accuracy(axes[0], rows, dataset)
        if labelled:
            _curves(axes[1], axes[2], rows, dataset)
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
    pictures = {"image": cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR)}
    if truth is not None:
        pictures["truth"] = truth * np.uint8(255)
    pictures["engine"] = worst.engine
    if worst.eager is not None:
        difference = cv2.absdiff(worst.eager, worst.engine)
        pictures["eager"] = worst.eager
        pictures["difference"] = cv2.applyColorMap(difference, cv2.COLORMAP_INFERNO)
    elif truth is not None:
        pictures["missed in blue, extra in orange"] = _ERRORS[
            truth * np.uint8(2) + (worst.engine > 127)
        ]
    return {name: _thumbnail(picture) for name, picture in pictures.items()}


def render_page(results: Results) -> str:
    source = files("mfnet.benchmarks").joinpath("page.html").read_text(encoding="utf-8")
    datasets = [
        {
            "name": dataset.name,
            "charts": _charts(results.report["contenders"], dataset),
            "worst": {
                "the labels": [(w, _panels(w)) for w in dataset.worst if w.eager is None],
                "eager": [(w, _panels(w)) for w in dataset.worst if w.eager is not None],
            },
        }
        for dataset in results.datasets
    ]
    template = jinja2.Environment(autoescape=True).from_string(source)
    return template.render(
        tables=tables(results.report), notes=notes(results.report), datasets=datasets
    )
