"""The node daemon, which runs torchrun for each attempt and reports how the ranks end."""

import json
import os
import select
import shutil
import signal
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from launcher.core.errors import TRANSIENT_ERRNOS
from launcher.core.ranks import this_host
from launcher.core.slurm import BACKUP_REQUEUER_VARIABLE, requeue_if_batch_host_lost
from launcher.launch.messages import (
    HEARTBEAT_S,
    TO_DAEMON,
    Ended,
    FromDaemon,
    Heartbeat,
    Idle,
    Kill,
    Setup,
    Start,
    StopRanks,
    encode,
)
from launcher.launch.policy import FOLDER_VARIABLE, Kind, Outcome, Reason, collect
from launcher.launch.processes import (
    STOP_SIGNALS,
    Interval,
    Stopwatch,
    descendants,
    die_with_parent,
    free_port,
    in_group,
    interface_towards,
    is_alive,
    kill_all,
    raise_file_limit,
    warn,
)
from launcher.launch.stalls import RankStatus, Relay
from launcher.launch.watch import STOP_FILE
from launcher.launch.watchdog import STACKS_FILE

Entry = Callable[[Sequence[str]], None]
"""The function that each rank runs, with `Start.arguments`."""
_NODE_DOWN_WAIT_S = 900.0
"""Slurm takes its SlurmdTimeout, 300 s by default, to declare a silent node dead."""
_TICK_S = 0.05
_STACKS_S = 2.0
_RELEASE_S = 300.0
"""How long killed ranks may take to exit. Freeing a terabyte of pinned memory takes minutes."""


class NodeDaemon:
    def __init__(self) -> None:
        # Keep the supervisor's channel away from whatever a rank or a library prints or reads.
        self._input, self._output = os.dup(0), os.dup(1)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        self._unread = b""
        self._attempt: _Attempt | None = None
        self._signalled: list[Reason] = []
        self._heartbeat = Interval(HEARTBEAT_S)
        raise_file_limit()
        for number in STOP_SIGNALS:
            signal.signal(number, lambda n, _: self._signalled.append(Reason.of_signal(n)))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

    def serve(self, load: Callable[[], Entry]) -> None:
        """Serve until the supervisor is gone. `load` does the ranks' imports and returns their entry."""
        wait_s = 0.0
        try:
            while (line := self._read_line()) is None:
                pass
            setup = Setup.model_validate(json.loads(line))
            # The NVML check keeps torch from initialising CUDA to count GPUs, which would rule out forking.
            os.environ.update(setup.env, PRETRAIN_NODE_NAME=setup.name, PYTORCH_NVML_BASED_CUDA_CHECK="1")
            if refusal := _enter_folders(setup):
                self._send(Ended(outcome=refusal))
                return
            warn_if_cannot_requeue()
            self._handle_messages(load(), setup)
            wait_s = _NODE_DOWN_WAIT_S  # The supervisor has fallen silent, and Slurm may not know why yet.
        except (EOFError, BrokenPipeError):
            pass
        finally:
            if self._attempt:
                self._attempt.clean_up()
        requeue_if_batch_host_lost(wait_s, retry=True)

    def _handle_messages(self, entry: Entry, setup: Setup) -> None:
        from launcher.launch.torchrun import choose_start_method

        start_method = choose_start_method()
        self._send_idle()
        silence, timeout_s, private = Stopwatch(), setup.timeout_s, (self._input, self._output)
        while timeout_s is None or silence.read() < timeout_s:
            if (line := self._read_line()) is not None:
                silence.reset()
                match TO_DAEMON.validate_python(json.loads(line)):
                    case Start() as start:
                        self._attempt = _Attempt(start, entry, start_method, private, relay=not setup.shared)
                    case StopRanks(reason=reason) if self._attempt:
                        self._attempt.stop(reason)
                    case Kill(stacks=stacks):
                        self._kill(stacks)
                    case RankStatus() as status if self._attempt and self._attempt.relay:
                        self._attempt.relay.deliver(status)
            while self._signalled:
                self._send(StopRanks(reason=(reason := self._signalled.pop())))
                if reason == Reason.SIGTERM:
                    requeue_if_batch_host_lost()
            self._pass_on_outcomes()
            if self._attempt:
                self._attempt.terminate_if_needed()
                if self._attempt.relay and (own_status := self._attempt.relay.collect()):
                    self._send(own_status)
            self._beat()
        warn(f"{this_host()} has lost its supervisor, and ends its ranks.")

    def _beat(self) -> None:
        if self._heartbeat.is_due():
            self._send(Heartbeat())

    def _kill(self, stacks: bool) -> None:
        if attempt := self._attempt:
            if stacks:
                attempt.tell_ranks(STACKS_FILE)
                time.sleep(_STACKS_S)
            self._pass_on_outcomes()
            self._attempt = None
            attempt.clean_up(self._beat)
        self._send_idle()

    def _pass_on_outcomes(self) -> None:
        for outcome in self._attempt.outcomes() if self._attempt else []:
            self._send(Ended(outcome=outcome))

    def _send_idle(self) -> None:
        client, _, server, _ = os.environ.get("SSH_CONNECTION", "").split() or [""] * 4
        self._send(Idle(port=free_port(), ssh_client=client, ssh_server=server))

    def _send(self, message: FromDaemon) -> None:
        # On a line of its own, whatever a login script may have printed before.
        unsent = b"\n" + encode(message)
        while unsent:
            unsent = unsent[os.write(self._output, unsent) :]

    def _read_line(self) -> bytes | None:
        if b"\n" not in self._unread and select.select([self._input], [], [], _TICK_S)[0]:
            if not (chunk := os.read(self._input, 65536)):
                raise EOFError
            self._unread += chunk
        if b"\n" not in self._unread:
            return None
        line, _, self._unread = self._unread.partition(b"\n")
        return line


class _Attempt:
    def __init__(
        self, start: Start, entry: Entry, start_method: str, private: Sequence[int], *, relay: bool
    ) -> None:
        from launcher.launch.torchrun import run_ranks

        self.folder = Path(tempfile.mkdtemp(prefix="pretrain-"))
        self.relay = Relay(self.folder) if relay else None
        self.unreported = start.slots
        self._terminated: set[int] | None = None
        # Block rather than ignore, so that a rank gets a signal sent before it installs its handlers.
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        pid = os.fork()
        if pid == 0:
            try:
                die_with_parent()
                os.setpgid(0, 0)
                for descriptor in private:
                    os.close(descriptor)
                os.environ[FOLDER_VARIABLE] = str(self.folder)
                # gloo would offer the address of the host's name, which is 127.0.1.1 on Debian and Ubuntu.
                if interface := interface_towards(start.peer):
                    os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
                    if start.is_private:
                        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")  # not as a prefix
                run_ranks(start, entry, start_method, self.folder)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(0)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        self._torchrun = psutil.Process(pid)

    def outcomes(self) -> list[Outcome]:
        gone = not is_alive(self._torchrun)
        outcomes = collect(self.folder)
        self.unreported -= len(outcomes)
        if gone and self.unreported > 0:
            self.unreported = 0
            outcomes.append(Outcome(kind=Kind.CRASHED, message=f"torchrun on {this_host()} died."))
        return outcomes

    def tell_ranks(self, name: str, text: str = "") -> bool:
        try:
            (self.folder / name).write_text(text)
        except OSError:
            return False
        return True

    def stop(self, reason: Reason) -> None:
        if not self.tell_ranks(STOP_FILE, reason) and self._terminated is None:
            self._terminated = set()
            warn(f"{this_host()} cannot write in {self.folder}, so its ranks get TERM.")

    def terminate_if_needed(self) -> None:
        """Send TERM once to each rank, late starters included, if the stop file could not be written."""
        if self._terminated is not None:
            with suppress(psutil.Error):
                for rank in self._torchrun.children():
                    if rank.pid not in self._terminated:
                        self._terminated.add(rank.pid)
                        rank.terminate()

    def clean_up(self, beat: Callable[[], None] = lambda: None) -> None:
        """Kill the ranks, and wait until their GPU memory and the run's lock are released.

        If a rank is stuck in a driver, the heartbeats stop after `_RELEASE_S`, so the node counts as lost.
        """
        # The group also holds the children of ranks that have died, and the ranks if torchrun has.
        processes = [self._torchrun, *descendants(self._torchrun.pid), *in_group(self._torchrun.pid)]
        with suppress(OSError):
            os.killpg(self._torchrun.pid, signal.SIGKILL)
        kill_all(processes)
        shutil.rmtree(self.folder, ignore_errors=True)
        waited = Stopwatch()
        while any(map(is_alive, processes)):
            if waited.read() < _RELEASE_S:
                beat()
            time.sleep(0.01)
        os.waitpid(self._torchrun.pid, 0)


def _enter_folders(setup: Setup) -> Outcome | None:
    """Enter the supervisor's working folder and check the run's. Return the failure, if any."""
    folder = os.fsdecode(setup.folder)
    what = f"the working folder, {folder}"
    remedy = ""
    try:
        os.chdir(folder)
        os.environ["PWD"] = folder
        if setup.shared:
            # In a container without that mount, the ranks would save into a folder that ends with the job.
            shared = Path(os.fsdecode(setup.shared))
            what = f"the run's folder, {shared.parent}"
            remedy = " Or set checkpoint.remote to a bucket, so that they need not share it."
            list(shared.parent.iterdir())  # This clears NFS's cache of missing names.
            shared.stat()
    except OSError as error:
        return Outcome(
            kind=Kind.NODE_LOST if error.errno in TRANSIENT_ERRNOS else Kind.REFUSED,
            message=f"Node {this_host()} does not see {what}: {error.strerror}. All nodes need it at the "
            f"same path, so use a shared file system, and mount it into any container.{remedy}",
        )
    return None


def warn_if_cannot_requeue() -> None:
    if (job := os.environ.get(BACKUP_REQUEUER_VARIABLE)) and not shutil.which("scontrol"):
        warn(
            f"{this_host()} has no scontrol, so it cannot requeue job {job} if the job's first node fails, "
            "and the job would idle until its time limit. Mount Slurm's commands, configuration and munge "
            "socket into the container."
        )
