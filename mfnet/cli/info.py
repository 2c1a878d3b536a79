"""mfnet info"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

import mfnet

if TYPE_CHECKING:
    from mfnet.bundle import Bundle


def describe_bundle(bundle: "Bundle") -> str:
    from mfnet.metrics.parity import describe

    m, parity = bundle.manifest, bundle.manifest.parity
    built_in = "the built-in " if m.checkpoint["path"] is None else ""
    lines = [
        f"{bundle.folder}",
        f"  model    {built_in}{m.model} on {m.backbone}, "
        f"{m.size[1]} x {m.size[0]}, {m.gmacs:g} GMACs" + ", slimmed" * bool(m.slimming),
        f"  engine   {m.precision} for {m.target} ({m.engine['library']}), "
        f"batches up to {m.max_batch}",
        f"  parity   {describe(parity)}",
        f"           on {parity['data']}",
        f"           by {parity['executor']}",
    ]
    if not parity["engine_was_run"]:
        lines.append("           the engine itself has not been run; a GPU checks it when it loads")
    return "\n".join(lines)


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
        idle = "needs a GPU" if name == "tensorrt" else "builds here, but needs a GPU to run"
        print(f"  {name:13}", backend.missing() or ("ready" if targets.runs_here(name) else idle))
