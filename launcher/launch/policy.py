"""How a rank, or a whole attempt, ended. Launchers blur exit statuses, so these travel on their own."""

import os
import re
import time
import traceback
from collections.abc import Iterable
from enum import StrEnum
from pathlib import Path
from signal import SIGABRT

from pydantic import BaseModel, Field

from launcher.core.errors import (
    EXIT_BAD_INPUT,
    EXIT_FAILED,
    EXIT_STOPPED,
    InputError,
    MissingGpu,
    OutOfMemory,
    PeerLost,
    PretrainError,
)
from launcher.core.ranks import this_host

FOLDER_VARIABLE = "PRETRAIN_NODE_FOLDER"
"""Set for supervised ranks: a folder on the node's own disk that they share with their keeper."""
QUIT_MESSAGE = "Quit without saving. The same command resumes from the last checkpoint."


class Kind(StrEnum):
    """Failures come first, and of several the earliest kind is the likeliest cause of the others."""

    REFUSED = "refused"
    """Bad input."""
    FAILED = "failed"
    """An error that a restart would only repeat, such as a full disk or a diverged loss."""
    NODE_LOST = "node_lost"
    UNFIT = "unfit"
    """The node answers, but lacks GPUs."""
    CRASHED = "crashed"
    """A rank raised, froze or was killed."""
    HUNG = "hung"
    """Every rank that waits for the culprit says this too."""
    PEER_LOST = "cut_off"
    """The echo of another rank's failure."""
    INTERRUPTED = "interrupted"
    """Asked to stop with nothing to save, or to quit at once."""
    STOPPED = "stopped"
    FINISHED = "finished"


class Reason(StrEnum):
    """Why a run was asked to stop. Of several, the earliest here decides whether it is requeued."""

    REQUEST = "pretrain stop"
    SIGINT = "SIGINT"
    ORPHANED = "the end of its launcher"
    SIGUSR1 = "SIGUSR1"
    TIME_LIMIT = "the job's time limit"
    SIGTERM = "SIGTERM"


def highest_priority(reasons: Iterable[Reason | None]) -> Reason | None:
    return min(filter(None, reasons), key=list(Reason).index, default=None)


def early_stop_message(run: Path, reason: Reason | None) -> str:
    return (
        f"{run} was stopped by {reason} before training began, so nothing is lost. "
        "To resume it, run the same command again."
    )


class Outcome(BaseModel):
    kind: Kind
    message: str
    rank: int | None = None
    reason: Reason | None = None
    raised: bool = False
    """A fault that a rank met as an exception, and not by being killed or stuck."""
    signal: int | None = None
    """The signal that killed the rank."""
    behind: bool = False
    """A hang in which `rank` and `host` are what the others waited for."""
    host: str = Field(default_factory=this_host)
    time: float = Field(default_factory=time.time)

    @property
    def status(self) -> int:
        statuses = {Kind.FINISHED: 0, Kind.STOPPED: EXIT_STOPPED, Kind.REFUSED: EXIT_BAD_INPUT}
        return statuses.get(self.kind, EXIT_FAILED)

    @property
    def is_orderly(self) -> bool:
        return self.kind in (Kind.STOPPED, Kind.FINISHED)

    @property
    def is_fault(self) -> bool:
        """Whether a restart may help."""
        return self.kind in (Kind.NODE_LOST, Kind.UNFIT, Kind.CRASHED, Kind.HUNG, Kind.PEER_LOST)

    @property
    def is_abort(self) -> bool:
        """NCCL's watchdog aborts healthy ranks when another has failed."""
        return self.signal == SIGABRT

    @property
    def suspect(self) -> str | None:
        """The node that may be at fault. One that only reports a hang is most likely waiting for it."""
        return self.host if self.behind or self.kind in (Kind.NODE_LOST, Kind.UNFIT, Kind.CRASHED) else None


def first_cause(outcomes: Iterable[Outcome]) -> Outcome:
    """The failure that explains the others, or else rank 0's word."""
    return min(
        outcomes, key=lambda o: (list(Kind).index(o.kind), o.is_abort, o.rank if o.is_orderly else o.time)
    )


# gloo and NCCL raise plain RuntimeErrors, so only the text says that a peer is gone.
_BACKEND_LOST_PEER = re.compile(
    r"(?s:gloo.*Connection (closed|reset))|ncclRemoteError|remote process exited"
    r"|DistNetworkError: (Failed to recv|Connection reset|Broken pipe)"
)


def outcome_of(error: Exception, rank: int, *, has_stepped: bool = False) -> Outcome:
    who = f"Rank {rank} on {this_host()}"
    if isinstance(error, MissingGpu) and node_folder():
        return Outcome(kind=Kind.UNFIT, rank=rank, message=f"Node {this_host()} lacks GPUs: {error}")
    if isinstance(error, OutOfMemory) and has_stepped:  # Fragments, a leak or another process took it.
        return Outcome(kind=Kind.CRASHED, rank=rank, message=str(error), raised=True)
    if isinstance(error, InputError):
        return Outcome(kind=Kind.REFUSED, rank=rank, message=str(error))
    if isinstance(error, PeerLost) or _BACKEND_LOST_PEER.search(f"{type(error).__name__}: {error}"):
        detail = str(error).partition("\n")[0]
        return Outcome(kind=Kind.PEER_LOST, rank=rank, message=f"{who} lost another rank: {detail}")
    if isinstance(error, PretrainError):
        kind = Kind.CRASHED if error.retryable else Kind.FAILED
        return Outcome(kind=kind, rank=rank, message=str(error), raised=True)
    trace = "".join(traceback.format_exception(error)).rstrip()
    return Outcome(kind=Kind.CRASHED, rank=rank, message=f"{who} failed:\n{trace}", raised=True)


def node_folder() -> Path | None:
    """None unless a supervisor started this rank."""
    return Path(name) if (name := os.environ.get(FOLDER_VARIABLE)) else None


def report(outcome: Outcome) -> bool:
    """Leave the outcome for the node's keeper. False if there is none, or it cannot be reached."""
    if (folder := node_folder()) is None:
        return False
    draft = folder / f"{outcome.rank}-{os.getpid()}-{outcome.kind}.tmp"
    try:
        draft.write_text(outcome.model_dump_json(), encoding="utf-8")
        draft.replace(draft.with_suffix(".json"))
    except OSError:
        return False
    return True


def collect(folder: Path) -> list[Outcome]:
    """The outcomes reported since the last call."""
    outcomes = []
    for path in folder.glob("*.json"):
        outcomes.append(Outcome.model_validate_json(path.read_bytes()))
        path.unlink()
    return outcomes
