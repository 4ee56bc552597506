"""Where the planner reaches for tensor and context parallelism."""

import json
import re
from dataclasses import replace

import pytest

from launcher.core.errors import InputError, SettingError
from launcher.plan import activations
from launcher.plan.advice import check_fits
from launcher.plan.hardware import load_catalogue
from launcher.plan.layouts import changed
from launcher.plan.question import Question, answer
from launcher.plan.speed import estimate_speed, traffic_bytes
from launcher.recipe.layout import ParallelDims, check_loss
from tests.plan.asking import offered_overrides
from tests.plan.test_laws import LLAMA_7B

LONG = ("data.seq_len=524288", "train.global_batch=32")
TEACHER = {"model_type": "llama", "hidden_size": 1024, "intermediate_size": 2048, "num_attention_heads": 8}
TEACHER |= {"num_hidden_layers": 2, "vocab_size": 49_152, "max_position_embeddings": 524_288}


def ask(*overrides, gpus=32, **question):
    return answer(Question(overrides=overrides, gpu="H100-SXM", gpus=gpus, **question), load_catalogue()).plan


def test_a_model_on_given_gpus_is_split_but_a_recipe_is_planned_as_written():
    split = ask(*LONG, model="7b")
    assert split.fits and split.work.dims.tp * split.work.dims.cp > 1
    assert not ask(*LONG, "parallel.engine=fsdp", "parallel.zero_stage=auto", recipe="7b").fits


def test_a_sequence_that_no_gpu_holds_is_refused_with_degrees_that_fit_as_typed(job, gpus):
    with pytest.raises(InputError) as refusal:
        check_fits(*job("7b", *LONG), gpus("H100-SXM", 32))
    offers = offered_overrides(str(refusal.value))
    assert offers
    for offer in offers:
        assert re.search(r"parallel\.(tensor|context)", " ".join(offer))
        check_fits(*job("7b", *LONG, *offer), gpus("H100-SXM", 32))


@pytest.mark.parametrize(
    ("setting", "key"), [("loss=plain", "train.loss"), ("kernels=triton", "train.kernels")]
)
def test_a_loss_that_needs_the_whole_vocabulary_gets_context_parallelism_alone(setting, key):
    plan = ask(*LONG, f"train.{setting}", model="7b")
    assert plan.fits and plan.work.dims.tp == 1 < plan.work.dims.cp
    with pytest.raises(SettingError, match=key):
        check_loss(changed(plan.recipe, {"parallel.tensor": 2}))


def test_the_longest_context_is_spread_over_the_gpus():
    split, whole = (
        ask(f"parallel.engine={engine}", model="7b", gpus=8, reverse="longest-context").work.seq_len
        for engine in ("fsdp", "deepspeed")
    )
    assert 6 * whole < split < 10 * whole


def test_the_longest_context_is_one_that_the_recipes_degrees_divide():
    plan = ask("parallel.context=3", "data.seq_len=768", model="125m", gpus=6, reverse="longest-context")
    assert plan.fits and plan.work.seq_len % 3 == 0


def test_a_question_that_chooses_the_model_refuses_fixed_degrees():
    with pytest.raises(InputError, match=r"--set parallel\.tensor=1"):
        ask(recipe="70b-tensor", reverse="largest-model")


def test_a_tensor_group_moves_as_many_bytes_as_one_gpu_would_alone(gpus):
    works = [replace(LLAMA_7B, dims=ParallelDims(dp_shard=8, tp=n)) for n in (1, 8)]
    alone, shared = (
        estimate_speed(w, gpus("H100-SXM", w.dims.world_size)).parts_s["memory_traffic"] for w in works
    )
    assert 8 * shared == pytest.approx(alone, rel=0.01)
    # Exactly, but for the loss: each rank of the group scales the gradient of all its tokens.
    alone, shared = (traffic_bytes(work) - activations.loss_traffic_bytes(work) for work in works)
    assert 8 * shared == pytest.approx(alone)


@pytest.mark.parametrize("degree", ["tensor", "context"])
def test_selective_recomputation_repeats_only_the_gathers_of_tensor_parallelism(degree, gpus):
    # The weights and their gradients travel once in a long step, and so count for nothing.
    dims = ParallelDims(tp=8) if degree == "tensor" else ParallelDims(dp_shard=8, cp=8)
    work = replace(LLAMA_7B, dims=dims, zero_stage=1, accumulation=10_000)
    none, selective, full = (
        estimate_speed(replace(work, activation_checkpointing=mode), gpus("H100-SXM", 8)).parts_s[
            "communication"
        ]
        for mode in ("none", "selective", "full")
    )
    # Of the two gathers and one scatter that `full` repeats.
    assert selective == pytest.approx(none + (full - none) * (2 / 3 if degree == "tensor" else 0), rel=0.01)


def test_a_student_is_split_like_any_other_model(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(TEACHER))
    plan = ask(*LONG, f"distill.teacher={tmp_path}", model="7b")
    assert plan.work.teacher and plan.fits and plan.work.dims.tp * plan.work.dims.cp > 1
