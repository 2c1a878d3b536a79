"""Taking a person's paths and names out of a report that they will send to someone else."""

import getpass
import platform
import re
import sysconfig
from contextlib import suppress
from pathlib import Path
from typing import Any

_ABSOLUTE_PATH = re.compile(r"""(?<![\w>.])(/|[A-Z]:\\|<private>)[^\s'"]*[/\\][^\s'":,]*""")


class Redactor:
    """`given` holds the person's files and folders, by the label that stands for each."""

    def __init__(self, given: dict[str, Path], scratch: Path) -> None:
        # A path in these folders is ours or a library's, and helps to place a fault.
        self._labels = {
            sysconfig.get_path("purelib"): "<packages>",
            str(Path(__file__).parents[2]): "<checkout>",
            str(scratch): "<scratch>",
        }
        for label, path in given.items():
            files = [file for file in (path, *path.rglob("*")) if file.is_file()]
            self._labels |= {file.name: f"<{label}>" for file in files}
            for root in {path, path.absolute(), path.resolve()}:
                spellings = (root / file.relative_to(path) for file in (path, *files))
                self._labels |= {str(each): f"<{label}>" for each in spellings if each.name}
        if Path.home().name:
            self._labels.setdefault(str(Path.home()), "<private>")
        self._names = {platform.node(), Path.home().name}
        with suppress(KeyError, OSError):  # a container's user may have no name
            self._names.add(getpass.getuser())

    def _paths(self, text: str) -> str:
        for private in sorted((p for p in self._labels if p in text), key=len, reverse=True):
            text = _replace_whole(text, private, self._labels[private])
        return _ABSOLUTE_PATH.sub("<path>", text)

    def __call__(self, value: Any) -> Any:
        """A copy of anything that JSON can hold."""
        if isinstance(value, dict):
            return {self._paths(str(key)): self(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [self(each) for each in value]
        if isinstance(value, str):
            value = self._paths(value)
            for name in filter(None, self._names):
                value = _replace_whole(value, name, "<name>")
        return value


def _replace_whole(text: str, old: str, new: str) -> str:
    return re.sub(rf"(?<![\w<]){re.escape(old)}(?![\w>])", new, text)
