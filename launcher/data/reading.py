"""Reading arrays of integers from files, on every core when there are many."""

import collections
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import numpy as np

from launcher.data.files import unreadable
from launcher.data.progress import Progress
from launcher.data.stream import Digest, Tokens
from launcher.data.workers import usable_cores
from launcher.errors import PassingError

CHUNK_TOKENS = 1 << 22
# Each thread holds a chunk in memory, and this many outrun any file system.
_MOST_THREADS = 32

T = TypeVar("T")
R = TypeVar("R")


def read_array(path: Path | str, dtype: str, start: int, count: int, offset_bytes: int = 0) -> Tokens:
    """`count` items from item `start` of an array that begins at `offset_bytes`."""
    try:
        array = np.fromfile(path, dtype, count, offset=offset_bytes + start * np.dtype(dtype).itemsize)
    except OSError as error:
        raise unreadable(Path(path), error) from None
    if len(array) < count:
        raise PassingError(f"{path} was cut short while it was read. Start again once nothing writes to it.")
    return array


def map_in_threads(
    function: Callable[[T], R], items: Iterable[T], threads: int | None = None
) -> Generator[R, None, None]:
    """In order, and only a little ahead of the caller. Reading and numpy both release the GIL."""
    threads = min(threads or usable_cores(), _MOST_THREADS)
    pending: collections.deque[Future[R]] = collections.deque()
    pool = ThreadPoolExecutor(threads, "check")
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def read_digest(
    path: Path | str,
    dtype: str,
    tokens: int,
    progress: Progress | None = None,
    threads: int | None = None,
    offset_bytes: int = 0,
) -> Digest:
    """The digest of so many `tokens` of a file, from `offset_bytes` on."""

    def of_chunk(start: int) -> Digest:
        return Digest.of(read_array(path, dtype, start, min(CHUNK_TOKENS, tokens - start), offset_bytes))

    digest = Digest()
    for chunk in map_in_threads(of_chunk, range(0, tokens, CHUNK_TOKENS), threads):
        digest += chunk
        if progress:
            progress.add(chunk.tokens)
    return digest
