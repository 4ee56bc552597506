"""Records from CSV. The header is the first line that names the wanted fields, with any usual delimiter."""

import csv
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from launcher.data.fields import Fields, Flaw, Record
from launcher.data.json_records import MAX_LINE_CHARS
from launcher.data.opening import first_flaw, open_text
from launcher.errors import InputError

_DELIMITERS = ",;\t|"
# With one column there is no delimiter, so a comma belongs to the text. No text holds this character.
_NO_DELIMITER = "\udfff"
_LINES_ABOVE_HEADER = 20


def csv_records(path: Path, fields: Fields) -> Iterator[Record]:
    max_chars = max(MAX_LINE_CHARS, 2 * fields.max_chars)
    csv.field_size_limit(max(csv.field_size_limit(), max_chars))
    with open_text(path) as text:
        lines = _lines(text, path, max_chars)
        if found := _find_header(lines, path, fields):
            yield from _rows(lines, *found)


def _rows(lines: Iterator[str], above: int, delimiter: str, header: list[str]) -> Iterator[Record]:
    # Spaces belong to the text, unless the header shows that one follows each delimiter.
    spaced = len(header) > 1 and all(name.startswith(" ") for name in header[1:])
    rows = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=spaced)
    header = [name.lstrip(" ") for name in header] if spaced else header
    named = max(number for number, name in enumerate(header, start=1) if name.strip())
    while True:
        number = above + rows.line_num + 1
        try:
            row = next(rows, None)
        except csv.Error as error:
            end = above + rows.line_num
            extent = f", which goes on to line {end}," if end > number else ""
            advice = "Put a cell that has quotes in quotes, and double those inside it."
            yield number, Flaw(f"the row{extent} is not valid CSV ({error}). {advice}")
            continue
        if row is None:
            return
        content = "".join(row)
        # Files joined with `cat` repeat the header.
        if not content or content.isspace() or [row[0].lstrip("\ufeff"), *row[1:]] == header:
            continue
        if flaw := first_flaw(content):
            yield number + content.count("\n", 0, flaw[0]), Flaw(flaw[1])
        elif len(row) < named or any(cell.strip() for cell in row[len(header) :]):
            advice = f"Put a cell that has {delimiter!r} or a line break in quotes."
            yield number, Flaw(f"the row has {len(row)} cell(s), but the header has {len(header)}. {advice}")
        else:
            yield number, dict(zip(header, row, strict=False))


def _find_header(lines: Iterator[str], path: Path, fields: Fields) -> tuple[int, str, list[str]] | None:
    """The header's line number, the delimiter and the names. None for a file of blank lines."""
    first: tuple[int, list[str]] | None = None
    for number, line in enumerate(lines, start=1):
        if flaw := first_flaw(line):
            raise InputError(f"{path}:{number}: {flaw[1]}")
        splits = {each: next(csv.reader([line], delimiter=each), []) for each in _DELIMITERS}
        for delimiter, header in splits.items():
            if columns := fields.columns(header):
                if repeated := [name for name in columns if header.count(name) > 1]:
                    raise InputError(f"{path}:{number}: two columns are named {repeated[0]!r}. Rename one.")
                return number, delimiter if len(header) > 1 else _NO_DELIMITER, header
        if first is None and line.strip() and not line.lower().startswith("sep="):
            first = number, max(splits.values(), key=len)
        if first and number >= first[0] + _LINES_ABOVE_HEADER:
            break
    if first:
        raise InputError(f"{path}:{first[0]}: {fields.lacking(first[1]).problem}")
    return None


def _lines(text: IO[str], path: Path, max_chars: int) -> Iterator[str]:
    for number in itertools.count(1):
        line = text.readline(max_chars + 1)
        if len(line) > max_chars:
            raise InputError(f"{path}:{number}: the line has over {max_chars:,} characters. Split it.")
        if not line:
            return
        yield line
