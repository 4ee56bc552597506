"""Tokenise text and read arrays of ids on every core.

The tokenizer has threads of its own, but turning its results into arrays holds the GIL, which would cap
the rate on a large node. So each core gets a process. We avoid multiprocessing: forking a rank is unsafe,
spawning runs the main script again, and the workers of a killed pool stay alive.
"""

import collections
import contextlib
import math
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from launcher.core.errors import PretrainError, TransientError
from launcher.data.prepare_limits import Progress
from launcher.data.readers.bucket_paths import BucketPath, Location
from launcher.data.readers.files import unreadable
from launcher.data.readers.objects import read_exactly, read_kept
from launcher.data.stream import Digest, Documents, Tokens
from launcher.data.tokenizer import Piece, Tokenizer, encode_pieces

# A source with less text than this is tokenised faster than worker processes would start.
WORTH_PROCESSES_CHARS = 1 << 21
# About as many workers as one reading process can keep busy.
_MAX_WORKERS = 64
_START = "import sys; sys.path[:] = sys.argv[1:]; from launcher.data.workers import serve; serve()"
CHUNK_TOKENS = 1 << 22
# Each thread holds a chunk in memory, and this many outrun any file system.
_MAX_THREADS = 32

T = TypeVar("T")
R = TypeVar("R")


class Batch(NamedTuple):
    pieces: list[Piece]
    skipped: int


class Encoded(NamedTuple):
    tokens: Tokens
    digest: Digest
    items: int
    """The number of pieces and skipped records in the batch."""
    skipped: int
    documents: Documents


def encode(tokenizer: Tokenizer, dtype: str, batch: Batch) -> Encoded:
    ids, documents = encode_pieces(tokenizer, batch.pieces)
    tokens = ids.astype(dtype)
    return Encoded(tokens, Digest.of(tokens), len(batch.pieces) + batch.skipped, batch.skipped, documents)


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # A container often sees all of its host's cores, and is limited by a quota instead.
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


class Workers:
    def __init__(self, tokenizer: Tokenizer, dtype: str, count: int | None) -> None:
        self._tokenizer, self._dtype = tokenizer, dtype
        self._count = count or min(usable_cores(), _MAX_WORKERS)
        self._threads = ThreadPoolExecutor(self._count, "tokenise")
        self._own = threading.local()
        self._processes: list[subprocess.Popen[bytes]] = []
        self._chars = 0

    def map(self, batches: Iterator[Batch]) -> Generator[Encoded, None, None]:
        """Encode the batches in order. If reading fails, yield the earlier batches before raising."""
        pending: collections.deque[Future[Encoded]] = collections.deque()
        failure = None
        try:
            while True:
                try:
                    batch = next(batches)
                except StopIteration:
                    break
                except PretrainError as error:
                    failure = error
                    break
                self._chars += sum(len(piece.text) for piece in batch.pieces)
                if self._tokenizer.is_bytes or self._chars <= WORTH_PROCESSES_CHARS:
                    yield encode(self._tokenizer, self._dtype, batch)
                    continue
                pending.append(self._threads.submit(self._ask, batch))
                if len(pending) > 3 * self._count:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            for future in pending:
                future.cancel()
        if failure:
            raise failure

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        for process in self._processes:
            process.kill()
            with contextlib.suppress(OSError), process:
                pass

    def _ask(self, batch: Batch) -> Encoded:
        messages: list[object] = [batch]
        if not hasattr(self._own, "process"):
            self._own.process = subprocess.Popen(
                [sys.executable, "-c", _START, *sys.path],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | {"TOKENIZERS_PARALLELISM": "false", "OMP_NUM_THREADS": "1"},
            )
            self._processes.append(self._own.process)
            messages.insert(0, (self._tokenizer, self._dtype))
        process = self._own.process
        try:
            for message in messages:
                pickle.dump(message, process.stdin)
            process.stdin.flush()
            encoded: Encoded = pickle.load(process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            raise PretrainError(
                f"A tokenising process ended with status {process.wait()}. If memory ran out, use "
                "`pretrain prepare` with fewer --workers. It resumes where this stopped."
            ) from None
        return encoded


def serve() -> None:
    """Run a worker process. It ends when its input closes, which also happens when its parent is killed."""
    # Terminals and schedulers signal the whole job. The parent decides how to react.
    for each in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(each, signal.SIG_IGN)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    requests, replies = sys.stdin.buffer, sys.stdout.buffer
    with contextlib.suppress(EOFError, pickle.UnpicklingError):
        tokenizer, dtype = pickle.load(requests)
        tokenizer.remember_more_words()
        while True:
            pickle.dump(encode(tokenizer, dtype, pickle.load(requests)), replies)
            replies.flush()


def read_array(
    path: Location | str,
    dtype: DTypeLike,
    start: int,
    count: int,
    offset_bytes: int = 0,
    *,
    is_searched: bool = False,
) -> Tokens:
    """Read `count` items from item `start` of an array that begins at `offset_bytes`.

    A search reads nearby items next, so with `is_searched` an object is fetched in blocks, which are kept.
    """
    width = np.dtype(dtype).itemsize
    offset_bytes += start * width
    try:
        if isinstance(path, BucketPath):
            read = read_kept if is_searched else read_exactly
            content = read(path.version(), offset_bytes, offset_bytes + count * width)
            array = np.frombuffer(content, dtype, len(content) // width)
        else:
            array = np.fromfile(path, dtype, count, offset=offset_bytes)
    except OSError as error:
        raise unreadable(path, error) from None
    if len(array) < count:
        raise TransientError(
            f"{path} was cut short while it was read. Start again once nothing writes to it."
        )
    return array


def map_in_threads(
    function: Callable[[T], R], items: Iterable[T], threads: int | None = None
) -> Generator[R, None, None]:
    """Map in order, at most a few items ahead of the caller. Reading and numpy both release the GIL."""
    threads = min(threads or usable_cores(), _MAX_THREADS)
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
    path: Location | str,
    dtype: str,
    tokens: int,
    progress: Progress | None = None,
    threads: int | None = None,
    offset_bytes: int = 0,
) -> Digest:
    """Compute the digest of `tokens` ids in a file, from `offset_bytes` on."""

    def of_chunk(start: int) -> Digest:
        return Digest.of(read_array(path, dtype, start, min(CHUNK_TOKENS, tokens - start), offset_bytes))

    digest = Digest()
    for chunk in map_in_threads(of_chunk, range(0, tokens, CHUNK_TOKENS), threads):
        digest += chunk
        if progress:
            progress.add(chunk.tokens)
    return digest
