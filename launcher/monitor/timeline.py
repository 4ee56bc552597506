"""RUN/timeline.jsonl: what each start did, written as it happens. It only ever grows."""

import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from launcher.monitor.lines import LineFile, read_lines
from launcher.redaction import redact

EVENTS = "events.jsonl"
"""The supervisor's counterpart. Runs under other launchers have none."""
TIMELINE = "timeline.jsonl"


class _Entry(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    time: float = Field(default_factory=time.time)


class Start(_Entry):
    """`time` is when rank 0's process was created."""

    event: Literal["start"] = "start"
    host: str
    ranks: int
    device: str
    parameters: int
    planned_peak_tensor_bytes: int | None = None
    planned_peak_reserved_bytes: int | None = None
    planned_tokens_per_s: float | None = None


class Rollback(BaseModel):
    step: int
    from_step: int
    reason: str


class Train(_Entry):
    """The loop begins: once in each start, and again after each rollback."""

    event: Literal["train"] = "train"
    step: int
    last_step: int
    rollbacks: list[Rollback] = []
    """All of the run's so far."""
    validation: str | None = None
    """The fingerprint of the tokens that evaluations score from here on. The first release wrote none."""
    validation_digest: str | None = None
    """Of all of those tokens, since the fingerprint covers only some."""


class Save(_Entry):
    event: Literal["save"] = "save"
    step: int
    stall_s: float


class Slow(_Entry):
    """Steps have become far slower than planned, or with no message, are so no longer."""

    event: Literal["slow"] = "slow"
    message: str | None = None


class Lost(_Entry):
    """Steps after `step` were dropped from metrics.jsonl. `time` is when the last of them ended."""

    event: Literal["lost"] = "lost"
    step: int
    steps: int
    lost_s: float
    losses: list[tuple[int, float | None]] = []
    """Of some of those steps."""


class End(_Entry):
    """A start that was killed has none."""

    event: Literal["end"] = "end"
    status: Literal["finished", "stopped", "failed"]
    message: Annotated[str, AfterValidator(redact)] | None = None
    step: int | None = None
    tokens: int | None = None
    skipped_steps: int | None = None
    best_step: int | None = None
    best_eval_loss: float | None = None
    stopped_early: bool = False
    peak_tensor_bytes: int | None = None
    peak_reserved_bytes: int | None = None
    allocator_retries: int | None = None


Entry = Start | Train | Save | Slow | Lost | End
_ENTRY: TypeAdapter[Entry] = TypeAdapter(Annotated[Entry, Field(discriminator="event")])


class Timeline(LineFile):
    def __init__(self, run: Path) -> None:
        super().__init__(run / TIMELINE)

    def add(self, entry: Entry) -> None:
        self.append(entry.model_dump(mode="json", exclude_none=True))


def read_timeline(run: Path) -> list[Entry]:
    entries = []
    for line in read_lines(run / TIMELINE):
        with suppress(ValidationError):  # Of a kind that a later release added.
            entries.append(_ENTRY.validate_python(line))
    return entries
