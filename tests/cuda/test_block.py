"""What a block computes, keeps and sends in each kind of recomputation."""

import pytest

from launcher.plan.speed import block_traffic_bytes
from tests.cuda import checks

EXTENDED = pytest.mark.extended
WHOLE = ()
TENSOR, CONTEXT = (("parallel.engine=fsdp", f"parallel.{degree}=8") for degree in ("tensor", "context"))
EAGER = ("train.compile=false",)


def two_blocks(step, mode, *overrides):
    """Of 7b with grouped heads, on micro-batches of 16,384 tokens."""
    batch = 16 if "parallel.engine=fsdp" in overrides else 128
    sizes = ("model.layers=2", "model.kv_heads=8", "train.micro_batch=4", f"train.global_batch={batch}")
    return step("7b", 16, *sizes, f"train.activation_checkpointing={mode}", *overrides, traffic=True)


@pytest.mark.parametrize(
    ("mode", "overrides"),
    [
        ("elementwise", WHOLE),
        ("selective", CONTEXT + EAGER),
        *(pytest.param(mode, WHOLE, marks=EXTENDED) for mode in ("none", "selective", "full")),
        *(
            pytest.param(mode, overrides, marks=EXTENDED)
            for mode in ("elementwise", "selective")
            for overrides in (TENSOR, CONTEXT, TENSOR + EAGER)
        ),
    ],
    ids=str,
)
def test_memory_products_and_collectives_are_as_planned(step, mode, overrides):
    counted = two_blocks(step, mode, *overrides)
    checks.allocated_memory_is_as_planned(counted.counts, counted.plan)
    checks.matmul_flops_are_the_models(counted.counts, counted.plan)
    checks.attention_flops_are_the_models(counted.counts, counted.plan)
    checks.collectives_are_as_planned(counted.counts, counted.plan)
    checks.nothing_breaks_a_graph_or_compiles_again(counted.counts, counted.plan)


@pytest.mark.parametrize(
    "mode", ["elementwise", *(pytest.param(mode, marks=EXTENDED) for mode in ("none", "selective", "full"))]
)
def test_a_compiled_block_moves_the_bytes_that_the_planner_counts(step, mode):
    counted = two_blocks(step, mode)
    kernels = counted.counts["kernels"]["compiled"]
    moved = sum(each["bytes"] for name, each in kernels.items() if "exp" not in name)  # Not the loss's.
    planned = block_traffic_bytes(counted.plan.work) * counted.counts["micro_batches"]
    assert moved == pytest.approx(planned, rel=0.01)


def test_elementwise_repeats_no_product(step):
    counted = two_blocks(step, "elementwise")
    shape, tokens = counted.plan.work.shape, 2 * 16_384
    weights = 2 * (shape.block_parameter_count - 2 * shape.hidden) + shape.vocab * shape.hidden
    assert counted.counts["matmul_flops"] == {"bf16": 6 * weights * tokens}


def test_selective_repeats_no_all_to_all(step):
    counts = two_blocks(step, "selective", *CONTEXT, *EAGER).counts
    # q, k, v and attention's output, in both passes of two blocks.
    assert counts["collectives"]["all_to_all"]["8"]["calls"] == 4 * 2 * 2 * counts["micro_batches"]


@EXTENDED
def test_tensor_parallelisms_backward_scatters_run_beside_products(step):
    beside = two_blocks(step, "elementwise", *TENSOR).counts["flops_beside"]
    hidden = [kind for kind, flops in beside if flops]
    # Each block's two, beside the gradients of the weights.
    assert hidden.count("reduce_scatter") == 2 * 2 * 2


@EXTENDED
def test_in_fp8_only_the_head_multiplies_in_bf16(step):
    counted = two_blocks(step, "none", "train.precision=fp8")
    shape, tokens = counted.plan.work.shape, 2 * 16_384
    assert counted.counts["matmul_flops"] == {
        "fp8": 6 * 2 * (shape.block_parameter_count - 2 * shape.hidden) * tokens,
        "bf16": 6 * shape.vocab * shape.hidden * tokens,
    }
    checks.nothing_breaks_a_graph_or_compiles_again(counted.counts, counted.plan)
    assert counted.counts["allocated_bytes"] <= counted.plan.memory.peak_bytes
