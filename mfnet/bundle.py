"""The stored format: a folder with a manifest, checksummed files, and atomic replacement."""

import ctypes
import dataclasses
import json
import os
import platform
import shlex
import shutil
import sys
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import psutil

from mfnet.errors import BundleError, first_line
from mfnet.files import sha256
from mfnet.media.images import Size

FORMAT = 2
MANIFEST, ONNX, PLAN, PROGRAM = "manifest.json", "model.onnx", "model.plan", "model.pt2"
BLOB, REFERENCE = "model.blob", "reference.npz"
INPUT, OUTPUT = "images", "logits"
MAX_BATCH = 64
Precision = Literal["fp32", "fp16", "int8"]
_VERDICT_KEYS = {"status", "images", "budget", "change", "data", "executor", "engine_was_run"}
_DESKTOP_LITTER = {".DS_Store", "Thumbs.db", "desktop.ini"}


@dataclass
class Manifest:
    model: str
    backbone: str | None
    checkpoint: dict[str, Any]  # where the eager model came from
    size: Size
    max_batch: int
    precision: Precision
    target: str
    gmacs: float
    any_batch: bool = True  # False: the network's own code takes one image at a time
    exact_resize: bool = False  # True: it met its budget only behind Pillow's own resize
    interface: dict[str, Any] = field(default_factory=dict)  # how the eager model is called
    calibration: str | None = None  # the folder, which INT8 peers calibrate on too
    slimming: dict[str, Any] | None = None
    quantisation: dict[str, Any] | None = None
    engine: dict[str, Any] = field(default_factory=dict)  # what the backend says of its build
    parity: dict[str, Any] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)
    format: int = FORMAT

    def was_checked_by(self, executor: str) -> bool:
        """Whether this very library and hardware ran the engine when it was built."""
        return executor == self.parity.get("rebuild_executor", self.parity["executor"])


def _manifest_from(stored: dict[str, Any]) -> Manifest:
    """In today's form, whichever format it was stored in."""
    if stored["format"] == 1:
        kind = "checkpoint" if stored["checkpoint"]["path"] else "built-in"
        stored = stored | {
            "size": [stored["size"]] * 2,
            "checkpoint": {"kind": kind, **stored["checkpoint"]},
        }
    height, width = stored["size"]
    return dataclasses.replace(Manifest(**stored), size=(height, width))


@dataclass
class Bundle:
    folder: Path
    manifest: Manifest

    @classmethod
    def open(cls, folder: str | PathLike[str]) -> "Bundle":
        folder = Path(folder)
        if not (folder / MANIFEST).is_file():
            raise BundleError(f"{folder} is not a bundle (no {MANIFEST}); export-engine makes one")
        try:
            stored = json.loads((folder / MANIFEST).read_bytes())
            if stored["format"] > FORMAT:
                raise BundleError(f"{folder} is from a newer mfnet-deploy; upgrade this one")
            manifest = _manifest_from(stored)
            if not (1 <= manifest.max_batch <= MAX_BATCH and ONNX in manifest.files):
                raise ValueError("its batch size or list of files is wrong")
            if not (manifest.parity.keys() >= _VERDICT_KEYS and "library" in manifest.engine):
                raise ValueError("it lacks its verdict or its engine")
        except BundleError:
            raise
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise BundleError(
                f"{folder / MANIFEST} is damaged or is not ours ({first_line(error)}); "
                "copy or export the bundle again"
            ) from error
        return cls(folder, manifest)

    def file(self, name: str) -> Path:
        """The path of one of the bundle's files, once its checksum has been verified."""
        path = self.folder / name
        if not path.is_file() or sha256(path) != self.manifest.files.get(name):
            cure = (
                self.rebuild_advice() if name in (PLAN, BLOB) else "copy or export the bundle again"
            )
            raise BundleError(f"{path} is missing or damaged; {cure}")
        return path

    def rebuild_advice(self) -> str:
        folder = shlex.quote(str(self.folder))
        return f"rebuild it with: export-engine {folder} --target {self.manifest.target}"

    def seal(self) -> None:
        """Checksum every file in the folder, and write the manifest."""
        paths = sorted(path for path in self.folder.iterdir() if path.name != MANIFEST)
        self.manifest.files = {path.name: sha256(path) for path in paths}
        self.manifest.format = FORMAT
        text = json.dumps(dataclasses.asdict(self.manifest), indent=2)
        (self.folder / MANIFEST).write_text(text + "\n", encoding="utf-8")


def check_replaceable(folder: Path) -> None:
    """Only nothing, an empty folder, or a bundle with nothing else in it may be replaced."""
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return
    try:
        own = {MANIFEST, *Bundle.open(folder).manifest.files, *_DESKTOP_LITTER}
    except BundleError as error:
        raise BundleError(f"{folder} exists and is not a bundle; choose another -o") from error
    if foreign := sorted(path.name for path in folder.iterdir() if path.name not in own):
        raise BundleError(f"replacing {folder} would lose {foreign[0]}; move that, or change -o")


def _exchange(a: Path, b: Path) -> None:
    """Swap two folders: in one step on Linux, else so that a kill leaves `b` as b.previous."""
    if sys.platform == "linux":
        here, exchange = -100, 2  # AT_FDCWD, RENAME_EXCHANGE
        if ctypes.CDLL(None).renameat2(here, os.fsencode(a), here, os.fsencode(b), exchange) == 0:
            return
    previous = b.rename(b.with_name(f"{b.name}.previous"))
    a.rename(b)
    previous.rename(a)


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """Yield an empty hidden folder that takes the place of `folder` on success."""
    folder = folder.resolve()
    check_replaceable(folder)
    folder.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".export-{zlib.crc32(platform.node().encode()):x}-"
    for left in folder.parent.glob(f"{prefix}*-*.partial"):  # by exports that were killed
        if not psutil.pid_exists(int(left.name.split("-")[2])):
            shutil.rmtree(left, ignore_errors=True)
    draft = folder.with_name(f"{prefix}{os.getpid()}-{uuid.uuid4().hex[:8]}.partial")
    draft.mkdir()
    try:
        yield draft
        check_replaceable(folder)
        if folder.exists():
            _exchange(draft, folder)
        else:
            draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
