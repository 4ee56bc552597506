"""The parts of a run that a script can pass in, and a recipe cannot name. Imports no torch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from launcher.data.own_dataset import Dataset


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

    def fingerprints(self) -> dict[str, str]:
        """So that a run is not resumed without them by mistake. Code is known by its name alone."""
        parts = {"optimizer": self.optimizer, "schedule": self.schedule}
        return {role: _name(part) for role, part in parts.items() if part}


def _name(function: Callable[..., Any]) -> str:
    if isinstance(function, partial):
        plain = {k: v for k, v in function.keywords.items() if isinstance(v, int | float | str | tuple)}
        return f"{_name(function.func)}({', '.join(f'{key}={plain[key]}' for key in sorted(plain))})"
    return getattr(function, "__name__", type(function).__name__)
