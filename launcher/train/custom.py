"""The parts of a run that a script can pass in, and a recipe cannot name. Imports no torch."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from launcher.data.own_dataset import Dataset
from launcher.errors import InputError


@dataclass(frozen=True)
class Progress:
    """What a callback gets after each step. It is the same on every rank."""

    step: int
    tokens: int
    loss: float
    grad_norm: float
    lr: float
    eval_loss: float | None
    """If this step was evaluated."""


Callback = Callable[[Progress], bool | None]
"""Returning True, on any rank, saves the run and stops it."""
Rate = Callable[[int, int], float]
"""From the tokens done after a step, and the run's tokens in all, to that step's learning rate."""


@dataclass(frozen=True)
class Custom:
    dataset: Dataset | None = None
    validation: Dataset | None = None
    optimizer: Callable[..., Any] | None = None
    schedule: Rate | None = None
    callbacks: Sequence[Callback] = ()

    @classmethod
    def checked(
        cls,
        dataset: Dataset | None,
        validation: Dataset | None,
        optimizer: Callable[..., Any] | None,
        schedule: Rate | None,
        callbacks: Sequence[Callback],
    ) -> Self:
        if optimizer is not None and not callable(optimizer):
            raise InputError(
                f"optimizer is a {type(optimizer).__name__}, but the parameters do not exist yet. Pass a "
                "class, such as torch.optim.RMSprop, or a functools.partial of one."
            )
        for key in ("lr", "weight_decay"):
            if isinstance(optimizer, partial) and key in optimizer.keywords:
                raise InputError(
                    f"The optimizer's {key} would be ignored. Set optimizer.{key} in the recipe."
                )
        if schedule is not None and (isinstance(schedule, type) or not callable(schedule)):
            raise InputError("schedule must be a function from tokens and total tokens to a learning rate.")
        if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
            raise InputError("callbacks must be a list of functions, each of which takes a Progress.")
        return cls(dataset, validation, optimizer, schedule and _checked_rate(schedule), tuple(callbacks))

    def fingerprints(self) -> dict[str, str]:
        """So that a run is not resumed without them by mistake. Code is known by its name alone."""
        parts = {"optimizer": self.optimizer, "schedule": self.schedule}
        return {role: _name(part) for role, part in parts.items() if part}


def _checked_rate(schedule: Rate) -> Rate:
    def rate(tokens: int, total_tokens: int) -> float:
        lr = schedule(tokens, total_tokens)
        if lr is None or not 0 <= lr < math.inf:
            raise InputError(f"The schedule gives {lr} at {tokens:,} tokens. It must give 0 or more.")
        return lr

    rate.__name__ = _name(schedule)
    return rate


def _name(function: Callable[..., Any]) -> str:
    if isinstance(function, partial):
        words = [str(value) for value in function.args if _is_plain(value)]
        words += [f"{key}={value}" for key, value in sorted(function.keywords.items()) if _is_plain(value)]
        return f"{_name(function.func)}({', '.join(words)})"
    return getattr(function, "__name__", type(function).__name__)


def _is_plain(value: object) -> bool:
    """Whether it reads the same in every process."""
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    return isinstance(value, int | float | str)
