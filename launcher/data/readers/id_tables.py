"""Read Parquet and Arrow tables whose rows are token ids, such as a tokenised `datasets` folder."""

import collections
import contextlib
import itertools
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from launcher.core.errors import InputError, SettingError
from launcher.data.readers.bucket_paths import Location
from launcher.data.readers.files import File, Span
from launcher.data.readers.formats import Kind
from launcher.data.readers.records import Fields, open_table
from launcher.data.readers.token_files import check_end_id, outside_vocabulary
from launcher.data.readers.token_formats import EndToken
from launcher.data.stream import DOCUMENT, NO_LOSS, Documents, ids_of
from launcher.recipe.sections import Source

_USUAL_COLUMN = "input_ids"
# Besides `labels`, the columns that are 0 where a token gets no loss. The last two are TRL's.
_LOSS_MASKS = ("loss_mask", "completion_mask", "assistant_masks")
_SAMPLED_ROWS = 1024
# Rows that all have one length of at least this were chunked, so a row's end is not a document's.
_SHORTEST_CUT_ROW = 64
# Rows of one length count as padded if this share of them ends, or begins, with such a run of one id.
_PADDED_SHARE, _PADDING_RUN = 0.1, 3

Ids = NDArray[np.int64]


@dataclass(frozen=True)
class IdColumn:
    name: str
    has_loss_mask: bool


def find_id_column(
    key: str, source: Source, files: Sequence[File], kinds: Sequence[Kind], *, has_tokenizer: bool
) -> IdColumn | None:
    """Find the column of token ids in a source's first file. Return None if the source is text.

    A table with both counts as text if there is a tokenizer, because another one may have made the ids.
    """
    if source.template or not kinds or not set(kinds) <= {Kind.PARQUET, Kind.ARROW}:
        return None
    file, kind = next((file, kind) for file, kind in zip(files, kinds, strict=True) if file.size_bytes)
    with open_table(file.path, kind is Kind.PARQUET) as table:
        lists = _list_columns(table.schema)
        has_text = Fields(source).columns(table.schema.names) is not None
    has_loss_mask = not {"labels", *_LOSS_MASKS}.isdisjoint(lists)
    if source.text_field in lists:
        return IdColumn(source.text_field, has_loss_mask)
    if _USUAL_COLUMN not in lists or source.text_field != Source.model_fields["text_field"].default:
        return None
    if not (has_text and has_tokenizer):
        return IdColumn(_USUAL_COLUMN, has_loss_mask)
    if has_loss_mask and any((row[:-1] < 0).any() for row in _sample(file, kind, _USUAL_COLUMN)):
        raise SettingError(
            f"{key}.path",
            f"{file.path} has text, and also {_USUAL_COLUMN} of which some get no loss. Set {key}.text_field "
            f'to {_USUAL_COLUMN} to train on those, or {key}.template to "{{text}}" to train on the text.',
        )
    return None


class IdTable:
    """Reads one file's documents: unpadded, with end tokens, and with `~id` for a token without loss."""

    def __init__(self, file: File, kind: Kind, column: str, end_token: EndToken, vocab: int) -> None:
        self._kind, self._column, self._vocab = kind, column, vocab
        rows = _sample(file, kind, column)
        with open_table(file.path, kind is Kind.PARQUET) as table:
            has_mask = "attention_mask" in _list_columns(table.schema)
        self._padding = None if has_mask else _find_padding(file.path, rows, end_token)
        rows = [ids_of(row) for row in map(self._unpadded, rows) if len(row)]
        # `datasets` packs a thousand documents at a time, and may keep what is left as a shorter row.
        lengths = collections.Counter(map(len, rows[:-1] if len(rows) > 2 else rows))
        length, count = lengths.most_common(1)[0] if rows else (0, 0)
        same_length = count > 1 and count >= 0.99 * lengths.total()
        if same_length and (length >= _SHORTEST_CUT_ROW or end_token.eos_id is None):
            self._end_id = None
        else:
            self._end_id = end_token.choose(file.path, rows, same_length=same_length)

    def batches(self, span: Span) -> Generator[tuple[Ids, int, Documents], None, None]:
        """Yield the tokens of a few rows at a time, the number of those rows, and where each begins."""
        with contextlib.closing(_read_rows(span, self._kind, self._column)) as batches:
            for before, rows in batches:
                rows = [*map(self._unpadded, rows)]
                tokens, ends = self._joined(span.file.path, before, rows)
                documents = np.zeros(len(rows), DOCUMENT)
                documents["start"][1:], documents["line"] = ends[:-1], before + 1 + np.arange(len(rows))
                span.file.check_unchanged()
                yield tokens, len(rows), documents[ends > documents["start"]]

    def _joined(self, path: Location, before: int, rows: Sequence[Ids]) -> tuple[Ids, Ids]:
        """Return the rows' tokens, and where each row ends among them."""
        tokens = np.concatenate([np.empty(0, np.int64), *rows])
        ends = np.cumsum([len(row) for row in rows], dtype=np.int64)
        if len(tokens) and max(tokens.max(), ~tokens.min()) >= self._vocab:
            place = (ids_of(tokens) >= self._vocab).argmax()
            row = before + np.searchsorted(ends, place, "right") + 1
            raise outside_vocabulary(f"{path}, row {row},", ids_of(tokens)[place], self._vocab)
        if self._end_id is None:
            return tokens, ends
        filled = np.unique(ends[ends > 0])  # An empty row gets no end token.
        if len(unended := filled[ids_of(tokens[filled - 1]) != self._end_id]):
            check_end_id(self._end_id, self._vocab)
        return np.insert(tokens, unended, self._end_id), ends + np.searchsorted(unended, ends, "right")

    def _unpadded(self, row: Ids) -> Ids:
        if self._padding is None:
            return row
        kept = np.flatnonzero(ids_of(row) != self._padding.token)
        if not len(kept):
            return row[:0]
        if self._padding.is_left:
            return row[kept[0] :]
        if self._padding.is_end_token:
            # The first of the run is the document's own end, although collators mask it with the rest.
            return np.append(row[: kept[-1] + 1], ids_of(row[kept[-1] + 1 : kept[-1] + 2]))
        return row[: kept[-1] + 1]


class _Padding(NamedTuple):
    token: int
    is_left: bool
    is_end_token: bool


def _find_padding(path: Location, rows: Sequence[Ids], end_token: EndToken) -> _Padding | None:
    """Detect the padding in a table that has no attention mask."""
    if len({len(row) for row in rows}) != 1:
        return None
    # A row that is one id throughout says nothing about padding.
    rows = [row for row in rows if len(np.unique(ids_of(row))) > 1]
    for is_left in (False, True):
        edges = [row[:_PADDING_RUN] if is_left else row[-_PADDING_RUN:] for row in rows]
        runs = [edge for edge in edges if len(np.unique(ids_of(edge))) == 1]
        for token, count in collections.Counter(int(ids_of(run)[0]) for run in runs).most_common(1):
            if count < _PADDED_SHARE * len(rows):
                continue
            gets_no_loss = all(run.min() < 0 for run in runs if ids_of(run)[0] == token)
            if gets_no_loss or end_token.is_special(token):
                return _Padding(token, is_left, token == end_token.eos_id)
            # Text has runs too, such as spaces. But they occur anywhere, and padding varies in length.
            places = [ids_of(row[::-1] if is_left else row) == token for row in rows]
            is_only_at_edge = all((each[:-1] <= each[1:]).all() for each in places)
            if not is_only_at_edge or len({each.sum() for each in places} - {0}) < 2:
                continue
            raise InputError(
                f"The rows of {path} seem to be padded with id {token}, and there is no attention_mask "
                "column that says where. Save that column too, or set data.tokenizer to the tokenizer that "
                f"made them. If {token} is also the end token, data.eos_id: {token} is enough."
            )
    return None


def _sample(file: File, kind: Kind, column: str) -> list[Ids]:
    """Read the file's first non-empty rows."""
    sample: list[Ids] = []
    with contextlib.closing(_read_rows(Span(file, 0, file.size_bytes), kind, column)) as batches:
        for _, rows in batches:
            sample += filter(len, rows)
            if len(sample) >= _SAMPLED_ROWS:
                break
    return sample[:_SAMPLED_ROWS]


def _list_columns(schema: Any) -> list[str]:
    """List the columns that hold lists of numbers. A classifier's `labels` is one number, and is ignored."""
    import pyarrow.types as types

    def holds_numbers(kind: Any) -> bool:
        if _is_list(kind):
            return holds_numbers(kind.value_type)
        return any(
            test(kind) for test in (types.is_integer, types.is_floating, types.is_boolean, types.is_null)
        )

    return [field.name for field in schema if _is_list(field.type) and holds_numbers(field.type)]


def _is_list(kind: Any) -> bool:
    import pyarrow.types as types

    return any(test(kind) for test in (types.is_list, types.is_large_list, types.is_fixed_size_list))


def _read_rows(span: Span, kind: Kind, column: str) -> Generator[tuple[int, list[Ids]], None, None]:
    """Yield batches of rows with their masks applied, each with the number of rows before it."""
    path = span.file.path
    with open_table(path, kind is Kind.PARQUET) as table:
        lists = _list_columns(table.schema)
        if column not in lists:
            raise InputError(
                f"{path} has no column {column!r} of token ids, unlike the source's first file. "
                "Make it a source of its own, or leave it out."
            )
        masks = [name for name in ("attention_mask", "labels", *_LOSS_MASKS) if name in lists]
        before = table.rows_before(span)
        for batch in table.batches(span, list(dict.fromkeys([column, *masks]))):
            yield before, list(_Batch(path, before, batch, column).rows(masks))
            before += batch.num_rows


class _Batch:
    """A batch of rows, with each column flattened into one array."""

    def __init__(self, path: Location, before: int, batch: Any, column: str) -> None:
        self._path, self._before, self._batch, self._column = path, before, batch, column
        self._ids, self._ends = self._flattened(column)

    def rows(self, masks: Sequence[str]) -> Iterator[Ids]:
        ids = self._ids
        is_real, has_loss = np.ones(len(ids), bool), np.ones(len(ids), bool)
        for name in masks:
            values, ends = self._flattened(name)
            if (unequal := np.flatnonzero(ends != self._ends)).size:
                raise self._error(unequal[0], f"{name} and {self._column} differ in length. Correct the row.")
            if name == "attention_mask":
                is_real = values != 0
            elif name == "labels":
                has_loss &= values != NO_LOSS
                self._refuse(
                    is_real & has_loss & (values != ids),
                    f"labels holds other ids than {self._column}. Each label must be its own token, not the "
                    f"next one, or {NO_LOSS}. Remove the column to train on every token.",
                )
            else:
                has_loss &= values != 0
        self._refuse(is_real & (ids < 0), f"{self._column} holds a negative id. Correct the row.")
        stored = ids if has_loss.all() else np.where(has_loss, ids, ~ids)
        is_padded = not is_real.all()
        for start, stop in itertools.pairwise([0, *self._ends.tolist()]):
            yield stored[start:stop][is_real[start:stop]] if is_padded else stored[start:stop]

    def _flattened(self, name: str) -> tuple[Ids, Ids]:
        """Return a column's values, and the offset at which each row ends. Nested lists are flattened."""
        values = self._batch.column(name)
        ends = np.arange(1, len(values) + 1)
        while _is_list(values.type):
            lengths = values.value_lengths().fill_null(0).to_numpy()
            values, ends = values.flatten(), np.concatenate([[0], np.cumsum(lengths)])[ends]
        # Nulls come as NaN, or as None among booleans.
        numbers = values.to_numpy(zero_copy_only=False)
        if numbers.dtype.kind not in "iub":
            numbers = numbers.astype(np.float64)
            if (bad := np.flatnonzero(~np.isfinite(numbers) | (numbers != np.floor(numbers)))).size:
                row = np.searchsorted(ends, bad[0], "right")
                raise self._error(row, f"{name} holds a value that is not a whole number. Correct the row.")
        return numbers.astype(np.int64), ends

    def _refuse(self, is_wrong: NDArray[np.bool_], problem: str) -> None:
        if is_wrong.any():
            raise self._error(np.searchsorted(self._ends, is_wrong.argmax(), "right"), problem)

    def _error(self, row: Any, problem: str) -> InputError:
        return InputError(f"{self._path}, row {self._before + row + 1}: {problem}")
