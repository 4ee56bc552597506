"""Read a ladder's runs from a CSV file, and check that a scaling law can be fitted to them."""

import csv
import io
import itertools
import re
from dataclasses import dataclass
from pathlib import Path

from launcher.core.errors import InputError
from launcher.plan import units
from launcher.recipe import values
from launcher.recipe.document import read_text

LADDER_CSV = "ladder.csv"
COLUMNS = {
    "parameters": values.real(at_least=1, suffixes=True),
    "tokens": values.real(at_least=1, suffixes=True),
    "loss": values.real(above=0),
}
LEAST_SIZES, LEAST_RUNS, MOST_RUNS = 3, 6, 2000
_APART = 1.2
"""Sizes or lengths that are closer than this count as one."""
_LEAST_COMPUTE_RATIO = 4
_CONTRADICTION = 1.1
"""A larger and longer run may have this many times a smaller one's loss, from noise or a poor rate."""


@dataclass(frozen=True)
class Point:
    parameters: float
    tokens: float
    loss: float
    line: int = 0

    def __str__(self) -> str:
        size, length = units.count(self.parameters), units.count(self.tokens)
        return f"line {self.line} ({size} parameters, {length} tokens, loss {self.loss:.4g})"


def read_ladder(path: Path) -> list[Point]:
    """Read a CSV file, or the one in a ladder's folder."""
    if path.is_dir() and not (path := path / LADDER_CSV).exists():
        raise InputError(
            f"{path.parent} has no {LADDER_CSV}. `pretrain ladder` writes it as its runs finish."
        )
    text = read_text(path)
    try:
        points = _points(text, path)
    except csv.Error as error:
        raise InputError(f"{path} cannot be read as CSV: {error}.") from None
    if problem := _problem(points):
        raise InputError(f"{path} gives no forecast. {problem}")
    return points


def sizes_of(points: list[Point]) -> list[float]:
    """Return the least size of each group of nearly equal ones, ascending."""
    return _distinct([point.parameters for point in points])


def _distinct(numbers: list[float]) -> list[float]:
    found: list[float] = []
    for number in sorted(numbers):
        if not found or number >= _APART * found[-1]:
            found.append(number)
    return found


def _points(text: str, path: Path) -> list[Point]:
    for delimiter in ",;\t":
        reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
        rows = (row for row in reader if any(map(str.strip, row)) and not row[0].startswith("#"))
        named = ([name.strip().lower() for name in row] for row in rows)
        if header := next((row for row in named if set(row) >= COLUMNS.keys()), []):
            break
    else:
        raise InputError(f"{path} needs a line that names the columns {', '.join(COLUMNS)}.")
    if twice := [name for name in COLUMNS if header.count(name) > 1]:
        raise InputError(f"{path} has two columns named {twice[0]}. Keep one.")
    points: list[Point] = []
    for row in rows:
        where = f"{path}:{reader.line_num}"
        if any(map(str.strip, row[len(header) :])):
            raise InputError(
                f"{where}: has more cells than the header. Write numbers without commas in them."
            )
        if len(points) == MOST_RUNS:
            raise InputError(
                f"{path} has over {MOST_RUNS:,} rows. Give one for each run, with its last loss."
            )
        cells = dict(zip(header, row, strict=False))
        numbers = (_number(name, cells.get(name, "").strip(), where, delimiter) for name in COLUMNS)
        points.append(Point(next(numbers), next(numbers), next(numbers), reader.line_num))
    return points


def _number(name: str, cell: str, where: str, delimiter: str) -> float:
    if name != "loss" and re.fullmatch(r"[1-9]\d{0,2}([,.\s])\d{3}(\1\d{3})*", cell):
        return float(re.sub(r"\D", "", cell))  # A count has no decimals, so these are thousands.
    # Spreadsheets separate by semicolons where the comma is the decimal mark.
    word = cell.replace(",", ".") if delimiter == ";" and cell.count(",") == 1 else cell
    try:
        return float(str(COLUMNS[name].parse(values.Unquoted(word))))
    except values.MismatchError:
        raise InputError(
            f"{where}: {name} is {values.show(cell) if cell else 'empty'}, but must be "
            f"{COLUMNS[name].expects}. Correct it, or remove the row."
        ) from None


def _problem(points: list[Point]) -> str | None:
    for first, second in itertools.combinations(
        sorted(points, key=lambda each: (each.parameters, each.tokens)), 2
    ):
        if (first.parameters, first.tokens) == (second.parameters, second.tokens):
            return f"The run on {first} is repeated on {second}. Keep one, or their mean."
        if second.tokens >= first.tokens and second.loss > _CONTRADICTION * first.loss:
            return (
                f"The run on {second} contradicts that on {first}: it is as large and as long, and far "
                "worse. Remove a run that diverged, and keep to one kind of model, data and tokenizer."
            )
    if (sizes := len(sizes_of(points))) < LEAST_SIZES or len(points) < LEAST_RUNS:
        return (
            f"It has {len(points)} runs of {sizes} sizes, and needs at least {LEAST_RUNS} runs of "
            f"{LEAST_SIZES} sizes that are {_APART} times apart or more."
        )
    ratios, lengths = [each.tokens / each.parameters for each in points], [each.tokens for each in points]
    if len(_distinct(ratios)) < 2 or len(_distinct(lengths)) < 3:
        return (
            "Its runs cannot tell the gain of size from that of length. Train each size to several lengths."
        )
    computes = [each.parameters * each.tokens for each in points]
    if max(computes) < _LEAST_COMPUTE_RATIO * min(computes):
        return f"Its runs all take about the same compute. Add some of {_LEAST_COMPUTE_RATIO} times as much."
    return None
