"""Comparing a report with an earlier one."""

import json
from pathlib import Path
from typing import Any

from mfnet.benchmarks.suite import REPORT_FORMAT
from mfnet.errors import InputError, first_line
from mfnet.parity.verdict import LABELS

# The share of a budget by which a parity figure may worsen before that counts.
_PARITY_SLACK = 0.2


def _bundles(report: dict[str, Any]) -> dict[str, dict[str, Any]]:
    return {row["name"]: row for row in report["contenders"] if row["kind"] == "bundle"}


def read(path: Path) -> dict[str, Any]:
    try:
        report: dict[str, Any] = json.loads(path.read_bytes())
        if report["format"] != REPORT_FORMAT or not _bundles(report):
            raise ValueError("another format")
        regressions(report, report, 0)  # so that a gap shows now, not after the benchmark
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise InputError(f"{path} is not from `mfnet benchmark --json` ({cause})") from error
    return report


def _worse(old: dict[str, Any], new: dict[str, Any], tolerance: float) -> list[str]:
    found = [
        f"{key} rose from {old[key]['p50']:.1f} to {new[key]['p50']:.1f}"
        for key in ("latency_ms", "end_to_end_latency_ms")
        if new[key]["p50"] > old[key]["p50"] * (1 + tolerance)
    ] + [
        f"{key} fell from {old[key]:.1f} to {new[key]:.1f}"
        for key in ("throughput", "end_to_end_throughput")
        if new[key] * (1 + tolerance) < old[key]
    ]
    for dataset, record in new["parity"].items():
        before = old["parity"].get(dataset, {}).get("change", {})
        for key in (key for key in record["change"] if key in before):
            rising = key in ("drift", "mae")
            loss = (record["change"][key] - before[key]) * (1 if rising else -1)
            if loss > _PARITY_SLACK * record["budget"][key if rising else "score"]:
                found.append(f"{LABELS.get(key, key)} on {dataset} worsened by {loss:.4f}")
    return found


def regressions(earlier: dict[str, Any], report: dict[str, Any], tolerance: float) -> list[str]:
    """Bundles are matched by name, or with each other where each report has just one."""
    for key in ("cpu", "gpu", "threads"):
        if (was := earlier["machine"][key]) != (now := report["machine"][key]):
            return [f"the baseline had {key} {was} and this run has {now}, so they do not compare"]
    old, new = _bundles(earlier), _bundles(report)
    if len(old) == len(new) == 1:
        old = dict(zip(new, old.values(), strict=True))
    return [
        f"{name}: {problem}"
        for name, row in new.items()
        for problem in (
            _worse(old[name], row, tolerance) if name in old else ["not in the baseline"]
        )
    ]
