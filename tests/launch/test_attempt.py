"""Reports that reach the supervisor in an order that real ranks give only now and then."""

from types import SimpleNamespace

import pytest

from launcher.launch.nodes import Idle, Node, this_machine
from launcher.launch.policy import Kind, Outcome, Reason, first_cause
from launcher.launch.supervisor import StopRequests, run_attempt


@pytest.mark.parametrize(
    ("late", "cause"), [(Kind.PEER_LOST, Kind.INTERRUPTED), (Kind.CRASHED, Kind.CRASHED)]
)
def test_a_rank_that_loses_one_that_was_told_to_stop_is_no_fault(late, cause):
    node, idle = Node(this_machine("n1", 2, "train")), Idle(port=1, ssh_client="", ssh_server="")
    node.process, node.idle = SimpleNamespace(stdin=None), idle
    reports = [Kind.INTERRUPTED, late]

    def poll():
        kind = reports.pop(0)
        node.idle = None if reports else idle
        return [(node, Outcome(kind=kind, message=""))]

    (stop_requests := StopRequests()).stop(Reason.TIME_LIMIT)
    outcomes = run_attempt(SimpleNamespace(poll=poll, start_themselves=False), [node], [], stop_requests)
    assert not reports and first_cause(outcomes).kind == cause
