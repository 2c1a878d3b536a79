"""The temporal modes on a user's clips, beside running every frame and beside skipping frames."""

import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from mfnet.benchmarks.clip_files import Clip, ClipFiles, find_clips
from mfnet.benchmarks.flicker import Flicker
from mfnet.engines.base import Placement
from mfnet.media.images import Pixels
from mfnet.metrics.scores import Scorer
from mfnet.parity.measures import drift
from mfnet.parity.verdict import LABELS
from mfnet.progress import progress
from mfnet.runtime.segmenter import Segmenter
from mfnet.timing import in_turns, latencies

MODES: dict[str, dict[str, Any]] = {
    "off": {},
    "smooth": {"temporal": "smooth"},
    "fast": {"temporal": "fast"},
    "fast, live": {"temporal": "fast", "lookahead": 0},
}
_BESIDE_SKIPPING = "fast", "fast, live"
Figures = dict[str, dict[str, float]]  # by mode, then by name
Segment = Callable[[], list[Pixels]]


def _streamed(segmenter: Segmenter, frames: list[Pixels], **options: Any) -> list[Pixels]:
    return list(segmenter.stream(frames, **options))


def _skipping(segmenter: Segmenter, frames: list[Pixels], stride: float) -> list[Pixels]:
    """Run one frame in `stride`, which need not be whole, and repeat its mask."""
    chosen = [0]
    for n in range(1, len(frames)):
        due = n // stride > (n - 1) // stride or frames[n].shape != frames[n - 1].shape
        chosen.append(n if due else chosen[-1])
    run = sorted(set(chosen))
    masks = dict(zip(run, segmenter.stream([frames[n] for n in run]), strict=True))
    return [masks[n] for n in chosen]


class _Measurement:
    """Times and scores ways of segmenting one clip."""

    def __init__(self, segmenter: Segmenter, clip: Clip) -> None:
        self._segmenter, self._flicker = segmenter, Flicker(clip.frames)
        self._scorers = list(map(Scorer, clip.truths or []))
        start = time.perf_counter()
        self._plain = _streamed(segmenter, clip.frames)  # which also warms the engine up
        self._plain_seconds = time.perf_counter() - start

    def _quality(self, segment: Segment) -> dict[str, float]:
        before = self._segmenter.stats.frames
        masks = segment()
        found = {
            "frames": len(masks),
            "network_runs": (self._segmenter.stats.frames - before) / len(masks),
            "flicker": self._flicker(masks),
            "drift": float(np.mean(list(map(drift, masks, self._plain)))),
        }
        if scores := [scorer(mask) for scorer, mask in zip(self._scorers, masks, strict=False)]:
            found |= {name: float(np.mean([getattr(s, name) for s in scores])) for name in LABELS}
        return found

    def __call__(self, ways: dict[str, Segment], seconds: float) -> Figures:
        """Each way is scored in the round that warms up, and then runs the clip once a round."""
        figures: Figures = {}

        def turn(name: str, _: float) -> list[float]:
            if name in figures:
                return latencies(ways[name], 0)
            figures[name] = self._quality(ways[name])
            return []

        rounds = math.ceil(seconds / self._plain_seconds)
        times = in_turns({name: partial(turn, name) for name in ways}, seconds, rounds)
        count = len(self._plain)
        return {name: figures[name] | {"fps": count / median(times[name])} for name in ways}


def _clip_figures(segmenter: Segmenter, clip: Clip, seconds: float) -> Figures:
    measure, frames = _Measurement(segmenter, clip), clip.frames
    modes: dict[str, Segment] = {
        name: partial(_streamed, segmenter, frames, **options) for name, options in MODES.items()
    }
    found = measure(modes, seconds)
    skips: dict[str, Segment] = {}
    for name in _BESIDE_SKIPPING:
        stride = max(1, found[name]["fps"] / found["off"]["fps"])
        skips[f"skipping, as {name}"] = partial(_skipping, segmenter, frames, stride)
    return found | measure(skips, seconds)


def _overall(clips: Sequence[Figures]) -> Figures:
    """Every frame counts alike, and scores are of the labelled clips."""
    overall: Figures = {}
    for mode in clips[0]:
        rows = [clip[mode] for clip in clips]
        frames = sum(row["frames"] for row in rows)
        seconds = math.fsum(row["frames"] / row["fps"] for row in rows)
        overall[mode] = {"frames": frames, "fps": frames / seconds}
        for name in ("network_runs", "flicker", "drift", *LABELS):
            if having := [row for row in rows if name in row]:
                weights = [row["frames"] for row in having]
                mean = np.average([row[name] for row in having], weights=weights)
                overall[mode][name] = float(mean)
    return overall


def _bundle_figures(
    bundle: Path, clips: list[ClipFiles], seconds: float, placement: Placement, *, still: bool
) -> dict[str, Any]:
    by_clip, stills = {}, []
    with Segmenter(bundle, device=placement.device, threads=placement.threads) as segmenter:
        for files in progress(clips, "clips"):
            clip = files.read()
            by_clip[str(files.path)] = _clip_figures(segmenter, clip, seconds)
            if still:
                stills.append(_clip_figures(segmenter, clip.as_still_camera(), seconds))
    found = {"bundle": str(bundle), "engine": segmenter.description}
    figures = {"modes": _overall(list(by_clip.values())), "by_clip": by_clip}
    return found | figures | ({"still_camera": _overall(stills)} if still else {})


def clip_report(
    bundles: list[Path], paths: list[Path], seconds: float, placement: Placement, *, still: bool
) -> list[dict[str, Any]]:
    """One entry a bundle. `still` adds a still camera with sensor noise, made from each clip."""
    clips = [clip for path in paths for clip in find_clips(path)]
    return [_bundle_figures(one, clips, seconds, placement, still=still) for one in bundles]
