"""Write one part of a source into the cache: its tokens, where its documents begin, and its progress."""

import os
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import BinaryIO

import numpy as np

from launcher.data.cache import backdate, read_json, write_json
from launcher.data.readers.bucket_paths import BucketPath, Location
from launcher.data.stream import DOCUMENT, Digest, Shard
from launcher.data.workers import Encoded, read_digest

SAVE_INTERVAL_S = 5.0
DOCUMENTS_SUFFIX = ".documents"

SpanStart = tuple[str, int, int, int]
"""A span's label and first byte, and the count and digest of the part's tokens before it."""


@dataclass(frozen=True)
class Written:
    """The progress of one part's file, as its JSON record stores it."""

    tokens: int = 0
    digest: int = 0
    items: int = 0
    """The number of pieces and broken records processed so far."""
    skipped: int = 0
    complete: bool = False
    documents: int = 0
    spans: list[SpanStart] = field(default_factory=list)
    """The spans that have begun."""

    def after(self, batch: Encoded, labels: Sequence[tuple[str, int]]) -> "Written":
        digest, spans, done = Digest(self.tokens, self.digest), list(self.spans), 0
        later = batch.documents[batch.documents["span"] >= len(spans)]
        for start, span, _ in later[np.unique(later["span"], return_index=True)[1]].tolist():
            digest, done = digest + Digest.of(batch.tokens[done:start]), start
            spans += [(*label, digest.tokens, digest.value) for label in labels[len(spans) : span + 1]]
        digest = Digest(self.tokens, self.digest) + batch.digest
        items, skipped = self.items + batch.items, self.skipped + batch.skipped
        return Written(
            digest.tokens, digest.value, items, skipped, False, self.documents + len(batch.documents), spans
        )

    def completed(self, labels: Sequence[tuple[str, int]]) -> "Written":
        empty = [(*label, self.tokens, self.digest) for label in labels[len(self.spans) :]]
        return replace(self, complete=True, spans=self.spans + empty)


def holds(path: Location | str, size_bytes: int) -> bool:
    """Whether a file has at least `size_bytes`. Clusters purge scratch space file by file."""
    if isinstance(path, BucketPath):
        return (found.size if (found := path.find()) else 0) >= size_bytes
    try:
        return os.stat(path).st_size >= size_bytes  # noqa: PTH116 (a source has thousands)
    except FileNotFoundError:
        return not size_bytes


class PartFile:
    """The token file of one part of a source.

    It is never truncated, and every writer puts the same bytes at the same offsets. So neither a kill nor
    a second writer on a host that the locks do not reach can corrupt it.
    """

    def __init__(self, folder: Location, number: int, dtype: str) -> None:
        self.path = folder / f"part-{number:05d}.bin"
        self._dtype = np.dtype(dtype)
        self._written = Written()

    @property
    def lock(self) -> Location:
        return self.path.with_suffix(".lock")

    @property
    def local(self) -> Path:
        assert isinstance(self.path, Path)
        return self.path

    def written(self) -> Written:
        if not self._written.complete:
            written = Written(**read_json(self.path.with_suffix(".json")) or {})
            is_whole = self._is_whole(written, self.path.with_suffix(DOCUMENTS_SUFFIX))
            self._written = written if is_whole else Written()
        return self._written

    def latest(self) -> Written:
        """Like `written`, but never from an earlier look, even if looking takes a request."""
        return self.written()

    def resume(self) -> Written:
        """Return the progress that `extend` goes on from. The caller holds the lock."""
        return self.written()

    def _is_whole(self, written: Written, documents: Location) -> bool:
        return holds(self.path, written.tokens * self._dtype.itemsize) and holds(
            documents, written.documents * DOCUMENT.itemsize
        )

    def extend(
        self,
        written: Written,
        batches: Iterable[Encoded],
        labels: Sequence[tuple[str, int]],
        enough: Callable[[int], bool],
        check: Callable[[], None],
    ) -> Written:
        """Append `batches` after `written`, until they end or the tokens are `enough`.

        The caller holds the lock. `check` runs between reading a batch and writing it, and may raise.
        """
        write_json(self.path.with_suffix(".json"), vars(written))
        with (
            _open_at(self.local, written.tokens * self._dtype.itemsize) as file,
            _open_at(
                self.local.with_suffix(DOCUMENTS_SUFFIX), written.documents * DOCUMENT.itemsize
            ) as listing,
        ):

            def save() -> float:
                for each in (file, listing):
                    each.flush()
                    os.fsync(each.fileno())
                write_json(self.path.with_suffix(".json"), vars(written))
                return time.monotonic()

            saved = time.monotonic()
            try:
                for batch in batches:
                    check()
                    file.write(batch.tokens.tobytes())
                    documents = batch.documents.copy()
                    documents["start"] += written.tokens
                    listing.write(documents.tobytes())
                    written = written.after(batch, labels)
                    if enough(written.tokens):
                        break
                    if time.monotonic() - saved >= SAVE_INTERVAL_S:
                        saved = save()
                else:
                    written = written.completed(labels)
            except OSError:
                # After a failed write or sync, a second sync can succeed although data was lost.
                raise
            except BaseException:
                save()
                raise
            save()
        backdate(self.local)
        return written

    def shard(self, tokens: int | None = None) -> Shard:
        """Return a shard of all tokens written, or of the first `tokens`."""
        written = self.written()
        if tokens is None or tokens == written.tokens:
            return Shard(self.path, self._dtype.str, Digest(written.tokens, written.digest))
        return Shard(self.path, self._dtype.str, read_digest(self.path, self._dtype.str, tokens))


def _open_at(path: Path, offset_bytes: int) -> BinaryIO:
    file = os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb")
    file.seek(offset_bytes)
    return file
