"""A part's tokens in the cache: a file that grows, and a record of how much of it is safely written."""

import os
import time
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from launcher.data.cache import backdate, read_json, write_json
from launcher.data.reading import read_digest
from launcher.data.stream import Digest, Shard
from launcher.data.workers import Encoded

SAVE_INTERVAL_S = 5.0


@dataclass(frozen=True)
class Written:
    tokens: int = 0
    digest: int = 0
    items: int = 0
    """The pieces and broken records that have been dealt with."""
    skipped: int = 0
    complete: bool = False


def holds(path: Path | str, size_bytes: int) -> bool:
    """Clusters purge scratch space file by file."""
    try:
        return os.stat(path).st_size >= size_bytes  # noqa: PTH116 (a source has thousands)
    except FileNotFoundError:
        return not size_bytes


class PartFile:
    """It is never cut back. Whoever writes it writes the same bytes to the same places, so neither a kill
    nor a second writer on a host that locks do not reach can spoil it.
    """

    def __init__(self, folder: Path, number: int, dtype: str) -> None:
        self.path = folder / f"part-{number:05d}.bin"
        self._dtype = np.dtype(dtype)
        self._written = Written()

    @property
    def lock(self) -> Path:
        return self.path.with_suffix(".lock")

    def written(self) -> Written:
        if not self._written.complete:
            written = Written(**read_json(self.path.with_suffix(".json")) or {})
            self._written = written if holds(self.path, written.tokens * self._dtype.itemsize) else Written()
        return self._written

    def extend(
        self,
        written: Written,
        batches: Iterable[Encoded],
        enough: Callable[[int], bool],
        check: Callable[[], None],
    ) -> Written:
        """Add what follows `written`, until it ends or the tokens are `enough`. The caller holds the lock.

        Nothing is written unless `check` passes after it was read.
        """
        write_json(self.path.with_suffix(".json"), asdict(written))
        with os.fdopen(os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:

            def save() -> float:
                file.flush()
                os.fsync(file.fileno())
                write_json(self.path.with_suffix(".json"), asdict(written))
                return time.monotonic()

            file.seek(written.tokens * self._dtype.itemsize)
            saved = time.monotonic()
            try:
                for batch in batches:
                    check()
                    file.write(batch.tokens.tobytes())
                    digest = Digest(written.tokens, written.digest) + batch.digest
                    items, skipped = written.items + batch.items, written.skipped + batch.skipped
                    written = Written(digest.tokens, digest.value, items, skipped)
                    if enough(written.tokens):
                        break
                    if time.monotonic() - saved >= SAVE_INTERVAL_S:
                        saved = save()
                else:
                    written = replace(written, complete=True)
            except OSError:
                # After a failed write or sync, a second sync can succeed although data was lost.
                raise
            except BaseException:
                save()
                raise
            save()
        backdate(self.path)
        return written

    def shard(self, tokens: int | None = None) -> Shard:
        """All that is written, or its first `tokens`."""
        written = self.written()
        if tokens is None or tokens == written.tokens:
            return Shard(self.path, self._dtype.str, Digest(written.tokens, written.digest))
        return Shard(self.path, self._dtype.str, read_digest(self.path, self._dtype.str, tokens))
