"""Read documents from local files or a hub dataset, in parts that can be tokenised independently."""

import contextlib
import copy
import functools
import itertools
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple, Protocol

import xxhash

from launcher.core import bucket, hub
from launcher.core.errors import InputError, SettingError, TransientError
from launcher.core.files import detect_encoding
from launcher.data.cache import RULES_VERSION, examine_once, name_for, stamp_of
from launcher.data.prepare_limits import PrepareLimits, Progress
from launcher.data.readers.bucket_paths import BLOCK_BYTES, REQUESTS_AT_ONCE, BucketPath, Location
from launcher.data.readers.csv_records import csv_records
from launcher.data.readers.files import (
    HUB_PREFIX,
    File,
    Span,
    fetch_starts,
    first_bad_byte,
    first_bytes,
    is_compressed,
    lines_before,
    open_text,
    root_of,
    unreadable,
)
from launcher.data.readers.formats import Kind, kind_by_content, placeholder_problem, text_bytes
from launcher.data.readers.records import (
    PARQUET_MARK,
    BadRecord,
    Fields,
    Record,
    is_json_lines,
    json_records,
    table_records,
    too_long,
)
from launcher.data.tokenizer import Piece
from launcher.data.tokenizer_files import END_OF_TEXT
from launcher.recipe.sections import Source

_READ_CHARS = 1 << 17
_LONGEST_MARK_LINE = 1024
# If this many records lack the field before any has it, the recipe is wrong, and not the data.
_MOST_LACKING = 100
MOST_PARTS = 4096
SMALLEST_PART_BYTES = 1 << 25
# The workers idle at each part's end, which costs little only if parts are this large.
_EFFICIENT_PART_BYTES = 1 << 29
_ENOUGH_PARTS = 256
_READ_BYTES = 1 << 22
_BATCH_ROWS = 256
_COPY_IN_MEMORY_BYTES = 1 << 25


class Broken(NamedTuple):
    """A placeholder for a document that cannot be read."""

    problem: str
    where: Callable[[], str]
    """Gives the file and line. It is lazy, because counting lines can take long."""

    def __str__(self) -> str:
        return f"{self.where()}: {self.problem}"


Item = Piece | Broken


def record_items(
    records: Iterable[Record], fields: Fields, where: Callable[[int], str], span: int = 0
) -> Iterator[Item]:
    lacking: list[Broken] | None = []
    for number, record in records:
        document = record if isinstance(record, BadRecord) else fields.document(record)
        if isinstance(document, BadRecord):
            yield (broken := Broken(document.problem, functools.partial(where, number)))
            if document.lacks_field and lacking is not None:
                lacking.append(broken)
                if len(lacking) == _MOST_LACKING:
                    raise InputError(str(lacking[0]))
            continue
        lacking, (text, prompt_chars) = None, document
        if text:
            yield Piece(text, True, prompt_chars, 0, span, number)


def text_file_items(path: Location, max_chars: int | None, eos_token: str, span: int) -> Iterator[Item]:
    """Yield a text file's documents. It is checked to its end first, so a bad file yields none."""
    line, chars, chunk = 1, 0, ""
    # An object's text is copied on the way, so that it is not downloaded twice.
    with tempfile.SpooledTemporaryFile(_COPY_IN_MEMORY_BYTES, "w+", encoding="utf-8", newline="\n") as kept:
        for chunk in _chunks(path):
            chars += len(chunk)
            if bad_byte := first_bad_byte(chunk):
                line += chunk.count("\n", 0, bad_byte[0])
                yield Broken(bad_byte[1], functools.partial("{}:{}".format, path, line))
                return
            line += chunk.count("\n")
            if isinstance(path, BucketPath):
                kept.write(chunk)
        kept.seek(0)
        again = _chunks_of(kept) if isinstance(path, BucketPath) else _chunks(path)
        pieces = _between_marks([chunk] if chars == len(chunk) else again, eos_token, span)
        yield from pieces if max_chars is None else _within_limit(pieces, max_chars, path)


def _chunks(path: Location) -> Iterator[str]:
    with open_text(path) as text:
        yield from _chunks_of(text)


def _chunks_of(text: IO[str]) -> Iterator[str]:
    """Yield chunks that end at a line's end, unless that line is too long to be an end-of-text mark."""
    return iter(lambda: text.read(_READ_CHARS) + text.readline(_LONGEST_MARK_LINE), "")


def _between_marks(chunks: Iterable[str], eos_token: str, span: int) -> Iterator[Piece]:
    """Split documents at lines that hold only an end-of-text mark. Blank lines beside one make none."""
    marks = {END_OF_TEXT, eos_token}
    mark_line = re.compile(rf"^[ \t]*(?:{'|'.join(map(re.escape, marks))})[ \t]*$\n?", re.MULTILINE)
    held, has_text, has_mark, begins_line = "", False, False, True
    line = first_line = 1
    for chunk in chunks:
        # Searching for a fixed text is much faster.
        found = mark_line.finditer(chunk, 0 if begins_line else 1) if any(m in chunk for m in marks) else ()
        start = 0
        for mark in found:
            held += chunk[start : mark.start()]
            if has_text or held.strip():
                yield Piece(held, True, span=span, line=first_line)
            first_line = line = line + chunk.count("\n", start, mark.end())
            held, has_text, has_mark, start = "", False, True, mark.end()
        if has_text or held.strip():
            yield Piece(held, False, span=span, line=first_line)
            held, has_text = "", True
        held, begins_line = held + chunk[start:], chunk.endswith("\n")
        line += chunk.count("\n", start)
    if has_text or (held.strip() if has_mark else held):
        yield Piece(held, True, span=span, line=first_line)


def _within_limit(pieces: Iterable[Piece], max_chars: int, path: Location) -> Iterator[Item]:
    texts, chars = [], 0
    for piece in pieces:
        chars += len(piece.text)
        if chars <= max_chars:
            texts.append(piece.text)
        if piece.ends_document:
            fits = chars <= max_chars
            yield piece._replace(text="".join(texts)) if fits else Broken(too_long(max_chars), path.__str__)
            texts, chars = [], 0


@dataclass(frozen=True)
class Part:
    """Consecutive documents of a source: what one process tokenises into one file."""

    extent: object
    """JSON that distinguishes this part from those of other cuts of the same source."""
    text_bytes: int | None
    """The estimated size, if known."""
    items: Callable[[], Iterator[Item]]
    labels: Sequence[tuple[str, int]]
    """For each span, its file's content hash and its first byte. A hub's part has its name and 0."""
    spans: Sequence[Span] = ()
    """Its byte ranges in local files."""


class Text(Protocol):
    def identity(self) -> object:
        """Return JSON that identifies the content. Needs no network."""

    def parts(self) -> list[Part]:
        """Return the whole source in order. The cuts depend on its content alone."""

    def check_unchanged(self) -> None:
        """Raise if the content is no longer what `identity` named."""


class LocalText:
    def __init__(
        self,
        label: str,
        source: Source,
        kinds: Mapping[File, Kind],
        cache: Location,
        limits: PrepareLimits,
        eos_token: str,
    ) -> None:
        self._label, self._source, self._cache, self._limits = label, source, cache, limits
        self._kinds, self._fields, self._eos_token = kinds, Fields(source), eos_token
        self._reading: set[File] = set()
        """The files that have been opened, and not seen unchanged since they were closed."""

    def only(self, contents: dict[File, str]) -> "LocalText":
        """Return the text of some of `self.contents`."""
        some = copy.copy(self)
        some.contents = contents
        return some

    def identity(self) -> object:
        return list(self.contents.values())

    @functools.cached_property
    def contents(self) -> dict[File, str]:
        """Each file's format and hash."""
        if bucket.is_url(self._source.path):
            # Hashing the content would read each object twice. The URL counts too, because some servers'
            # ETags are only times or counters.
            return {file: f"{kind}:{name_for(stamp_of(file))}" for file, kind in self._kinds.items()}
        files = list(self._kinds)
        progress = Progress(f"{self._label}: checking", "bytes", sum(file.size_bytes for file in files))
        # Hashes are cached for each split, since each has other files.
        choice = [] if self._source.split == "train" else [self._source.split]
        hashes = examine_once(
            self._cache,
            self._label,
            ["bytes", RULES_VERSION, str(root_of(self._source.path)), self._source.path, *choice],
            files,
            lambda file: hash_file(file, progress),
            lambda unread: self._limits.check_reading(self._label, sum(f.size_bytes for f in unread)),
        )
        return {file: f"{self._kinds[file]}:{digest}" for file, digest in zip(files, hashes, strict=True)}

    def check_unchanged(self) -> None:
        for file in self._reading:
            file.check_unchanged()

    def parts(self) -> list[Part]:
        total = sum(file.size_bytes for file in self.contents)
        size = max(
            SMALLEST_PART_BYTES, min(_EFFICIENT_PART_BYTES, total // _ENOUGH_PARTS), total // MOST_PARTS
        )
        groups: list[list[Span]] = []
        filled = size
        # Only a large file is opened to see whether it can be cut, which in a bucket takes a request.
        large = [file for file in self.contents if file.size_bytes > size]
        can_be_cut = bucket.in_parallel(lambda file: _can_be_cut(file.path, self._kinds[file]), large)
        counts = {file: -(-file.size_bytes // size) for file in itertools.compress(large, can_be_cut)}
        for span in (span for file in self.contents for span in _spans(file, counts.get(file, 1))):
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
                [(self.contents[span.file], span.start) for span in spans],
                spans,
            )
            for spans in groups
        ]

    def _items(self, spans: Sequence[Span]) -> Iterator[Item]:
        for number, span in enumerate(spans):
            if isinstance(span.file.path, BucketPath):
                coming = spans[number : number + REQUESTS_AT_ONCE]
                fetch_starts((each.file for each in coming if not each.start), BLOCK_BYTES)
            self._reading.add(span.file)
            yield from self._read(span, number)
            span.file.check_unchanged()
            self._reading.remove(span.file)

    def _read(self, span: Span, number: int) -> Iterator[Item]:
        """Read a span, after checking its file's format, because selection only sampled the files."""
        path, kind = span.file.path, self._kinds[span.file]
        is_stated_text = self._source.format == "text"
        if problem := placeholder_problem(span.file, is_stated_text=is_stated_text):
            if not is_stated_text:
                raise InputError(f"{path} {problem}")
            return iter([Broken(f"it {problem}", lambda: str(path))])
        if kind is Kind.TEXT and not is_stated_text and (found := kind_by_content(path)) is not Kind.TEXT:
            raise InputError(
                f"{path} holds {found} records, but the files beside it are plain text. Make it a source of "
                f"its own, or set {self._label}.format to text to train on it as it stands."
            )
        fields = self._fields
        match kind:
            case Kind.JSON:
                above = functools.cache(lambda: lines_before(span))
                records = json_records(span, fields)
                return record_items(records, fields, lambda line: f"{path}:{above() + line}", number)
            case Kind.CSV:
                return record_items(csv_records(path, fields), fields, lambda line: f"{path}:{line}", number)
            case Kind.PARQUET | Kind.ARROW:
                records = table_records(span, fields, is_parquet=kind is Kind.PARQUET)
                return record_items(records, fields, lambda row: f"{path}, row {row}", number)
            case Kind.TEXT:
                return text_file_items(path, self._source.max_document_chars, self._eos_token, number)
            case Kind.TOKENS:
                raise AssertionError("Token files are not tokenised.")


def _spans(file: File, count: int) -> list[Span]:
    edges = [number * file.size_bytes // count for number in range(count + 1)]
    return [Span(file, start, stop) for start, stop in itertools.pairwise(edges)]


def _can_be_cut(path: Location, kind: Kind) -> bool:
    start = first_bytes(path)
    if kind is Kind.JSON:
        is_plain = not is_compressed(start) and detect_encoding(start, needs_bom=True) == "utf-8-sig"
        return is_plain and is_json_lines(path)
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


def dataset_ref(source: Source) -> str:
    return hub.ref_name("dataset", _name(source), source.revision)


def ask_commit(key: str, source: Source) -> str:
    """Return the commit that a hub source's revision stands for now."""
    if source.revision and hub.is_commit(source.revision):
        return source.revision
    with _errors_name(key):
        return str(hub.dataset_info(_name(source), source.revision).sha)


def has_commit(source: Source, commit: str) -> bool:
    """Return whether the hub still serves a dataset's commit. Squashing its history removes old ones."""
    try:
        hub.dataset_info(_name(source), commit)
    except hub.Refused:
        return False
    return True


def _name(source: Source) -> str:
    return source.path.removeprefix(HUB_PREFIX)


def _errors_name(key: str) -> contextlib.AbstractContextManager[None]:
    return hub.blaming(f"{key}.path", f"{key}.revision")


class HubText:
    def __init__(self, key: str, source: Source, commit: str) -> None:
        self._key, self._source, self._fields = key, source, Fields(source)
        self._name, self._commit = _name(source), commit

    def identity(self) -> object:
        return ["hub", self._name, self._source.config, self._source.split, self._commit]

    def check_unchanged(self) -> None:
        """A commit cannot change."""

    def parts(self) -> list[Part]:
        sizes = self._sizes()
        with self._explained():
            urls, rows = hub.retrying(self._open)
            if columns := self._fields.columns(rows.column_names or ()):
                # Other columns may be images or audio, which would be decoded for nothing.
                rows = rows.select_columns(columns)
        names = [url.partition(f"@{self._commit}/")[2] for url in urls]
        count, each = min(rows.num_shards, MOST_PARTS), None
        if all(name in sizes for name in names):
            each = sum(text_bytes(name, sizes[name]) for name in names) // count
        places = names if len(names) == count else [f"part {n + 1} of {count}" for n in range(count)]
        return [
            Part(place, each, functools.partial(self._items, rows, count, number, place), [(place, 0)])
            for number, place in enumerate(places)
        ]

    def _open(self) -> tuple[list[str], Any]:
        """Return the URLs of the split's files, and its streamed rows."""
        import datasets
        from datasets.data_files import EmptyDatasetError
        from datasets.exceptions import DataFilesNotFoundError

        if datasets.config.HF_HUB_OFFLINE:
            raise hub.Offline(f"HF_DATASETS_OFFLINE forbids streaming the dataset {self._name}. Unset it.")
        hub.cache_dataset_settings(self._name, self._commit)
        source = self._source
        # Without the prefix, `datasets` would take a local folder of the same name.
        path = HUB_PREFIX + self._name if Path(self._name).is_dir() else self._name
        try:
            # If the hub fails, it would fall back on any commit that `load_dataset` has left in its cache.
            with tempfile.TemporaryDirectory() as empty:
                builder = datasets.load_dataset_builder(
                    path, source.config, revision=self._commit, cache_dir=empty
                )
                rows = builder.as_streaming_dataset(source.split)
        except (ValueError, RuntimeError, DataFilesNotFoundError, EmptyDatasetError) as error:
            raise SettingError(
                self._key,
                f"Cannot open the dataset {self._name}: {error}\nCheck config and split in {self._key}.",
            ) from None
        return builder.config.data_files[source.split], rows

    def _items(self, rows: Any, count: int, number: int, place: str) -> Iterator[Item]:
        batches = rows.shard(count, number, contiguous=True).iter(_BATCH_ROWS)
        records = (
            dict(zip(batch, row, strict=True))
            for batch in batches
            for row in zip(*batch.values(), strict=True)
        )
        with self._explained():
            yield from record_items(
                enumerate(records, start=1), self._fields, lambda row: f"{self._name}, {place}, row {row}"
            )

    def _sizes(self) -> dict[str, int]:
        with _errors_name(self._key):
            try:
                files = hub.dataset_info(self._name, self._commit, sizes=True).siblings
            except TransientError:
                # Listing a very large repository can time out, and sizes only serve estimates.
                files = hub.dataset_info(self._name, self._commit).siblings
        return {file.rfilename: file.size for file in files or () if file.size is not None}

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        with _errors_name(self._key), hub.explained("dataset", self._name, self._commit, is_open=True):
            yield
