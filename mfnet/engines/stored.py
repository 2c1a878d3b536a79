"""A bundle's files as they were when the engine opened, whatever happens to the folder later."""

import hashlib
import threading
import weakref

from mfnet.bundle import Bundle
from mfnet.errors import BundleError


class HeldFile:
    """An open file outlives its name and costs no memory."""

    def __init__(self, bundle: Bundle, name: str) -> None:
        self._path, self._checksum = bundle.file(name), bundle.manifest.files[name]
        self._file, self._lock = self._path.open("rb"), threading.Lock()
        weakref.finalize(self, self._file.close)

    def read(self) -> bytes:
        with self._lock:
            self._file.seek(0)
            content = self._file.read()
        if hashlib.sha256(content).hexdigest() != self._checksum:
            raise BundleError(f"{self._path} was overwritten while in use; open the bundle again")
        return content


def read(bundle: Bundle, name: str) -> bytes:
    """The very bytes whose checksum was verified."""
    path = bundle.folder / name
    content = path.read_bytes() if path.is_file() else b""
    if hashlib.sha256(content).hexdigest() == bundle.manifest.files.get(name):
        return content
    return HeldFile(bundle, name).read()  # raises, with the bundle's own advice
