"""Tokenising a source's text, in batches that worker processes encode."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path

from launcher.data import pieces
from launcher.data.allowance import Allowance
from launcher.data.cache import RULES_VERSION, name_for
from launcher.data.documents import Broken, Item
from launcher.data.prepare import USUAL_BYTES_PER_TOKEN, Encode, Preparation, stored_type
from launcher.data.progress import say
from launcher.data.text import Part, Text
from launcher.data.tokenizer import Tokenizer
from launcher.data.workers import Batch, Workers
from launcher.errors import InputError, PretrainError
from launcher.recipe.schema import Source

BATCH_CHARS = 1 << 17
_BATCH_ITEMS = 8192
_NAMED_BROKEN = 10
# A setting at its default is left out of the key, so that adding a setting invalidates no cache.
_KEYED_SETTINGS = {
    "text_field": "text",
    "template": None,
    "prompt_loss": True,
    "special_tokens": False,
    "max_document_chars": None,
}


class TextPreparation(Preparation):
    """Text, with one tokenizer."""

    def __init__(
        self, label: str, source: Source, text: Text, tokenizer: Tokenizer, cache: Path, allowance: Allowance
    ) -> None:
        settings = {
            n: getattr(source, n) for n, usual in _KEYED_SETTINGS.items() if getattr(source, n) != usual
        }
        key = [text.identity(), settings, tokenizer.fingerprint, tokenizer.start_ids, RULES_VERSION]
        super().__init__(
            label,
            source,
            text,
            cache / "tokens" / name_for(key),
            allowance,
            dtype=stored_type(tokenizer.vocab_size, has_loss_mask=not source.prompt_loss),
            eos_id=tokenizer.eos_id,
            bytes_per_token=1 if tokenizer.is_bytes else USUAL_BYTES_PER_TOKEN,
        )
        self._tokenizer, self._named = tokenizer, 0

    @contextlib.contextmanager
    def _encoder(self) -> Iterator[Encode]:
        with contextlib.closing(Workers(self._tokenizer, self._dtype, self._allowance.workers)) as workers:
            yield lambda part, done: workers.map(
                self._batches(itertools.islice(self._cut(part.items()), done, None))
            )

    def _refuse_skipped(self, part: Part) -> None:
        for _ in self._batches(part.items()):
            pass

    def _cut(self, items: Iterator[Item]) -> Iterator[Item]:
        cutter = pieces.Cutter(self._tokenizer)
        try:
            for item in items:
                yield from [item] if isinstance(item, Broken) else cutter.add(item)
        except pieces.NoCut as error:
            raise InputError(
                f"{self.label} has a document with over {pieces.MAX_PIECE_CHARS:,} characters in a row that "
                f"can only be tokenised at once, around {error.args[0]!r}. Split it, or leave it out with "
                "max_document_chars and skip_broken."
            ) from None

    def _batches(self, items: Iterator[Item]) -> Iterator[Batch]:
        """What precedes a failure still comes, so that a fault beyond `max_tokens` stops nothing."""
        size = min(BATCH_CHARS, USUAL_BYTES_PER_TOKEN * self._limit) if self._limit else BATCH_CHARS
        batch, chars, skipped = Batch([], 0), 0, 0
        try:
            for item in items:
                if isinstance(item, Broken):
                    self._skip(item)
                    skipped += 1
                else:
                    batch.pieces.append(item)
                    chars += len(item.text)
                if chars >= size or len(batch.pieces) >= _BATCH_ITEMS:
                    yield batch._replace(skipped=skipped)
                    batch, chars, skipped = Batch([], 0), 0, 0
        except PretrainError:
            yield batch._replace(skipped=skipped)
            raise
        yield batch._replace(skipped=skipped)

    def _skip(self, broken: Broken) -> None:
        if not self._source.skip_broken:
            raise InputError(f"{broken}\nTo leave such documents out, set {self.label}.skip_broken to true.")
        self._named += 1
        if self._named <= _NAMED_BROKEN:
            say(f"warning: skipped {broken}")
        if self._named == _NAMED_BROKEN + 1:
            say(f"warning: more of {self.label} is broken. The rest is counted, but not named.")
