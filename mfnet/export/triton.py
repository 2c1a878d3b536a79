"""A bundle as a model in a Triton Inference Server repository."""

import shutil
from pathlib import Path

from mfnet.bundle import INPUT, OUTPUT, Bundle, Manifest
from mfnet.engines import targets
from mfnet.errors import InputError
from mfnet.files import atomic_file, write_text

MODEL = "mfnet"
_HEADER = "# Written by export-engine --triton.\n"
_CONFIG = """name: "{name}"
backend: "{backend}"
default_model_filename: "{file}"
max_batch_size: {batch}
input [ {{ name: "{input}" data_type: TYPE_UINT8 dims: [ {height}, {width}, 3 ] }} ]
output [ {{ name: "{output}" data_type: TYPE_FP32 dims: [ 1, {height}, {width} ] }} ]
{scheduling}
"""


def _scheduling(backend: str, manifest: Manifest) -> tuple[int, str]:
    """The largest batch, and how Triton is to run batches."""
    if backend == "openvino":
        # This backend compiles for max_batch_size, and rejects or pads any smaller batch. A CPU
        # gains little from batches, so each request is one frame.
        return 1, "instance_group [ { kind: KIND_CPU } ]"
    lines = ["dynamic_batching { max_queue_delay_microseconds: 2000 }"]
    if backend == "tensorrt":  # it takes, of those listed, the profile nearest to each batch
        profiles = ", ".join(f'"{n}"' for n in range(manifest.engine.get("profiles", 1)))
        lines.append(f"instance_group [ {{ kind: KIND_GPU profile: [ {profiles} ] }} ]")
    return manifest.max_batch, "\n".join(lines)


def check_servable(repository: Path) -> None:
    folder = repository / MODEL
    config = folder / "config.pbtxt"
    if repository.is_file():
        raise InputError(f"{repository} is a file; --triton takes a folder")
    if folder.exists() and not (
        config.is_file() and config.read_bytes().startswith(_HEADER.encode())
    ):
        raise InputError(f"{folder} exists and was not written by export-engine; move it first")


def write_triton_model(bundle: Bundle, repository: Path) -> Path:
    """Each export is a new version, which Triton serves in place of the last."""
    check_servable(repository)
    manifest, folder = bundle.manifest, repository / MODEL
    backend, file = targets.declared(manifest.target).triton
    version = 1 + max((int(p.name) for p in folder.glob("*") if p.name.isdecimal()), default=0)
    with atomic_file(folder / str(version) / file) as draft:
        shutil.copyfile(bundle.file(file), draft)
    batch, scheduling = _scheduling(backend, manifest)
    sizes = {"batch": batch, "height": manifest.size[0], "width": manifest.size[1]}
    config = _CONFIG.format(
        name=MODEL,
        backend=backend,
        file=file,
        input=INPUT,
        output=OUTPUT,
        scheduling=scheduling,
        **sizes,
    )
    write_text(folder / "config.pbtxt", _HEADER + config)
    return folder / str(version)
