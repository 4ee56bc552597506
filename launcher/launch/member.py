"""Any node but the first of nodes that start themselves: run a daemon for the supervisor on node 0."""

import logging
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from launcher.core.lock import SUPERVISOR_LOCK
from launcher.core.ranks import this_host
from launcher.launch import letters
from launcher.launch.letters import Begin, FromHead, Hello, Leave, Ready, ToHead, Welcome, read_letter
from launcher.launch.nodes import HEARTBEAT_S, Ended, Heartbeat, Host, Kill, Nodes, Start, StopRanks
from launcher.launch.place import Place
from launcher.launch.policy import QUIT_MESSAGE, Kind, Outcome, Reason
from launcher.launch.processes import Stopwatch
from launcher.launch.relay import Signs
from launcher.launch.rendezvous import REMIND_EVERY_S, Line
from launcher.launch.supervisor import StopRequests
from launcher.recipe.schema import Recipe

log = logging.getLogger(__name__)

_RETRY_S = 0.5


class _Connection(Line):
    def __init__(self, place: Place) -> None:
        super().__init__(place)
        self._node_rank = place.node_rank
        self.refusal: str | None = None

    def say(self, message: Any) -> None:
        letter = ToHead(session=self.session, node_rank=self._node_rank, host=this_host(), message=message)
        self.send(letter.model_dump_json().encode())

    def hear(self) -> FromHead | None:
        return None if (content := self.receive()) is None else read_letter(FromHead, content)

    def close(self) -> None:
        self.say(Leave(refusal=self.refusal))
        super().close()


def send_refusal(place: Place, refusal: str) -> None:
    """Tell node 0 of this node's bad input, so that it does not wait in vain."""
    log.info("Waiting up to %g s to tell node 0.", letters.FAREWELL_S)
    deadline = time.monotonic() + letters.FAREWELL_S
    while time.monotonic() < deadline:
        with closing(_Connection(place)) as line:
            line.refusal = refusal
            while not (line.address or line.problem) and time.monotonic() < deadline:
                time.sleep(0.05)
        if line.address:
            return
        time.sleep(_RETRY_S)


class _OwnNode(Nodes):
    """One daemon, whose watchdogs' signs go to the supervisor on node 0."""

    def __init__(self, host: Host, recipe: Recipe) -> None:
        super().__init__([host], recipe.recovery)
        self.unsent: list[Signs] = []

    def _share(self, signs: Signs) -> None:
        self.unsent.append(signs)


class Member:
    def __init__(
        self,
        place: Place,
        host: Host,
        recipe: Recipe,
        arguments: Sequence[str],
        settings: Mapping[str, str],
        if_finished: Callable[[], Outcome | None],
    ) -> None:
        """`if_finished` looks at the run itself. Node 0 of a finished run may have gone for good."""
        self._place, self._arguments, self._if_finished = place, list(arguments), if_finished
        self._run, self._patience_s = Path(recipe.output), recipe.recovery.join_timeout_s
        self._hello = Hello(process=secrets.randbits(63), settings=dict(settings))
        self._nodes, self._stop_requests = _OwnNode(host, recipe), StopRequests()
        self._node = self._nodes.all[0]
        # A node that is cut off gives up first, so that its ranks are gone before others take their place.
        self._silence_limit_s = self._nodes.silence_limit_s * 2 / 3
        self._head = f"Node 0 at {place.head}, port {place.port},"

    def run(self) -> Outcome:
        """Serve one node 0 after another, until one says how the command ends."""
        self._stop_requests.catch_signals()
        waited = _Wait()
        with closing(self._nodes):
            while not (outcome := self._make_idle() or self._reason_to_give_up(waited)):
                with closing(_Connection(self._place)) as line:
                    answer = self._join(line, waited)
                    if isinstance(answer, Welcome):
                        answer, waited = self._serve(line, answer), _Wait()
                if answer:
                    return answer
                time.sleep(_RETRY_S)
        return outcome

    def _poll(self) -> list[Outcome]:
        outcomes = []
        for _, happened in self._nodes.poll():
            if isinstance(happened, Reason):
                self._stop_requests.stop(happened)
            else:
                outcomes.append(happened)
        return outcomes

    def _make_idle(self) -> Outcome | None:
        """Have a daemon without ranks, or return why there is none."""
        if self._node.is_connected and not self._node.idle:
            self._node.send(Kill(stacks=False))
            while self._node.is_connected and not self._node.idle and not self._stop_requests.quit_now:
                self._poll()
        self._nodes.unsent.clear()
        if not self._node.is_connected:
            self._nodes.connect(self._node)
        while not (self._node.idle or self._stop_requests.reason):
            if failures := self._poll():
                return failures[0]
        return None

    def _reason_to_give_up(self, waited: "_Wait") -> Outcome | None:
        if self._stop_requests.quit_now:
            return Outcome(kind=Kind.INTERRUPTED, message=QUIT_MESSAGE)
        if reason := self._stop_requests.reason:
            message = f"{this_host()} was stopped by {reason}, out of touch with node 0. "
            return Outcome(kind=Kind.STOPPED, message=message + "To resume, run the same command again.")
        if waited.problem is None:
            return None
        is_late = waited.seconds > self._patience_s
        if is_late or waited.seconds > waited.look_at_s:
            waited.look_at_s = waited.seconds + letters.FAREWELL_S
            if finished := self._if_finished():
                return finished
        said = f"{self._head} has not answered: {waited.problem}."
        if is_late:
            message = (
                f"{said} Giving up after {self._patience_s:g} s (recovery.join_timeout_s). Check that it "
                "runs, and that --head is its name or address."
            )
            return Outcome(kind=Kind.FAILED, message=message)
        if waited.seconds > waited.remind_at_s:
            waited.remind_at_s = waited.seconds + REMIND_EVERY_S
            log.info("%s Waiting for it.", said)
        return None

    def _join(self, line: _Connection, waited: "_Wait") -> Welcome | Outcome | None:
        """Return node 0's answer, or None if this connection brings none."""
        line.say(self._hello)
        while self._node.idle and not self._stop_requests.reason:
            self._poll()
            problem = line.problem  # Read first, since a last message may precede it.
            match letter.message if (letter := line.hear()) else None:
                case Welcome() as welcome:
                    return welcome
                case Ended(outcome=outcome):
                    return outcome
            is_late = line.address and waited.seconds > self._patience_s
            if problem or is_late or line.unanswered.read() > self._silence_limit_s:
                waited.problem = problem or "it is silent"
                break
        return None

    def _serve(self, line: _Connection, welcome: Welcome) -> Outcome | None:
        """Pass messages between node 0 and the daemon. Return None if either is lost."""
        if welcome.mark is not None and not self._sees(welcome.mark):
            line.refusal = (
                f"{this_host()} does not see node 0's folder {self._run.absolute()}. Mount one shared file "
                "system there on all nodes, or set checkpoint.remote to a bucket, so that they need none."
            )
            return Outcome(kind=Kind.REFUSED, message=line.refusal)
        log.info(
            "Joined node 0 at %s as node %d. The run's log is there.", line.address, self._place.node_rank
        )
        silence, since_beat, told, is_ready = Stopwatch(), Stopwatch(), None, False
        while not self._stop_requests.quit_now:
            for outcome in self._poll():
                line.say(Ended(outcome=outcome))
            if not self._node.is_connected:
                log.warning("This node's daemon is lost. Starting another.")
                return None
            while self._nodes.unsent:
                line.say(self._nodes.unsent.pop(0))
            if self._node.idle and not is_ready:
                is_ready = True
                line.say(Ready())
            if (reason := self._stop_requests.reason) and reason != told:
                log.info("Asking all nodes to save and stop, because of %s.", told := reason)
                line.say(StopRanks(reason=reason))
            if since_beat.read() > HEARTBEAT_S:
                since_beat.reset()
                line.say(Heartbeat())

            problem = line.problem
            while letter := line.hear():
                silence.reset()
                match letter.message:
                    case Ended(outcome=outcome):
                        return outcome
                    case Begin() as begin if is_ready and line.address:
                        is_ready = False
                        self._start(begin, line.address)
                    case StopRanks() | Kill() | Signs() as message if not is_ready:
                        self._node.send(message)
            if problem or silence.read() > self._silence_limit_s:
                why = problem or f"it has been silent for {self._silence_limit_s:.0f} s"
                log.warning("%s is lost: %s.", self._head, why)
                return None
        return None

    def _start(self, begin: Begin, head: str) -> None:
        self._node.idle = None
        self._node.send(
            Start(
                arguments=self._arguments,
                slots=self._node.host.slots,
                head=head,
                peer=head,
                is_private=True,
                **begin.model_dump(exclude={"type"}),
            )
        )

    def _sees(self, mark: int) -> bool:
        with suppress(OSError):
            for folder in (self._run.parent, self._run, self._run / SUPERVISOR_LOCK):
                with suppress(PermissionError):
                    list(folder.iterdir())  # This clears NFS's cache of missing names.
            return (folder / letters.MARK_FILE).read_bytes() == str(mark).encode()
        return False


class _Wait:
    """One wait for node 0, over any number of connections."""

    def __init__(self) -> None:
        self._since = time.monotonic()
        self.problem: str | None = None
        self.remind_at_s, self.look_at_s = 0.0, letters.FAREWELL_S

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._since
