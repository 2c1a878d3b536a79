"""What a benchmark compares, and the timing of them all in turns."""

from dataclasses import dataclass
from typing import Any, Literal

from mfnet.benchmarks import timing
from mfnet.bundle import Manifest
from mfnet.media.scenes import camouflage_clip
from mfnet.parity.budget import Budget
from mfnet.progress import log
from mfnet.runtime.segmenter import Segmenter
from mfnet.timing import in_turns, latencies


@dataclass(frozen=True)
class Contender:
    name: str
    kind: Literal["bundle", "eager", "peer"]
    segmenter: Segmenter
    manifest: Manifest  # its own, or that of a bundle of the same model
    budget: Budget
    facts: dict[str, Any]  # its row in the report
    pytorch: bool = False


def _batch_sizes(contender: Contender) -> list[int]:
    if not contender.manifest.any_batch:
        return [1]
    pipeline = contender.segmenter.pipeline
    if pipeline.upload_stream is not None:
        return sorted({min(2**n, pipeline.max_batch) for n in range(7)})
    # On a CPU, PyTorch gains nothing from a batch, and would compile again for each size.
    return [1] if contender.pytorch else [1, 4]


def time_all(contenders: list[Contender], frame_shape: tuple[int, int], seconds: float) -> None:
    frames = [rgb for rgb, _ in camouflage_clip(7, 4, frame_shape)]
    trials = {
        (index, key): trial
        for index, c in enumerate(contenders)
        for key, trial in timing.trials_of(
            c.segmenter, frames, c.manifest.size, _batch_sizes(c)
        ).items()
    }
    # Like trials are neighbours, so that the machine has least time to change between them.
    trials = dict(sorted(trials.items(), key=lambda item: str(item[0][1])))
    log.info("timing, in turns")
    samples = in_turns(trials, seconds)
    for index, c in enumerate(contenders):
        c.facts.update(timing.figures({key: x for (n, key), x in samples.items() if n == index}))
        c.segmenter.pipeline.counters.reset()
        latencies(lambda c=c: c.segmenter.predict(frames[0]), seconds / 4)  # type: ignore[misc]
        stats = c.segmenter.stats
        c.facts["stage_ms"] = {k: 1000 * v / stats.frames for k, v in stats.stage_seconds.items()}
