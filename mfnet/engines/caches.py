"""Files in the user's cache folder that save TensorRT time. Any of them may be lost."""

import hashlib
from contextlib import suppress
from pathlib import Path

from mfnet.files import atomic_file

_KEPT = 16  # of a kind: an export's candidates, and a few bundles in use


def path_for(kind: str, key: str) -> Path:
    from platformdirs import user_cache_path

    return user_cache_path("mfnet-deploy") / kind / hashlib.sha256(key.encode()).hexdigest()[:32]


def read(path: Path) -> bytes:
    """Empty if there is none, or it is damaged."""
    with suppress(OSError):
        checksum, _, content = path.read_bytes().partition(b"\n")
        if hashlib.sha256(content).hexdigest().encode() == checksum:
            return content
    return b""


def write(path: Path, content: bytes) -> None:
    """A folder that cannot be written, as in many containers, costs only time."""
    with suppress(OSError):
        with atomic_file(path) as draft:
            draft.write_bytes(hashlib.sha256(content).hexdigest().encode() + b"\n" + content)
        for old in sorted(path.parent.glob("[!.]*"), key=lambda p: -p.stat().st_mtime)[_KEPT:]:
            old.unlink()
