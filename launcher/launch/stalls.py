"""Record where each stalled rank waits, and work out from the records which ranks are behind.

Each stalled rank writes a record to a hidden folder well before the limit. So the records are there when a
watchdog declares a hang, however soon a launcher then kills the other ranks. Where nodes may share no folder,
the records and the ranks' progress also go through a relay folder on each node: its daemon sends them to the
supervisor, which sends those of all nodes back.

torch's own triggers for its flight recorder do not help: its timeout comes after ours, and its pipe exists
only for NCCL and needs the GIL too. The functions that dump the recorder are private.
tests/launch/test_hangs.py fails if gloo's move, and tests/cuda/test_launch.py if NCCL's do.
"""

import os
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from launcher.core import files
from launcher.core.errors import PretrainError
from launcher.core.ranks import UPLOAD_GROUP
from launcher.launch.policy import node_folder

_BACKENDS = ("nccl", "gloo")
_SHOWN = 4
_RELAY = "relay"
_OWN_PROGRESS, _ANY_PROGRESS, _ALL_STALLS = "own-progress", "any-progress", "all-stalls"


class StallRecord(BaseModel):
    """What one rank that makes no progress is waiting for."""

    rank: int
    host: str
    answered: bool = True
    """False if it is frozen, or blocked in a call that holds the GIL."""
    collective: str | None = None


class RankStatus(BaseModel):
    """From a daemon: what its ranks have shown since its last message. To a daemon: the same for all."""

    type: Literal["status"] = "status"
    advanced: bool = False
    stalls: list[StallRecord] | None = None
    """All current records, or None if they have not changed."""


class StallFolder:
    """The stall records, as one rank reads and writes them."""

    def __init__(self, run: Path, rank: int) -> None:
        self._folder, self._rank, self._name = run / "logs/.standstill", rank, f"rank-{rank}.json"
        node = node_folder()
        self.relay = relay = node / _RELAY if node and (node / _RELAY).is_dir() else None
        shared = run / "logs/.progress"
        self.own_progress = relay / _OWN_PROGRESS if relay else shared
        self.any_progress = relay / _ANY_PROGRESS if relay else shared
        self._records = [folder / self._name for folder in (self._folder, relay) if folder]

    def dump(self) -> None:
        """Write torch's flight recorder, pickled as `torchfrtrace` reads it. This runs in the rank."""
        from launcher.core.torch_private import flight_entries, flight_record

        for backend in filter(flight_entries, _BACKENDS):
            _write(self._folder / f"{backend}_{self._rank}", flight_record(backend))

    def publish(self, stall: StallRecord) -> None:
        for path in self._records:
            _write(path, stall.model_dump_json())

    def withdraw(self) -> None:
        """Delete this rank's records, once it makes progress again."""
        for path in (*self._records, *(self._folder / f"{backend}_{self._rank}" for backend in _BACKENDS)):
            with suppress(OSError):
                path.unlink()

    def read(self, ranks: int, kept: Path | None = None) -> list[StallRecord]:
        """Return the records of all nodes. `kept` is the result of `keep`."""
        if self.relay is None:
            return _read((kept or self._folder) / f"rank-{rank}.json" for rank in range(ranks))
        with suppress(OSError, ValidationError):
            stalls = RankStatus.model_validate_json((self.relay / _ALL_STALLS).read_bytes()).stalls or []
            return sorted(stalls, key=lambda each: each.rank)
        return []

    def keep(self) -> Path | None:
        """Give the folder a lasting name. Of the watchdogs that notice one hang, only the first can."""
        try:
            (self._folder / self._name).stat()  # Otherwise it is not about this hang.
            return self._folder.rename(self._folder.with_name(time.strftime("hang-%Y%m%d-%H%M%S")))
        except OSError:
            return None


class Relay:
    """A daemon's end of the relay folder, for one attempt."""

    def __init__(self, node: Path) -> None:
        self._folder = node / _RELAY
        self._folder.mkdir()
        self._sent_ns, self._sent_stalls = 0, list[StallRecord]()

    def collect(self) -> RankStatus | None:
        """Return what is new from this node's watchdogs."""
        modified_ns, stalls = self._sent_ns, _read(sorted(self._folder.glob("rank-*")))
        with suppress(OSError):
            modified_ns = (self._folder / _OWN_PROGRESS).stat().st_mtime_ns
        status = RankStatus(
            advanced=modified_ns != self._sent_ns, stalls=None if stalls == self._sent_stalls else stalls
        )
        self._sent_ns, self._sent_stalls = modified_ns, stalls
        return None if status == RankStatus() else status

    def deliver(self, status: RankStatus) -> None:
        """Show the supervisor's message to this node's watchdogs."""
        if status.advanced:
            with suppress(OSError):
                (self._folder / _ANY_PROGRESS).touch()
        if status.stalls is not None:
            _write(self._folder / _ALL_STALLS, status.model_dump_json())


def _write(path: Path, content: str | bytes) -> None:
    with suppress(PretrainError):  # A full disk must not end a run.
        # A daemon would wait for a sync behind a checkpoint, and fall silent.
        files.replace(path, content, sync=False)


def _read(paths: Iterable[Path]) -> list[StallRecord]:
    found = []
    for path in paths:
        with suppress(OSError, ValidationError):
            found.append(StallRecord.model_validate_json(path.read_bytes()))
    return found


def waiting_in() -> str | None:
    """Return the rank's oldest unfinished collective. Any thread of the rank may call this."""
    # Supervisors import this module, and no torch.
    from launcher.core.torch_private import flight_entries, is_waiting_for_stage

    if (cuda := sys.modules["torch"].cuda).is_initialized():
        # The recorder asks CUDA about its events. A new thread would open a context on the first GPU.
        cuda.set_device(int(os.environ["LOCAL_RANK"]))
    recorded = oldest_unfinished(*map(flight_entries, _BACKENDS))
    return recorded or ("a wait for another pipeline stage" if is_waiting_for_stage() else None)


def oldest_unfinished(*recorders: Sequence[dict[str, Any]]) -> str | None:
    """Name the oldest unfinished collective, given each flight recorder's entries in call order."""
    unfinished: dict[str, dict[str, Any]] = {}
    for entries in recorders:
        # A call that has not returned, as while NCCL connects a group, has no event yet and so reads as
        # completed. It is not retired. But with TORCH_NCCL_BLOCKING_WAIT none ever is.
        latest = entries[-1] if any(entry["retired"] for entry in entries) else None
        for entry in entries:
            if entry["process_group"][1] == UPLOAD_GROUP:
                continue
            if entry["retired"] or (entry["state"] == "completed" and entry is not latest):
                # A group works in order. The parts of a coalesced call are never marked, only the whole.
                unfinished.pop(entry["process_group"][0], None)
            else:
                unfinished.setdefault(entry["process_group"][0], entry)
    if not unfinished:
        return None
    oldest = min(unfinished.values(), key=lambda entry: entry["time_created_ns"])
    group = oldest["process_group"][0]
    return f"{oldest['profiling_name']} number {oldest['collective_seq_id']} of group {group}"


def is_deadlock(stalls: Sequence[StallRecord], ranks: int) -> bool:
    """Whether every rank is in a collective, so that none can be compiling, loading or saving."""
    return len(stalls) == ranks and all(each.collective for each in stalls)


def behind(stalls: Sequence[StallRecord]) -> list[StallRecord]:
    """Return the ranks that hold up the others: those in no collective, or else those not answering."""
    outside = [each for each in stalls if each.answered and not each.collective]
    found = outside or [each for each in stalls if not each.answered]
    return found if len(found) < len(stalls) else []


def explain(stalls: Sequence[StallRecord], ranks: int) -> str:
    """Describe the stalled ranks, with a sentence for each state, the rarest first."""
    late, alike = behind(stalls), defaultdict(list)
    for each in stalls:
        state = f"in {each.collective}" if each.collective else "in no collective"
        alike[state if each.answered else "not answering"].append(each)
    kinds = sorted(alike.items(), key=lambda kind: (kind[1][0] not in late, len(kind[1])))
    said = [f"{_names(who)} {'behind, ' if who[0] in late else ''}{state}." for state, who in kinds[:_SHOWN]]
    if missing := sorted(set(range(ranks)) - {each.rank for each in stalls}):
        said.append(f"There is no record of rank {abridged(missing)}.")
    elif is_deadlock(stalls, ranks):
        said.append("No rank is behind, so suspect the network or a GPU: `pretrain doctor` checks both.")
    return " ".join(said)


def _names(who: Sequence[StallRecord]) -> str:
    ranks, hosts = abridged(each.rank for each in who), abridged(each.host for each in who)
    return f"Rank {ranks} on {hosts} is" if len(who) == 1 else f"Ranks {ranks} on {hosts} are"


def abridged(items: Iterable[object]) -> str:
    """List the first few distinct items, and count the rest."""
    names = list(dict.fromkeys(map(str, items)))
    return ", ".join(names[:_SHOWN]) + (f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else "")
