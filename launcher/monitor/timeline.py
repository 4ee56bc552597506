"""Append to and read files of JSON lines, and RUN/timeline.jsonl, which records what each start did."""

import json
import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, BinaryIO, Literal

import orjson
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from launcher.core.redaction import redact

log = logging.getLogger(__name__)

Line = dict[str, Any]

_BLOCK_BYTES = 1 << 18
_LINE_START = b'{"step": '
METRICS, SAMPLES, SYSTEM = "metrics.jsonl", "samples.jsonl", "system.jsonl"
EVENTS = "events.jsonl"
"""The supervisor's counterpart. Runs under other launchers have none."""
TIMELINE = "timeline.jsonl"


def read_lines(path: Path) -> Iterator[Line]:
    """A missing file has none."""
    for block in Tail(path).blocks():
        yield from block


class Tail:
    """Reads each whole line once, while the file grows."""

    def __init__(self, path: Path, offset: int = 0) -> None:
        self._path, self._offset = path, offset

    def blocks(self) -> Iterator[list[Line]]:
        with suppress(FileNotFoundError, NotADirectoryError), self._path.open("rb") as file:
            file.seek(self._offset if self._offset <= os.fstat(file.fileno()).st_size else 0)
            while block := file.read(_BLOCK_BYTES):
                block += file.readline()
                whole, _, unfinished = block.rpartition(b"\n")
                self._offset = file.tell() - len(unfinished)
                yield _parse_block(whole)
                if unfinished:
                    return


def _parse_block(block: bytes) -> list[Line]:
    try:
        # One call for thousands of lines is what lets a million steps load in seconds.
        parsed = orjson.loads(b"[%s]" % block.replace(b"\n", b","))
    except ValueError:
        parsed = map(_parse, block.split(b"\n"))
    return [line for line in parsed if type(line) is dict]


def _parse(text: bytes) -> Any:
    try:
        return json.loads(text.decode())
    except (ValueError, RecursionError):
        return None


def _backwards(file: BinaryIO) -> Iterator[tuple[Any, int]]:
    """Each whole line from the last to the first, parsed, with the offset at which it ends."""
    start, unread = file.seek(0, os.SEEK_END), b""
    while start:
        size = min(start, _BLOCK_BYTES)
        start = file.seek(start - size)
        unread = file.read(size) + unread
        end = unread.rfind(b"\n") + 1
        while end and ((begin := unread.rfind(b"\n", 0, end - 1) + 1) or not start):
            yield _parse(unread[begin:end]), start + end
            end = begin
        unread = unread[:end]


def lines_after(path: Path, step: int, is_ours: Callable[[Line], bool] = bool) -> tuple[list[Line], int]:
    """Our lines that follow that step, and where our last one before them ends. Reads only from there."""
    later: list[Line] = []
    with suppress(FileNotFoundError), path.open("rb") as file:
        for line, end in _backwards(file):
            if isinstance(line, dict) and isinstance(line.get("step"), int) and is_ours(line):
                if line["step"] <= step:
                    return later[::-1], end
                later.append(line)
    return later[::-1], 0


def _is_someones(text: bytes, is_ours: Callable[[Line], bool]) -> bool:
    """Whether it is neither a line of ours, nor what a crash left of one."""
    if (line := _parse(text)) is not None:
        return not (isinstance(line, dict) and is_ours(line))
    is_torn = text.startswith(_LINE_START) or _LINE_START.startswith(text.strip())
    return not is_torn and b"\0" not in text


def on_a_new_line(descriptor: int, data: bytes) -> bytes:
    """What to append, so that a torn last line does not spoil this one too."""
    size = os.fstat(descriptor).st_size
    return b"\n" + data if size and os.pread(descriptor, 1, size - 1) != b"\n" else data


class LineFile:
    """For appending. Trouble is only a warning: one rank failing alone would cost the others their steps."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor: int | None = None
        self._warned = False

    def append(self, line: Mapping[str, object]) -> None:
        data = json.dumps(line).encode() + b"\n"
        try:
            if self._descriptor is None:
                self.path.parent.mkdir(exist_ok=True)
                self._descriptor = os.open(self.path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o666)
                data = on_a_new_line(self._descriptor, data)
            while data:
                data = data[os.write(self._descriptor, data) :]
        except OSError as error:
            self._warn(error)
            self.close()  # The next line then starts after whatever part of this one was written.

    def cut(self, size: int, is_ours: Callable[[Line], bool]) -> None:
        """Remove our lines from that offset on. Those that someone else has appended stay."""
        self.close()
        try:
            with self.path.open("r+b") as file:
                file.seek(size)
                kept = [text.removesuffix(b"\n") + b"\n" for text in file if _is_someones(text, is_ours)]
                file.seek(size)
                file.writelines(kept)
                file.truncate()
        except FileNotFoundError:
            pass
        except OSError as error:
            self._warn(error)

    def sync(self) -> None:
        try:
            if self._descriptor is not None:
                os.fsync(self._descriptor)
        except OSError as error:
            self._warn(error)

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            with suppress(OSError):
                os.close(descriptor)

    def _warn(self, error: OSError) -> None:
        if not self._warned:
            log.warning("Metrics are being lost: %s cannot be written (%s).", self.path, error.strerror)
        self._warned = True


class _Entry(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    time: float = Field(default_factory=time.time)


class StartEntry(_Entry):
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


class TrainEntry(_Entry):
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


class SaveEntry(_Entry):
    event: Literal["save"] = "save"
    step: int
    stall_s: float


class SlowEntry(_Entry):
    """Steps have become far slower than planned, or with no message, are so no longer."""

    event: Literal["slow"] = "slow"
    message: str | None = None


class LostEntry(_Entry):
    """Steps after `step` were dropped from metrics.jsonl. `time` is when the last of them ended."""

    event: Literal["lost"] = "lost"
    step: int
    steps: int
    lost_s: float
    losses: list[tuple[int, float | None]] = []
    """Of some of those steps."""


class EndEntry(_Entry):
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


Entry = StartEntry | TrainEntry | SaveEntry | SlowEntry | LostEntry | EndEntry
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
