"""Jobs on Ray actors, each with its own segmenter. Paths must mean the same on every node.

Ray Data would share out the jobs for us, but it repeats a task that kills its worker for ever,
and the argument that limits this is being withdrawn.
"""

import logging
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from mfnet.bundle import Bundle
from mfnet.engines import targets
from mfnet.errors import BackendUnavailableError, EngineError, InputError, MfnetError, first_line
from mfnet.jobs.files import Job, Outcome
from mfnet.runtime.segmenter import Segmenter

Work = Callable[[Segmenter, Iterable[Job]], Iterable[Outcome]]
_CORES_AN_ACTOR = 4  # few enough to fit most nodes, and each actor holds a copy of the model
_TRIES = 2  # one death may be a lost node's doing; a second is taken to be the input's
_DIED = "a Ray worker died twice"
_VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"


@dataclass(frozen=True)
class Pool:
    actors: int
    threads: int  # the cores that each actor reserves
    on_gpu: bool


def plan_pool(
    nodes: Sequence[Mapping[str, float]], *, on_gpu: bool, actors: int | None, threads: int | None
) -> Pool:
    """Actors that fit the `nodes`' resources one by one, since an actor cannot span two."""
    for each in [threads] if threads else range(1 if on_gpu else _CORES_AN_ACTOR, 0, -1):
        room = 0
        for node in nodes:
            by_cores = int(node.get("CPU", 0)) // each
            room += min(by_cores, int(node.get("GPU", 0))) if on_gpu else by_cores
        if room >= (actors or 1):
            return Pool(actors or room, each, on_gpu)
    raise BackendUnavailableError(
        f"Ray's nodes have room for {room} actor(s) with {each} core(s)"
        f"{' and a GPU' if on_gpu else ''} each, not {actors or 1}; "
        "lower --actors or --threads, or add a node"
    )


class _Actor:
    def load(self, make: Callable[[], Segmenter], work: Work) -> list[Outcome]:
        """Not in __init__, where Ray would report a bad bundle as the actor's death."""
        self._segmenter, self._work = make(), work
        return []

    def run(self, jobs: list[Job]) -> list[Outcome]:
        return list(self._work(self._segmenter, jobs))


@dataclass(frozen=True)
class _Task:
    jobs: Sequence[Job]  # none: the actor is loading
    deaths: int = 0


@contextmanager
def _only_gpu(device: int | None) -> Iterator[None]:
    """A local Ray that is started inside this finds that one GPU, as its number 0."""
    before = os.environ.get(_VISIBLE_GPUS)
    if device is not None:
        chosen = [str(device)] if before is None else before.split(",")[device : device + 1]
        os.environ[_VISIBLE_GPUS] = "".join(chosen)
    try:
        yield
    finally:
        if before is None:
            os.environ.pop(_VISIBLE_GPUS, None)
        else:
            os.environ[_VISIBLE_GPUS] = before


@contextmanager
def _connected(address: str | None, device: int | None) -> Iterator[list[dict[str, float]]]:
    """Start or join a Ray, and give the resources of each of its nodes."""
    import ray

    if address and device is not None:
        raise InputError("--device names a GPU of this machine; drop it, and Ray assigns its own")
    local = {} if address else {"include_dashboard": False, "_node_ip_address": "127.0.0.1"}
    with _only_gpu(device):
        ray.init(address or "local", logging_level=logging.ERROR, log_to_driver=False, **local)
    try:
        yield [node["Resources"] for node in ray.nodes() if node["Alive"]]
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", None) or error
        if isinstance(cause, MfnetError | OSError):
            raise cause from None
        raise EngineError(f"Ray gave up: {first_line(cause)}") from error
    finally:
        ray.shutdown()


def _absolute(job: Job) -> Job:
    return replace(job, source=job.source.absolute(), output=job.output and job.output.absolute())


def _share_out(
    waiting: deque[_Task], pool: Pool, make: Callable[[], Segmenter], work: Work
) -> Iterator[Outcome]:
    """An actor holds one task at a time, so its death is laid to that task alone."""
    import ray

    remote = ray.remote(num_cpus=pool.threads, num_gpus=int(pool.on_gpu))(_Actor)
    running: dict[Any, tuple[Any, _Task]] = {}

    def start_actor(deaths: int = 0) -> None:
        actor = remote.remote()
        running[actor.load.remote(make, work)] = actor, _Task([], deaths)

    for _ in range(min(pool.actors, len(waiting))):
        start_actor()
    while waiting or any(task.jobs for _, task in running.values()):
        [finished], _ = ray.wait(list(running))
        actor, task = running.pop(finished)
        try:
            outcomes = ray.get(finished)
        except (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError) as error:
            ray.kill(actor)  # it may only be out of reach
            if len(task.jobs) > 1:
                waiting.extend(_Task([job]) for job in task.jobs)
            elif task.deaths + 1 < _TRIES:
                waiting.extend(_Task([job], task.deaths + 1) for job in task.jobs)
            elif task.jobs:
                yield Outcome.of(task.jobs[0], f"{_DIED} on it; it may need more memory")
            else:
                raise EngineError(f"{_DIED} while loading; try fewer --actors") from error
            if waiting:
                start_actor(0 if task.jobs else task.deaths + 1)
            continue
        if waiting:
            following = waiting.popleft()
            running[actor.run.remote(list(map(_absolute, following.jobs)))] = actor, following
        else:
            ray.kill(actor)  # gives its cores and GPU back to the cluster
        for job, outcome in zip(task.jobs, outcomes, strict=True):
            yield replace(outcome, job=job)


def run_on_ray(
    bundle: Path,
    jobs: Sequence[Job],
    work: Work,
    *,
    address: str | None,
    actors: int | None,
    share: int,
    device: int | None = None,
    threads: int | None = None,
) -> Iterator[Outcome]:
    """Actors take `share` jobs at a time. Those of one that dies are repeated one by one, which is
    safe because outputs are written atomically. So an input that kills its worker fails alone."""
    backend = targets.declared(Bundle.open(bundle).manifest.target)
    with _connected(address, device) as nodes:
        offered = device is not None or any(node.get("GPU") for node in nodes)
        on_gpu = backend.needs_gpu or (backend.can_use_gpu and offered)
        pool = plan_pool(nodes, on_gpu=on_gpu, actors=actors, threads=threads)
        make = partial(
            Segmenter,
            bundle.absolute(),
            device=None if device is None else 0,
            threads=threads if on_gpu else pool.threads,
        )
        tasks = deque(_Task(jobs[start : start + share]) for start in range(0, len(jobs), share))
        yield from _share_out(tasks, pool, make, work)
