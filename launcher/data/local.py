"""Text in local files: its identity, and how it is cut into parts."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import xxhash

from launcher.data.allowance import Allowance
from launcher.data.arrow_records import PARQUET_MARK, arrow_records, parquet_records
from launcher.data.cache import RULES_VERSION, examine_once
from launcher.data.csv_records import csv_records
from launcher.data.documents import Broken, Item, record_items, text_file_items
from launcher.data.fields import Fields
from launcher.data.files import File, unreadable
from launcher.data.formats import Kind, kind_by_content, text_bytes
from launcher.data.json_records import has_one_per_line, json_records, may_be_wrapped
from launcher.data.opening import Span, encoding_of, first_bytes, is_compressed, lines_before
from launcher.data.progress import Progress
from launcher.data.stand_ins import stand_in_problem
from launcher.data.text import MOST_PARTS, Part
from launcher.errors import InputError
from launcher.recipe.schema import Source

SMALLEST_PART_BYTES = 1 << 25
# The workers run dry at each part's end, which costs little only if parts are this large.
_EFFICIENT_PART_BYTES = 1 << 29
_ENOUGH_PARTS = 256
_READ_BYTES = 1 << 22


class LocalText:
    def __init__(
        self,
        label: str,
        source: Source,
        files: Sequence[File],
        kinds: Sequence[Kind],
        cache: Path,
        allowance: Allowance,
        eos_token: str,
    ) -> None:
        self._label, self._source, self._cache, self._allowance = label, source, cache, allowance
        self._kinds = dict(zip(files, kinds, strict=True))
        self._fields, self._eos_token = Fields(source), eos_token
        self._reading: set[File] = set()
        """The files that have been opened, and not seen unchanged since they were closed."""

    def identity(self) -> object:
        files = list(self._kinds)
        progress = Progress(f"{self._label}: checking", "bytes", sum(file.size_bytes for file in files))
        # A memo holds one list of files, and one path gives another list for each split.
        choice = [] if self._source.split == "train" else [self._source.split]
        hashes = examine_once(
            self._cache,
            self._label,
            ["bytes", RULES_VERSION, str(files[0].path.parent), self._source.path, *choice],
            files,
            lambda file: hash_file(file, progress),
            lambda unread: self._allowance.check_reading(self._label, sum(f.size_bytes for f in unread)),
        )
        return [list(pair) for pair in zip(self._kinds.values(), hashes, strict=True)]

    def check_unchanged(self) -> None:
        for file in self._reading:
            file.check_unchanged()

    def parts(self) -> list[Part]:
        total = sum(file.size_bytes for file in self._kinds)
        size = max(
            SMALLEST_PART_BYTES, min(_EFFICIENT_PART_BYTES, total // _ENOUGH_PARTS), total // MOST_PARTS
        )
        groups: list[list[Span]] = []
        filled = size
        for span in itertools.chain.from_iterable(self._spans(file, size) for file in self._kinds):
            if filled + (span.stop - span.start) / 2 > size:
                groups.append([])
                filled = 0
            groups[-1].append(span)
            filled += span.stop - span.start
        return [
            Part(
                [len(spans), spans[0].start, spans[-1].stop],
                sum(text_bytes(span.file.path, span.stop - span.start) for span in spans),
                functools.partial(self._items, spans),
                spans,
            )
            for spans in groups
        ]

    def _spans(self, file: File, size: int) -> list[Span]:
        count = -(-file.size_bytes // size)
        if count > 1 and not _can_be_cut(file.path, self._kinds[file]):
            count = 1
        return [
            Span(file, n * file.size_bytes // count, (n + 1) * file.size_bytes // count) for n in range(count)
        ]

    def _items(self, spans: Sequence[Span]) -> Iterator[Item]:
        for span in spans:
            self._reading.add(span.file)
            yield from self._checked_items(span)
            span.file.check_unchanged()
            self._reading.remove(span.file)

    def _checked_items(self, span: Span) -> Iterator[Item]:
        """Choosing the files looked only at a sample of them, so each is looked at before it is read."""
        path, kind = span.file.path, self._kinds[span.file]
        is_stated_text = self._source.format == "text"
        if problem := stand_in_problem(span.file, is_stated_text=is_stated_text):
            if not is_stated_text:
                raise InputError(f"{path} {problem}")
            return iter([Broken(f"it {problem}", lambda: str(path))])
        if kind is Kind.TEXT and not is_stated_text and (found := kind_by_content(path)) is not Kind.TEXT:
            raise InputError(
                f"{path} holds {found} records, but the files beside it are plain text. Make it a source of "
                f"its own, or set {self._label}.format to text to train on it as it stands."
            )
        return _read(span, kind, self._fields, self._eos_token)


def _read(span: Span, kind: Kind, fields: Fields, eos_token: str) -> Iterator[Item]:
    path = span.file.path
    match kind:
        case Kind.JSON:
            above = functools.cache(lambda: lines_before(span))
            return record_items(json_records(span, fields), fields, lambda line: f"{path}:{above() + line}")
        case Kind.CSV:
            return record_items(csv_records(path, fields), fields, lambda line: f"{path}:{line}")
        case Kind.PARQUET | Kind.ARROW:
            records = parquet_records(span, fields) if kind is Kind.PARQUET else arrow_records(span, fields)
            return record_items(records, fields, lambda row: f"{path}, row {row}")
        case _:
            return text_file_items(path, fields.max_text_file_chars, eos_token)


def _can_be_cut(path: Path, kind: Kind) -> bool:
    start = first_bytes(path)
    if kind is Kind.JSON:
        is_plain = not is_compressed(start) and encoding_of(start) == "utf-8-sig"
        return is_plain and has_one_per_line(path) and not may_be_wrapped(path)
    return kind is Kind.PARQUET and start.startswith(PARQUET_MARK)


def hash_file(file: File, progress: Progress) -> str:
    content = xxhash.xxh3_128()
    try:
        with file.path.open("rb") as raw:
            while chunk := raw.read(_READ_BYTES):
                content.update(chunk)
                progress.add(len(chunk))
    except OSError as error:
        raise unreadable(file.path, error) from None
    return content.hexdigest()
