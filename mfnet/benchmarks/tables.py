"""A report as tables of text, for the terminal and for the page."""

from dataclasses import dataclass
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table as RichTable

from mfnet.parity.verdict import LABELS


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]


def _number(value: float | None, digits: int = 1) -> str:
    return "" if value is None else f"{value:.{digits}f}"


def _speed(rows: list[dict[str, Any]]) -> Table:
    named = {row["name"]: row for row in rows}
    header = ["", "p50 ms", "p95", "p99", "x eager", "images/s", "x eager", "by batch size"]
    return Table(
        "Engine alone",
        header,
        [
            [
                row["name"],
                *(_number(row["latency_ms"][p]) for p in ("p50", "p95", "p99")),
                _number(named[row["eager"]]["latency_ms"]["p50"] / row["latency_ms"]["p50"], 2),
                _number(row["throughput"]),
                _number(row["throughput"] / named[row["eager"]]["throughput"], 2),
                "  ".join(
                    f"{batch}: {rate:.1f}" for batch, rate in row["throughput_by_batch"].items()
                ),
            ]
            for row in rows
        ],
    )


def _end_to_end(rows: list[dict[str, Any]]) -> Table:
    header = ["", "p50 ms", "p99", "frames/s", "start s", "host MB", "GPU MB", "ms a stage"]
    return Table(
        "From 1080p frames to masks",
        header,
        [
            [
                row["name"],
                *(_number(row["end_to_end_latency_ms"][p]) for p in ("p50", "p99")),
                _number(row["end_to_end_throughput"]),
                _number(row.get("startup_seconds", row.get("build_seconds"))),
                *(_number(row.get(key), 0) for key in ("peak_host_mb", "peak_device_mb")),
                "  ".join(f"{stage} {ms:.1f}" for stage, ms in row["stage_ms"].items()),
            ]
            for row in rows
        ],
    )


def _parity(dataset: str, rows: list[dict[str, Any]]) -> Table:
    first = rows[0]["parity"][dataset]
    keys, body, eager = list(first["change"]), [], None
    for row in (row for row in rows if "parity" in row):
        record = row["parity"][dataset]
        if "reference" in record and row["eager"] != eager:
            scores = (_number(record["reference"][k], 4) for k in keys[1:])
            body.append([eager := row["eager"], "reference", "", "", *scores, ""])
        cells = [
            "{:+.4f}\n[{:+.4f}, {:+.4f}]".format(record["change"][k], *record["interval"][k])
            for k in keys
        ]
        body.append(
            [
                row["name"],
                record["status"],
                _number(record["overlap"], 3),
                cells[0].replace("+", ""),
                *cells[1:],
                record["worst"][0]["image"],
            ]
        )
    title = f"Parity on {dataset} ({first['images']} images): change from eager, with 95% intervals"
    return Table(
        title,
        ["", "verdict", "overlap", *(LABELS.get(key, key) for key in keys), "worst image"],
        body,
    )


def _share(count: int, total: int) -> str:
    return f"{count} ({count / total:.0%})" if total else ""


def _accuracy(dataset: str, rows: list[dict[str, Any]]) -> Table:
    first = rows[0]["accuracy"][dataset]
    objects, empty = first["objects"], first["empty_pictures"]

    def counts(record: dict[str, Any]) -> list[str]:
        return [_share(record["found"], objects), _share(record["false_alarms"], empty)]

    header = ["", "frames/s", "IoU", "Dice", "found", "false alarms"]
    header += ["best --min-score", "then found", "then false alarms"] if first["best"] else []
    body = []
    for row in rows:
        record = row["accuracy"][dataset]
        cells = [row["name"], _number(row["end_to_end_throughput"])]
        cells += [_number(record["iou"], 3), _number(record["dice"], 3), *counts(record)]
        if best := record["best"]:
            cells += [_number(best["threshold"], 2), *counts(best)]
        body.append(cells)
    title = f"Against the labels of {dataset} ({objects} objects, {empty} empty pictures)"
    return Table(title, header, body)


def _worst(dataset: str, rows: list[dict[str, Any]]) -> Table:
    def listed(cases: list[dict[str, Any]], key: str) -> str:
        return "\n".join(f"{case[key]:.2f}  {case['image']}" for case in cases)

    records = {row["name"]: row["accuracy"][dataset] for row in rows if row["kind"] == "bundle"}
    return Table(
        f"Worst pictures in {dataset}",
        ["", "lowest IoU", "false alarms, by score"],
        [
            [name, listed(record["worst"], "iou"), listed(record["worst_false_alarms"], "score")]
            for name, record in records.items()
        ],
    )


def tables(report: dict[str, Any]) -> list[Table]:
    rows = report["contenders"]
    found = [_speed(rows), _end_to_end(rows), *(_parity(name, rows) for name in rows[0]["parity"])]
    for name in rows[0].get("accuracy", ()):
        found += [_accuracy(name, rows), _worst(name, rows)]
    return found


def notes(report: dict[str, Any]) -> list[str]:
    machine, rows = report["machine"], report["contenders"]
    lines = [
        f"{machine['cpu']}, {machine['threads']} threads, {machine['gpu'] or 'no GPU'}",
        ", ".join(f"{name} {version}" for name, version in machine["versions"].items()),
        *(f"{row['name']}: {row['size'][1]} x {row['size'][0]}, {row['engine']}" for row in rows),
        *(f"{name} was left out: {why}" for name, why in report["skipped"].items()),
        *(f"{row['name']}: {row['divergence']}" for row in rows if "divergence" in row),
    ]
    lines += [
        f"The model of {row['name']} finds next to nothing in {name}, which so proves no parity."
        for row in rows
        for name, record in (row["parity"] if row["kind"] == "bundle" else {}).items()
        if record["status"] == "inconclusive"
    ]
    lines += [
        f"{name} has no empty pictures; add some to count false alarms and choose --min-score."
        for name, record in rows[0].get("accuracy", {}).items()
        if not record["empty_pictures"]
    ]
    return lines


def show(report: dict[str, Any]) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200
    for table in tables(report):
        shown = RichTable(box=box.SIMPLE_HEAD)
        for name in table.header:
            shown.add_column(name, overflow="fold")
        for row in table.rows:
            shown.add_row(*row)
        console.print(table.title, shown)
    console.print("\n".join(notes(report)))
