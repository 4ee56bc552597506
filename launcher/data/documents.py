"""Documents from records and from text files."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from launcher.data.fields import Fields, Flaw, Record, too_long
from launcher.data.opening import first_flaw, open_text
from launcher.data.pieces import Piece
from launcher.data.tokenizer_files import END_OF_TEXT
from launcher.errors import InputError

_READ_CHARS = 1 << 17
_LONGEST_MARK_LINE = 1024
# So many records without the field, before any that has it, mean a wrong recipe and not broken lines.
_MOST_LACKING = 100


class Broken(NamedTuple):
    """What stands in the place of a document that cannot be read."""

    problem: str
    where: Callable[[], str]
    """Finding a line's number can take long."""

    def __str__(self) -> str:
        return f"{self.where()}: {self.problem}"


Item = Piece | Broken


def record_items(records: Iterable[Record], fields: Fields, where: Callable[[int], str]) -> Iterator[Item]:
    lacking: list[Broken] | None = []
    for number, record in records:
        document = record if isinstance(record, Flaw) else fields.document(record)
        if isinstance(document, Flaw):
            yield (broken := Broken(document.problem, functools.partial(where, number)))
            if document.lacks_field and lacking is not None:
                lacking.append(broken)
                if len(lacking) == _MOST_LACKING:
                    raise InputError(str(lacking[0]))
            continue
        lacking, (text, prompt_chars) = None, document
        if text:
            yield Piece(text, True, prompt_chars)


def text_file_items(path: Path, max_chars: int | None, eos_token: str) -> Iterator[Item]:
    """The file's documents. It is checked to its end first, so that it comes whole or not at all."""
    line, chars, chunk = 1, 0, ""
    for chunk in _chunks(path):
        chars += len(chunk)
        if flaw := first_flaw(chunk):
            line += chunk.count("\n", 0, flaw[0])
            yield Broken(flaw[1], functools.partial("{}:{}".format, path, line))
            return
        line += chunk.count("\n")
    pieces = _between_marks([chunk] if chars == len(chunk) else _chunks(path), eos_token)
    yield from pieces if max_chars is None else _within_limit(pieces, max_chars, path)


def _chunks(path: Path) -> Iterator[str]:
    """Each ends with a line, unless that is too long to be an end-of-text mark."""
    with open_text(path) as text:
        yield from iter(lambda: text.read(_READ_CHARS) + text.readline(_LONGEST_MARK_LINE), "")


def _between_marks(chunks: Iterable[str], eos_token: str) -> Iterator[Piece]:
    """A line that holds only an end-of-text mark ends a document. Blank lines alone make none."""
    marks = {END_OF_TEXT, eos_token}
    mark_line = re.compile(rf"^[ \t]*(?:{'|'.join(map(re.escape, marks))})[ \t]*$\n?", re.MULTILINE)
    held, has_text, has_mark, begins_line = "", False, False, True
    for chunk in chunks:
        # Searching for a fixed text is much faster.
        found = mark_line.finditer(chunk, 0 if begins_line else 1) if any(m in chunk for m in marks) else ()
        start = 0
        for mark in found:
            held += chunk[start : mark.start()]
            if has_text or held.strip():
                yield Piece(held, True)
            held, has_text, has_mark, start = "", False, True, mark.end()
        if has_text or held.strip():
            yield Piece(held, False)
            held, has_text = "", True
        held, begins_line = held + chunk[start:], chunk.endswith("\n")
    if has_text or (held.strip() if has_mark else held):
        yield Piece(held, True)


def _within_limit(pieces: Iterable[Piece], max_chars: int, path: Path) -> Iterator[Item]:
    texts, chars = [], 0
    for piece in pieces:
        chars += len(piece.text)
        if chars <= max_chars:
            texts.append(piece.text)
        if piece.ends_document:
            yield (
                Piece("".join(texts), True)
                if chars <= max_chars
                else Broken(too_long(max_chars), path.__str__)
            )
            texts, chars = [], 0
