"""The order in which one source gives its samples.

A source is cut into lanes of neighbouring samples. An epoch is a series of rounds, each of which takes
the next sample from every lane, in a freshly shuffled order. A lane starts at a random sample and
wraps around at its end.

A plain shuffle would leave the unseen text in scraps of one sample. Here it is one stretch in each
lane, so a run can change its sequence length and finish the epoch without seeing anything twice.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from launcher.data.permutation import Indices, key_of, permute, scramble

# Each call of numpy has a fixed cost, which a few samples do not repay.
_AHEAD_SAMPLES = 4096


def sample_count(tokens: int, seq_len: int) -> int:
    """Neighbouring samples share one token: the last target of one is the first input of the next."""
    return max(tokens - 1, 0) // seq_len


@dataclass(frozen=True)
class _Sweep:
    """An epoch, or what is left of one after a change of sequence length."""

    key: int
    epoch: int
    seq_len: int
    first_seq_len: int
    """The sequence length with which the epoch began. Lanes begin and end on multiples of it."""
    lane_tokens: int
    lanes: int
    last_lane_samples: int
    """The samples of one more, shorter lane, which holds the source's remainder."""
    used_tokens: int = 0
    """How far along each lane earlier sweeps of this epoch may have read."""

    @classmethod
    def whole(cls, key: int, epoch: int, tokens: int, seq_len: int) -> _Sweep:
        samples = sample_count(tokens, seq_len)
        # About the cube root. Many lanes keep neighbours far apart in time, and long lanes lose
        # little to a change of length. A power of two lets the usual lengths divide a lane.
        lane_samples = 1 << (samples.bit_length() + 2) // 3
        return cls(key, epoch, seq_len, seq_len, lane_samples * seq_len, *divmod(samples, lane_samples))

    def rest(self, taken: int, tokens: int, seq_len: int) -> _Sweep:
        """What is left after `taken` samples, at another sequence length."""
        used_tokens = self.used_tokens
        if taken:
            rounds, _ = self._round_and_slot(np.array([taken - 1]))
            used_tokens += self._slack_tokens + (int(rounds[0]) + 1) * self.seq_len
        if not used_tokens:
            return _Sweep.whole(self.key, self.epoch, tokens, seq_len)
        # A small source gives up more of its end to validation when samples get longer.
        lanes = min(self.lanes, sample_count(tokens, self.lane_tokens))
        return replace(self, seq_len=seq_len, lanes=lanes, last_lane_samples=0, used_tokens=used_tokens)

    @property
    def size(self) -> int:
        rounds = max(self.lane_tokens - self.used_tokens - self._slack_tokens, 0) // self.seq_len
        return self.lanes * rounds + self.last_lane_samples

    @property
    def _slack_tokens(self) -> int:
        """The most that a lane passes over because samples must begin on multiples of `seq_len`."""
        gap = self.seq_len - math.gcd(self.seq_len, self.first_seq_len, self.used_tokens)
        # One gap where reading resumes, and one at each end of a lane that samples do not tile.
        return gap * (3 if self.lane_tokens % self.seq_len else 1)

    def indices(self, places: Indices) -> Indices:
        rounds, slots = self._round_and_slot(places)
        keys = scramble(key_of(self.key, self.epoch, "rounds", self.used_tokens), rounds)
        lanes = np.empty_like(slots)
        wide = rounds < self.last_lane_samples
        lanes[wide] = permute(slots[wide], self.lanes + 1, keys[wide])
        lanes[~wide] = permute(slots[~wide], self.lanes, keys[~wide])

        lane_start = lanes * self.lane_tokens
        lane_tokens = np.where(lanes < self.lanes, self.lane_tokens, self.last_lane_samples * self.seq_len)
        noise = scramble(key_of(self.key, self.epoch, "lanes"), lanes) >> np.uint64(1)
        origin = noise.astype(np.int64) % (lane_tokens // self.first_seq_len) * self.first_seq_len
        cursor = lane_start + (origin + self.used_tokens) % lane_tokens

        # The samples that lie wholly inside the lane are range(first, stop).
        first = -(-lane_start // self.seq_len)
        stop = (lane_start + lane_tokens) // self.seq_len
        resume = np.minimum(-(-cursor // self.seq_len), stop)
        indices: Indices = first + (resume - first + rounds) % (stop - first)
        return indices

    def _round_and_slot(self, places: Indices) -> tuple[Indices, Indices]:
        # The first rounds are wider by one slot, until the short last lane runs out.
        wide = places < self.last_lane_samples * (self.lanes + 1)
        return np.divmod(np.where(wide, places, places - self.last_lane_samples), self.lanes + wide)


class SourceOrder:
    """Which sample a source gives as its first, its second, and so on without end."""

    def __init__(
        self,
        seed: int,
        name: str,
        tokens_at: Callable[[int], int],
        lengths: Sequence[tuple[int, int]],
    ) -> None:
        """`tokens_at` gives the source's training tokens at a sequence length.

        `lengths` lists each sequence length that the run has had, oldest first, as a pair: the samples
        that the source had given when it came into force, and the length.
        """
        self._known = 0, np.empty(0, np.int64)
        (self._start, seq_len), *later = lengths
        self._sweep = self._whole = _Sweep.whole(key_of(seed, name), 0, tokens_at(seq_len), seq_len)
        for given, seq_len in later:
            sweep, taken = self._locate(given)
            self._start, self._sweep = given, sweep.rest(taken, tokens_at(seq_len), seq_len)
            self._whole = _Sweep.whole(sweep.key, 0, tokens_at(seq_len), seq_len)

    def indices(self, given: int, count: int) -> Indices:
        """The next `count` samples of a source that has given `given`."""
        indices = np.empty(count, np.int64)
        done = 0
        while done < count:
            some = self._from(given + done, count - done)[: count - done]
            indices[done : done + len(some)] = some
            done += len(some)
        return indices

    def _from(self, given: int, wanted: int) -> Indices:
        """One or more samples from `given` on."""
        start, known = self._known
        if not start <= given < start + len(known):
            sweep, taken = self._locate(given)
            if not (size := min(max(wanted, _AHEAD_SAMPLES), sweep.size - taken)):
                raise ValueError("A source without samples has no order.")
            self._known = start, known = given, sweep.indices(np.arange(taken, taken + size))
        return known[given - start :]

    def _locate(self, given: int) -> tuple[_Sweep, int]:
        taken = given - self._start
        if taken < self._sweep.size or not self._whole.size:
            return self._sweep, taken
        epochs, taken = divmod(taken - self._sweep.size, self._whole.size)
        return replace(self._whole, epoch=self._sweep.epoch + 1 + epochs), taken
