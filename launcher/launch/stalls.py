"""Record where each stalled rank waits, and work out from the records which ranks are behind.

Each stalled rank writes a record to a hidden folder well before the limit. So the records are there when a
watchdog declares a hang, however soon a launcher then kills the other ranks.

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
from typing import Any

from pydantic import BaseModel, ValidationError

from launcher.core.ranks import UPLOAD_GROUP

_BACKENDS = ("nccl", "gloo")
_SHOWN = 4


class StallRecord(BaseModel):
    """What one rank that makes no progress is waiting for."""

    rank: int
    host: str
    answered: bool = True
    """False if it is frozen, or blocked in a call that holds the GIL."""
    collective: str | None = None


class StallFolder:
    """The folder of stall records, as one rank reads and writes it."""

    def __init__(self, run: Path, rank: int) -> None:
        self._folder, self._rank = run / "logs/.standstill", rank

    def dump(self) -> None:
        """Write torch's flight recorder, pickled as `torchfrtrace` reads it. This runs in the rank."""
        from launcher.core.torch_private import flight_entries, flight_record

        for backend in filter(flight_entries, _BACKENDS):
            self._write(f"{backend}_{self._rank}", flight_record(backend))

    def publish(self, stall: StallRecord) -> None:
        self._write(f"rank-{self._rank}.json", stall.model_dump_json().encode())

    def withdraw(self) -> None:
        """Delete this rank's records, once it makes progress again."""
        for name in (f"rank-{self._rank}.json", *(f"{backend}_{self._rank}" for backend in _BACKENDS)):
            with suppress(OSError):
                (self._folder / name).unlink()

    def read(self, ranks: int, folder: Path | None = None) -> list[StallRecord]:
        found = []
        for rank in range(ranks):
            with suppress(OSError, ValidationError):
                path = (folder or self._folder) / f"rank-{rank}.json"
                found.append(StallRecord.model_validate_json(path.read_bytes()))
        return found

    def keep(self) -> Path | None:
        """Give the folder a lasting name. Of the watchdogs that notice one hang, only the first can."""
        try:
            (self._folder / f"rank-{self._rank}.json").stat()  # Otherwise it is not about this hang.
            return self._folder.rename(self._folder.with_name(time.strftime("hang-%Y%m%d-%H%M%S")))
        except OSError:
            return None

    def _write(self, name: str, content: bytes) -> None:
        with suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            draft = self._folder / f".{self._rank}-{os.getpid()}.tmp"
            draft.write_bytes(content)
            draft.replace(self._folder / name)


def waiting_in() -> str | None:
    """Return the rank's oldest unfinished collective. Any thread of the rank may call this."""
    from launcher.core.torch_private import flight_entries  # Supervisors import this module, and no torch.

    if (cuda := sys.modules["torch"].cuda).is_initialized():
        # The recorder asks CUDA about its events. A new thread would open a context on the first GPU.
        cuda.set_device(int(os.environ["LOCAL_RANK"]))
    return oldest_unfinished(*map(flight_entries, _BACKENDS))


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
