"""mfnet info"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

import mfnet
from mfnet.cli.summary import describe_bundle

if TYPE_CHECKING:
    from mfnet.engines.base import Backend


def _state(backend: "Backend", *, any_gpu: bool) -> str:
    if problem := backend.missing():
        return problem
    if backend.runs_on_gpu():
        return "ready, on the GPU"
    why = f" ({backend.why_not_on_gpu()})" if any_gpu and backend.can_use_gpu else ""
    if backend.runs_here():
        return f"ready, on the CPU{why}"
    if backend.builds_without_gpu:
        return f"builds here, but needs a GPU to run{why}"
    return f"needs a GPU{why}"


def info(
    bundle: Annotated[Path | None, Argument(help="A bundle. Default: this machine.")] = None,
) -> None:
    """What this machine can run, or what a bundle holds."""
    from mfnet.bundle import Bundle
    from mfnet.engines import cuda, nvidia, targets

    if bundle:
        opened = Bundle.open(bundle)
        for name in opened.manifest.files:
            opened.file(name)
        print(describe_bundle(opened))
        return
    print(f"mfnet-deploy {mfnet.__version__}")
    print("GPUs:", ", ".join(map(cuda.gpu_name, range(cuda.gpu_count()))) or "none")
    if driver := nvidia.driver():
        print(f"  {cuda.obstacle() or driver}")
    print("Targets:")
    for name, backend in targets.BACKENDS.items():
        print(f"  {name:13} {_state(backend, any_gpu=cuda.gpu_count() > 0)}")
