"""All that a run's folder says about the run. Any of its files may be missing, cut or still growing."""

import itertools
import json
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import yaml
from numpy.typing import NDArray

from launcher.checkpoint import store
from launcher.errors import InputError
from launcher.monitor.jsonl import METRICS, SAMPLES, SYSTEM
from launcher.monitor.lines import Line, Tail, read_lines
from launcher.monitor.timeline import EVENTS, TIMELINE, Entry, Lost, Rollback, Start, Train, read_timeline
from launcher.recipe.load import RESOLVED_FILE
from launcher.redaction import redact

Column = NDArray[np.float64]
_Kind = TypeVar("_Kind")

_SIGNS_OF_A_RUN = (METRICS, TIMELINE, EVENTS, store.CHECKPOINTS, "submissions", ".lock-*", ".supervisor")
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class Table:
    """Lines as columns of numbers, with NaN for what is missing or no number."""

    def __init__(self) -> None:
        self._parts: dict[str, list[tuple[int, Column]]] = {}
        self._columns: dict[str, Column] = {}
        self._rows = 0

    def __len__(self) -> int:
        return self._rows

    def __contains__(self, name: str) -> bool:
        return name in self._parts

    def __getitem__(self, name: str) -> Column:
        if name not in self._columns:
            self._columns[name] = column = np.full(self._rows, np.nan)
            for row, part in self._parts.get(name, []):
                column[row : row + len(part)] = part
            column[np.isinf(column)] = np.nan
        return self._columns[name]

    @property
    def names(self) -> list[str]:
        """Of the columns that hold a number."""
        return [name for name in self._parts if not np.isnan(self[name]).all()]

    def known(self, name: str) -> Column:
        return self[name][~np.isnan(self[name])]

    def total(self, name: str) -> float:
        return float(self.known(name).sum())

    def last(self, name: str) -> float | None:
        return float(self[name][-1]) if self._rows and not np.isnan(self[name][-1]) else None

    def extend(self, lines: Sequence[Line]) -> None:
        for name, part in _columns(lines).items():
            self._parts.setdefault(name, []).append((self._rows, part))
        self._rows += len(lines)
        self._columns.clear()


def _columns(lines: Sequence[Line]) -> dict[str, Column]:
    # Nearly always the lines have the same keys and only numbers, and then need no loop in Python.
    if len(set(map(len, lines))) == 1:
        with suppress(KeyError, TypeError, ValueError, OverflowError):
            values = itertools.chain.from_iterable(map(itemgetter(*lines[0]), lines))
            rows = np.fromiter(values, np.float64).reshape(len(lines), len(lines[0]))
            return dict(zip(lines[0], rows.T, strict=True))
    names = dict.fromkeys(itertools.chain.from_iterable(lines))
    return {name: _column([line.get(name) for line in lines]) for name in names}


def _column(values: Sequence[Any]) -> Column:
    try:
        return np.fromiter(values, np.float64, len(values))
    except (TypeError, ValueError, OverflowError):
        return np.array([each if _is_number(each) else None for each in values], np.float64)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) < 1e308


@dataclass(frozen=True)
class History:
    run: Path
    steps: Table
    evaluations: Table
    timeline: Sequence[Entry]
    events: Sequence[Line]
    checkpoint_step: int | None
    """Of the newest one."""

    @property
    def name(self) -> str:
        return self.run.resolve().name

    def entries(self, kind: type[_Kind]) -> list[_Kind]:
        return [entry for entry in self.timeline if isinstance(entry, kind)]

    @property
    def lost(self) -> list[Lost]:
        """A start that is killed just after noting a loss leaves the next one to note it again."""
        return list({(entry.time, entry.step): entry for entry in self.entries(Lost)}.values())

    @property
    def rollbacks(self) -> list[Rollback]:
        """Without those that a branch inherits."""
        loops = self.entries(Train)
        return loops[-1].rollbacks[len(loops[0].rollbacks) :] if loops else []

    @property
    def resumed_steps(self) -> list[int]:
        """Where each start but the first went on from."""
        steps, starts, is_new = [], 0, False
        for entry in self.timeline:
            if isinstance(entry, Start):
                starts, is_new = starts + 1, True
            elif isinstance(entry, Train):
                steps += [entry.step] * (is_new and starts > 1)
                is_new = False
        return steps

    def system(self) -> Table:
        table = Table()
        for block in Tail(self.run / SYSTEM).blocks():
            table.extend(block)
        return table

    def samples(self, most: int) -> list[tuple[int, list[dict[str, str]]]]:
        """Those of the latest steps, newest first."""
        lines = (line for line in read_lines(self.run / SAMPLES) if isinstance(line.get("samples"), list))
        return [
            (line["step"], [_texts(each) for each in line["samples"] if isinstance(each, dict)])
            for line in reversed(deque(_stepped(lines), maxlen=most))
        ]

    def recipe_text(self) -> str:
        with suppress(OSError):
            # An earlier release, or the user, may have left secrets in it.
            return redact((self.run / RESOLVED_FILE).read_text(encoding="utf-8", errors="replace"))
        return ""

    def recipe(self) -> dict[str, str]:
        """Values by dotted key. Not through the schema, which another release's run need not satisfy."""
        with suppress(yaml.YAMLError, RecursionError):
            return dict(_flattened("", yaml.load(self.recipe_text(), _LOADER) or {}))
        return {}


def _texts(sample: Line) -> dict[str, str]:
    return {name: str(text) for name, text in sample.items()}


def _redacted(event: Line) -> Line:
    return {name: redact(value) if isinstance(value, str) else value for name, value in event.items()}


def _stepped(lines: Iterable[Line]) -> Iterable[Line]:
    return (line for line in lines if type(line.get("step")) is int)


def _flattened(key: str, value: Any) -> Iterable[tuple[str, str]]:
    if isinstance(value, dict):
        for name, child in value.items():
            yield from _flattened(f"{key}.{name}" if key else str(name), child)
    elif value is not None:
        yield key, value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)


def check_is_run(run: Path) -> None:
    if not run.is_dir():
        raise InputError(f"{run} is not a folder. Give the folder of a run: its recipe's `output`.")
    if not any(any(run.glob(sign)) for sign in _SIGNS_OF_A_RUN):
        raise InputError(f"{run} holds no run: it has no {METRICS}. Give a recipe's `output` folder.")


def read_history(run: Path) -> History:
    steps, evaluations = Table(), Table()
    try:
        for block in Tail(run / METRICS).blocks():
            lines = list(_stepped(block))
            steps.extend([line for line in lines if "loss" in line])
            evaluations.extend([line for line in lines if "eval_loss" in line])
        events = [_redacted(line) for line in read_lines(run / EVENTS) if _is_number(line.get("time"))]
        saved = max(map(store.step_of, store.committed(run)), default=None)
        return History(run, steps, evaluations, read_timeline(run), events, saved)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or run}: {error.strerror}.") from None
