"""A pipeline's ranks, on eight of 1b's blocks."""

import pytest

from tests.cuda import checks

SMALL = (
    "model.layers=8 train.global_batch=32 train.micro_batch=2 train.activation_checkpointing=none "
    "train.compile=false parallel.engine=fsdp parallel.pipeline=2"
)
STAGE, CHUNKS, UNTIED = "parallel.zero_stage=", "parallel.pipeline_chunks=2", "model.tie_embeddings=false"
# The number of ranks, the one that is counted, and the settings.
LAYOUTS = {
    "first": (8, 0, f"{STAGE}1 {UNTIED}"),
    "last-interleaved-tied": (8, 4, f"{STAGE}3 {CHUNKS} model.tie_embeddings=true"),
}
EXTENDED = {
    "first-interleaved": (8, 0, f"{STAGE}3 {CHUNKS} {UNTIED} train.activation_checkpointing=0.5"),
    "last-muon": (8, 4, f"{STAGE}1 {UNTIED} optimizer.name=muon"),
    "middle-tensor": (16, 4, f"{STAGE}2 parallel.pipeline=4 parallel.tensor=2 train.compile=true"),
    "first-offload": (8, 0, f"{STAGE}3 parallel.offload=all {UNTIED}"),
}


@pytest.mark.parametrize("check", checks.OF_A_TRACED_STEP)
@pytest.mark.parametrize(
    "layout", [*LAYOUTS, *(pytest.param(name, marks=pytest.mark.extended) for name in EXTENDED)]
)
def test_a_pipelines_rank(step, layout, check):
    ranks, rank, settings = (LAYOUTS | EXTENDED)[layout]
    counted = step("1b", ranks, *SMALL.split(), *settings.split(), rank=rank)
    check(counted.counts, counted.plan)
