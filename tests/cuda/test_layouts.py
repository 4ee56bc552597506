"""Layouts that `125m` and `7b` do not use, on two of 1b's blocks and as rank 0 of 16."""

import pytest

from tests.cuda import checks

SMALL = "model.layers=2 train.global_batch=64 train.micro_batch=2 train.activation_checkpointing=none"
DEEPSPEED, FSDP = (f"parallel.engine={engine} parallel.zero_stage=" for engine in ("deepspeed", "fsdp"))
EAGER = "train.compile=false"
LAYOUTS = {
    "deepspeed-1": f"{DEEPSPEED}1",
    "deepspeed-2-fp16": f"{DEEPSPEED}2 train.precision=fp16 {EAGER}",
    "fsdp-1": f"{FSDP}1",
    "fsdp-3-tensor": f"{FSDP}3 parallel.tensor=2 train.activation_checkpointing=full",
}
EXTENDED = {
    "deepspeed-3-offload": f"{DEEPSPEED}3 parallel.offload=all",
    "deepspeed-3-half-recomputed": f"{DEEPSPEED}3 train.activation_checkpointing=0.5",
    "fsdp-0-plain-loss": f"{FSDP}0 train.loss=plain",
    "fsdp-2-triton": f"{FSDP}2 train.kernels=triton {EAGER}",
    "fsdp-3-offload": f"{FSDP}3 parallel.offload=all",
}


@pytest.mark.parametrize("check", checks.OF_A_TRACED_STEP)
@pytest.mark.parametrize(
    "layout", [*LAYOUTS, *(pytest.param(name, marks=pytest.mark.extended) for name in EXTENDED)]
)
def test_a_layout(step, layout, check):
    counted = step("1b", 16, *SMALL.split(), *(LAYOUTS | EXTENDED)[layout].split())
    check(counted.counts, counted.plan)
