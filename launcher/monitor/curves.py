"""Choose and thin the curves of a report, and compare several runs."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

import numpy as np

from launcher.monitor import history as comparable
from launcher.monitor.history import Column, History, Table, validation_ids
from launcher.monitor.summary import Summary
from launcher.monitor.timeline import TrainEntry

Role = Literal["training", "validation", "reading", "plan", "lost"]

MOST_POINTS = 500
_MOST_OTHER_CHARTS = 24
_OF_STEPS = {"lr": "Learning rate", "grad_norm": "Gradient norm", "tokens_per_s": "Tokens per second"}
_OF_NODES = {
    "gpu_utilization_percent": "GPU utilisation, mean (%)",
    "gpu_temperature_c": "Hottest GPU (°C)",
    "gpu_power_w": "Power per GPU (W)",
}
# These have a chart above, are an axis, or would repeat another chart's shape.
_SHOWN = {
    *("step", "time", "tokens", "epoch", "loss", "perplexity", "step_s", "data_wait_s", "mfu", "skipped"),
    *("rss_bytes", "peak_tensor_bytes", "eval_s", "eval_loss", "eval_perplexity", *_OF_STEPS),
    *("peak_reserved_bytes", "allocator_retries"),
}
_VALIDATION_FACTS = ("Validation loss", "Best validation loss")


@dataclass(frozen=True)
class Curve:
    label: str
    role: Role
    x: Column
    y: Column
    low: Column
    high: Column
    """Where one point stands for many, `y` is their mean. The extremes keep a spike in sight."""
    validation_id: str | None = None
    """For a curve of evaluations, the tokens that they scored."""


@dataclass(frozen=True)
class Chart:
    name: str
    title: str
    curves: Sequence[Curve]
    axis: str = "step"
    marks: dict[str, Column] = field(default_factory=dict)
    """Places on the axis, by what happened there."""

    @property
    def depends_on_data(self) -> bool:
        """Whether it shows a loss or another score, which cannot be compared across different tokens."""
        return self.name not in (*_OF_STEPS, *_OF_NODES, "memory", "loss_scale")


def thinned(label: str, role: Role, x: Column, y: Column) -> list[Curve]:
    """No curve if there is no point."""
    known = ~np.isnan(x) & ~np.isnan(y)
    x, y = x[known], y[known]
    if not len(x):
        return []
    starts = np.unique(np.linspace(0, len(x), MOST_POINTS, endpoint=False).astype(int))
    counts = np.diff(starts, append=len(x))
    x, mean = (np.add.reduceat(values, starts) / counts for values in (x, y))
    return [Curve(label, role, x, mean, np.minimum.reduceat(y, starts), np.maximum.reduceat(y, starts))]


def charts_of(history: History, summary: Summary, axis: Literal["step", "tokens"] = "step") -> list[Chart]:
    if not len(history.steps):
        return []
    view = _View(history, axis)
    marks = {
        "restart": view.place(np.unique(np.array(history.resumed_steps, float))),
        "rollback": view.place(np.unique(np.array([each.step for each in history.rollbacks], float))),
    }
    charts = [
        Chart(name, title, curves, axis, marks) for name, title, curves in view.contents(summary) if curves
    ]
    if by_epoch := view.by_epoch():
        charts.insert(1, Chart("loss_by_epoch", "Loss by epoch", by_epoch, "epoch"))
    return charts


@dataclass(frozen=True)
class _View:
    history: History
    axis: str

    def place(self, steps: Column, axis: str | None = None) -> Column:
        table, axis = self.history.steps, axis or self.axis
        return steps if axis == "step" else np.interp(steps, table["step"], table[axis])

    def curve(self, table: Table, name: str, label: str, role: Role, unit: float = 1) -> list[Curve]:
        if name not in table:
            return []
        x = table[self.axis] if table is self.history.steps else self.place(table["step"])
        if table is self.history.evaluations:
            return self._evaluated(label, role, x, table[name])
        return thinned(label, role, x, table[name] / unit)

    @cached_property
    def _validation_ids(self) -> list[str]:
        return validation_ids(self.history)

    def _evaluated(self, label: str, role: Role, x: Column, y: Column) -> list[Curve]:
        """One curve for each set of validation tokens that the run has had, so that no line joins two."""
        ids, curves = self._validation_ids, []
        for each in dict.fromkeys(ids):
            rows = np.array(ids) == each
            own_label = label if each == ids[-1] else f"{label}, other tokens"
            curves += [replace(one, validation_id=each) for one in thinned(own_label, role, x[rows], y[rows])]
        return curves

    def pair(self, name: str) -> list[Curve]:
        """A metric of the training steps, and its namesake of the evaluations."""
        training = self.curve(self.history.steps, name, "training", "training")
        return training + self.curve(self.history.evaluations, f"eval_{name}", "validation", "validation")

    def contents(self, summary: Summary) -> Iterator[tuple[str, str, list[Curve]]]:
        steps, evaluations, system = self.history.steps, self.history.evaluations, self.history.system()
        yield "loss", "Loss", self.pair("loss") + self._lost()
        for name, title in _OF_STEPS.items():
            yield name, title, self.pair(name)
        yield self._memory(summary, system)

        names = [name for name in (*steps.names, *evaluations.names) if name not in _SHOWN]
        others = dict.fromkeys(name.removeprefix("eval_") for name in names if "/" not in name)
        for name in list(others)[:_MOST_OTHER_CHARTS]:
            yield name, name.replace("_", " ").capitalize(), self.pair(name)
        groups: dict[str, list[Curve]] = {}
        for table in (steps, evaluations):
            for name in table.names:
                group, slash, member = name.partition("/")
                if slash:
                    groups.setdefault(group, []).extend(self.curve(table, name, member, "reading"))
        for group, curves in list(groups.items())[:_MOST_OTHER_CHARTS]:
            title = group.replace("eval_", "validation ").replace("_", " ").capitalize()
            yield f"{group}_by_source", f"{title} by source", curves if len(curves) > 1 else []
        for name, title in _OF_NODES.items():
            yield name, title, self.curve(system, name, title, "training")

    def by_epoch(self) -> list[Curve]:
        """The mean of each epoch, at its end. A run of less than three is cut into ten parts."""
        steps, evaluations = self.history.steps, self.history.evaluations
        known = (steps["epoch"] > 0) & ~np.isnan(steps["loss"])
        epochs, losses = steps["epoch"][known], steps["loss"][known]
        if not len(epochs):
            return []
        most = epochs.max()
        width = 1 if most >= 3 else most / 10
        ends, part = np.unique(np.minimum(np.ceil(epochs / width - 1e-9) * width, most), return_inverse=True)
        means = np.bincount(part, losses) / np.bincount(part)
        evaluated = self.place(evaluations["step"], "epoch")
        return [
            *thinned("training, mean", "training", ends, means),
            *self._evaluated("validation", "validation", evaluated, evaluations["eval_loss"]),
        ]

    def _lost(self) -> list[Curve]:
        """What rollbacks undid. Steps lost to a restart were trained again, and would lie on the curve."""
        undone = {(each.step, each.from_step) for each in self.history.rollbacks}
        curves = []
        for lost in self.history.lost:
            if lost.losses and (lost.step, lost.losses[-1][0]) in undone:
                steps, losses = np.array(lost.losses, float).T
                curves += thinned("rolled back", "lost", self.place(steps), losses)
        return curves

    def _memory(self, summary: Summary, system: Table) -> tuple[str, str, list[Curve]]:
        steps, planned = self.history.steps, summary.planned_peak_tensor_bytes
        unit, size = ("GiB", 2**30) if (planned or 0) >= 2**30 else ("MiB", 2**20)
        ends = steps[self.axis][[0, -1]]

        def level(label: str, role: Role, bytes_: int | None) -> list[Curve]:
            return thinned(label, role, ends, np.full(2, bytes_ / size)) if bytes_ else []

        curves = self.curve(steps, "peak_tensor_bytes", "peak of tensors", "training", size)
        curves = curves or level("peak of tensors", "training", summary.peak_tensor_bytes)
        curves += level("planned peak of tensors", "plan", planned)
        on_gpu = self.curve(system, "gpu_memory_used_bytes", "fullest GPU", "reading", size)
        curves += on_gpu or self.curve(steps, "rss_bytes", "whole process", "reading", size)
        return "memory", f"Memory of a rank ({unit})", curves


class Comparison:
    def __init__(self, histories: Sequence[History]) -> None:
        self._histories = histories
        self._digests = [
            {loop.validation: loop.validation_digest for loop in history.entries(TrainEntry)}
            for history in histories
        ]
        ids = [
            [self._exact_id(index, each) for each in comparable.validation_ids(history)]
            for index, history in enumerate(histories)
        ]
        self._validation = [each[-1] if each else None for each in ids]
        self._validation_numbers = _numbered([*self._validation, *(one for each in ids for one in each)])
        self._mixtures = comparable.mixture_ids(histories)
        self._latest_mixtures = [
            (mixture, comparable.current_stage(history))
            for mixture, history in zip(self._mixtures, histories, strict=True)
        ]
        self._mixture_numbers = _numbered(self._mixtures)

    def _exact_id(self, index: int, validation_id: str) -> str:
        """Digests count only where they differ, because the first release recorded none."""
        known = {digests.get(validation_id) for digests in self._digests} - {None}
        return (
            f"{validation_id} {self._digests[index].get(validation_id)}" if len(known) > 1 else validation_id
        )

    def notes(self, names: Sequence[str]) -> list[str]:
        """Sentences that say which runs' losses cannot be compared."""
        notes = []
        if len(numbers := _numbered(self._validation)) > 1:
            notes.append(
                "Validation losses of different tokens are not comparable, and are shown apart: "
                f"{_members('validation set', numbers, self._validation, names)}. To compare these models, "
                "score each on the same text with `pretrain eval RUN --data FILE`."
            )
        if len(set(self._latest_mixtures)) > 1:
            notes.append(
                "Training losses of different data or mixtures are not comparable, and are shown apart."
            )
        return notes

    def labelled(self, index: int, facts: Mapping[str, str]) -> dict[str, str]:
        """One run's facts, with a loss's label naming its tokens if other runs have others."""
        labels = {}
        if len(_numbered(self._validation)) > 1 and (validation := self._validation[index]):
            number = self._validation_numbers[validation]
            labels = {label: f"{label} (validation set {number})" for label in _VALIDATION_FACTS}
        if len(set(self._latest_mixtures)) > 1:
            mixture, stage = self._latest_mixtures[index]
            in_stage = f", stage {stage}" if stage else ""
            labels["Loss"] = f"Loss (mixture {self._mixture_numbers[mixture]}{in_stage})"
        return {labels.get(label, label): value for label, value in facts.items()}

    def split(self, charts: Sequence[Chart | None]) -> Iterator[list[Chart | None]]:
        """The runs' charts of one metric, as one picture or as one for each set of comparable curves."""
        parts: dict[tuple[str, int], list[list[Curve]]] = {}
        for index, chart in enumerate(charts):
            for curve in chart.curves if chart else ():
                if curve.validation_id:
                    key = (
                        "validation set",
                        self._validation_numbers[self._exact_id(index, curve.validation_id)],
                    )
                else:
                    key = "training, mixture", self._mixture_numbers[self._mixtures[index]]
                parts.setdefault(key, [[] for _ in charts])[index].append(curve)
        first = next(filter(None, charts))
        is_by_text = first.name == "bits_per_byte" and comparable.differ_only_in_tokenizer(self._histories)
        if not first.depends_on_data or is_by_text or len(parts) == len({kind for kind, _ in parts}):
            yield list(charts)
            return
        for (kind, number), curves in sorted(parts.items()):
            title = f"{first.title} ({kind} {number})"
            yield [
                replace(chart, title=title, curves=own) if chart and own else None
                for chart, own in zip(charts, curves, strict=True)
            ]


def _numbered(ids: Iterable[str | None]) -> dict[str, int]:
    return {each: number for number, each in enumerate(dict.fromkeys(filter(None, ids)), start=1)}


def _members(kind: str, numbers: Mapping[str, int], ids: Sequence[str | None], names: Sequence[str]) -> str:
    return "; ".join(
        f"{kind} {number} for {', '.join(name for name, own in zip(names, ids, strict=True) if own == each)}"
        for each, number in numbers.items()
    )
