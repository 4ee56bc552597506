"""Watch a rank from a process of its own, and report where it hangs.

A rank is hung when no rank has made progress for its phase's limit. The watchdog is a process, because a
thread would stop with a frozen rank or wait behind a call that holds the GIL. It shares one page of memory
with the rank, so a heartbeat costs no system call.
"""

import faulthandler
import mmap
import os
import select
import signal
import struct
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

import psutil

from launcher.core.ranks import this_host
from launcher.launch.policy import Kind, Outcome, node_folder, report
from launcher.launch.processes import STOP_SIGNALS, Stopwatch, descendants, is_frozen, kill_all
from launcher.launch.relay import Relay
from launcher.launch.stalls import StallFolder, StallRecord, behind, explain, is_deadlock, waiting_in

EXIT = "exit"
"""The phase after a rank has reported its outcome."""
EXIT_LIMIT_S = 30.0
DONE = "done"
"""The phase of a supervised rank that ended cleanly and waits for the others, as while rank 0 exports."""
STACKS_FILE = "stacks"
"""The file in the node's folder by which the daemon asks for every rank's stacks."""
LEAST_CONNECT_S = 120.0
"""NCCL's start is slow on many nodes, however short the steps are."""

_TICK_S = 0.2
_ANSWER_S = 10.0
_COLLECTIVE_PHASES = ("start", "connect", "compile", "step", "evaluate", "save", "probe")
"""The phases in which a rank may wait for others."""
_BEAT = struct.Struct("16sqq")
_PROGRESS = slice(_BEAT.size, _BEAT.size + 8)
_QUIT_FLAG = _PROGRESS.stop
_DUMP_SIGNAL = signal.SIGUSR2
_DOING = {
    "load": "starting",
    "prepare": "preparing the data",
    "start": "meeting the other ranks and loading",
    "connect": "connecting to the other ranks",
    "compile": "compiling step {}",
    "step": "in step {}",
    "evaluate": "evaluating step {}",
    "save": "saving step {}",
    "export": "exporting",
    EXIT: "exiting",
    DONE: "waiting for the other ranks to end",
    "probe": "examining its node and the network",
}


class Watchdog:
    """The rank's handle on its watchdog. This forks, so create it before any model or thread."""

    def __init__(self, rank: int, run: Path, hang_timeout_s: float) -> None:
        self._page = mmap.mmap(-1, mmap.PAGESIZE)
        self._beats = 0
        self.beat("load", 0)
        self._stacks = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 - for the process's whole life
        faulthandler.register(_DUMP_SIGNAL, self._stacks, all_threads=True)
        lifeline, held_end = os.pipe()
        watched, records = psutil.Process(), StallFolder(run, rank)
        watchdog_end, rank_end = Pipe()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                os.close(held_end)
                for number in (*STOP_SIGNALS, _DUMP_SIGNAL, signal.SIGHUP):
                    signal.signal(number, signal.SIG_IGN)
                watcher = _WatchdogProcess(
                    watched, rank, run, self._page, self._stacks.fileno(), watchdog_end
                )
                watcher.watch(lifeline, hang_timeout_s)
            finally:
                os._exit(0)
        os.close(lifeline)
        watchdog_end.close()
        threading.Thread(target=_answer, args=(rank_end, records), name="recorder", daemon=True).start()

    def beat(self, phase: str, step: int) -> None:
        self._beats += 1
        self._page[: _BEAT.size] = _BEAT.pack(phase.encode(), step, self._beats)

    def show_progress(self, count: int) -> None:
        self._page[_PROGRESS] = count.to_bytes(8)

    @property
    def wants_exit(self) -> bool:
        """Whether the watchdog asks the rank to exit, which gives the launcher a status and not a signal."""
        return bool(self._page[_QUIT_FLAG])


def limit_s(phase: str, hang_timeout_s: float) -> float:
    """Return how long a phase may go without progress. Raising `hang_timeout_s` raises every limit."""
    fixed = {"step": hang_timeout_s, "probe": hang_timeout_s, EXIT: EXIT_LIMIT_S}
    fixed["connect"] = max(hang_timeout_s, LEAST_CONNECT_S)
    fixed |= dict.fromkeys(("prepare", DONE), float("inf"))
    return fixed.get(phase, max(3600, 6 * hang_timeout_s) * (12 if phase == "export" else 1))


def _answer(watchdog: Connection, records: StallFolder) -> None:
    """Answer the watchdog from a thread of the rank, whose memory holds torch's flight recorder."""
    with suppress(EOFError, OSError):
        while True:
            watchdog.recv_bytes()
            watchdog.send_bytes((waiting_in() or "").encode())
            records.dump()


class _Peers:
    """The progress of other ranks, shared between watchdogs through one file's modification time.

    A rank that has done its part of a long step waits for the slowest, and is not hung while that one
    advances. The file is used only in a phase that lasts longer than `every_s`, and only by a thread,
    so that a stalled file system cannot stop the watchdog. With a relay, there is a file for each direction.
    """

    def __init__(self, touched: Path, watched: Path, every_s: float) -> None:
        self.modified_ns = 0
        self._touched, self._watched, self._every_s = touched, watched, every_s

    def exchange(self, phase: Callable[[], object], progress: Callable[[], object]) -> None:
        last_phase, last_progress = phase(), progress()
        while True:
            time.sleep(self._every_s)
            now_phase, now_progress = phase(), progress()
            with suppress(OSError):
                if now_phase == last_phase and now_progress != last_progress:
                    self._touched.touch()
                elif now_phase == last_phase:
                    # NFS may answer a plain stat from its cache, but not an open.
                    with self._watched.open("rb") as file:
                        self.modified_ns = os.fstat(file.fileno()).st_mtime_ns
            last_phase, last_progress = now_phase, now_progress


class _WatchdogProcess:
    def __init__(
        self,
        process: psutil.Process,
        rank: int,
        run: Path,
        page: mmap.mmap,
        stacks: int,
        recorder: Connection,
    ) -> None:
        self._process, self._rank, self._page, self._stacks = process, rank, page, stacks
        self._stacks_path = run / "logs" / f"stacks-{rank:05d}.txt"
        self._relay = relay = Relay.of_rank()
        shared = run / "logs" / ".progress"
        self._progress_paths = (relay.own_progress, relay.any_progress) if relay else (shared, shared)
        self._who = f"Rank {rank} on {this_host()}"
        self._lifeline = -1
        self._recorder, self._records = recorder, StallFolder(run, rank)
        self._ranks = int(os.environ.get("WORLD_SIZE", "1"))
        self._is_deadlocked = False

    def watch(self, lifeline: int, hang_timeout_s: float) -> None:
        self._lifeline, folder = lifeline, node_folder()
        peers = _Peers(*self._progress_paths, max(hang_timeout_s / 10, _TICK_S))
        threading.Thread(target=peers.exchange, args=(self._beat, self._progress), daemon=True).start()
        if self._ranks > 1:
            every_s = max(hang_timeout_s / 5, _TICK_S)
            threading.Thread(target=self._record_stalls, args=(peers, every_s), daemon=True).start()
        last_signs, idle_for, frozen_for = None, Stopwatch(), Stopwatch()
        while self._lives_for(_TICK_S):
            beat = self._beat()
            signs = (beat,) if beat[0] == EXIT else (beat, self._progress(), peers.modified_ns)
            if signs != last_signs:
                last_signs = signs
                idle_for.reset()
            if not is_frozen(self._process):
                frozen_for.reset()
            limit = limit_s(beat[0], hang_timeout_s)
            if self._is_deadlocked:  # A long limit is for compiling or saving, which no rank is doing.
                limit = min(limit, limit_s("connect", hang_timeout_s))
            overdue = idle_for.read() > limit or frozen_for.read() > hang_timeout_s
            if overdue or (folder and (folder / STACKS_FILE).exists()):
                self._end_hang(limit if overdue else None)
                return
        if self._beat()[0] not in (EXIT, DONE):
            self._report_death()

    def _record_stalls(self, peers: _Peers, every_s: float) -> None:
        """Publish this rank's stall record. This runs in a thread, in case the file system stalls."""
        last_signs, all_stalls = None, list[StallRecord]()
        published = True  # A start that was killed may have left a record.
        while True:
            signs = (self._beat(), self._progress(), peers.modified_ns)
            if signs == last_signs and signs[0][0] in _COLLECTIVE_PHASES:
                self._records.publish(stall := self._ask(min(every_s, _ANSWER_S)))
                if self._relay:
                    self._relay.publish(stall)
                published = True
                if self._rank == 0:
                    before, all_stalls = all_stalls, self._all_stalls()
                    self._is_deadlocked = all_stalls == before and is_deadlock(all_stalls, self._ranks)
            elif published:
                self._records.withdraw()
                if self._relay:
                    self._relay.withdraw(self._rank)
                published, all_stalls, self._is_deadlocked = False, [], False
            last_signs = signs
            time.sleep(every_s)

    def _all_stalls(self, kept: Path | None = None) -> list[StallRecord]:
        return self._relay.all_stalls() if self._relay else self._records.read(self._ranks, kept)

    def _ask(self, timeout_s: float) -> StallRecord:
        with suppress(EOFError, OSError):
            while self._recorder.poll():
                self._recorder.recv_bytes()  # a late answer to an earlier question
            self._recorder.send_bytes(b"")
            if self._recorder.poll(timeout_s):
                collective = self._recorder.recv_bytes().decode() or None
                return StallRecord(rank=self._rank, host=this_host(), collective=collective)
        return StallRecord(rank=self._rank, host=this_host(), answered=False)

    def _beat(self) -> tuple[str, int, int]:
        phase, step, count = _BEAT.unpack(self._page[: _BEAT.size])
        return phase.rstrip(b"\0").decode(), step, count

    def _progress(self) -> bytes:
        return self._page[_PROGRESS]

    def _doing(self) -> str:
        phase, step, _ = self._beat()
        return _DOING.get(phase, f"in its phase `{phase}`").format(step)

    def _lives_for(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        # The pipe closes at once, unless a child of the rank has inherited it.
        while not select.select([self._lifeline], [], [], min(seconds, _TICK_S))[0]:
            if os.getppid() != self._process.pid:
                return False
            if time.monotonic() >= deadline:
                return True
        return False

    def _report_death(self) -> None:
        killer = self._fatal_signal()
        if killer == signal.SIGABRT:  # This is how NCCL's own watchdog ends a hang.
            self._records.keep()
        how = f"was killed by {killer.name}" if killer else "died"
        hint = " (out of memory?)" if killer == signal.SIGKILL else ""
        self._report(Kind.CRASHED, f"{self._who} {how}{hint} while {self._doing()}.", signal=killer)

    def _fatal_signal(self) -> signal.Signals | None:
        # Only the parent can wait for the status, but /proc shows it until the parent has done so.
        with suppress(OSError, ValueError):
            status = int(Path(f"/proc/{self._process.pid}/stat").read_text().split()[-1])
            if os.WIFSIGNALED(status):
                return signal.Signals(os.WTERMSIG(status))
        return None

    def _end_hang(self, exceeded_s: float | None) -> None:
        frozen, doing, exiting = is_frozen(self._process), self._doing(), self._beat()[0] in (EXIT, DONE)
        where = self._write_stacks(frozen, doing)
        if exiting:
            if exceeded_s is not None:
                _print(f"{self._who} did not exit within {EXIT_LIMIT_S:.0f} s, and was ended. {where}")
        elif frozen:
            self._records.keep()
            self._report(Kind.CRASHED, f"{self._who} froze while {doing}. {where}")
        # With no supervisor to choose among the reports, a frozen rank reports first, and then rank 0.
        elif exceeded_s is not None and (node_folder() or self._lives_for(2 if self._rank == 0 else 5)):
            self._report_hang(f"it was {doing} for more than {exceeded_s:g} s without progress", where)
        elif self._relay:  # The watchdog that reported the hang has kept only its own node's records.
            self._records.keep()
        # A daemon ends all ranks together, so that none reports the loss of another.
        if node_folder() and not self._lives_for(EXIT_LIMIT_S):
            return
        self._page[_QUIT_FLAG] = 1
        with suppress(psutil.Error):
            self._process.resume()
        if self._lives_for(3):
            others = [each for each in descendants(self._process.pid) if each.pid != os.getpid()]
            kill_all([*others, self._process])

    def _report_hang(self, what: str, where: str) -> None:
        message, about = f"{self._who} hung: {what}.", {}
        if kept := self._records.keep():
            stalls = self._all_stalls(kept)
            folders = f"{kept.parent}/hang-* on each node" if self._relay else kept
            message += f"\n{explain(stalls, self._ranks)}\ntorch's flight recorder is in {folders}."
            late = behind(stalls)
            if len({each.host for each in late}) == 1:
                about = {"rank": late[0].rank, "host": late[0].host, "behind": True}
        elif self._ranks > 1 and not self._lives_for(5):
            return  # The watchdog that has the records reported first.
        self._report(
            Kind.HUNG, f"{message} {where} If it was only slow, raise recovery.hang_timeout_s.", **about
        )

    def _write_stacks(self, frozen: bool, doing: str) -> str:
        with suppress(psutil.Error):
            self._process.send_signal(_DUMP_SIGNAL)
            self._process.resume()  # A frozen rank has to run for a moment to write them.
            # They come in many small writes, and the main thread's come last.
            size = 0
            for _ in range(5):
                time.sleep(_TICK_S)
                before, size = size, os.fstat(self._stacks).st_size
                if 0 < size == before:
                    break
            if frozen:
                self._process.suspend()
        stacks = os.pread(self._stacks, 2**20, 0).decode(errors="replace")
        stacks = stacks or "No stacks: it is blocked in the kernel, on a file system or a driver.\n"
        try:
            self._stacks_path.parent.mkdir(parents=True, exist_ok=True)
            with self._stacks_path.open("a", encoding="utf-8") as file:
                file.write(f"{time.strftime('%F %T')} {self._who}, {doing}:\n{stacks}\n")
        except OSError:
            return f"Its stacks:\n{stacks}"
        return f"Python stacks are in {self._stacks_path.parent}/stacks-*.txt."

    def _report(self, kind: Kind, message: str, **about: object) -> None:
        if not report(Outcome(kind=kind, rank=self._rank, message=message).model_copy(update=about)):
            _print(message)


def _print(message: str) -> None:
    with suppress(OSError):
        print(message, file=sys.stderr, flush=True)
