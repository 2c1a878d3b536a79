"""Records as the rows of a JSON Lines or a CSV file."""

import csv
import io
import json
import os
import re
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from mfnet.errors import InputError
from mfnet.runtime.records import Record

_COLUMNS = "source,frame,time,mask,id,left,top,right,bottom,area,score"
_NO_OBJECT: list[Any] = [None] * 7
# A spreadsheet keeps a name as text if it starts with a letter or a digit and has an ending, or is
# an address. Others may be taken for formulas, numbers or dates.
_STAYS_TEXT = re.compile(r"[^\W_].*(\.[0-9]?[a-z]+[0-9]?[a-z]*|://.*)", re.I | re.S)


class JsonLines:
    opening = b'{"source": "'  # of every row

    def header(self, names: Iterable[str]) -> bytes:
        return b""

    def rows(self, record: Record) -> list[bytes]:
        return [f"{json.dumps(record)}\n".encode()]

    def split(self, content: bytes) -> Iterator[bytes]:
        """The rows below the header. The last may be cut short."""
        return io.BytesIO(content)

    def is_whole(self, row: bytes) -> bool:
        return row.endswith(b"\n")


def _cell(name: str | None) -> str | None:
    """Behind `./` any name is text, and still the path of the same file."""
    if name is None:
        return None
    text = os.fsencode(name).decode(errors="backslashreplace")
    return text if _STAYS_TEXT.fullmatch(text) else f"./{text}"


class Csv:
    """Names are always quoted, for the programs that also split at semicolons and tabs."""

    opening = b'"'
    _header = f"{_COLUMNS}\r\n".encode()

    def header(self, names: Iterable[str]) -> bytes:
        """Excel reads UTF-8 only after a byte order mark, which trips other readers. So it is
        there only if a name needs it."""
        return self._header if all(map(str.isascii, names)) else BOM_UTF8 + self._header

    def rows(self, record: Record) -> list[bytes]:
        start = _cell(record["source"]), record["frame"], record["time"], _cell(record["mask"])
        ends = [[one["id"], *one["box"], one["area"], one["score"]] for one in record["objects"]]
        rows = []
        for end in ends or [_NO_OBJECT]:
            csv.writer(text := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC).writerow([*start, *end])
            rows.append(text.getvalue().encode())
        return rows

    def split(self, content: bytes) -> Iterator[bytes]:
        """The rows below the header. The last may be cut short."""
        body = content.removeprefix(BOM_UTF8).removeprefix(self._header)
        return (row[0] for row in re.finditer(rb'(?=.)(?:[^"\n]++|"[^"]*+"?)*+\n?', body, re.S))

    def is_whole(self, row: bytes) -> bool:
        return row.endswith(b"\n") and row.count(b'"') % 2 == 0


def format_of(path: Path) -> JsonLines | Csv:
    match path.suffix.lower():
        case ".jsonl":
            return JsonLines()
        case ".csv":
            return Csv()
    raise InputError(f"cannot write detections to {path}; accepted endings: .jsonl, .csv")
