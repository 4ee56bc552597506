"""Which rank a hung run waits for, from torch's record of each rank's latest collectives.

Every rank that stands still leaves its record in a hidden folder, well before the time limit. So when one
watchdog declares a hang, the records are there, however soon a launcher then kills the other ranks.

torch's own triggers do not serve: its timeout comes after ours, and its pipe exists for NCCL alone and needs
the GIL as this does. The functions that dump the record are private. tests/launch/test_hangs.py fails if
gloo's move, and tests/cuda/test_launch.py if NCCL's do.
"""

import json
import os
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

_C10D = "torch._C._distributed_c10d"
"""Never imported here: supervisors do without torch, and a rank that has met others has it."""
_DUMPS = {"nccl": "_dump_nccl_trace", "gloo": "_dump_fr_trace"}
"""Each has a recorder of its own, which by default keeps the last 2,000 collectives."""
_SHOWN = 4


class Standstill(BaseModel):
    """What one rank that makes no progress is waiting for."""

    rank: int
    host: str
    answered: bool = True
    """False if it is frozen, or blocked in a call that holds the GIL."""
    collective: str | None = None


def waiting_in() -> str | None:
    """In the rank, from any thread: the oldest collective that it has entered and not finished."""
    if (cuda := sys.modules["torch"].cuda).is_initialized():
        # The recorder asks CUDA about its events. A new thread would open a context on the first GPU.
        cuda.set_device(int(os.environ["LOCAL_RANK"]))
    return oldest_unfinished(*map(_entries, _DUMPS.values()))


def oldest_unfinished(*recorders: Sequence[dict[str, Any]]) -> str | None:
    """Each recorder's entries are in the order of their calls."""
    unfinished: dict[str, dict[str, Any]] = {}
    for entries in recorders:
        # A call that has not returned, as while NCCL connects a group, has no event yet and so reads as
        # completed. It is not retired. But with TORCH_NCCL_BLOCKING_WAIT none ever is.
        latest = entries[-1] if any(entry["retired"] for entry in entries) else None
        for entry in entries:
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


def _entries(dump: str) -> list[dict[str, Any]]:
    as_json = getattr(sys.modules[_C10D], f"{dump}_json", None)  # A CPU build lacks NCCL's.
    return json.loads(as_json()).get("entries", []) if as_json else []


class Records:
    """One rank's view of the folder."""

    def __init__(self, run: Path, rank: int) -> None:
        self._folder, self._rank = run / "logs/.standstill", rank

    def dump(self) -> None:
        """In the rank: torch's records, pickled as `torchfrtrace` reads them."""
        # Each call's stack would have this thread import the compiler, perhaps while the trainer's does.
        stacks = "torch._inductor.codecache" in sys.modules
        for backend, name in _DUMPS.items():
            if _entries(name):
                self._write(f"{backend}_{self._rank}", getattr(sys.modules[_C10D], name)(True, stacks))

    def publish(self, standstill: Standstill) -> None:
        self._write(f"rank-{self._rank}.json", standstill.model_dump_json().encode())

    def withdraw(self) -> None:
        """The rank has moved on."""
        for name in (f"rank-{self._rank}.json", *(f"{backend}_{self._rank}" for backend in _DUMPS)):
            with suppress(OSError):
                (self._folder / name).unlink()

    def read(self, ranks: int, folder: Path | None = None) -> list[Standstill]:
        found = []
        for rank in range(ranks):
            with suppress(OSError, ValidationError):
                path = (folder or self._folder) / f"rank-{rank}.json"
                found.append(Standstill.model_validate_json(path.read_bytes()))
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


def is_deadlock(standstills: Sequence[Standstill], ranks: int) -> bool:
    """Whether every rank is in a collective, so that none can be compiling, loading or saving."""
    return len(standstills) == ranks and all(each.collective for each in standstills)


def behind(standstills: Sequence[Standstill]) -> list[Standstill]:
    """The ranks that hold up the others: in no collective, or failing that, those that do not answer."""
    outside = [each for each in standstills if each.answered and not each.collective]
    found = outside or [each for each in standstills if not each.answered]
    return found if len(found) < len(standstills) else []


def explain(standstills: Sequence[Standstill], ranks: int) -> str:
    """A sentence for each kind of standstill, the rarest first."""
    late, alike = behind(standstills), defaultdict(list)
    for each in standstills:
        state = f"in {each.collective}" if each.collective else "in no collective"
        alike[state if each.answered else "not answering"].append(each)
    kinds = sorted(alike.items(), key=lambda kind: (kind[1][0] not in late, len(kind[1])))
    said = [f"{_names(who)} {'behind, ' * (who[0] in late)}{state}." for state, who in kinds[:_SHOWN]]
    if missing := sorted(set(range(ranks)) - {each.rank for each in standstills}):
        said.append(f"There is no record of rank {_some([str(rank) for rank in missing])}.")
    elif is_deadlock(standstills, ranks):
        said.append("No rank is behind, so suspect the network or a GPU: `pretrain doctor` checks both.")
    return " ".join(said)


def _names(who: Sequence[Standstill]) -> str:
    ranks, hosts = _some([str(each.rank) for each in who]), _some(list(dict.fromkeys(e.host for e in who)))
    return f"Rank {ranks} on {hosts} is" if len(who) == 1 else f"Ranks {ranks} on {hosts} are"


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:_SHOWN]) + (f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else "")
