"""mfnet predict"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from mfnet.cli.batch import Actors, Address, Device, Overwrite, Ray, Threads, Workers, run_batch


def predict(
    bundle: Path,
    inputs: Annotated[list[Path], Argument(help="Images, or folders to search for them.")],
    output: Annotated[Path, Option("--output", "-o", help="The folder for the masks.")],
    overwrite: Overwrite = False,
    device: Device = None,
    threads: Threads = None,
    ray: Ray = False,
    ray_address: Address = None,
    actors: Actors = None,
) -> None:
    """Write an 8-bit PNG mask for each image. Repeat the command to resume."""
    from mfnet.jobs.files import plan_jobs
    from mfnet.jobs.images import predict_files
    from mfnet.jobs.search import find_images

    workers = Workers(bundle, device, threads, ray, ray_address, actors)
    jobs = plan_jobs(find_images(inputs, output), output, ".png")
    if not run_batch(
        workers, jobs, output, predict_files, settings=None, share=16, overwrite=overwrite
    ):
        raise Exit(1)
