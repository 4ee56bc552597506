"""A pipeline's schedule, memory and bubble, and where the planner chooses one."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from benchmarks import planner_pipelines
from launcher.core.errors import InputError
from launcher.plan.advice import check_fits
from launcher.plan.estimate import make_plan
from launcher.plan.grouping import gpu_counts
from launcher.plan.hardware import cpu_hardware, load_catalogue
from launcher.plan.memory import estimate_memory
from launcher.plan.pipeline import rank_work, schedule
from launcher.plan.question import Question, answer
from launcher.plan.report import summary
from launcher.plan.speed import estimate_speed
from launcher.recipe.layout import ParallelDims
from launcher.recipe.load import load_recipe
from tests.plan.asking import offered_overrides
from tests.plan.test_laws import LLAMA_7B

ETHERNET = 100 / 8
"""One card of 100 Gbit/s in a node."""


def ask(*overrides, gpus=64, **question):
    return answer(Question(overrides=overrides, gpu="H100-SXM", gpus=gpus, **question), load_catalogue())


def pipelined(ranks, chunks=1, micro_batches=16):
    """With a vocabulary so small that all stages are alike."""
    return replace(
        LLAMA_7B,
        shape=replace(LLAMA_7B.shape, vocab=8),
        engine="fsdp",
        zero_stage=1,
        activation_checkpointing="none",
        dims=ParallelDims(pp=ranks, chunks=chunks),
        accumulation=micro_batches,
    )


@pytest.mark.parametrize(("ranks", "chunks", "count"), [(2, 2, 2), (2, 3, 8), (4, 2, 6), (3, 4, 12)])
def test_the_interleaved_order_is_torchs(ranks, chunks, count):
    from torch.distributed.pipelining import ScheduleInterleaved1F1B

    stages = [
        SimpleNamespace(group_size=ranks, group_rank=0, num_stages=ranks * chunks, stage_index=n * ranks)
        for n in range(chunks)
    ]
    for rank, actions in ScheduleInterleaved1F1B(stages, count).pipeline_order.items():
        theirs = [
            (each.stage_index // ranks, each.computation_type.name == "FORWARD") for each in actions if each
        ]
        assert schedule(ranks, chunks, count, rank) == theirs


@pytest.mark.parametrize("chunks", [1, 2, 4])
def test_the_bubble_is_the_textbooks_where_stages_are_alike(gpus, chunks):
    parts = estimate_speed(pipelined(4, chunks), gpus("H100-SXM", 4)).parts_s
    busy_s = parts["matmul"] + parts["attention"] + parts["memory_traffic"]
    assert parts["bubble"] / busy_s == pytest.approx(3 / (16 * chunks), rel=0.05)


def test_the_slowest_rank_sets_the_pace(gpus):
    even = pipelined(4)
    uneven = replace(even, shape=replace(even.shape, layers=33))
    eight, nine = (estimate_speed(each, gpus("H100-SXM", 4)).parts_s["matmul"] for each in (even, uneven))
    assert nine / eight == pytest.approx(9 / 8, rel=0.001)


def test_messages_between_stages_take_the_networks_time(gpus):
    work = pipelined(4)
    fast, slow = (
        estimate_speed(work, gpus("H100-SXM", 4, gpus_per_node=1, network_gbit_s=rate)).parts_s
        for rate in (20, 10)
    )
    # An output and a gradient for each micro-batch, at 68% of the card's rate.
    bits = 16 * 2 * work.micro_batch * work.seq_len * work.shape.hidden * 16
    assert slow["communication"] - fast["communication"] == pytest.approx(bits / 0.68 / 20e9)


def test_the_first_rank_holds_as_many_activations_as_a_model_without_a_pipeline():
    whole, split = (estimate_memory(pipelined(ranks, micro_batches=1000)) for ranks in (1, 4))
    assert split.pipeline_rank == 0
    assert split.parts["activations"] == pytest.approx(whole.parts["activations"], rel=0.03)
    assert split.parts["optimizer"] == pytest.approx(whole.parts["optimizer"] / 4, rel=0.001)


def test_the_ranks_together_have_the_model_and_a_second_tied_embedding(job, gpus):
    settings = "parallel.pipeline=4", "parallel.pipeline_chunks=2", "model.tie_embeddings=true"
    recipe, shape = job("30b-a3b", *settings, "model.moe.dense_layers=7", "model.ffn=6144")
    work = make_plan(recipe, shape, gpus("H100-SXM", 64)).work
    total = sum(rank_work(work, rank).sizes.total for rank in range(4))
    assert total == pytest.approx(shape.parameter_count + shape.embedding.numel, abs=3 * shape.hidden)


@pytest.mark.parametrize(("batch", "micro_batches"), [(64, 8), (4, 4)])
def test_auto_keeps_the_bubble_small_on_a_cpu_too(job, batch, micro_batches):
    settings = "parallel.engine=fsdp", "parallel.pipeline=2", "train.micro_batch=auto"
    plan = make_plan(
        *job("tiny", *settings, "model.vocab=257", f"train.global_batch={batch}"), cpu_hardware(2)
    )
    assert plan.work.accumulation >= micro_batches


def test_70b_gets_a_pipeline_on_ethernet_and_the_written_recipe_has_it(tmp_path):
    report = ask(model="70b", gpus=128, network_gbit_s=ETHERNET)
    plan, layout = report.plan, report.as_json()["layout"]
    without = ask("parallel.zero_stage=3", model="70b", gpus=128, network_gbit_s=ETHERNET).plan
    assert layout["pipeline"] > 1 and layout["pipeline_chunks"] > 1 and not plan.is_tight
    assert plan.days < without.days / 2
    assert f"PP {layout['pipeline']}x{layout['pipeline_chunks']}" in summary(plan, report.basis)["Stage"]
    (tmp_path / "mine.yaml").write_text(report.as_recipe("mine"))
    again = make_plan(load_recipe(tmp_path / "mine.yaml").recipe, plan.work.shape, plan.hardware)
    assert again.layout == plan.layout


@pytest.mark.parametrize(
    ("model", "count", "network"), [("70b", 256, None), ("7b", 64, None), ("1b", 16, ETHERNET)]
)
def test_no_pipeline_is_chosen_where_gathers_hide(model, count, network):
    assert ask(model=model, gpus=count, network_gbit_s=network).plan.work.dims.pp == 1


def test_405b_fits_as_shipped_and_as_an_open_model():
    shipped, opened = ask(recipe="405b", gpus=2048).plan, ask(model="405b", gpus=2048).plan
    assert not shipped.is_tight and not opened.is_tight
    assert shipped.work.step_tokens == 2048 * 8192
    assert opened.work.shape == shipped.work.shape and opened.days <= shipped.days


def test_a_search_tries_only_counts_that_the_pipeline_divides(job):
    recipe, _ = job("70b", "parallel.pipeline=5")
    assert gpu_counts(recipe, 8)[:3] == [5, 40, 80]


def test_a_pipeline_that_does_not_fit_is_offered_changes_that_do(job, gpus):
    settings = "parallel.pipeline_chunks=2", "train.activation_checkpointing=elementwise"
    with pytest.raises(InputError, match="pipeline_chunks=1") as refusal:
        check_fits(*job("405b", *settings), gpus("H100-SXM", 2048))
    for offer in offered_overrides(str(refusal.value)):
        check_fits(*job("405b", *settings, *offer), gpus("H100-SXM", 2048))


@pytest.mark.parametrize("question", [{"trace": True}, {"reverse": "largest-model"}])
def test_what_cannot_take_a_pipeline_says_so(question):
    with pytest.raises(InputError, match=r"--set parallel\.pipeline=1"):
        ask("parallel.pipeline=4", recipe="70b", **question)


def test_the_docs_hold_the_current_errors_on_published_runs(capsys):
    planner_pipelines.main()
    docs = (Path(__file__).parents[2] / "docs/reference/accuracy.md").read_text(encoding="utf-8")
    assert [line for line in capsys.readouterr().out.splitlines() if line not in docs] == []


def test_fp8_joins_no_weights_for_the_micro_batches_in_flight(job, gpus):
    """The CUDA stand-in counts this peak. With joined weights, the plan would be a third above it."""
    keys = "data.seq_len=128 train.global_batch=16 train.micro_batch=1 train.activation_checkpointing=none"
    keys += " parallel.engine=fsdp parallel.zero_stage=2 parallel.pipeline=4 parallel.tensor=2"
    work = make_plan(*job("1b", *keys.split(), "train.precision=fp8"), gpus("H100-SXM", 16)).work
    assert estimate_memory(rank_work(work, 1)).peak_bytes == pytest.approx(1_526_864_896, rel=0.02)
