"""What follows an attempt: a restart, a requeue or a stop."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from launcher.launch.events import Event
from launcher.launch.policy import Outcome, Reason, Requeue, Restart, decide
from launcher.recipe.sections import Recovery


def events(name, count, step=5, message=None):
    return [Event(event=name, job="7", step=step, message=message)] * count


def slurm(**facts):
    return SimpleNamespace(**{"is_ending_for_good": False, "preempted": False, "timed_out": False} | facts)


JOB = {"batch_job": "7"}
SPENT = {"events": events("restart", 3)}
TERM = {"stop_reason": Reason.SIGTERM}
LIMIT = {"stop_reason": Reason.TIME_LIMIT}


@pytest.mark.parametrize(
    ("kind", "facts", "expected"),
    [
        ("finished", JOB | LIMIT, ("finish", 0)),
        ("refused", JOB, ("give_up", 2)),
        ("failed", JOB | {"state": slurm(preempted=True)}, ("give_up", 1)),
        *((kind, {}, Restart(1, 0)) for kind in ("crashed", "hung", "cut_off", "node_lost", "unfit")),
        ("crashed", {"events": events("restart", 2)}, Restart(3, 0)),
        ("crashed", {"raised": True}, Restart(1, 0)),
        ("crashed", {"raised": True, "events": events("restart", 2)}, Restart(3, 60)),
        ("crashed", {"raised": True, "events": events("restart", 8), "max_restarts": 9}, Restart(9, 300)),
        ("crashed", {"events": events("restart", 3, step=4)}, Restart(1, 0)),
        ("crashed", SPENT, ("give_up", 1)),
        ("crashed", TERM, ("stop", 1)),
        ("node_lost", {"had_nodes": False}, Restart(1, 20)),
        ("node_lost", JOB | {"had_nodes": False}, ("requeue", "the loss of n2", "n2")),
        ("crashed", JOB, Restart(1, 0)),
        ("crashed", JOB | SPENT, ("requeue", "faults on n2", "n2")),
        ("hung", JOB | SPENT, ("requeue", "repeated faults", None)),
        ("crashed", JOB | SPENT | {"can_record": False}, ("give_up", 1)),
        ("crashed", JOB | SPENT | {"state": slurm(is_ending_for_good=True)}, ("give_up", 1)),
        ("crashed", JOB | SPENT | {"state": slurm(timed_out=True)}, ("requeue", Reason.TIME_LIMIT, None)),
        ("crashed", JOB | {"max_restarts": 0}, ("give_up", 1)),
        ("crashed", JOB | {"events": events("restart", 3) + events("requeue", 3)}, ("give_up", 1)),
        ("stopped", JOB, ("stop", 75)),
        ("stopped", LIMIT, ("stop", 75)),
        ("stopped", JOB | TERM, ("stop", 75)),
        ("stopped", JOB | TERM | {"state": slurm(preempted=True)}, ("requeue", "pre-emption", None)),
        ("stopped", JOB | {"stop_reason": Reason.REQUEST, "state": slurm(preempted=True)}, ("stop", 75)),
        ("stopped", JOB | {"stop_reason": Reason.SIGUSR1}, ("requeue", "SIGUSR1", None)),
        ("stopped", JOB | LIMIT | {"can_record": False}, ("requeue", Reason.TIME_LIMIT, None)),
        ("stopped", JOB | LIMIT | {"max_restarts": 0}, ("requeue", Reason.TIME_LIMIT, None)),
        ("stopped", JOB | LIMIT | {"state": slurm(is_ending_for_good=True)}, ("stop", 75)),
        ("stopped", JOB | LIMIT | {"events": events("requeue", 3)}, ("give_up", 1)),
        (
            "stopped",
            JOB | LIMIT | {"events": events("requeue", 3, message="pre-emption")},
            ("requeue", Reason.TIME_LIMIT, None),
        ),
        (
            "stopped",
            JOB | TERM | {"events": events("requeue", 3), "state": slurm(preempted=True)},
            ("requeue", "pre-emption", None),
        ),
        ("interrupted", TERM, ("stop", 75)),
        ("interrupted", TERM | {"step": 0}, ("stop", 1)),
        ("interrupted", {"stop_reason": Reason.SIGINT, "quit_now": True}, ("stop", 1)),
    ],
)
def test_what_follows_an_attempt(kind, facts, expected):
    facts = {"step": 5, "run": Path("run")} | facts
    outcome = Outcome(kind=kind, message="", host="n2", raised=facts.pop("raised", False))
    recovery = Recovery(max_restarts=facts.pop("max_restarts", 3))
    decision = decide(outcome, facts.pop("events", []), facts.pop("state", None), recovery, **facts)
    if isinstance(decision, Restart):
        assert decision == expected
    elif isinstance(decision, Requeue):
        assert ("requeue", decision.why, decision.avoid) == expected and decision.outcome.status == 75
    else:
        assert (decision.event, decision.outcome.status) == expected
