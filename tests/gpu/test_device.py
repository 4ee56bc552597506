"""What only a GPU can prove, in few processes. On a CPU the same tests keep their own logic honest."""

import pytest
import torch

from launcher.monitor.system import Gpus
from tests.engines.test_agreement import check, layout
from tests.support.device import DEVICE
from tests.support.layouts import STAGES
from tests.support.ranks import most_ranks
from tests.support.runs import assert_identical

pytestmark = [pytest.mark.slow, pytest.mark.device]

ON_GPU = DEVICE == "cuda"


@pytest.mark.extended
def test_both_engines_match_transformers_in_every_precision():
    ranks, has_bf16 = most_ranks(2), not ON_GPU or torch.cuda.get_device_capability() >= (8, 0)
    precisions = ["fp32", "fp16", *["bf16"] * has_bf16]
    # tests/engines has all of these on a CPU.
    stages = STAGES if ON_GPU else [("fsdp", 3)]
    recipes = [layout(*stage, ranks, precision) for stage in stages for precision in precisions]
    for engine in ("fsdp", "deepspeed") if ON_GPU else ():
        tuned = {"compile": True, "activation_checkpointing": "selective"}
        recipes += [
            layout(engine, 3, ranks, precisions[-1], tuned),
            layout(engine, 3, ranks, parallel={"offload": "all"}),
        ]
    if ranks > 1:
        recipes += [layout("fsdp", 3, ranks, parallel={kind: 2}) for kind in ("tensor", "context")]
    check(ranks, recipes)


def test_muon_mup_the_z_loss_and_windows_match_transformers():
    ranks, model = most_ranks(2), {"sliding_window": 5, "full_attention_every": 2, "mup_base_hidden": 16}
    both = {"model": model, "train": {"z_loss": 1e-3}}
    engines = ("fsdp", "deepspeed") if ON_GPU else ("fsdp",)
    recipes = [layout(engine, 3, ranks, optimizer={"name": "muon"}, **both) for engine in engines]
    # Only 16 bits take FlashAttention's own window.
    check(
        ranks,
        [
            *recipes,
            layout(
                "fsdp", 3, ranks, "fp16", optimizer={"name": "sgd"}, model=model | {"mup_base_hidden": None}
            ),
        ],
    )


@pytest.mark.extended
def test_a_deterministic_run_resumes_bit_for_bit_and_on_the_other_engine(runs):
    words = ["train.deterministic=true", "train.precision=fp16", "train.steps=4", "log.report=false"]
    words += ["data.mask_documents=true", "data.eos_id=3", "model.head_dim=16"]
    if ON_GPU and torch.cuda.get_device_capability() < (8, 0):
        words.remove("data.mask_documents=true")
    ranks = most_ranks(2)
    runs.start("whole", *words, ranks=ranks)
    runs.start("run", *words, "--stop-after=2", ranks=ranks, status=75)
    runs.start("run", *words, ranks=ranks)
    assert_identical(runs, "run", "whole")
    runs.start("run", *words, "train.steps=6", "parallel.engine=deepspeed", "--allow-change")
    assert runs.curve("run")[-1] < runs.curve("run")[0]


@pytest.mark.skipif(not ON_GPU, reason="tests/monitor fakes NVML where there is no GPU")
def test_nvml_reads_the_gpu_that_torch_uses():
    held = torch.ones(1 << 30, dtype=torch.uint8, device="cuda")
    (reading,) = Gpus([str(torch.cuda.get_device_properties(0).uuid)]).read()
    assert reading["memory_used_bytes"] >= held.nbytes and reading["temperature_c"] > 0
