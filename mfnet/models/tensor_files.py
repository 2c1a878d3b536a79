"""The content of a safetensors or `torch.save` file. Nothing that the file names is ever run.

PyTorch's `weights_only` reader refuses a whole file for one NumPy scalar, path or configuration
object beside the weights. Here each such class is given an empty stand-in, so it is passed over.
"""

import pickle
import zipfile
from _compat_pickle import IMPORT_MAPPING, NAME_MAPPING
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any

import safetensors.torch
import torch

from mfnet.errors import CheckpointError, first_line
from mfnet.models.legacy_files import read_legacy

# The entry, beside the tensors, that holds the configuration of one of our own networks as JSON.
HEADER = "mfnet"
NOT_PLAIN = (
    "is not a file of plain tensors, and code is never unpickled; "
    "save it with torch.save(model.state_dict(), path)"
)
_ZIP, _PICKLE = b"PK\x03\x04", b"\x80"
_FAILED_DOWNLOADS = {
    b"<": "a web page",
    b"{": "a server's reply",
    b"version https://git-lfs": "a Git LFS pointer",
}


class PassedOver:
    """Stands in for an object."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


class _PlainList:
    """Stands in for a subclass of list, or anything else that pickle appends to."""

    def __new__(cls, *arguments: object) -> Any:
        return []


class _PlainDict:
    """Stands in for a subclass of dict, whose items may be the weights."""

    def __new__(cls, *arguments: object) -> Any:
        return OrderedDict()


class _Survey(pickle.Unpickler):
    """Finds which stand-in each name in a pickle needs. It imports none of them."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, errors="replace")
        self.stand_ins: dict[str, type] = {}

    def persistent_load(self, identifier: object) -> None:
        return None

    def find_class(self, module: str, name: str) -> type:
        # torch.save writes Python 2's names, and torch.load translates some of them.
        modern = NAME_MAPPING.get((module, name), (IMPORT_MAPPING.get(module, module), name))
        spellings, stand_ins = (f"{module}.{name}", ".".join(modern)), self.stand_ins
        stand_ins.update(dict.fromkeys(spellings, PassedOver))

        class Probe(PassedOver):
            def __setitem__(self, key: Any, value: Any) -> None:
                stand_ins.update(dict.fromkeys(spellings, _PlainDict))

            def append(self, item: Any) -> None:
                stand_ins.update(dict.fromkeys(spellings, _PlainList))

        return Probe


def _survey(file: IO[bytes], zipped: bool) -> dict[str, type]:
    if zipped:
        with zipfile.ZipFile(file) as archive:
            folder = archive.namelist()[0].partition("/")[0]
            if f"{folder}/constants.pkl" in archive.namelist():
                raise pickle.UnpicklingError("it is TorchScript")
            with archive.open(f"{folder}/data.pkl") as inner:
                (survey := _Survey(inner)).load()
        return survey.stand_ins
    for _ in range(4):  # before PyTorch 1.6: a magic number, a version, the system, the content
        (survey := _Survey(file)).load()
    return survey.stand_ins


def _read_pickled(path: Path, zipped: bool) -> Any:
    with path.open("rb") as file:
        stand_ins = _survey(file, zipped)
        file.seek(0)
        if not zipped:
            return read_legacy(file, stand_ins)
        with torch.serialization.safe_globals([(kind, name) for name, kind in stand_ins.items()]):
            return torch.load(file, map_location="cpu", weights_only=True)


def _read_safetensors(path: Path) -> dict[str, Any]:
    with safetensors.safe_open(path, "pt") as stored:
        header = (stored.metadata() or {}).get(HEADER)
    return {**safetensors.torch.load_file(path), HEADER: header}


def read_content(path: Path) -> Any:
    """What was saved, whatever the file is called, with tensors on the CPU."""
    if not path.is_file():
        raise CheckpointError(f"there is no checkpoint file at {path}")
    with path.open("rb") as file:
        start = file.read(256)
    try:
        if start[7:9] == b"\0{":  # the length of a JSON header, then the header
            return _read_safetensors(path)
        if start.startswith((_ZIP, _PICKLE)):
            return _read_pickled(path, start.startswith(_ZIP))
    except Exception as error:  # the readers raise a different type for each kind of damage
        if isinstance(error, pickle.UnpicklingError) and "truncated" not in str(error):
            raise CheckpointError(f"{path} {NOT_PLAIN}") from error
        raise CheckpointError(
            f"{path} is truncated or is not a checkpoint ({first_line(error)[:80]})"
        ) from error
    for opening, kind in _FAILED_DOWNLOADS.items():
        if start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(opening):
            raise CheckpointError(f"{path} is {kind}: the download failed; fetch the file again")
    raise CheckpointError(f"{path} is truncated or is not a checkpoint; fetch or save it again")
