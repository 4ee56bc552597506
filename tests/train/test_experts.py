"""Whole runs with experts: resuming in other layouts, rolling back, teachers, and what users see."""

import itertools
import json
import os
import signal
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from launcher.monitor.expert_loads import ExpertLoads, read_expert_loads
from launcher.recipe.experts import MoeShape
from launcher.train import trainer
from launcher.train.balance import LoadWatch
from tests.support.commands import pretrain
from tests.support.runs import Runs, assert_identical

pytestmark = pytest.mark.slow

MOE = "model.moe={experts: 6, active: 2, ffn: 16, router: sigmoid, shared: 1,"
MOE += " balance_loss: 0.1, bias_rate: 0.01}"
SPLIT, BIAS = "parallel.expert=2", ("layers.1.mlp.gate.e_score_correction_bias", "weight")
OFTEN = ("checkpoint.every=2", "eval.every=4")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    runs = Runs(tmp_path_factory.mktemp("experts"))
    runs.start("whole", MOE, SPLIT, *OFTEN, "log.report=true", "log.every=6", ranks=2)
    return runs


def die_in_step_four():
    real = trainer.Trainer.train_step

    def train_step(self, loader):
        if self.state.position.step == 3:
            self.checkpointer.wait()
            os.kill(os.getpid(), signal.SIGKILL)
        return real(self, loader)

    trainer.Trainer.train_step = train_step


def test_a_killed_run_goes_on_in_other_layouts_and_engines_to_the_same_curve(runs):
    runs.start("moved", MOE, SPLIT, *OFTEN, ranks=2, status=-9, before=die_in_step_four)
    runs.start("moved", MOE, *OFTEN, "parallel.engine=deepspeed", "--stop-after=7", ranks=3, status=75)
    runs.start("moved", MOE, *OFTEN, "parallel.expert=3", ranks=3)
    for key in ("loss", "grad_norm", "balance_loss", "expert_load_max", "eval_loss"):
        assert runs.curve("moved", key) == pytest.approx(runs.curve("whole", key), rel=1e-5), key
    (manifest, state), (_, expected) = runs.saved("moved"), runs.saved("whole")
    assert (
        manifest.kinds_of(BIAS[0]) == ("weight",)
        and state[BIAS].any()
        and torch.equal(state[BIAS], expected[BIAS])
    )


def test_a_resume_in_the_same_layout_is_exact(runs):
    runs.start("stopped", MOE, SPLIT, *OFTEN, "--stop-after=5", ranks=2, status=75)
    runs.start("stopped", MOE, SPLIT, *OFTEN, ranks=2)
    assert_identical(runs, "stopped", "whole")


def diverge_once_after_step_five():
    real, seen = trainer.guards.check_health, []

    def check_health(state, *others, **named):
        if state.position.step == 5 and not seen:
            seen.append(True)
            raise trainer.guards.Diverged("The test says so", state)
        real(state, *others, **named)

    trainer.guards.check_health = check_health


def test_a_rollback_takes_the_bias_back(runs):
    output = runs.start(
        "rolled",
        MOE,
        "checkpoint.every=1",
        "checkpoint.keep_last=9",
        "train.steps=6",
        before=diverge_once_after_step_five,
    )
    assert "Rolling back" in output
    biases = [runs.saved("rolled", step)[1][BIAS] for step in runs.saved_steps("rolled")]
    assert all(((later - earlier).abs() < 0.0101).all() for earlier, later in itertools.pairwise(biases))


def test_the_export_scores_as_the_run_did_and_generates(runs):
    final, held_out = runs.folder / "whole/final", runs.folder / "held-out.npy"
    model = AutoModelForCausalLM.from_pretrained(final)
    tokens = torch.from_numpy(np.load(held_out).astype("int64")).unfold(0, 17, 16)
    loss = torch.nn.functional.cross_entropy(
        model(tokens[:, :-1]).logits.flatten(0, 1), tokens[:, 1:].flatten()
    )
    assert loss.item() == pytest.approx(runs.curve("whole", "eval_loss")[-1], abs=1e-5)
    assert model.generate(tokens[:1, :4], min_new_tokens=5, max_new_tokens=5).shape == (1, 9)
    scores = json.loads(pretrain("eval", runs.folder / "whole", "--json"))
    assert scores["eval_loss"] == pytest.approx(loss.item(), abs=1e-5)


def test_a_student_with_experts_learns_from_itself_as_a_sharded_teacher(runs):
    """Both have the same weights and biases, so there is nothing to learn in the first step."""
    whole = runs.folder / "whole"
    words = [
        f"model.init_from={whole}",
        f"distill.teacher={whole}/final",
        "distill.shard=true",
        "train.steps=2",
    ]
    runs.start("student", *words, SPLIT, ranks=2)
    first, second = runs.curve("student", "kl")
    assert abs(first) < 1e-6 < second


def test_loads_are_logged_recorded_and_drawn(runs):
    steps = [line for line in runs.metrics("whole") if "loss" in line]
    by_block = [
        [line[f"expert_load_max/layers.{n}"] for n in (0, 1)] for line in steps if line["step"] % 6 == 0
    ]
    assert [max(each) for each in by_block] == [steps[5]["expert_load_max"], steps[11]["expert_load_max"]]
    loads = ExpertLoads.model_validate_json((runs.folder / "whole/expert_loads.json").read_text())
    assert [sum(each) for each in loads.tokens] == [12 * 18 * 16 * 2] * 2, "evaluations must not count"
    assert (runs.folder / "whole/curves/expert_loads.png").is_file()
    assert "loads over the mean, steps 1 to 12" in (runs.folder / "whole/report.html").read_text()


def collapse_the_second_block():
    real = trainer.Trainer.train

    def train(self, stop_after):
        self.engine.model.module.get_buffer(BIAS[0])[:2] = 5
        return real(self, stop_after)

    trainer.Trainer.train = train


def test_a_collapsed_block_is_named_once(runs):
    output = runs.start("collapsed", MOE, "train.steps=3", before=collapse_the_second_block)
    assert (
        output.count("has collapsed") == 1
        and "layers.1 has collapsed" in output
        and "4 of its 6 experts" in output
    )


@pytest.mark.parametrize(("steps", "window"), [(101, (2, 101)), (1, (1, 1))])
def test_a_few_tokens_at_a_runs_end_are_no_collapse(tmp_path, caplog, steps, window):
    watch = LoadWatch(tmp_path, MoeShape(64, 2, 16, 0.01, None))
    for step in range(1, steps + 1):
        result = SimpleNamespace(expert_loads=[np.roll(np.arange(64) < 16, 16 * step) * 2])
        watch.on_step_end(SimpleNamespace(position=SimpleNamespace(step=step)), result)
    watch.close()  # All that a failed run calls.
    loads = read_expert_loads(tmp_path, steps)
    assert (loads.first_step, loads.last_step) == window and not caplog.text
    assert read_expert_loads(tmp_path, steps - 1) is None, "a step that was rolled back"
