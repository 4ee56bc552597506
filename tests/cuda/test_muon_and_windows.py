"""Muon, the z-loss, muP and sliding windows on the stand-in."""

import pytest

from launcher.plan.muon import muon_work
from launcher.plan.speed import muon_s
from tests.cuda import checks
from tests.cuda.test_layouts import DEEPSPEED, EAGER, FSDP, SMALL

MUON = "optimizer.name=muon"
WINDOWS = "model.sliding_window=1024 model.full_attention_every=2"
ALL = f"{MUON} {WINDOWS} train.z_loss=1e-4 model.mup_base_hidden=256"
LAYOUTS = {
    "fsdp-3": f"{FSDP}3 {ALL}",
    "deepspeed-2-triton": f"{DEEPSPEED}2 {ALL} train.kernels=triton {EAGER}",
    "fsdp-hybrid-split": f"{FSDP}3 {ALL} parallel.tensor=2 parallel.context=2 parallel.shard_size=4 {EAGER}",
    "deepspeed-3-offload": f"{DEEPSPEED}3 {ALL} parallel.offload=all {EAGER}",
}
CHECKS = (
    checks.allocated_memory_is_as_planned,
    checks.reserved_memory_is_as_planned,
    checks.the_allocator_never_retries,
    checks.the_device_is_seldom_drained,
    checks.no_work_goes_uncounted,
)


def extended(value):
    return pytest.param(value, marks=pytest.mark.extended)


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("layout", [*list(LAYOUTS)[:2], *map(extended, list(LAYOUTS)[2:])])
def test_a_layout(step, layout, check):
    counted = step("1b", 16, *SMALL.split(), *LAYOUTS[layout].split())
    check(counted.counts, counted.plan)


def test_each_kind_of_block_compiles_once(step):
    counts = step("1b", 16, *SMALL.split(), *LAYOUTS["fsdp-3"].split()).counts
    recompiles = {function: len(reasons) for function, reasons in counts["so_far"]["recompiles"].items()}
    assert (counts["so_far"]["graph_breaks"], recompiles, counts["new_graphs"]) == (
        {},
        {"DenseBlock.forward": 1},
        0,
    )


@pytest.mark.parametrize("precision", ["bf16", extended("fp32")])
def test_a_long_window_needs_no_mask_of_seq_len_squared(step, precision):
    seq_len = 65_536
    words = f"model.layers=2 model.sliding_window=512 data.seq_len={seq_len} train.precision={precision}"
    counted = step("125m", 1, *words.split(), "train.global_batch=1", "train.micro_batch=1", EAGER)
    assert counted.counts["allocated_bytes"] < counted.plan.memory.peak_bytes + seq_len**2 / 4


@pytest.mark.parametrize("engine", [extended("deepspeed"), extended("fsdp")])
def test_muon_takes_under_3_percent_of_a_step_of_7b_on_64_gpus(step, engine):
    """The plan takes each round's busiest rank, so it has at least what rank 0 is counted to do."""
    plain, muon = (step("7b", 64, f"parallel.engine={engine}", *more) for more in ([], [MUON]))
    work, planned = muon.plan.work, muon_work(muon.plan.work)
    flops = sum(muon.counts["matmul_flops"].values()) - sum(plain.counts["matmul_flops"].values())
    assert 0.8 * planned.flops <= flops <= planned.flops
    sent = muon.counts["collectives"]["all_to_all"]["64"]
    assert sent["calls"] == 2 * planned.rounds and sent["bytes"] <= 2 * planned.exchanged * work.width
    assert muon.counts["waits"] == plain.counts["waits"]
    assert muon_s(work, muon.plan.hardware) < 0.03 * muon.plan.speed.step_s
    checks.allocated_memory_is_as_planned(muon.counts, muon.plan)
