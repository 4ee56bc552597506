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


def parquet_records(span: Span, fields: Fields) -> Iterator[Record]:
    import pyarrow.parquet

    with _seekable(span.file.path) as raw:
        # Without these two, a whole row group is read at once, and some writers make only one.
        table = pyarrow.parquet.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False)
        columns = _columns(span.file.path, fields, table.schema_arrow.names)
        groups = span.share_of(table.num_row_groups)
        before = sum(table.metadata.row_group(group).num_rows for group in range(groups.start))
        if groups:
            yield from _records(table.iter_batches(_BATCH_ROWS, groups, columns, use_threads=False), before)


def arrow_records(span: Span, fields: Fields) -> Iterator[Record]:
    import pyarrow.ipc

    with _seekable(span.file.path) as raw:
        is_file = raw.read(len(ARROW_FILE_MARK)) == ARROW_FILE_MARK
        raw.seek(0)
        reader = pyarrow.ipc.open_file(raw) if is_file else pyarrow.ipc.open_stream(raw)
        columns = _columns(span.file.path, fields, reader.schema.names)
        batches = map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader
        yield from _records(
            batch.select(columns).slice(start, _BATCH_ROWS)
            for batch in batches
            for start in range(0, batch.num_rows, _BATCH_ROWS)
        )


def _columns(path: Path, fields: Fields, present: Collection[str]) -> list[str]:
    if columns := fields.columns(present):
        return columns
    raise InputError(f"{path}: {fields.lacking(present).problem}")


def _records(batches: Iterable[Any], before: int = 0) -> Iterator[Record]:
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
