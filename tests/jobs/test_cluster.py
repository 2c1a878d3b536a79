import os
from pathlib import Path

import pytest

from mfnet import BackendUnavailableError, InputError
from mfnet.jobs import cluster
from mfnet.jobs.cluster import Pool, plan_pool, run_on_ray
from mfnet.jobs.files import Job, Outcome


def nodes(*cores, gpus=0):
    return [{"CPU": float(count), "GPU": float(gpus)} for count in cores]


@pytest.mark.parametrize(
    ("machines", "on_gpu", "actors", "threads", "expected"),
    [
        (nodes(16), False, None, None, (4, 4)),
        (nodes(2, 2, 2, 2), False, None, None, (4, 2)),
        (nodes(0, 6, 6), False, None, None, (2, 4)),
        (nodes(6, 6), False, 3, None, (3, 3)),
        (nodes(16, 4), False, None, 8, (2, 8)),
        (nodes(8, 1, gpus=2), True, None, None, (3, 1)),
        (nodes(8, gpus=4), True, None, 4, (2, 4)),
    ],
)
def test_every_actor_fits_a_node(machines, on_gpu, actors, threads, expected):
    pool = plan_pool(machines, on_gpu=on_gpu, actors=actors, threads=threads)
    assert pool == Pool(*expected, on_gpu)


@pytest.mark.parametrize(
    ("on_gpu", "actors", "threads"), [(False, 9, None), (False, None, 6), (True, None, None)]
)
def test_actors_that_cannot_be_placed_are_refused(on_gpu, actors, threads):
    with pytest.raises(BackendUnavailableError, match="room for"):
        plan_pool(nodes(4, 4), on_gpu=on_gpu, actors=actors, threads=threads)


@pytest.mark.parametrize(("visible", "seen"), [(None, "1"), ("4,7", "7"), ("4", "")])
def test_a_local_ray_is_shown_the_chosen_gpu_only(monkeypatch, visible, seen):
    monkeypatch.setattr(os, "environ", {"CUDA_VISIBLE_DEVICES": visible} if visible else {})
    with cluster._only_gpu(1):
        assert os.environ["CUDA_VISIBLE_DEVICES"] == seen
    assert os.environ.get("CUDA_VISIBLE_DEVICES") == visible


def test_a_clusters_gpus_cannot_be_chosen(toy_bundle):
    with pytest.raises(InputError, match="--device"):
        list(run_on_ray(toy_bundle, [], None, address="local", actors=1, share=1, device=1))


def test_an_input_that_kills_its_worker_fails_alone(toy_bundle, tmp_path):
    import ray

    def work(segmenter, jobs):  # local, so that it is sent to the workers whole
        for job in jobs:
            if job.source.name == "fatal":
                with job.output.open("a") as tries:
                    tries.write("x")
                os._exit(1)
            job.output.write_text(str(ray.get_runtime_context().get_assigned_resources()["CPU"]))
            yield Outcome(job, "abîmé" if job.source.name == "bad" else None)

    jobs = [Job(Path(name), tmp_path / name) for name in ("a", "fatal", "b", "bad", "c", "d")]
    outcomes = list(run_on_ray(toy_bundle, jobs, work, address=None, actors=1, share=3, threads=1))
    errors = {outcome.job.source.name: outcome.error for outcome in outcomes}
    assert len(outcomes) == len(jobs) and "worker died" in errors.pop("fatal")
    assert errors == {"a": None, "b": None, "bad": "abîmé", "c": None, "d": None}
    assert {(tmp_path / name).read_text() for name in errors} == {"1.0"}
    assert (tmp_path / "fatal").read_text() == "xxx"  # with its share, then twice alone
