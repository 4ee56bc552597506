"""Connect the supervisor to each node's daemon, by JSON lines on the daemon's standard streams.

A pipe, ssh and srun all carry these. They need no port, and their end tells each side that the other is gone.
"""

import os
import selectors
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from launcher.core.errors import InputError
from launcher.launch.policy import Kind, Outcome, Reason
from launcher.launch.processes import Stopwatch
from launcher.recipe.sections import Recovery

BEAT_S = 1.0
Entry = Callable[[Sequence[str]], None]
"""What each rank runs, given the arguments of Start."""
START_LIMIT_S = 600
"""For a keeper's first word. A thousand ranks' worth of nodes import torch from one file system."""
_TICK_S = 0.05


class Setup(BaseModel):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    say: Literal["setup"] = "setup"
    name: str
    env: dict[str, str] = Field(repr=False)
    """Here and not on a command line, where every user of the node could read a token."""
    folder: bytes
    """The supervisor's working folder. srun's --chdir or a container would give the keeper another."""
    shared: bytes | None
    """A folder that the supervisor has made in the run's."""
    patience_s: float | None
    """After this long without a word from the supervisor, the keeper kills its ranks."""


class Start(BaseModel):
    say: Literal["start"] = "start"
    arguments: list[str]
    nodes: int
    node_rank: int
    slots: int
    head: str
    port: int
    peer: str
    """The address of some other node, which shows the interface to use."""


class StopRanks(BaseModel):
    """Downwards an order. Upwards, news of a signal that the keeper got."""

    say: Literal["stop"] = "stop"
    reason: Reason


class Kill(BaseModel):
    say: Literal["kill"] = "kill"
    stacks: bool


class Beat(BaseModel):
    say: Literal["beat"] = "beat"


class Idle(BaseModel):
    """No rank runs on the node: the first word of a keeper, and its answer to Kill."""

    say: Literal["idle"] = "idle"
    port: int
    """Free a moment ago."""
    ssh_client: str
    ssh_server: str
    """The two ends of the ssh connection, or empty."""


class Ended(BaseModel):
    say: Literal["ended"] = "ended"
    outcome: Outcome


Order = Setup | Start | StopRanks | Kill | Beat
News = Idle | Ended | StopRanks | Beat
ORDER: TypeAdapter[Order] = TypeAdapter(Annotated[Order, Field(discriminator="say")])
NEWS: TypeAdapter[News] = TypeAdapter(Annotated[News, Field(discriminator="say")])


def encode(message: Order | News) -> bytes:
    return message.model_dump_json().encode() + b"\n"


@dataclass(frozen=True)
class Host:
    name: str
    slots: int
    """Ranks."""
    command: Sequence[str]
    """Starts a keeper there."""
    address: str | None = None
    """For the other nodes. None for the one at which ssh finds it."""
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    remote: bool = True
    advice: str = ""
    """What to check if it cannot be reached."""


def daemon_command(task: str) -> list[str]:
    python = os.environ.get("PRETRAIN_NODE_PYTHON") or sys.executable
    # -P: the working folder's `data` or `kernels` must not hide a package.
    return [python, "-P", "-m", "launcher.cli.node", task]


def this_machine(name: str, slots: int, task: str) -> Host:
    return Host(name, slots, daemon_command(task), address="127.0.0.1", remote=False)


class Node:
    def __init__(self, host: Host) -> None:
        self.host = host
        self.process: subprocess.Popen[bytes] | None = None
        self.idle: Idle | None = None
        """The keeper's last word while no rank runs there."""
        self.has_spoken = False
        self.silence = Stopwatch()
        self.unread = b""
        self.unsent = b""

    def send(self, order: Order) -> None:
        self.unsent += encode(order)
        self.flush()

    def flush(self) -> None:
        """Send what the pipe takes. An order to start holds the recipe's modules, and may not fit at once."""
        # A keeper that is gone, or reads no more, shows by its silence.
        if self.unsent and self.process and self.process.stdin:
            with suppress(OSError):
                self.unsent = self.unsent[os.write(self.process.stdin.fileno(), self.unsent) :]


class Nodes:
    """All of a job's nodes. Ranks go to the first ones, and the rest stand by."""

    def __init__(self, hosts: Sequence[Host], recovery: Recovery, shared: Path | None = None) -> None:
        """`shared` is a folder that exists while the job runs, and that every node must see."""
        self._shared = os.fsencode(shared.absolute()) if shared else None
        self.all = [Node(host) for host in hosts]
        self.silence_limit_s = recovery.silence_timeout_s or min(max(recovery.hang_timeout_s, 15.0), 90.0)
        self._selector = selectors.DefaultSelector()
        self._since_beat = Stopwatch()

    @property
    def connected(self) -> list[Node]:
        return [node for node in self.all if node.process]

    def connect(self, node: Node) -> None:
        # In a session of its own, out of Ctrl-C's reach: ssh and srun would end the ranks during their save.
        try:
            process = subprocess.Popen(
                node.host.command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
            )
        except OSError as error:
            raise InputError(
                f"Cannot run {node.host.command[0]} to reach {node.host.name}: {error.strerror}. "
                "Install it, or put it on the PATH."
            ) from None
        assert process.stdin and process.stdout
        node.process, node.idle, node.has_spoken = process, None, False
        node.unread = node.unsent = b""
        node.silence.reset()
        self._selector.register(process.stdout, selectors.EVENT_READ, node)
        # A node that is cut off gives up first, so that its ranks are gone before others take their place.
        patience_s = self.silence_limit_s * 2 / 3 if node.host.remote else None
        env, folder = dict(node.host.env), os.fsencode(Path.cwd())
        node.send(
            Setup(name=node.host.name, env=env, folder=folder, shared=self._shared, patience_s=patience_s)
        )
        os.set_blocking(process.stdin.fileno(), False)

    def poll(self) -> list[tuple[Node, Outcome | Reason]]:
        """Wait a moment, and return what has happened: ranks that ended, nodes lost, signals to keepers."""
        if self._since_beat.read() > BEAT_S:
            self._since_beat.reset()
            for node in self.connected:
                node.send(Beat())
        for node in self.connected:
            node.flush()
        happened: list[tuple[Node, Outcome | Reason]] = []
        for key, _ in self._selector.select(_TICK_S):
            happened += [(key.data, each) for each in self._read(key.data, key.fd)]
        for node in self.connected:
            limit_s = self.silence_limit_s if node.has_spoken else START_LIMIT_S
            if node.silence.read() > limit_s:
                hint = " (recovery.silence_timeout_s)" * node.has_spoken
                happened.append((node, self._lose(node, f"it has been silent for {limit_s:.0f} s{hint}")))
        return happened

    def close(self) -> None:
        """Keepers kill their ranks and exit when their input ends."""
        for node in self.connected:
            assert node.process and node.process.stdin
            node.process.stdin.close()
        deadline = time.monotonic() + 10
        for node in self.connected:
            # One that is still importing has no ranks, and would not notice for a while.
            self._disconnect(node, max(0, deadline - time.monotonic()) if node.has_spoken else 0)

    def _read(self, node: Node, descriptor: int) -> Iterator[Outcome | Reason]:
        if not (chunk := os.read(descriptor, 65536)):
            yield self._lose(node, None)
            return
        *lines, node.unread = (node.unread + chunk).split(b"\n")
        for line in filter(None, lines):
            try:
                news = NEWS.validate_json(line)
            except ValidationError:
                print(f"{node.host.name}: {line.decode(errors='replace')}", file=sys.stderr)
                continue
            if isinstance(news, Ended) and not node.has_spoken:  # The keeper cannot work there, and leaves.
                self._disconnect(node, 1)
                yield news.outcome
                return
            node.has_spoken = True
            node.silence.reset()
            match news:
                case Idle():
                    node.idle = news
                case Ended():
                    yield news.outcome
                case StopRanks():
                    yield news.reason

    def _lose(self, node: Node, why: str | None) -> Outcome:
        status = self._disconnect(node, 0 if why else 1)
        how = f"signal {signal.Signals(-status).name}" if status < 0 else f"status {status}"
        why = why or f"{node.host.command[0] if node.host.remote else 'its keeper'} ended with {how}"
        if node.has_spoken:
            message = f"Node {node.host.name} is lost: {why}."
        else:
            message = f"Node {node.host.name} could not be started: {why}. {node.host.advice}".rstrip()
        return Outcome(kind=Kind.NODE_LOST, host=node.host.name, message=message)

    def _disconnect(self, node: Node, grace_s: float) -> int:
        process, node.process, node.idle = node.process, None, None
        assert process and process.stdin and process.stdout
        self._selector.unregister(process.stdout)
        process.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            process.wait(grace_s)
        if node.host.remote and process.poll() is None:
            process.terminate()  # srun passes this on, and a killed one would leave its step running.
            with suppress(subprocess.TimeoutExpired):
                process.wait(1)
        process.kill()
        process.stdout.close()
        return process.wait()
