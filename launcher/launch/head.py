"""Node 0 of nodes that start themselves: admit the others, and show them to the supervisor as its nodes."""

import logging
import secrets
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from launcher.core.files import writing
from launcher.core.lock import SUPERVISOR_LOCK
from launcher.launch import letters
from launcher.launch.letters import Begin, FromHead, Hello, Leave, Ready, ToHead, Welcome, read_letter
from launcher.launch.nodes import HEARTBEAT_S, Ended, Host, Idle, Node, Nodes, Setup, Start, ToDaemon
from launcher.launch.place import Place
from launcher.launch.policy import Kind, Outcome, Reason
from launcher.launch.processes import Stopwatch
from launcher.launch.rendezvous import REMIND_EVERY_S, Mailbox
from launcher.launch.stalls import abridged
from launcher.launch.supervisor import StopRequests
from launcher.recipe.schema import Recipe

log = logging.getLogger(__name__)

_ANSWER_S = 10.0
_Happened = Iterator[tuple[Node, Outcome | Reason]]


class Door:
    """The letters to and from the other nodes. It outlasts the supervisor, to tell them how the run ended."""

    def __init__(self, place: Place, patience_s: float) -> None:
        self.place, self._mailbox = place, Mailbox(place, patience_s)
        self.address = self._mailbox.address
        self._open: set[int] = set()
        self._unseen = set(range(1, place.nodes))

    def send(self, session: int, letter: FromHead) -> None:
        self._mailbox.send(session, letter.model_dump_json().encode())

    def receive(self) -> Iterator[ToHead]:
        for letter in filter(None, (read_letter(ToHead, each) for each in self._mailbox.receive())):
            self._unseen.discard(letter.node_rank)
            if isinstance(letter.message, Hello):
                self._open.add(letter.session)
            elif isinstance(letter.message, Leave):
                self.forget(letter.session)
            yield letter

    def forget(self, session: int) -> None:
        self._open.discard(session)

    def say_farewell(self, outcome: Outcome, stop_requests: StopRequests) -> None:
        """Tell the nodes how the command ends, and wait until they have it, since the store ends with us.

        If starting again cannot change that, also wait a while for the nodes that have not come yet.
        """
        is_final = outcome.kind in (Kind.FINISHED, Kind.REFUSED)
        if is_final and self._unseen:
            log.info(
                "Waiting up to %g s to tell node %s.", letters.FAREWELL_S, abridged(sorted(self._unseen))
            )
        told: set[int] = set()
        waited, since_told = Stopwatch(), Stopwatch()
        while True:
            list(self.receive())
            for session in self._open - told:
                self.send(session, FromHead(message=Ended(outcome=outcome)))
                told.add(session)
                since_told.reset()
            may_come = is_final and self._unseen and waited.read() < letters.FAREWELL_S
            may_answer = self._open and since_told.read() < _ANSWER_S
            if not (may_answer or (may_come and not stop_requests.reason)):
                return
            time.sleep(0.05)


class _Guest(Node):
    """A node rank other than 0, and whichever machine has it now."""

    def __init__(self, node_rank: int, slots: int, door: Door) -> None:
        super().__init__(Host(str(node_rank), slots, command=(), address=door.address))
        self.node_rank, self._door = node_rank, door
        self.hello: ToHead | None = None
        self.rival: tuple[ToHead, float] | None = None
        """A newcomer with the same rank, and when it came. It gets the rank if this node stays silent."""
        self.is_awaited = self.is_training = False
        self.away_since = time.monotonic()

    @property
    def is_connected(self) -> bool:
        return self.is_awaited or self.hello is not None

    def send(self, message: ToDaemon) -> None:
        if self.hello is None or isinstance(message, Setup):
            return
        if isinstance(message, Start):
            self.is_training, self.is_awaited = True, False
            begin = Begin(nodes=message.nodes, node_rank=message.node_rank, port=message.port)
            self._door.send(self.hello.session, FromHead(message=begin))
        elif self.is_training or message.type == "beat":  # The rest was meant for its predecessor.
            self._door.send(self.hello.session, FromHead(message=message))


class GatheredNodes(Nodes):
    """This machine, and nodes that come and go as their platform starts them."""

    start_themselves = True

    def __init__(self, door: Door, host: Host, recipe: Recipe, settings: Mapping[str, str]) -> None:
        super().__init__([replace(host, address=door.address)], recipe.recovery)
        self._door, self._settings, self._patience_s = door, settings, recipe.recovery.join_timeout_s
        self._guests = {rank: _Guest(rank, host.slots, door) for rank in range(1, door.place.nodes)}
        self.all += self._guests.values()
        self._mark = None if recipe.checkpoint.remote else secrets.randbits(63)
        self._mark_path = Path(recipe.output, SUPERVISOR_LOCK, letters.MARK_FILE)
        self._is_marked = self._has_begun = self._is_refused = False
        self._remind_at = float("inf")

    def connect(self, node: Node) -> None:
        if isinstance(node, _Guest):
            node.is_awaited, self._remind_at = True, 0
        else:
            super().connect(node)

    def poll(self) -> list[tuple[Node, Outcome | Reason]]:
        self._has_begun |= any(guest.is_training for guest in self._guests.values())
        happened = super().poll()
        for letter in self._door.receive():
            happened += self._handle(letter)
        for guest in self._guests.values():
            happened += self._check_on(guest)
        absent = [rank for rank, guest in self._guests.items() if guest.is_awaited and not guest.hello]
        if absent and time.monotonic() > self._remind_at:
            self._remind_at = time.monotonic() + REMIND_EVERY_S
            log.info("Waiting for node %s to join at %s.", abridged(absent), self._where())
        return happened

    def close(self) -> None:
        super().close()
        if self._is_marked:
            with suppress(OSError):
                self._mark_path.unlink()

    def _handle(self, letter: ToHead) -> _Happened:
        guest, message = self._guests.get(letter.node_rank), letter.message
        if isinstance(message, Hello):
            yield from self._greet(letter, message)
            return
        if isinstance(message, Leave) and message.refusal:
            yield from self._refuse(letter, f"{_name(letter)} cannot take part. {message.refusal}")
        if guest and guest.rival and guest.rival[0].session == letter.session:
            guest.rival = None  # It has left.
        if not (guest and guest.hello and guest.hello.session == letter.session):
            return
        if isinstance(message, Leave):
            yield from self._drop(guest, "it has left")
            return
        # What it sent before the newcomer came does not show that it is alive.
        if guest.rival and time.monotonic() - guest.rival[1] > 2 * HEARTBEAT_S:
            rival, guest.rival = guest.rival[0], None
            yield from self._refuse(rival, _duplicate(letter, rival))
        if isinstance(message, Ready):
            guest.is_training = False
        idle = Idle(port=0, ssh_client="", ssh_server="")
        for each in self._receive(guest, idle if isinstance(message, Ready) else message):
            yield guest, each

    def _greet(self, letter: ToHead, hello: Hello) -> _Happened:
        ours, theirs = self._settings, hello.settings
        differing = [key for key in {**ours, **theirs} if ours.get(key) != theirs.get(key)]
        if differing or letter.node_rank not in self._guests:
            yield from self._refuse(
                letter,
                f"{_name(letter)} differs from node 0 ({self.all[0].host.name}) in "
                f"{abridged(differing or ['--nodes'])}. Give every node the same recipe, code and flags, "
                "apart from --node-rank.",
            )
            return
        guest = self._guests[letter.node_rank]
        if guest.hello and isinstance(earlier := guest.hello.message, Hello):
            if earlier.process != hello.process:
                guest.rival = letter, time.monotonic()
                return
            yield from self._drop(guest, "its connection broke")
        self._admit(guest, letter)

    def _admit(self, guest: _Guest, letter: ToHead) -> None:
        if self._mark is not None and not self._is_marked:  # Only now does the supervisor hold the lock.
            with writing(self._mark_path):
                self._mark_path.write_text(str(self._mark))
            self._is_marked = True
        guest.hello, guest.host = letter, replace(guest.host, name=letter.host)
        guest.silence.reset()
        self._door.send(letter.session, FromHead(message=Welcome(mark=self._mark)))
        log.info("%s has joined.", _name(letter))

    def _refuse(self, letter: ToHead, message: str) -> _Happened:
        """Turn a node away. At the launch that ends the command, but a stray node must not end a run."""
        outcome = Outcome(kind=Kind.REFUSED, host=letter.host, message=message)
        self._door.send(letter.session, FromHead(message=Ended(outcome=outcome)))
        if self._has_begun:
            log.warning("%s", message)
            return
        self._is_refused = True
        yield self.all[0], outcome

    def _check_on(self, guest: _Guest) -> _Happened:
        guest.is_awaited &= not self._is_refused
        if guest.hello and guest.silence.read() > (limit_s := self.silence_limit_s):
            yield from self._drop(
                guest, f"it has been silent for {limit_s:.0f} s (recovery.silence_timeout_s)"
            )
        if guest.hello is None and guest.rival:
            rival, guest.rival = guest.rival[0], None
            self._admit(guest, rival)
        if (
            guest.hello is None
            and guest.is_awaited
            and time.monotonic() - guest.away_since > self._patience_s
        ):
            guest.is_awaited = False
            message = (
                f"Node {guest.node_rank} has not joined within {self._patience_s:g} s "
                f"(recovery.join_timeout_s). Check that it runs, and that it can reach {self._where()}."
            )
            yield guest, Outcome(kind=Kind.NODE_LOST, host=guest.host.name, message=message)

    def _drop(self, guest: _Guest, why: str) -> _Happened:
        assert guest.hello
        message = f"{_name(guest.hello)} is lost: {why}."
        self._door.forget(guest.hello.session)
        guest.hello, guest.idle, guest.away_since = None, None, time.monotonic()
        if guest.is_training:
            guest.is_training = False
            yield guest, Outcome(kind=Kind.NODE_LOST, host=guest.host.name, message=message)
        elif not self._is_refused:
            guest.is_awaited = True  # The supervisor may be waiting for all nodes, and must not go on.
            log.warning("%s", message)

    def _where(self) -> str:
        return f"{self._door.address}, port {self._door.place.port}"


def _name(letter: ToHead) -> str:
    return f"Node {letter.node_rank} ({letter.host})"


def _duplicate(one: ToHead, other: ToHead) -> str:
    return (
        f"Two nodes have rank {one.node_rank}, on {one.host} and on {other.host}. "
        "Give each node its own --node-rank."
    )
