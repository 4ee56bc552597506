"""What torch's flight recorder tells of a hang. The ranks are real, and so is gloo's recorder."""

import os
import pickle
import re
import socket
import threading
import time

import pytest
import torch
import torch.distributed as dist

from launcher.launch import watchdog
from launcher.launch.policy import FOLDER_VARIABLE
from launcher.launch.stalls import Relay, StallFolder, StallRecord, behind, explain, oldest_unfinished
from launcher.train import trainer
from launcher.train.trainer import Trainer
from tests.launch.jobs import ENDLESS, PRETRAIN
from tests.launch.machines import loopback_hosts

HOST = socket.gethostname()
GATHER = "nccl:_all_gather_base number 7 of group 0"


def stalls(usual, **odd):
    """Of 64 ranks. `rank_9=...` is what that one says instead."""
    return [StallRecord(rank=n, host=f"n{n // 8}", **odd.get(f"rank_{n}", usual)) for n in range(64)]


@pytest.mark.parametrize(
    ("usual", "odd", "late", "said"),
    [
        ({"collective": GATHER}, {"rank_9": {}}, [9], "Rank 9 on n1 is behind, in no collective. Ranks 0, 1"),
        # Its partner in a tensor group has not entered the others' collective either, but only waits.
        ({"collective": GATHER}, {"rank_9": {}, "rank_8": {"collective": "x"}}, [9], "Rank 8 on n1 is in x"),
        ({"collective": GATHER}, {"rank_9": {"answered": False}}, [9], "is behind, not answering"),
        ({"answered": False}, {"rank_9": {}}, [9], "Rank 9 on n1 is behind"),
        (
            {"collective": GATHER},
            {},
            [],
            f"and 60 more on n0, n1, n2, n3 and 4 more are in {GATHER}. No rank",
        ),
        ({"answered": False}, {}, [], "are not answering."),
        ({}, {}, [], "are in no collective."),
    ],
)
def test_the_rank_that_waits_for_nobody_is_behind(usual, odd, late, said):
    ranks = stalls(usual, **odd)
    assert [each.rank for each in behind(ranks)] == late and said in explain(ranks, 64)


def test_a_rank_is_in_its_oldest_collective_that_no_later_one_of_the_group_has_overtaken():
    def entries(*calls):
        return [
            {"process_group": [group, ""], "profiling_name": name, "state": state, "retired": False}
            | {"collective_seq_id": number, "time_created_ns": number}
            for number, (group, name, state) in enumerate(calls)
        ]

    batch = [("1", "send", "scheduled"), ("1", "coalesced", "completed")]
    assert oldest_unfinished(entries(*batch)) is None
    stuck = [("0", "gather", "started"), ("2", "scatter", "scheduled"), ("0", "gather", "scheduled")]
    assert oldest_unfinished(entries(*batch, *stuck, *batch)) == "gather number 2 of group 0"

    # The second has not returned, which shows only where finished calls are retired.
    first, second = entries(("0", "reduce", "completed"), ("1", "gather", "completed"))
    assert oldest_unfinished([first | {"retired": True}, second]) == "gather number 1 of group 1"
    assert oldest_unfinished([first, second], [first | {"retired": True}]) is None


def test_ranks_that_left_no_record_are_named():
    assert explain(stalls({"collective": GATHER})[:62], 64).endswith("no record of rank 62, 63.")


def test_records_are_relayed_without_waiting_for_a_busy_disk(tmp_path, monkeypatch):
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path))
    monkeypatch.setattr(os, "fsync", lambda _: pytest.fail("The daemon sends no heartbeat meanwhile."))
    relay, records = Relay(tmp_path), StallFolder(tmp_path / "run", 0)
    records.publish(stall := StallRecord(rank=0, host=HOST))
    relay.deliver(relay.collect())
    assert records.read(1) == [stall]


@pytest.mark.slow
def test_the_node_that_is_behind_gives_way_to_a_spare_and_all_leave_their_records(job, runs, tmp_path):
    (tmp_path / "hosts").write_text("node1\nnode2\nnode3\n")
    order = job.order("block", "step", rank=1, step=3)
    words = [ENDLESS, "recovery.hang_timeout_s=4", "recovery.spare_nodes=1", f"--hostfile={tmp_path}/hosts"]
    with loopback_hosts(tmp_path / "ssh", ["node1", "node2", "node3"]) as ssh:
        job.env |= ssh.env
        job.start(*PRETRAIN, "run", *runs.arguments("run", *words)).reach(order)
        job.says("hung: it was")
        order.unlink()
        job.recovered(1)
        job.finish().wait(0)
    (fault,) = job.events("fault")
    assert (fault["kind"], fault["rank"], fault["host"]) == ("hung", 1, "node2")
    waiting = "Rank 0 on node1 is in gloo:all_reduce number 4 of group 0."
    assert f"Rank 1 on node2 is behind, in no collective. {waiting}" in fault["message"]
    assert [rank["host"] for rank in job.team()] == ["node1", "node3"]

    (folder,) = job.run.glob("logs/hang-*")
    records = [pickle.loads((folder / f"gloo_{rank}").read_bytes())["entries"] for rank in range(2)]
    assert [entries[-1]["collective_seq_id"] for entries in records] == [4, 3] and str(folder) in job.err


def soon():
    watchdog.LEAST_CONNECT_S = 3


def stall_in_the_first_collective():
    soon()
    if os.environ["RANK"] == "1":
        trainer.checked_all_reduce = lambda *_: threading.Event().wait()


def deadlock_in_the_first_step():
    soon()
    Trainer.update = lambda self, *_: dist.all_reduce(
        torch.ones(1), group=self.world.host_group if self.world.rank else None
    )


def arrive_and_compile_slowly():
    def slowly(function):
        return lambda *arguments: time.sleep(5) or function(*arguments)

    soon()
    if os.environ["RANK"] == "1":
        trainer.open_data, Trainer.update = slowly(trainer.open_data), slowly(Trainer.update)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "said"),
    [
        (stall_in_the_first_collective, f"connecting to the other ranks .*\nRank 1 on {HOST} is behind"),
        (deadlock_in_the_first_step, "compiling step 1 .*\n.* of group 0. .* of group 1. No rank is behind"),
    ],
)
def test_a_hang_before_the_first_step_is_done_does_not_take_an_hour(runs, fault, said):
    output = runs.start("run", "recovery.hang_timeout_s=3", ranks=2, status=1, before=fault)
    assert re.search(f"hung: it was {said}", output), output


@pytest.mark.slow
def test_a_rank_may_still_be_late_and_compile_for_long_which_leaves_no_record(runs):
    runs.start("run", "train.steps=1", "recovery.hang_timeout_s=2", ranks=2, before=arrive_and_compile_slowly)
    assert runs.saved_steps("run") == [1] and not list(runs.folder.glob("run/logs/hang-*"))


def add_up_wrongly():
    dist.all_reduce = lambda *_, **__: None


@pytest.mark.slow
def test_ranks_that_add_up_wrongly_do_not_train(runs):
    output = runs.start("run", ranks=2, status=1, before=add_up_wrongly)
    assert "wrong sums" in output and not runs.saved_steps("run")
