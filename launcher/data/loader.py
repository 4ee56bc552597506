"""Read batches. Each step has one global list of samples, of which a rank reads its share."""

import itertools
import queue
import threading
from collections import Counter, defaultdict
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from fractions import Fraction
from functools import partial

import numpy as np
from numpy.typing import NDArray

from launcher.core import heartbeat
from launcher.core.errors import SettingError
from launcher.core.position import Position
from launcher.data.corpus import Corpus
from launcher.data.order import JoinedOrder, Mixture, SourceOrder
from launcher.data.read_ahead import read_ahead
from launcher.data.stream import inputs_and_targets
from launcher.recipe.layout import BatchSchedule
from launcher.recipe.sections import Data

_SEQ_LEN = "data.seq_len"
_PREFETCHED_BATCHES = 2


class RunOrder:
    """The global order of samples. It is valid for every position with the same `changes` as `position`."""

    def __init__(
        self,
        corpus: Corpus,
        data: Data,
        *,
        seed: int,
        batch_schedule: BatchSchedule,
        position: Position,
        run_tokens: int,
        start_tokens: int = 0,
    ) -> None:
        """Stages count from `start_tokens`, and a share is of the way from there to `run_tokens`."""
        self.corpus, self.batch_schedule, self.start_tokens = corpus, batch_schedule, start_tokens
        weights = {name: each.weight for name, each in data.sources.items() if each.weight is not None}
        # Without weights, shares follow sizes, which change wherever files join.
        self._joins = sorted({group.joined.drawn for groups in corpus.groups.values() for group in groups})
        self._own = [Mixture(weights or corpus.samples_at(drawn)) for drawn in self._joins]
        self.stage_tokens = stage_starts(data, run_tokens, start_tokens)
        self._stages = [Mixture(stage.weights) for stage in data.stages]

        changes = [change for change in position.changes if _SEQ_LEN in change.before]
        lengths = [*(int(str(change.before[_SEQ_LEN])) for change in changes), data.seq_len]
        self._orders: dict[str, SourceOrder | JoinedOrder] = {}
        for name, groups in corpus.groups.items():
            starts = [0, *(change.samples.get(name, 0) for change in changes)]
            history = list(zip(starts, lengths, strict=True))
            joins = [(group.joined.samples.get(name, 0), group.split.training_tokens) for group in groups]
            if len(groups) > 1:
                self._orders[name] = JoinedOrder(seed, name, joins, history)
            else:
                self._orders[name] = SourceOrder(seed, name, groups[0].split.training_tokens, history)

    def samples(self, position: Position, rows: range | None = None) -> list[tuple[str, int]]:
        """Return the source and sample index of `rows`, by default all, of the step after `position`."""
        rows = range(self.batch_schedule.batch(position.tokens)) if rows is None else rows
        # The mixture only picks the source. The sample follows from that source's own count in the
        # position, so new weights never repeat or skip a sample, and never try to catch up.
        consumed = self._consumed(position, rows.start)
        sources = [mixture.source(draw) for mixture, draws in self._draws(position, rows) for draw in draws]
        indices = {
            name: iter(self._orders[name].indices(consumed[name], count).tolist())
            for name, count in Counter(sources).items()
        }
        return [(name, next(indices[name])) for name in sources]

    def after(self, position: Position, steps: int = 1) -> Position:
        """Return the position `steps` steps later, without iterating over them."""
        tokens = self.batch_schedule.tokens_after(position.tokens, steps)
        consumed = self._consumed(position, (tokens - position.tokens) // self.batch_schedule.seq_len)
        moved = {"step": position.step + steps, "tokens": tokens, "samples": dict(sorted(consumed.items()))}
        return position.model_copy(update=moved)

    def shares(self, position: Position, rows: int) -> dict[str, float]:
        """Return each source's planned share of the `rows` samples after `position`, across stages."""
        shares: defaultdict[str, Fraction] = defaultdict(Fraction)
        for mixture, draws in self._draws(position, range(rows)):
            for name, share in mixture.shares.items():
                shares[name] += share * Fraction(len(draws), rows)
        return {name: float(share) for name, share in shares.items()}

    def _consumed(self, position: Position, rows: int) -> Counter[str]:
        """Count the samples consumed from each source, after `rows` more rows."""
        consumed = Counter(position.samples)
        for mixture, draws in self._draws(position, range(rows)):
            consumed += Counter(mixture.counts(draws.start, draws.stop))
        return consumed

    def _draws(self, position: Position, rows: range) -> Iterator[tuple[Mixture, range]]:
        """Convert rows after `position` into draws since the run's start: one range for each mixture."""
        drawn = position.drawn
        # A stage begins at a sample, not at a step, so the order does not depend on the batch's size.
        first_rows = (
            -((position.tokens - start) // self.batch_schedule.seq_len) for start in self.stage_tokens
        )
        staged = [*(min(max(row, rows.start), rows.stop) for row in first_rows), rows.stop]
        edges = [*(min(max(join - drawn, rows.start), staged[0]) for join in self._joins), *staged]
        for mixture, (start, stop) in zip(self._own + self._stages, itertools.pairwise(edges), strict=True):
            if start < stop:
                yield mixture, range(drawn + start, drawn + stop)


def stage_starts(data: Data, run_tokens: int, start_tokens: int = 0) -> list[int]:
    length = run_tokens - start_tokens
    starts = [
        stage.after if isinstance(stage.after, int) else int(Fraction(str(stage.after)) * length)
        for stage in data.stages
    ]
    for number, (earlier, later) in enumerate(itertools.pairwise(starts), start=2):
        if later < earlier:
            raise SettingError(
                "data.stages",
                f"Stage {number} of data.stages would begin after {later:,} tokens, and the one before it "
                f"after {earlier:,}. List the stages in the order in which they begin.",
            )
    return [start_tokens + start for start in starts]


@dataclass(frozen=True)
class Batch:
    inputs: NDArray[np.int64]
    """[this rank's rows, seq_len]"""
    targets: NDArray[np.int64]
    """The next token of each input, or NO_LOSS where that belongs to a prompt."""
    position: Position
    """The run's position after this step."""
    sources: list[str]
    """The source of each row."""


def batches(
    order: RunOrder, start: Position, rank: int, ranks: int, poll_s: float | None = None
) -> Generator[Batch | None, None, None]:
    """Yield this rank's batches from `start` on, for ever. Closing the generator ends its thread.

    With `poll_s`, yield None each time that so long passes without the next batch.
    """
    # A thread, because a scheduler's TERM would kill worker processes before the run has saved.
    ready: queue.SimpleQueue[Batch | BaseException] = queue.SimpleQueue()
    room = threading.Semaphore(_PREFETCHED_BATCHES)
    closed = threading.Event()

    def produce() -> None:
        try:
            with closing(_read_batches(order, start, rank, ranks, closed)) as coming:
                while room.acquire() and not closed.is_set():
                    ready.put(next(coming))
        except BaseException as error:
            ready.put(error)

    thread = threading.Thread(target=produce, name="data-prefetch", daemon=True)
    thread.start()
    try:
        while True:
            if batch := _next_from(ready, poll_s):
                room.release()
            yield batch
    finally:
        closed.set()
        room.release()
        # A read that hangs on a dead file server must not keep the process from ending.
        thread.join(timeout=10)


def _next_from(ready: "queue.SimpleQueue[Batch | BaseException]", poll_s: float | None) -> Batch | None:
    try:
        item = ready.get(timeout=poll_s)
    except queue.Empty:
        return None
    if isinstance(item, BaseException):
        raise item
    return item


def read_batch(order: RunOrder, position: Position, rank: int, ranks: int) -> Batch:
    """Read this rank's part of the step after `position`."""
    chosen, after = next(_steps(order, position, rank, ranks))
    return _batch(order, chosen, after, itertools.starmap(order.corpus.sample, chosen))


def _read_batches(
    order: RunOrder, start: Position, rank: int, ranks: int, closed: threading.Event
) -> Generator[Batch, None, None]:
    steps, ahead = itertools.tee(_steps(order, start, rank, ranks))
    reads = (partial(order.corpus.sample, *sample) for chosen, _ in ahead for sample in chosen)
    rows = read_ahead(reads, closed) if order.corpus.is_in_bucket else (read() for read in reads)
    with closing(rows):
        for chosen, after in steps:
            yield _batch(order, chosen, after, itertools.islice(rows, len(chosen)))


def _steps(
    order: RunOrder, position: Position, rank: int, ranks: int
) -> Iterator[tuple[list[tuple[str, int]], Position]]:
    """Yield this rank's samples of each step from `position` on, and the position after that step."""
    while True:
        rows, left_over = divmod(order.batch_schedule.batch(position.tokens), ranks)
        if left_over:
            raise ValueError(
                f"{ranks} ranks cannot split step {position.step + 1}: check_layout comes first."
            )
        chosen = order.samples(position, range(rank * rows, (rank + 1) * rows))
        position = order.after(position)
        yield chosen, position


def _batch(
    order: RunOrder, chosen: list[tuple[str, int]], after: Position, rows: Iterable[NDArray[np.int64]]
) -> Batch:
    stored = np.empty((len(chosen), order.corpus.seq_len + 1), np.int64)
    for place, row in zip(stored, rows, strict=True):
        place[:] = row
        heartbeat.advance()
    return Batch(*inputs_and_targets(stored), after, [source for source, _ in chosen])


def epoch(corpus: Corpus, position: Position) -> float:
    """Return the tokens trained on so far, in epochs."""
    tokens = position.tokens + corpus.missed_samples * corpus.seq_len
    return tokens / (corpus.epoch_samples * corpus.seq_len)
