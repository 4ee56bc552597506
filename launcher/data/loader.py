"""Batches: each step has one global list of samples, and a rank reads its own part of it."""

import queue
import threading
from collections.abc import Callable, Generator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from launcher import heartbeat
from launcher.data.corpus import Corpus
from launcher.data.rows import inputs_and_targets
from launcher.data.run_order import RunOrder
from launcher.position import Position

_PREFETCHED_BATCHES = 2


@dataclass(frozen=True)
class Batch:
    inputs: NDArray[np.int64]
    """[this rank's rows, seq_len]"""
    targets: NDArray[np.int64]
    """The next token of each input, or NO_LOSS where that belongs to a prompt."""
    position: Position
    """Where the run stands after this step."""


def batches(order: RunOrder, position: Position, rank: int, ranks: int) -> Generator[Batch, None, None]:
    """This rank's batches from `position` on, without end. Closing the generator ends its thread."""
    return _prefetched(lambda position: read_batch(order, position, rank, ranks), position)


def read_batch(order: RunOrder, position: Position, rank: int, ranks: int) -> Batch:
    """This rank's part of the step after `position`."""
    rows, left_over = divmod(order.pace.batch(position.tokens), ranks)
    if left_over:
        raise ValueError(f"{ranks} ranks cannot split step {position.step + 1}: check_layout comes first.")
    stored = np.empty((rows, order.corpus.seq_len + 1), np.int64)
    for row, (source, index) in enumerate(order.samples(position, range(rank * rows, (rank + 1) * rows))):
        stored[row] = order.corpus.sample(source, index)
        heartbeat.advance()
    return Batch(*inputs_and_targets(stored), order.after(position))


def epoch(corpus: Corpus, position: Position) -> float:
    """How many epochs' worth of tokens the run has trained on."""
    return position.tokens / (corpus.epoch_samples * corpus.seq_len)


def _prefetched(following: Callable[[Position], Batch], start: Position) -> Generator[Batch, None, None]:
    # A thread, because a scheduler's TERM would kill worker processes before the run has saved.
    ready: queue.SimpleQueue[Batch | BaseException] = queue.SimpleQueue()
    room = threading.Semaphore(_PREFETCHED_BATCHES)
    closed = threading.Event()

    def produce() -> None:
        position = start
        try:
            while room.acquire() and not closed.is_set():
                batch = following(position)
                position = batch.position
                ready.put(batch)
        except BaseException as error:
            ready.put(error)

    thread = threading.Thread(target=produce, name="data-prefetch", daemon=True)
    thread.start()
    try:
        while True:
            item = ready.get()
            if isinstance(item, BaseException):
                raise item
            room.release()
            yield item
    finally:
        closed.set()
        room.release()
        # A read that hangs on a dead file server must not keep the process from ending.
        thread.join(timeout=10)
