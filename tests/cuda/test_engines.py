"""The engines' streams, waits, messages and memory."""

import json
import sys
from collections import Counter

import pytest

GIB = 2**30
# Ranks, engine, stage, offloading and precision. One process makes a world of each size in turn.
LAYOUTS = [
    (1, "deepspeed", 3, "optimizer", "fp16"),
    (4, "deepspeed", 1, "optimizer", "fp32"),
    (4, "deepspeed", 2, "none", "bf16"),
    (4, "deepspeed", 2, "optimizer", "bf16"),
    (4, "deepspeed", 3, "none", "bf16"),
    (4, "deepspeed", 3, "all", "bf16"),
    (4, "fsdp", 3, "all", "bf16"),
]
# The same, and the chunks of a pipeline of two.
PIPELINES = [(4, "fsdp", 1, "none", "bf16", 1), (4, "fsdp", 3, "none", "bf16", 2)]


def examined(on_standin, layouts, rank):
    command = sys.executable, "-m", "tests.cuda.small_engines", json.dumps(layouts), rank
    return json.loads(on_standin(*command, env={"PRETRAIN_TEST_DEVICE": "cuda"}).stdout)


@pytest.fixture(scope="module")
def small(on_standin):
    return examined(on_standin, LAYOUTS + PIPELINES, rank=0)


@pytest.mark.parametrize("case", ["read", "freed", "offloaded", "reduced", "received"])
def test_a_known_race_is_found_unless_it_is_guarded(small, case):
    careless, careful = small["known"][case]
    assert len(careless) == 1 and careful == []


def test_torch_guards_a_block_that_it_is_sending(small):
    assert not small["reuses_a_sent_block"]


@pytest.mark.parametrize("layout", LAYOUTS + PIPELINES, ids=str)
def test_no_two_streams_race_in_training_or_evaluation(small, layout):
    assert small[str(layout)]["races"] == []


@pytest.mark.extended
def test_nor_do_they_in_a_pipelines_last_stage(on_standin):
    layouts = [*PIPELINES, (4, "fsdp", 2, "all", "bf16", 2)]
    found = examined(on_standin, layouts, rank=2)
    assert [found[str(layout)]["races"] for layout in layouts] == [[]] * len(layouts)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_the_host_does_not_wait_for_each_parameter(small, layout):
    """The model has 30 of them, and a step has three micro-batches."""
    waits = sum(map(Counter, small[str(layout)]["waits"].values()), Counter())
    assert waits.total() <= 12, waits


@pytest.mark.parametrize("layout", [each for each in LAYOUTS if each[2] == 2], ids=str)
def test_stage_2_sends_each_gradient_to_its_owner_alone(small, layout):
    sent = {kind: groups["4"]["bytes"] for kind, groups in small[str(layout)]["collectives"].items()}
    # Three fp32 reductions, and one gather in bf16.
    assert sent["reduce"] == pytest.approx(3 * 2 * sent["all_gather"], rel=0.01)
    assert sent["all_reduce"] < 100
