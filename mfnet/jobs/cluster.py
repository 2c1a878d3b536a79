"""Jobs on Ray Data: one segmenter an actor. Paths must mean the same on every node."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mfnet.bundle import Bundle
from mfnet.engines import targets
from mfnet.errors import BackendUnavailableError, EngineError, first_line
from mfnet.jobs.files import Job, Outcome
from mfnet.runtime.segmenter import Segmenter

Work = Callable[[Segmenter, Iterable[Job]], Iterable[Outcome]]
_CORES_AN_ACTOR = 4


class _Actor:
    def __init__(self, bundle: Path, threads: int | None, work: Work) -> None:
        self._segmenter, self._work = Segmenter(bundle, threads=threads), work

    def __call__(self, rows: dict[str, Any]) -> dict[str, Any]:
        pairs = zip(rows["source"], rows["output"], strict=True)
        jobs = [Job(*(Path(os.fsdecode(path)) for path in pair)) for pair in pairs]
        errors = [
            ascii(o.error)[1:-1] if o.error else "" for o in self._work(self._segmenter, jobs)
        ]
        return {"index": rows["index"], "error": np.array(errors)}


def run_on_ray(
    bundle: Path,
    jobs: Sequence[Job],
    work: Work,
    *,
    address: str | None,
    actors: int | None,
    share: int,
) -> Iterator[Outcome]:
    """Actors take `share` jobs at a time. Ray restarts a dead one and repeats its jobs, which is
    safe because outputs are written atomically."""
    import ray

    backend = targets.declared(Bundle.open(bundle).manifest.target)
    local = {} if address else {"include_dashboard": False, "_node_ip_address": "127.0.0.1"}
    ray.init(address or "local", logging_level=logging.ERROR, log_to_driver=False, **local)
    try:
        cores, gpus = (int(ray.cluster_resources().get(name, 0)) for name in ("CPU", "GPU"))
        on_gpu = backend.needs_gpu or (backend.can_use_gpu and gpus > 0)
        most = gpus if on_gpu else cores
        actors = actors or (gpus if on_gpu else max(1, cores // _CORES_AN_ACTOR))
        if not 1 <= actors <= most:
            raise BackendUnavailableError(
                f"Ray has {most} {'GPUs' if on_gpu else 'cores'}, and each of "
                f"{max(actors, 1)} actor(s) needs one"
            )
        threads = None if on_gpu else min(_CORES_AN_ACTOR, cores // actors)
        ray.data.DataContext.get_current().enable_progress_bars = False
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        rows = [
            {
                "index": i,
                "source": os.fsencode(j.source.absolute()),
                "output": os.fsencode(j.output.absolute()),
            }
            for i, j in enumerate(jobs)
        ]
        done = ray.data.from_items(rows, override_num_blocks=-(-len(rows) // share)).map_batches(
            _Actor,
            fn_constructor_args=(bundle.absolute(), threads, work),
            compute=ray.data.ActorPoolStrategy(size=actors),
            batch_size=share,
            num_cpus=threads or 1,
            num_gpus=int(on_gpu),
        )
        for batch in done.iter_batches(batch_size=None):
            for index, error in zip(batch["index"], batch["error"], strict=True):
                yield Outcome(jobs[index], str(error) or None)
    except ray.exceptions.RayError as error:
        cause = RuntimeError(str(error).strip().splitlines()[-1])
        raise EngineError(f"Ray gave up: {first_line(cause)}") from error
    finally:
        ray.shutdown()
