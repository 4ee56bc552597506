"""Records from Parquet and Arrow files, a few rows at a time."""

import contextlib
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from launcher.data.fields import Fields, Flaw, Record
from launcher.data.opening import Span, damaged, first_bytes, is_compressed, open_bytes
from launcher.errors import InputError

ARROW_FILE_MARK = b"ARROW1"
PARQUET_MARK = b"PAR1"

_BATCH_ROWS = 256


class _ParquetTable:
    def __init__(self, raw: IO[bytes]) -> None:
        import pyarrow.parquet

        # Without these two, a whole row group is read at once, and some writers make only one.
        self._file = pyarrow.parquet.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False)
        self.schema = self._file.schema_arrow

    def rows_before(self, span: Span) -> int:
        first = span.share_of(self._file.num_row_groups).start
        return sum(self._file.metadata.row_group(group).num_rows for group in range(first))

    def batches(self, span: Span, columns: list[str]) -> Iterator[Any]:
        if groups := span.share_of(self._file.num_row_groups):
            yield from self._file.iter_batches(_BATCH_ROWS, groups, columns, use_threads=False)


class _ArrowTable:
    """Its spans are always whole."""

    def __init__(self, raw: IO[bytes]) -> None:
        import pyarrow.ipc

        is_file = raw.read(len(ARROW_FILE_MARK)) == ARROW_FILE_MARK
        raw.seek(0)
        reader = pyarrow.ipc.open_file(raw) if is_file else pyarrow.ipc.open_stream(raw)
        self._batches = map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader
        self.schema = reader.schema

    def rows_before(self, span: Span) -> int:
        return 0

    def batches(self, span: Span, columns: list[str]) -> Iterator[Any]:
        for batch in self._batches:
            for start in range(0, batch.num_rows, _BATCH_ROWS):
                yield batch.select(columns).slice(start, _BATCH_ROWS)


@contextlib.contextmanager
def open_table(path: Path, is_parquet: bool) -> Iterator[_ParquetTable | _ArrowTable]:
    with _seekable(path) as raw:
        yield _ParquetTable(raw) if is_parquet else _ArrowTable(raw)


def parquet_records(span: Span, fields: Fields) -> Iterator[Record]:
    return _table_records(span, fields, is_parquet=True)


def arrow_records(span: Span, fields: Fields) -> Iterator[Record]:
    return _table_records(span, fields, is_parquet=False)


def _table_records(span: Span, fields: Fields, *, is_parquet: bool) -> Iterator[Record]:
    with open_table(span.file.path, is_parquet) as table:
        columns = _columns(span.file.path, fields, table.schema.names)
        yield from _records(table.batches(span, columns), table.rows_before(span))


def _columns(path: Path, fields: Fields, present: Collection[str]) -> list[str]:
    if columns := fields.columns(present):
        return columns
    raise InputError(f"{path}: {fields.lacking(present).problem}")


def _records(batches: Iterable[Any], before: int) -> Iterator[Record]:
    for batch in batches:
        try:
            rows = batch.to_pylist()
        except UnicodeDecodeError:
            rows = [_row(batch, number) for number in range(batch.num_rows)]
        yield from enumerate(rows, start=before + 1)
        before += batch.num_rows


def _row(batch: Any, number: int) -> Any:
    try:
        return batch.slice(number, 1).to_pylist()[0]
    except UnicodeDecodeError:
        return Flaw("the text is not UTF-8. Correct the row.")


@contextlib.contextmanager
def _seekable(path: Path) -> Iterator[IO[bytes]]:
    import pyarrow

    try:
        with open_bytes(path) as content:
            if not is_compressed(first_bytes(path)):
                yield content
                return
            with tempfile.TemporaryFile() as copy:
                shutil.copyfileobj(content, copy)
                copy.seek(0)
                yield copy
    except pyarrow.ArrowException as error:
        raise damaged(path, error) from None
