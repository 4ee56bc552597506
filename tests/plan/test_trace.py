"""`--trace`: FSDP2's step on fake tensors."""

import tempfile
from pathlib import Path

import pytest

from benchmarks import planner_memory
from launcher.core.errors import InputError
from launcher.plan.hardware import load_catalogue
from launcher.plan.question import Question, answer
from launcher.plan.render import render_report
from tests.support.ranks import on_ranks


def ask(**question):
    return answer(Question(trace=True, **question), load_catalogue())


def traced(line):
    case = planner_memory.case(line)
    with tempfile.TemporaryDirectory() as folder:
        return ask(recipe=planner_memory.write_recipe(case, Path(folder)), gpu="cpu", gpus=case.ranks).trace


def trace_7b(overrides):
    report = ask(
        recipe="7b", overrides=("parallel.engine=fsdp", "model.layers=2", *overrides), gpu="H200", gpus=64
    )
    return report.as_json()["trace"], render_report(report)


@pytest.mark.slow
def test_the_trace_finds_the_peak_of_a_real_run():
    line = "balanced fsdp 3 2 fp32 2 tied"
    (trace,) = on_ranks(1, traced, line)
    assert trace.traced_bytes == pytest.approx(
        planner_memory.measured_bytes(planner_memory.case(line)), rel=0.02
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        ("parallel.shard_size=8", "train.micro_batch=1", "train.activation_checkpointing=full"),
        ("parallel.zero_stage=1", "train.micro_batch=1", "data.seq_len=128", "train.precision=fp32"),
        # Activations dominate, and one more of a whole tensor group's size would show.
        pytest.param(
            (
                *("parallel.tensor=8", "parallel.context=2", "train.activation_checkpointing=selective"),
                *("train.global_batch=4", "train.micro_batch=1", "data.seq_len=262144"),
            ),
            marks=pytest.mark.extended,
        ),
    ],
)
def test_the_formula_holds_at_sizes_that_this_machine_could_not_run(overrides):
    ((trace, shown),) = on_ranks(1, trace_7b, overrides)
    assert trace["formula_bytes"] == pytest.approx(trace["traced_bytes"], rel=0.05)
    assert "Traced peak" in shown


@pytest.mark.parametrize(
    ("overrides", "instead"),
    [((), "parallel.engine=fsdp"), (("parallel.engine=fsdp", "train.precision=fp8"), "train.precision=bf16")],
)
def test_a_step_that_cannot_be_traced_is_refused_with_one_that_can(overrides, instead):
    with pytest.raises(InputError, match=f"--set {instead}"):
        ask(recipe="7b", overrides=overrides, gpu="H200", gpus=8)
