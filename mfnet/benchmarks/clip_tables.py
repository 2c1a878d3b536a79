"""The report on clips, as text."""

from typing import Any

from mfnet.benchmarks.clips import Figures
from mfnet.parity.verdict import LABELS


def _row(figures: dict[str, float], off: dict[str, float]) -> dict[str, str]:
    cells = {
        "frames/s": f"{figures['fps']:.1f}",
        "x off": f"{figures['fps'] / off['fps']:.2f}",
        "network runs": f"{figures['network_runs']:.0%}",
        "flicker": f"{figures['flicker']:.4f}",
        "change": f"{figures['flicker'] / off['flicker'] - 1:+.0%}" if off["flicker"] else "",
        "drift": f"{figures['drift']:.4f}",
    }
    for name, label in LABELS.items():
        if name in off:
            change = figures[name] - off[name]
            cells[label] = f"{off[name]:.4f}" if figures is off else f"{change:+.4f}"
    return cells


def _table(title: str, modes: Figures) -> str:
    rows = {mode: _row(figures, modes["off"]) for mode, figures in modes.items()}
    rows = {"": {name: name for name in rows["off"]}} | rows
    lines = [
        f"{mode:24}" + "".join(cell.rjust(max(len(name), 7) + 2) for name, cell in row.items())
        for mode, row in rows.items()
    ]
    return "\n".join([title, *lines, ""])


def clip_tables(report: list[dict[str, Any]]) -> str:
    tables = []
    for entry in report:
        counts = f"clips: {len(entry['by_clip'])}, frames: {entry['modes']['off']['frames']}"
        tables.append(_table(f"{entry['bundle']} on {entry['engine']}; {counts}", entry["modes"]))
        if "still_camera" in entry:
            tables.append(_table("A still camera with sensor noise", entry["still_camera"]))
    return "\n".join([*tables, "Drift and changes are from off. Decoding is not timed."])
