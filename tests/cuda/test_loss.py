"""The head and its loss alone, in bf16 on GPT-2's odd vocabulary, against the planner's terms."""

import gc
import json
import os
import sys
from dataclasses import replace

import pytest
from pytest import approx

from launcher.plan import activations
from launcher.plan.workload import Teacher, Workload
from launcher.recipe.layout import ParallelDims
from launcher.recipe.shape import ModelShape
from pretrain_kernels.chunks import chunk_tokens

SHAPE = ModelShape(1, 768, 12, 12, 64, 2048, 50_257)
EVEN = replace(SHAPE, vocab=50_304)
COMPILED = Workload(
    SHAPE,
    seq_len=4096,
    micro_batch=4,
    accumulation=1,
    dims=ParallelDims(dp_replicate=2),
    engine="fsdp",
    zero_stage=0,
)
FUSED = {
    "compiled": COMPILED,
    "one chunk, no padding": replace(COMPILED, shape=EVEN, micro_batch=1),
    "eager": replace(COMPILED, compile=False),
    "eager in fp32": replace(COMPILED, compile=False, precision="fp32"),
    "split": replace(COMPILED, dims=ParallelDims(tp=2)),
    "split, eager": replace(COMPILED, dims=ParallelDims(tp=2), compile=False),
}
TAUGHT = replace(COMPILED, teacher=Teacher(replace(SHAPE, hidden=1024), 2))
CASES = FUSED | {
    "plain": replace(COMPILED, fused_loss=False),
    "distilled": TAUGHT,
    "distilled, no padding": replace(TAUGHT, shape=EVEN, teacher=Teacher(EVEN, 2)),
    "distilled, plain": replace(TAUGHT, fused_loss=False, micro_batch=1),
}


def objective_of(work, zeros):
    import torch.distributed as dist

    from launcher.model.loss import Distillation, NextToken
    from pretrain_kernels.distillation import Blend
    from pretrain_kernels.split_vocabulary import SplitVocabulary

    way, vocab = "compiled" if work.compile else "eager", work.shape.vocab
    if work.dims.tp > 1:
        return NextToken(True, way, vocabulary=SplitVocabulary(range(-(-vocab // 2)), dist.group.WORLD))
    if work.teacher:
        width = work.teacher.shape.hidden
        taught = zeros(work.micro_batch, work.seq_len, width), zeros(vocab, width)
        blend = Blend(0.5, 1.0 if work.shape == EVEN else 2.0, vocab)
        return Distillation(lambda _, read, *__: read(*taught), blend, work.fused_loss, way)
    return NextToken(work.fused_loss, way)


def count(work):
    import torch

    from launcher.engines.base import DTYPES
    from tests.cuda.standin import books, operators

    def zeros(*size, dtype=DTYPES[work.precision]):
        return torch.zeros(size, dtype=dtype, device="cuda")

    objective, targets = objective_of(work, zeros), zeros(work.micro_batch, work.seq_len, dtype=torch.long)
    hidden = zeros(*targets.shape, work.shape.hidden).requires_grad_()
    weight = zeros(-(-work.shape.vocab // work.dims.tp), work.shape.hidden).requires_grad_()
    head_fn = objective.head_fn(targets, targets, zeros(4, dtype=torch.double), zeros(dtype=torch.float))
    torch.autograd.grad(head_fn(hidden, weight), (hidden, weight))
    gc.collect()  # Compiling leaves tensors in cycles.
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with operators.tracing() as traced, books.counting() as counts:
        torch.autograd.grad(head_fn(hidden, weight), (hidden, weight))
    with torch.no_grad(), torch.compiler.set_stance("force_eager"), books.counting() as scoring:
        objective.scoring(targets, targets)(hidden, weight)
    return counts | traced | {"held_bytes": counts["so_far"]["allocated_bytes"] - before, "scoring": scoring}


def count_all():
    import torch
    import torch.distributed as dist

    from pretrain_kernels import head
    from tests.cuda.standin import operators

    def refuse(*_, **__):
        raise RuntimeError("self and mat2 must have the same dtype")

    operators.estimate_compiled_bytes()
    # Autograd's own thread may still hold the first pass's gradients when the memory before is read.
    torch.autograd.set_multithreading_enabled(False)
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=2, device_id=0)
    found = {name: count(work) for name, work in CASES.items()}
    torch.addmm = refuse
    head._multiplies_into_fp32.cache_clear()
    print(json.dumps(found | {"older torch": count(COMPILED)}), flush=True)
    os._exit(0)


@pytest.fixture(scope="module")
def found(on_standin):
    return json.loads(on_standin(sys.executable, "-c", f"import {__name__} as t; t.count_all()").stdout)


@pytest.mark.parametrize("name", CASES)
def test_every_product_is_aligned_and_nothing_waits(found, name):
    for counts in (found[name], found[name]["scoring"]):
        assert counts["matmul_flops"] and not counts["misaligned_flops"]
    assert not any(found[name]["waits"].values()) and not found[name]["new_graphs"]


@pytest.mark.parametrize("name", [*FUSED, "plain", "distilled", "distilled, no padding"])
def test_the_planner_knows_what_the_loss_holds(found, name):
    work = CASES[name]
    rows = chunk_tokens(work.micro_batch * work.seq_len, "cuda")
    planned = activations.loss_peak_bytes(work, rows) + activations.distillation_bytes(work, rows)
    assert planned == approx(found[name]["held_bytes"], rel=0.01)


@pytest.mark.parametrize("name", FUSED)
def test_the_planner_knows_what_the_loss_moves(found, name):
    work, traffic = CASES[name], found[name]["traffic"]
    counted = sum(each["bytes"] for kind, each in traffic.items() if kind != "matmul")
    rows, vocab = work.micro_batch * work.seq_len, work.shape.vocab / work.dims.tp
    # The products into the head's gradient, less their factors and the one write that any would need.
    into_head = sum(each["bytes"] for op, each in found[name]["kernels"]["matmul"].items() if "add" in op)
    counted += into_head - (rows * (vocab + SHAPE.hidden) + vocab * SHAPE.hidden) * work.width
    # The trace takes the first of them to read the sum, which it overwrites.
    counted -= vocab * SHAPE.hidden * (4 if rows > 4096 else work.width)
    # Inductor's estimate leaves out that one kernel reads each row twice.
    counted += rows * vocab * work.width * (work.compile and work.dims.tp == 1)
    assert activations.loss_traffic_bytes(work) == approx(counted, rel=0.02)


@pytest.mark.parametrize(("name", "tensors"), [("compiled", 2), ("distilled", 3)])
def test_a_chunk_is_one_compiled_kernel_that_touches_only_the_logits(found, name, tensors):
    """The student's are read and written, and the teacher's read."""
    assert found[name]["traffic"]["compiled"] == {
        "calls": 4,
        "bytes": approx(tensors * 16_384 * 50_304 * 2, rel=0.01),
    }


def test_products_are_added_to_the_fp32_sum_by_cublas_or_else_by_a_kernel(found):
    assert "aten::add_" not in found["compiled"]["kernels"]["other"]
    assert found["older torch"]["kernels"]["other"]["aten::add_"]["calls"] == 3
    assert found["older torch"]["matmul_flops"] == found["compiled"]["matmul_flops"]
