"""One start of the ranks on a set of nodes, from the order to start until all of them are gone."""

import logging
import signal
import time
from collections.abc import Sequence
from types import FrameType

from launcher.launch.messages import Kill, Start, Stop
from launcher.launch.network import is_loopback
from launcher.launch.nodes import Node, Nodes
from launcher.launch.outcomes import QUIT_MESSAGE, Kind, Outcome, Reason, weightiest
from launcher.launch.processes import STOP_SIGNALS

log = logging.getLogger(__name__)

_ECHO_WAIT_S = 2.0
"""How long to wait for the cause, when only its effects have been reported."""


class Wishes:
    """What the user and the cluster have asked of the supervisor."""

    def __init__(self) -> None:
        self.reason: Reason | None = None
        self.out_of_time = False
        self._interrupts = 0

    @property
    def quit_now(self) -> bool:
        return self._interrupts > 1

    def stop(self, reason: Reason) -> None:
        self.reason = weightiest([self.reason, reason])

    def note_end_of_job(self) -> None:
        """Slurm is about to kill the supervisor, which must first have requeued the job."""
        self.out_of_time = True

    def catch_signals(self) -> None:
        def handle(number: int, frame: FrameType | None) -> None:
            self._interrupts += number == signal.SIGINT
            self.stop(Reason.ORPHANED if number == signal.SIGHUP else Reason[signal.Signals(number).name])

        for number in STOP_SIGNALS:
            signal.signal(number, handle)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
            signal.signal(signal.SIGHUP, handle)


def gather(nodes: Nodes, wishes: Wishes) -> list[Outcome]:
    """Start a keeper on every node that has none, and wait for them. Returns the nodes' failures."""
    for node in nodes.all:
        if node.process is None:
            nodes.connect(node)
    lost = []
    while not wishes.reason and not all(node.idle for node in nodes.connected):
        lost += _listen(nodes, nodes.all, wishes)
    return lost


def pause(nodes: Nodes, wishes: Wishes, seconds: float) -> None:
    """Let time pass between attempts, while the keepers go on hearing from the supervisor."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline and not wishes.reason:
        _listen(nodes, [], wishes)


def attempt(nodes: Nodes, team: Sequence[Node], arguments: Sequence[str], wishes: Wishes) -> list[Outcome]:
    """Every outcome that was reported, of which there is at least one."""
    ranks = _start(team, arguments)
    outcomes: list[Outcome] = []
    told, deadline = None, float("inf")
    while time.monotonic() < deadline and len({o.rank for o in outcomes if o.is_orderly}) < ranks:
        if wishes.quit_now:
            outcomes.append(Outcome(kind=Kind.INTERRUPTED, message=QUIT_MESSAGE))
            break
        if wishes.out_of_time:
            message = "The job's time ran out before the ranks had saved. Raise slurm.save_margin_s."
            outcomes.append(Outcome(kind=Kind.HUNG, message=message))
            break
        if wishes.reason and wishes.reason != told:
            again = " Press Ctrl-C again to quit without saving." if wishes.reason == Reason.SIGINT else ""
            log.info("Stopping, because of %s.%s", told := wishes.reason, again)
            for node in team:
                node.send(Stop(reason=wishes.reason))
        for outcome in _listen(nodes, team, wishes):
            outcomes.append(outcome)
            # torchrun signals the ranks beside a dead one, so an interruption can be an echo as well.
            echo = outcome.kind == Kind.CUT_OFF or (outcome.kind == Kind.INTERRUPTED and not told)
            echo |= outcome.is_abort
            if not outcome.is_orderly:
                deadline = min(deadline, time.monotonic() + echo * _ECHO_WAIT_S)

    for node in team:
        node.send(Kill(stacks=any(outcome.kind == Kind.HUNG for outcome in outcomes)))
    settled = all(outcome.is_orderly for outcome in outcomes)
    while not wishes.quit_now and any(node.process and not node.idle for node in team):
        late = _listen(nodes, team, wishes)
        # The nodes do not all kill at the same instant, so later ones may report what earlier ones did.
        outcomes += [each for each in late if not (settled or (told and each.kind == Kind.CUT_OFF))]
    return outcomes


def _listen(nodes: Nodes, team: Sequence[Node], wishes: Wishes) -> list[Outcome]:
    outcomes = []
    for node, happened in nodes.poll():
        if isinstance(happened, Reason):
            wishes.stop(happened)
        elif node in team:
            outcomes.append(happened)
        else:
            log.warning("%s It was standing by.", happened.message)
    return outcomes


def _start(team: Sequence[Node], arguments: Sequence[str]) -> int:
    addresses, slots = _addresses(team), [node.host.slots for node in team]
    assert team[0].idle
    port = team[0].idle.port
    for index, node in enumerate(team):
        node.idle = None
        node.send(
            Start(
                arguments=list(arguments),
                nodes=len(team),
                node_rank=index,
                slots=slots[index],
                head=addresses[0],
                port=port,
                peer=addresses[-1 if index == 0 else 0],
            )
        )
    return sum(slots)


def _addresses(team: Sequence[Node]) -> list[str]:
    """A host file may call the supervisor's own machine `localhost`, which means nothing to the others."""
    words = [node.idle for node in team if node.idle]
    outside = (idle.ssh_client for idle in words if idle.ssh_client and not is_loopback(idle.ssh_client))
    supervisor = next(outside, None)
    addresses = []
    for node, idle in zip(team, words, strict=True):
        address = node.host.address or idle.ssh_server or node.host.name
        reached_by_ssh = node.host.address is None
        addresses.append(supervisor if reached_by_ssh and supervisor and is_loopback(address) else address)
    return addresses
