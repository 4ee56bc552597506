"""Tell a TSV whose quotes enclose cells, as pandas and Excel write it, from one whose quotes are text."""

import csv
from collections.abc import Iterator, Sequence


def is_quoted(lines: Sequence[str], delimiter: str, columns: int) -> bool:
    """Each record that only one kind of writer could have written counts for that kind."""
    quoted = plain = 0
    simple: list[list[str]] = []
    for raw, row in _records(lines, delimiter):
        cells = [line.rstrip("\n").split(delimiter) for line in raw]
        fits_plain = all(len(own) == columns for own in cells if own != [""])
        if row is None or len(row) != columns:
            plain += 1 if len(cells[0]) == columns else 0
        elif not fits_plain:
            quoted += 1
        elif any('"' in cell and not cell.lstrip(" ").startswith('"') for cell in cells[0]):
            plain += 1
        elif any('"' in cell for cell in row) or (len(raw) > 1 and columns == 1):
            quoted += 1  # A doubled quote, or a line break in the only column.
        elif len(raw) > 1:
            plain += 1  # One row opens a quotation, and a later one closes one.
        else:
            simple.append(cells[0])
    if quoted or plain:
        return quoted >= plain
    return all(_has_writers_quotes(column) for column in zip(*simple, strict=True))


def _has_writers_quotes(column: Sequence[str]) -> bool:
    """Whether needless quotes follow a rule: around every cell, or like Excel's, around those with commas."""
    cells = [cell for cell in column if cell not in ("", '""')]
    enclosed = [cell[1:-1] for cell in cells if cell.startswith('"')]
    bare = [cell for cell in cells if not cell.startswith('"')]
    if not enclosed or (not bare and len(enclosed) > 1):
        return True
    return any(
        all(mark in cell for cell in enclosed) and not any(mark in cell for cell in bare) for mark in ",;"
    )


def _records(lines: Sequence[str], delimiter: str) -> Iterator[tuple[Sequence[str], list[str] | None]]:
    """Each record's lines when quotes enclose cells, and its cells, or None if it is invalid."""
    rows = csv.reader(lines, delimiter=delimiter, strict=True)
    while (start := rows.line_num) < len(lines):
        try:
            row = next(rows)
        except csv.Error:
            yield lines[start : rows.line_num], None
        else:
            if row:
                yield lines[start : rows.line_num], row
