"""Records from JSON: one object on each line, or an array of them, or objects laid out over many lines."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from launcher.data.fields import Fields, Flaw, Record
from launcher.data.files import suffix_of
from launcher.data.opening import Span, first_flaw, open_lines, open_text
from launcher.errors import InputError

MAX_LINE_CHARS = 1 << 27

_READ_CHARS = 1 << 16
_DECODER = json.JSONDecoder(strict=False)
_SPACE = re.compile(r"[\s\ufeff]*")
# A file that is named as JSON Lines must leave less doubt, since its first line may just be broken.
_SPREAD_JSON = re.compile(r"\s*(\[|\{\s*\n|\{[^\n]*[{\[,][ \t]*\n)")
_SPREAD_LINES = re.compile(r"\s*(\[\s*\{|\{[ \t]*\n\s+\")")


def has_one_per_line(path: Path) -> bool:
    with open_text(path) as text:
        spread = _SPREAD_JSON if suffix_of(path) == ".json" else _SPREAD_LINES
        return not spread.match(text.read(1 << 12))


def may_be_wrapped(path: Path) -> bool:
    """Whether it is a `.json` file of one line, which only a reader of the whole file can unwrap."""
    if suffix_of(path) != ".json":
        return False
    with open_text(path) as text:
        for piece in iter(lambda: text.readline(_READ_CHARS), ""):
            if piece.endswith("\n") and piece != "\n":
                break
        return not text.read(_READ_CHARS).strip()


def json_records(span: Span, fields: Fields) -> Iterator[Record]:
    path = span.file.path
    max_chars = max(MAX_LINE_CHARS, 2 * fields.max_chars)
    by_line = not span.is_whole or has_one_per_line(path)
    with open_lines(span) as text:
        records = _lines(text, max_chars) if by_line else _Values(text, path, max_chars).records()
        yield from _unwrapped(records, fields) if span.is_whole and suffix_of(path) == ".json" else records


def _unwrapped(records: Iterator[Record], fields: Fields) -> Iterator[Record]:
    """A file that is just {"data": [{...}, ...]}, under any key, stands for the objects in that list."""
    start = [record for record in (next(records, None), next(records, None)) if record]
    if len(start) == 1 and isinstance(whole := start[0][1], dict) and not fields.columns(whole):
        lists = [each for each in whole.values() if isinstance(each, list) and each and type(each[0]) is dict]
        if len(lists) == 1 and fields.columns(lists[0][0]):
            start = [(start[0][0], _as_record(value)) for value in lists[0]]
    yield from start
    yield from records


def _lines(text: IO[str], max_chars: int) -> Iterator[Record]:
    for number, line in enumerate(iter(lambda: text.readline(max_chars + 1), ""), start=1):
        if len(line) > max_chars:
            yield number, Flaw(f"the line has over {max_chars:,} characters. Put one document on each.")
            while line and not line.endswith("\n"):
                line = text.readline(_READ_CHARS)
        elif flaw := first_flaw(line):
            yield number, Flaw(flaw[1])
        # Files joined with `cat` have a byte-order mark at each seam, and lines cut from an array a comma.
        elif line := line.lstrip("\ufeff").rstrip().removesuffix(","):
            try:
                record = _as_record(_DECODER.decode(line))
            except (ValueError, RecursionError) as error:
                record = Flaw(
                    f"the line is not valid JSON ({_reason(error)}). It must hold one whole object."
                )
            yield number, record


def _as_record(value: object) -> dict[str, object] | Flaw:
    if isinstance(value, dict):
        return value
    return Flaw(f'it holds {json.dumps(value):.40}, not an object such as {{"text": ...}}.')


def _reason(error: Exception) -> str:
    return f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else str(error)


class _Values:
    """Walks through arrays and series of objects, with one object in memory at a time."""

    def __init__(self, text: IO[str], path: Path, max_chars: int) -> None:
        self._text, self._path, self._max_chars = text, path, max_chars
        self._buffer, self._at, self._line = "", 0, 1

    def records(self) -> Iterator[Record]:
        in_array = False
        while mark := self._next_mark():
            if mark == "," or mark == ("]" if in_array else "["):
                in_array ^= mark != ","
                self._at += 1
                continue
            line = self._line
            value, end = self._value()
            start = self._at
            flaw = first_flaw(self._buffer[start:end])
            if flaw:
                line += self._buffer.count("\n", start, start + flaw[0])
            self._move(end)
            yield line, Flaw(flaw[1]) if flaw else _as_record(value)
        if in_array:
            raise InputError(f"{self._path}:{self._line}: the array is never closed. Copy the file again.")

    def _next_mark(self) -> str:
        while True:
            space = _SPACE.match(self._buffer, self._at)
            self._move(space.end() if space else self._at)
            if self._at < len(self._buffer) or not self._read():
                return self._buffer[self._at : self._at + 1]

    def _value(self) -> tuple[object, int]:
        while True:
            try:
                return _DECODER.raw_decode(self._buffer, self._at)
            except (ValueError, RecursionError) as error:
                at, message = getattr(error, "pos", self._at), getattr(error, "msg", str(error))
            may_go_on = message.startswith("Unterminated") or len(self._buffer) - at < 16
            if may_go_on and len(self._buffer) - self._at > self._max_chars:
                raise InputError(
                    f"{self._path}:{self._line}: the object has over {self._max_chars:,} characters. "
                    "Write the documents as JSON Lines, one on each."
                )
            line = self._line + self._buffer.count("\n", self._at, at)
            if not (may_go_on and self._read()):
                # Nothing says where the next object begins, so this cannot be skipped.
                raise InputError(f"{self._path}:{line}: this is not valid JSON ({message}). Correct it.")

    def _read(self) -> bool:
        more = self._text.read(max(_READ_CHARS, len(self._buffer) - self._at))
        self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)

    def _move(self, to: int) -> None:
        self._line += self._buffer.count("\n", self._at, to)
        self._at = to
