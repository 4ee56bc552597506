"""Documents in pieces of bounded size, from records and from text files."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from launcher.data.fields import Fields, Flaw, Record, too_long
from launcher.data.opening import first_flaw, open_text
from launcher.errors import InputError

PIECE_CHARS = 1 << 17
# So many records without the field, before any that has it, mean a wrong recipe and not broken lines.
_MOST_LACKING = 100
_UP_TO_LAST_WORD = re.compile(r".*\S(?= )", re.DOTALL)


class Piece(NamedTuple):
    """A document, or part of a long one. A tokenizer needs about a hundred bytes for each character."""

    text: str
    ends_document: bool
    prompt_chars: int = 0
    """The first characters, which get no loss."""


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
        if len(text) > PIECE_CHARS:
            yield from _cut(
                (text[at : at + PIECE_CHARS] for at in range(0, len(text), PIECE_CHARS)), prompt_chars
            )
        elif text:
            yield Piece(text, True, prompt_chars)


def text_file_items(path: Path, max_chars: int | None) -> Iterator[Item]:
    """The file is one document. It is checked to its end first, so that it comes whole or not at all."""
    line, chars, chunk = 1, 0, ""
    for chunk in _chunks(path):
        chars += len(chunk)
        if flaw := first_flaw(chunk):
            line += chunk.count("\n", 0, flaw[0])
            yield Broken(flaw[1], functools.partial("{}:{}".format, path, line))
            return
        if max_chars is not None and chars > max_chars:
            yield Broken(too_long(max_chars), lambda: str(path))
            return
        line += chunk.count("\n")
    yield from _cut([chunk] if chars == len(chunk) else _chunks(path))


def _chunks(path: Path) -> Iterator[str]:
    with open_text(path) as text:
        yield from iter(lambda: text.read(PIECE_CHARS), "")


def _cut(chunks: Iterable[str], prompt_chars: int = 0) -> Iterator[Piece]:
    """One document's pieces. They end before a space, where a tokenizer would split anyway."""
    pending = ""
    for chunk in chunks:
        if pending:
            words = _UP_TO_LAST_WORD.match(pending)
            end = words.end() if words else len(pending)
            yield Piece(pending[:end], False, min(prompt_chars, end))
            pending, prompt_chars = pending[end:], max(prompt_chars - end, 0)
        pending += chunk
    if pending:
        yield Piece(pending, True, prompt_chars)
