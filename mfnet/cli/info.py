"""mfnet info"""

from pathlib import Path
from typing import Annotated

from typer import Argument

import mfnet
from mfnet.cli.summary import describe_bundle


def info(bundle: Annotated[Path | None, Argument()] = None) -> None:
    """What this machine can run, or what a bundle holds."""
    from mfnet.bundle import Bundle
    from mfnet.engines import cuda, targets

    if bundle:
        opened = Bundle.open(bundle)
        for name in opened.manifest.files:
            opened.file(name)
        print(describe_bundle(opened))
        return
    print(f"mfnet-deploy {mfnet.__version__}")
    print("GPUs:", ", ".join(map(cuda.gpu_name, range(cuda.gpu_count()))) or "none")
    for name, backend in targets.BACKENDS.items():
        idle = (
            "builds here, but needs a GPU to run" if backend.builds_without_gpu else "needs a GPU"
        )
        print(f"  {name:13}", backend.missing() or ("ready" if backend.runs_here() else idle))
