"""How many sequences each step takes. A ramp makes that a function of the tokens done before the step."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from launcher.recipe.schema import Train


@dataclass(frozen=True)
class Pace:
    seq_len: int
    full_batch: int
    early_batches: range = range(0)
    """The ramp's sizes. They take equal parts of `ramp_tokens`, in turn."""
    ramp_tokens: int = 0

    @classmethod
    def of(cls, train: Train, seq_len: int) -> Pace:
        ramp_tokens = train.batch_ramp.tokens if train.batch_ramp else 0
        return cls(seq_len, train.global_batch, early_batches(train), ramp_tokens)

    def batch(self, tokens: int) -> int:
        """The sequences of the step that begins at `tokens`."""
        if tokens >= self.ramp_tokens:
            return self.full_batch
        return self.early_batches[tokens * len(self.early_batches) // self.ramp_tokens]

    def tokens_after(self, tokens: int, steps: int) -> int:
        while steps > 0 and tokens < self.ramp_tokens:
            taken = min(steps, self._steps_to(self._next_rise(tokens), tokens))
            tokens, steps = tokens + taken * self.batch(tokens) * self.seq_len, steps - taken
        return tokens + steps * self.full_batch * self.seq_len

    def steps_to_reach(self, target: int, tokens: int) -> int:
        """The fewest steps from `tokens` that end at or after `target`; negative if that was steps ago."""
        steps = 0
        while tokens < min(target, self.ramp_tokens):
            taken = self._steps_to(min(target, self._next_rise(tokens)), tokens)
            tokens, steps = self.tokens_after(tokens, taken), steps + taken
        return steps + self._steps_to(target, tokens)

    def _steps_to(self, target: int, tokens: int) -> int:
        return -((tokens - target) // (self.batch(tokens) * self.seq_len))

    def _next_rise(self, tokens: int) -> int:
        sizes = len(self.early_batches)
        return -(-(tokens * sizes // self.ramp_tokens + 1) * self.ramp_tokens // sizes)


def early_batches(train: Train) -> range:
    """The global batches that come before the full one."""
    ramp = train.batch_ramp
    return range(ramp.start, train.global_batch, ramp.increment or ramp.start) if ramp else range(0)


def batch_unit(train: Train) -> int:
    """The largest number that divides every global batch of the run. A layout must split this."""
    return math.gcd(train.global_batch, *early_batches(train)[:2])
