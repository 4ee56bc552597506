"""Several runs side by side. Losses of different tokens never share a row of the table or a chart."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from launcher.monitor import comparable
from launcher.monitor.curves import Chart, Curve
from launcher.monitor.history import History
from launcher.monitor.timeline import Train

_VALIDATION_FACTS = ("Validation loss", "Best validation loss")


class Comparison:
    def __init__(self, histories: Sequence[History]) -> None:
        self._histories = histories
        self._digests = [
            {loop.validation: loop.validation_digest for loop in history.entries(Train)}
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
