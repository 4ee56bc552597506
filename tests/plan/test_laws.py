"""What must hold of any workload, and the formulas against closed forms and real tensors."""

from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.plan.activations import activations
from launcher.plan.hardware import cluster, load_catalogue
from launcher.plan.memory import estimate_memory, step_timeline
from launcher.plan.speed import estimate_speed
from launcher.plan.workload import Workload
from launcher.recipe.layout import ParallelDims
from launcher.recipe.shape import ModelShape

H100 = load_catalogue()["H100-SXM"]
LLAMA_7B = Workload(
    ModelShape(32, 4096, 32, 32, 128, 11008, 32000), 4096, 1, 4, ParallelDims(dp_shard=8), "fsdp", 3
)
MODES = ("none", "elementwise", "selective", "full")
seeded = settings(max_examples=150, derandomize=True, deadline=None, database=None)


@st.composite
def workloads(draw):
    def one_of(*options):
        return draw(st.sampled_from(options))

    heads, engine, ranks = one_of(8, 16, 64), one_of("fsdp", "deepspeed"), one_of(1, 4, 8, 64)
    shape = ModelShape(
        one_of(1, 2, 12, 80), heads * 64, heads, one_of(4, heads), 64, heads * 192, one_of(257, 128_256),
        tie_embeddings=one_of(False, True), qk_norm=one_of(False, True), qkv_bias=one_of(False, True),
    )  # fmt: skip
    splits = (1, 2) if engine == "fsdp" and ranks > 1 else (1,)
    stage = one_of(0, 1, 2, 3)
    tp, cp = one_of(*splits), one_of(*splits)
    shards = ranks // tp if stage else 1
    dims = ParallelDims(ranks // tp // shards, shards, cp, tp)
    return Workload(
        shape, draw(st.integers(64, 20_000)) * 2, one_of(1, 3, 16), one_of(1, 8), dims, engine, stage,
        offload=one_of("none", "all" if stage == 3 else "optimizer") if stage else "none",
        dropout=one_of(False, True), mask_documents=one_of(False, True),
        precision=one_of("fp32", "bf16", "fp16"), activation_checkpointing=one_of(*MODES, 0.5),
        compile=one_of(False, True), fused_loss=one_of(False, True), device=one_of("cuda", "cpu"),
    )  # fmt: skip


@seeded
@given(workloads())
def test_the_peak_is_the_largest_phase_and_the_totals_nest(work):
    memory = estimate_memory(work)
    moments, state = (
        step_timeline(work, activations(work)),
        memory.parts["masters"] + memory.parts["optimizer"],
    )
    largest = max(sum(moment[1:]) for moment in moments)
    assert sum(memory.parts.values()) == pytest.approx(state + largest, abs=len(memory.parts))
    assert min(min(moment[1:]) for moment in moments) >= 0
    assert 0 < memory.peak_bytes <= memory.reserved_bytes < memory.required_bytes


@seeded
@given(workloads(), st.integers(1, 5000))
def test_more_tokens_never_need_less(work, more):
    before = estimate_memory(work)
    for larger in (
        replace(work, seq_len=work.seq_len + more),
        replace(work, micro_batch=work.micro_batch + 1),
    ):
        # The fused loss's chunks, and so the live peak, really can shrink as tokens are added.
        assert work.fused_loss or estimate_memory(larger).peak_bytes >= before.peak_bytes
        assert estimate_memory(larger).required_bytes >= before.required_bytes


@seeded
@given(workloads())
def test_recomputing_trades_time_for_memory(work):
    modes = [replace(work, activation_checkpointing=mode) for mode in MODES]
    peaks = [estimate_memory(each).peak_bytes for each in modes]
    matmuls = [estimate_speed(each, cluster(H100, work.dims.world_size)).parts_s["matmul"] for each in modes]
    saved = [activations(each).saved_bytes for each in modes]
    assert saved[0] > saved[1] > saved[2] > saved[3]
    # A recomputed block really does hold a little more during its own backward pass.
    assert max(after - before for before, after in pairwise(peaks)) < activations(work).block_bytes / 2
    assert matmuls[0] <= matmuls[1] < matmuls[2] < matmuls[3]


@seeded
@given(workloads())
def test_no_run_beats_the_card_and_a_faster_network_never_hurts(work):
    slow, fast = (
        estimate_speed(work, cluster(H100, work.dims.world_size, network_gbit_s=rate)) for rate in (10, 400)
    )
    assert fast.step_s <= slow.step_s
    assert min(fast.parts_s.values()) >= 0
    assert fast.tokens_per_s_per_gpu * work.shape.flops_per_token(work.seq_len, 0.5) < H100.peak_flops(
        work.precision
    )


@pytest.mark.parametrize(
    ("engine", "stage", "bytes_per_parameter"),
    [
        ("fsdp", 0, 2 + 4 + 12),
        ("fsdp", 1, 2 + 4 + 12 / 8),
        ("fsdp", 2, 2 + 16 / 8),
        ("fsdp", 3, 16 / 8),
        ("deepspeed", 1, 2 + 2 + 4 + 12 / 8),
        ("deepspeed", 2, 2 + 16 / 8),
        ("deepspeed", 3, 18 / 8),
    ],
)
def test_a_deep_model_with_few_tokens_needs_its_state_alone(engine, stage, bytes_per_parameter):
    shape = replace(LLAMA_7B.shape, layers=2000)
    dims = ParallelDims(dp_shard=8) if stage else ParallelDims(dp_replicate=8)
    work = replace(LLAMA_7B, shape=shape, seq_len=1, dims=dims, engine=engine, zero_stage=stage)
    peak = estimate_memory(work).peak_bytes
    assert peak / shape.parameter_count == pytest.approx(bytes_per_parameter, rel=0.01)


def test_hybrid_sharding_needs_one_nodes_memory_and_less_of_the_network():
    wide = replace(LLAMA_7B, dims=ParallelDims(dp_shard=64))
    hybrid, hardware = (
        replace(wide, dims=ParallelDims(dp_replicate=8, dp_shard=8)),
        cluster(H100, 64, network_gbit_s=25),
    )
    assert estimate_memory(hybrid).parts == estimate_memory(LLAMA_7B).parts
    assert estimate_speed(hybrid, hardware).step_s < estimate_speed(wide, hardware).step_s / 2


@pytest.mark.parametrize("engine", ["fsdp", "deepspeed"])
def test_offloading_moves_the_state_to_the_host_and_costs_time(engine):
    on_gpu = replace(LLAMA_7B, engine=engine)
    offloaded = replace(on_gpu, offload="optimizer")
    moved = 16 * on_gpu.shape.parameter_count / 8
    assert estimate_memory(on_gpu).peak_bytes - estimate_memory(offloaded).peak_bytes == pytest.approx(moved)
    # FSDP2 brings each micro-batch's gradients beside their sum.
    gained = estimate_memory(offloaded).host_bytes - estimate_memory(on_gpu).host_bytes
    assert gained == pytest.approx(moved * (20 / 16 if engine == "fsdp" else 1))
    assert (
        estimate_speed(offloaded, cluster(H100, 8)).step_s > estimate_speed(on_gpu, cluster(H100, 8)).step_s
    )


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("qk_norm", [False, True])
def test_a_block_saves_what_autograd_really_saves(precision, qk_norm):
    import torch

    from launcher.model.decoder import DenseBlock, rotations

    shape, dtype = (
        ModelShape(1, 128, 4, 2, 32, 384, 257, qk_norm=qk_norm),
        {"fp32": torch.float32}.get(precision),
    )
    block = DenseBlock(shape, dropout=0.0).to(dtype or torch.bfloat16)
    x = torch.zeros(2, 64, 128, dtype=dtype or torch.bfloat16, requires_grad=True)
    tables = rotations(shape, 64, x.device)
    saved = {}

    def keep(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        block(x, *tables)
    for shared in (*block.parameters(), *tables):
        saved.pop(shared.untyped_storage().data_ptr(), None)
    work = Workload(
        shape, 64, 2, 1, ParallelDims(), "fsdp", 3, precision=precision, compile=False, device="cpu"
    )
    real = sum(tensor.untyped_storage().nbytes() for tensor in saved.values())
    assert activations(work).block_bytes == pytest.approx(real, rel=0.01)
