"""Copying a table's token ids into the cache, where they can be read at random."""

import contextlib
from collections.abc import Generator, Mapping
from dataclasses import asdict
from pathlib import Path

from launcher.data.allowance import Allowance
from launcher.data.cache import RULES_VERSION, name_for
from launcher.data.document_ends import EndToken
from launcher.data.files import File
from launcher.data.formats import Kind
from launcher.data.id_tables import IdColumn, IdTable
from launcher.data.local import LocalText
from launcher.data.prepare import USUAL_BYTES_PER_TOKEN, Encode, Preparation, stored_type
from launcher.data.stream import Digest
from launcher.data.text import Part
from launcher.data.workers import Encoded
from launcher.errors import InputError
from launcher.recipe.schema import Source


class TablePreparation(Preparation):
    """A part's items are its rows. They come in the same batches each time, so it resumes between two."""

    _activity = "copying"

    def __init__(
        self,
        label: str,
        source: Source,
        kinds: Mapping[File, Kind],
        column: IdColumn,
        end_token: EndToken,
        vocab: int,
        cache: Path,
        allowance: Allowance,
    ) -> None:
        files = LocalText(label, source, list(kinds), list(kinds.values()), cache, allowance, eos_token="")
        key = [files.identity(), asdict(column), asdict(end_token), vocab, RULES_VERSION]
        super().__init__(
            label,
            source,
            files,
            cache / "tokens" / name_for(key),
            allowance,
            dtype=stored_type(vocab, has_loss_mask=column.has_loss_mask),
            eos_id=end_token.eos_id,
            bytes_per_token=USUAL_BYTES_PER_TOKEN,
        )
        self._kinds, self._column, self._end_token, self._vocab = kinds, column, end_token, vocab

    def _encoder(self) -> contextlib.AbstractContextManager[Encode]:
        return contextlib.nullcontext(self._encode)

    def _refuse_skipped(self, part: Part) -> None:
        """No row of ids is ever skipped."""

    def _encode(self, part: Part, rows_done: int) -> Generator[Encoded, None, None]:
        rows_read = 0
        for span in part.spans:
            table = IdTable(
                span.file, self._kinds[span.file], self._column.name, self._end_token, self._vocab
            )
            for ids, rows in table.batches(span):
                if not self._column.has_loss_mask and ids.min(initial=0) < 0:
                    raise InputError(
                        f"{span.file.path} has tokens that get no loss, but the source's first file has no "
                        "column that marks any. Make them two sources."
                    )
                rows_read += rows
                if rows_read > rows_done:
                    yield Encoded(ids.astype(self._dtype), Digest.of(ids), rows, 0)
