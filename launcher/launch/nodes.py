"""Connect the supervisor to each node's daemon, by JSON lines on the daemon's standard streams.

A pipe, ssh and srun all carry these. They need no port, and EOF tells each side that the other is gone.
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
from launcher.launch.relay import Signs
from launcher.launch.stalls import StallRecord
from launcher.recipe.sections import Recovery

HEARTBEAT_S = 1.0
Entry = Callable[[Sequence[str]], None]
"""The function that each rank runs, with `Start.arguments`."""
START_LIMIT_S = 600
"""The wait for a daemon's first message. Many nodes may be importing torch from one file system."""
_TICK_S = 0.05
_SHARE_EVERY_S = 0.2


class Setup(BaseModel):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    type: Literal["setup"] = "setup"
    name: str
    env: dict[str, str] = Field(repr=False)
    """Variables to set. On a command line, every user of the node could read a token."""
    folder: bytes
    """The supervisor's working folder. srun's --chdir or a container would give the daemon another."""
    shared: bytes | None
    """A folder that the supervisor has made in the run's, or None if the nodes need not share that."""
    timeout_s: float | None
    """The daemon kills its ranks after this long without a message from the supervisor."""


class Start(BaseModel):
    type: Literal["start"] = "start"
    arguments: list[str]
    nodes: int
    node_rank: int
    slots: int
    head: str
    port: int
    peer: str
    """The address of another node, from which the daemon picks the network interface."""
    is_private: bool = False
    """Whether to listen on that interface alone. `head` is then an IP address."""


class StopRanks(BaseModel):
    """To a daemon: tell the ranks to stop. From a daemon: it has received a stop signal."""

    type: Literal["stop"] = "stop"
    reason: Reason


class Kill(BaseModel):
    type: Literal["kill"] = "kill"
    stacks: bool


class Heartbeat(BaseModel):
    type: Literal["beat"] = "beat"


class Idle(BaseModel):
    """No rank runs on the node: a daemon's first message, and its answer to Kill."""

    type: Literal["idle"] = "idle"
    port: int
    """A port that was free a moment ago."""
    ssh_client: str
    ssh_server: str
    """The two ends of the ssh connection, or empty."""


class Ended(BaseModel):
    type: Literal["ended"] = "ended"
    outcome: Outcome


ToDaemon = Setup | Start | StopRanks | Kill | Signs | Heartbeat
FromDaemon = Idle | Ended | StopRanks | Signs | Heartbeat
TO_DAEMON: TypeAdapter[ToDaemon] = TypeAdapter(Annotated[ToDaemon, Field(discriminator="type")])
FROM_DAEMON: TypeAdapter[FromDaemon] = TypeAdapter(Annotated[FromDaemon, Field(discriminator="type")])


def encode(message: ToDaemon | FromDaemon) -> bytes:
    return message.model_dump_json().encode() + b"\n"


@dataclass(frozen=True)
class Host:
    name: str
    slots: int
    """The number of ranks."""
    command: Sequence[str]
    """The command that starts its daemon."""
    address: str | None = None
    """The address that other nodes use. None means the address that ssh connects to."""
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
        """The daemon's last Idle message, or None while ranks run."""
        self.has_started = False
        self.silence = Stopwatch()
        self.unread = b""
        self.unsent = b""
        self.stalls: list[StallRecord] = []

    @property
    def is_connected(self) -> bool:
        """Whether its daemon runs, or is on its way."""
        return self.process is not None

    def send(self, message: ToDaemon) -> None:
        self.unsent += encode(message)
        self.flush()

    def flush(self) -> None:
        """Send what the pipe takes. A Start holds the recipe's modules, and may not fit at once."""
        # Errors can be ignored: a daemon that is gone or stuck runs into the silence timeout.
        if self.unsent and self.process and self.process.stdin:
            with suppress(OSError):
                self.unsent = self.unsent[os.write(self.process.stdin.fileno(), self.unsent) :]


class Nodes:
    """All of a job's nodes. Ranks go to the first ones, and the rest stand by."""

    start_themselves = False
    """If so, the first node is this machine and always has rank 0, and a lost node can only be awaited."""

    def __init__(self, hosts: Sequence[Host], recovery: Recovery, shared: Path | None = None) -> None:
        """`shared` is a folder that exists while the job runs, and that every node must see."""
        self._shared = os.fsencode(shared.absolute()) if shared else None
        self.all = [Node(host) for host in hosts]
        self.silence_limit_s = recovery.silence_timeout_s or min(max(recovery.hang_timeout_s, 15.0), 90.0)
        self._selector = selectors.DefaultSelector()
        self._since_beat, self._since_shared = Stopwatch(), Stopwatch()
        self._has_advanced = self._has_new_stalls = False

    @property
    def connected(self) -> list[Node]:
        return [node for node in self.all if node.is_connected]

    @property
    def _spawned(self) -> list[Node]:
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
        node.process, node.idle, node.has_started = process, None, False
        node.unread = node.unsent = b""
        node.silence.reset()
        self._selector.register(process.stdout, selectors.EVENT_READ, node)
        # A node that is cut off gives up first, so that its ranks are gone before others take their place.
        timeout_s = self.silence_limit_s * 2 / 3 if node.host.remote else None
        env, folder = dict(node.host.env), os.fsencode(Path.cwd())
        node.send(
            Setup(name=node.host.name, env=env, folder=folder, shared=self._shared, timeout_s=timeout_s)
        )
        os.set_blocking(process.stdin.fileno(), False)

    def poll(self) -> list[tuple[Node, Outcome | Reason]]:
        """Wait briefly, and return the ranks' outcomes, lost nodes and signals that daemons received."""
        if self._since_beat.read() > HEARTBEAT_S:
            self._since_beat.reset()
            for node in self.connected:
                node.send(Heartbeat())
        if self._since_shared.read() > _SHARE_EVERY_S:
            self._since_shared.reset()
            self._gather_signs()
        for node in self.connected:
            node.flush()
        happened: list[tuple[Node, Outcome | Reason]] = []
        for key, _ in self._selector.select(_TICK_S):
            happened += [(key.data, each) for each in self._read(key.data, key.fd)]
        for node in self._spawned:
            limit_s = self.silence_limit_s if node.has_started else START_LIMIT_S
            if node.silence.read() > limit_s:
                hint = " (recovery.silence_timeout_s)" if node.has_started else ""
                happened.append((node, self._lose(node, f"it has been silent for {limit_s:.0f} s{hint}")))
        return happened

    def close(self) -> None:
        """Close the daemons' input, at which they kill their ranks and exit."""
        for node in self._spawned:
            assert node.process and node.process.stdin
            node.process.stdin.close()
        deadline = time.monotonic() + 10
        for node in self._spawned:
            # One that is still importing has no ranks, and would not notice for a while.
            self._disconnect(node, max(0, deadline - time.monotonic()) if node.has_started else 0)

    def _read(self, node: Node, descriptor: int) -> Iterator[Outcome | Reason]:
        if not (chunk := os.read(descriptor, 65536)):
            yield self._lose(node, None)
            return
        *lines, node.unread = (node.unread + chunk).split(b"\n")
        for line in filter(None, lines):
            try:
                received = FROM_DAEMON.validate_json(line)
            except ValidationError:
                print(f"{node.host.name}: {line.decode(errors='replace')}", file=sys.stderr)
                continue
            if isinstance(received, Ended) and not node.has_started:
                # The daemon's setup failed, and it exits.
                self._disconnect(node, 1)
                yield received.outcome
                return
            yield from self._receive(node, received)

    def _receive(self, node: Node, received: FromDaemon) -> Iterator[Outcome | Reason]:
        node.has_started = True
        node.silence.reset()
        match received:
            case Idle():
                node.idle, node.stalls = received, []
            case Ended():
                yield received.outcome
            case StopRanks():
                yield received.reason
            case Signs():
                self._has_advanced |= received.advanced
                if received.stalls is not None:
                    node.stalls, self._has_new_stalls = received.stalls, True

    def _gather_signs(self) -> None:
        if self._has_advanced or self._has_new_stalls:
            stalls = [each for node in self.connected for each in node.stalls]
            self._share(Signs(advanced=self._has_advanced, stalls=stalls if self._has_new_stalls else None))
            self._has_advanced = self._has_new_stalls = False

    def _share(self, signs: Signs) -> None:
        for node in self.connected:
            node.send(signs)

    def _lose(self, node: Node, why: str | None) -> Outcome:
        status = self._disconnect(node, 0 if why else 1)
        how = f"signal {signal.Signals(-status).name}" if status < 0 else f"status {status}"
        why = why or f"{node.host.command[0] if node.host.remote else 'its daemon'} ended with {how}"
        if node.has_started:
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
