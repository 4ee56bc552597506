"""Mixtures of experts on the stand-in, on two of 30b-a3b's blocks unless a test says otherwise."""

import pytest

from launcher.plan.experts import LOAD_FOR_MEMORY, ExpertBytes
from launcher.plan.speed import traffic_bytes
from tests.cuda import checks
from tests.cuda.test_layouts import DEEPSPEED, EAGER, FSDP
from tests.cuda.test_muon_and_windows import extended

SMALL = "model.layers=2 train.global_batch=256 train.micro_batch=2 train.activation_checkpointing=none"
SMALL += " parallel.keep_gathered=false"
SPLIT = f"{FSDP}3 parallel.expert=8"
SIGMOID = "model.layers=3 model.ffn=6144 model.moe.dense_layers=1 model.moe.router=sigmoid model.moe.shared=1"
LAYOUTS = {
    "split-selective": f"{SPLIT} train.activation_checkpointing=selective",
    "deepspeed-3-eager": f"{DEEPSPEED}3 {SIGMOID} {EAGER}",
    "split-tensor-eager": f"{SPLIT} {SIGMOID} parallel.tensor=2 {EAGER}",
    "split-muon-eager": f"{SPLIT} optimizer.name=muon train.activation_checkpointing=full {EAGER}",
    "whole-elementwise": f"{FSDP}3 train.activation_checkpointing=elementwise",
    "deepspeed-3-full": f"{DEEPSPEED}3 train.activation_checkpointing=full",
}
UNEVEN = {"STANDIN_UNEVEN": str(LOAD_FOR_MEMORY - 1)}


@pytest.mark.parametrize("check", checks.OF_ANY_STEP)
@pytest.mark.parametrize("layout", [*list(LAYOUTS)[:2], *map(extended, list(LAYOUTS)[2:])])
def test_a_layout(step, layout, check):
    counted = step("30b-a3b", 64, *SMALL.split(), *LAYOUTS[layout].split())
    check(counted.counts, counted.plan)


@pytest.mark.parametrize("size", [f"{SMALL} {LAYOUTS['split-selective']}", extended(SPLIT)])
def test_changing_loads_compile_nothing_and_fit_the_plan(step, size):
    counted = step("30b-a3b", 64, *size.split(), env=UNEVEN)
    even = counted.plan.memory.peak_bytes
    assert counted.counts["so_far"]["allocated_bytes"] > 1.005 * even, "the loads did not change"
    assert counted.counts["so_far"]["reserved_bytes"] <= counted.plan.memory.reserved_bytes
    checks.nothing_breaks_a_graph_or_compiles_again(counted.counts, counted.plan)
    checks.the_device_is_seldom_drained(counted.counts, counted.plan)


@pytest.mark.extended
def test_the_plan_has_the_traffic_of_the_exchanges(step):
    counted = step("30b-a3b", 64, *SPLIT.split(), traffic=True)
    for check in checks.OF_A_TRACED_STEP:
        check(counted.counts, counted.plan)
    work, traffic = counted.plan.work, counted.counts["traffic"]
    moved = sum(each["bytes"] for kind, each in traffic.items() if kind not in ("matmul", "attention"))
    # The count has an indexed copy's writes alone. Sorting the received rows, four times, reads as many.
    moved += 4 * ExpertBytes.of(work, work.shape.moe).received * work.shape.layers * work.accumulation
    assert traffic_bytes(work) * work.accumulation == pytest.approx(moved, rel=0.1)
