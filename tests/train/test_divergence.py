"""Whole runs in which steps go wrong."""

import json
import math
import os
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from launcher.checkpoint.export import export
from launcher.checkpoint.store import committed
from launcher.model.decoder import DenseBlock
from launcher.model.loss import NextToken
from launcher.train import callbacks, rollback
from launcher.train.trainer import Trainer
from tests.support.runs import assert_identical, write_tokens
from tests.train.test_resume import start_with_a_loss_scale_that_overflows

pytestmark = pytest.mark.slow

ENGINES = ["fsdp", "deepspeed"]
WATCHFUL = ["recovery.window_steps=4", "recovery.blow_up_steps=3", "recovery.max_skipped_steps=5"]


def on_each_step(action):
    """Call `action(trainer, inputs, count)` before each of this process's steps."""
    train, steps = Trainer.update, []

    def counted(self, inputs, *arguments):
        steps.append(None)
        action(self, inputs, len(steps))
        return train(self, inputs, *arguments)

    Trainer.update = counted


def diverge_from_step_three():
    forward, factor = DenseBlock.forward, [1]
    DenseBlock.forward = lambda *inputs: forward(*inputs) * factor[-1]
    on_each_step(lambda _, __, count: factor.append(math.nan if count >= 3 else 1))


@pytest.mark.parametrize("engine", ENGINES)
def test_endless_skips_are_logged_and_end_the_run_after_its_rollbacks(runs, engine):
    words = [f"parallel.engine={engine}", "train.precision=bf16", "checkpoint.every=2", *WATCHFUL]
    output = runs.start(
        "run", *words, "recovery.max_rollbacks=2", ranks=2, status=1, before=diverge_from_step_three
    )
    assert "Step 3 was skipped" in output and "5 steps in a row" in output and "Traceback" not in output
    assert output.count("Rolling back to step 2") == 2 and "max_rollbacks is 2" in output
    assert runs.curve("run", "grad_norm")[2:] == [None] * 5
    torch.testing.assert_close(runs.saved("run")[1], runs.saved("run", 2)[1], atol=0, rtol=0)


def test_a_divergence_before_any_checkpoint_ends_the_run(runs):
    output = runs.start("run", *WATCHFUL, status=1, before=diverge_from_step_three)
    assert "no checkpoint from before" in output and "Traceback" not in output


def spike_on_rank_one():
    head_fn, factor = NextToken.head_fn, [1]
    NextToken.head_fn = lambda self, *given: head_fn(self, *given[:3], factor[-1] * given[3], *given[4:])
    step = 8 - int(os.environ.get("DONE", "0"))
    on_each_step(
        lambda trainer, _, count: factor.append(500 if (count, trainer.world.rank) == (step, 1) else 1)
    )


@pytest.mark.parametrize("engine", ENGINES)
def test_a_spike_on_one_rank_is_skipped_by_all_also_right_after_a_resume(runs, monkeypatch, engine):
    words = [f"parallel.engine={engine}", "checkpoint.every=1", "checkpoint.keep_last=12", *WATCHFUL]
    output = runs.start("run", *words, ranks=2, before=spike_on_rank_one)
    assert "Step 8 was skipped: its gradient's norm spiked" in output
    assert [record["step"] for record in runs.metrics("run") if record.get("skipped")] == [8]
    torch.testing.assert_close(runs.saved("run", 8)[1], runs.saved("run", 7)[1], atol=0, rtol=0)
    assert runs.saved("run")[0].optimizer_steps == 11

    runs.start("resumed", *words, "--stop-after=7", ranks=2, status=75)
    monkeypatch.setenv("DONE", "7")
    runs.start("resumed", *words, ranks=2, before=spike_on_rank_one)
    assert_identical(runs, "resumed", "run")


def wreck_the_weights_at_the_poisoned_batch():
    """Records each batch too. The poisoned one is the seventh that any run reads."""

    def act(trainer, inputs, _):
        path = Path(f"{os.environ['RUN']}-{trainer.world.rank}.txt")
        with path.open("a") as file:
            np.savetxt(file, inputs.flatten()[None].numpy(), fmt="%d")
        if len(path.read_text().splitlines()) == 7:
            trainer.engine.fill(lambda piece: piece.name == "norm.weight" and piece.data.mul_(30), 6)

    on_each_step(act)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_blown_up_run_returns_to_a_good_checkpoint_and_goes_on_with_unseen_data(runs, monkeypatch, engine):
    monkeypatch.chdir(runs.folder)
    write_tokens("tokens.npy", samples=16 * 18)
    words = [f"parallel.engine={engine}", "train.precision=bf16", "train.epochs=1", *WATCHFUL]
    # Rotation alone would delete step 6 as soon as step 8 is saved.
    words += ["checkpoint.every=2", "checkpoint.keep_last=1", "recovery.spike_factor=null"]
    wrecked = {"ranks": 2, "before": wreck_the_weights_at_the_poisoned_batch}

    monkeypatch.setenv("RUN", "run")
    output = runs.start("run", *words, **wrecked)
    assert "Rolling back to step 6" in output
    assert (runs.folder / "run/checkpoints/diverged-step-000008/manifest.json").exists()
    # Three steps' data is lost, and a run of one epoch ends that much sooner instead of repeating any.
    assert runs.curve("run", "tokens") == [288 * step for step in range(1, 14)]
    assert max(runs.curve("run")[6:]) < runs.curve("run")[0]
    rows = np.concatenate([np.loadtxt(f"run-{rank}.txt", dtype=int).reshape(-1, 16) for rank in range(2)])
    assert sorted(rows.tolist()) == sorted(np.load("tokens.npy")[:-1].reshape(-1, 16).tolist())
    position = runs.saved("run")[0].position
    assert [(skip.step, skip.from_step) for skip in position.skips] == [(6, 9)]
    assert (position.anchor(5).samples, position.anchor(6).samples) == ({}, {"main": 9 * 18})

    # Stopped while it is blown up, and again after the rollback.
    monkeypatch.setenv("RUN", "resumed")
    runs.start("resumed", *words, "--stop-after=8", status=75, **wrecked)
    # And killed between setting its later checkpoints aside and saving the skip.
    runs.start("resumed", *words, ranks=2, status=-9, before=die_in_a_rollback)
    assert runs.saved_steps("resumed") == [6] and not runs.saved("resumed")[0].position.skips
    runs.start("resumed", *words, "--stop-after=10", status=75, **wrecked)
    runs.start("resumed", *words, **wrecked)
    assert_identical(runs, "resumed", "run")


WRECKING = ["optimizer.lr=30", "schedule.name=constant", "train.micro_batch=18", "recovery.max_rollbacks=1"]


def test_a_short_run_that_blows_up_fails_every_time_and_exports_nothing(runs, caplog):
    words = [*WRECKING, "train.steps=6", "checkpoint.every=5"]
    runs.start("run", *words, "--stop-after=5", status=75)
    for more in ([], [], ["train.steps=5", "--allow-change"]):
        assert "has diverged" in runs.start("run", *words, *more, status=1)
        assert not (runs.folder / "run/final").exists()
    export(committed(runs.folder / "run")[-1], runs.folder / "out", "fp32")
    assert "The loss was blown up" in caplog.text


def test_a_run_may_end_among_its_first_overflows_in_fp16(runs):
    words = ["train.precision=fp16", "train.steps=3"]
    output = runs.start("run", *words, before=start_with_a_loss_scale_that_overflows)
    assert "the export has the initial weights" in output


def test_a_blow_up_after_a_change_or_in_a_branch_is_judged_by_the_losses_before_it(runs):
    runs.start("run", "train.micro_batch=18", "--stop-after=6", status=75)
    branch = runs.start("branch", *WRECKING, f"train.branch_from={runs.folder / 'run'}", status=1)
    for output in (branch, runs.start("run", *WRECKING, "--allow-change", status=1)):
        assert "Rolling back to step 6" in output and "has diverged" in output
    assert not list(runs.folder.glob("*/final"))


def test_a_rare_source_is_trained_on_alike_after_a_resume(runs):
    np.save(runs.folder / "easy.npy", np.full(20_000, 7, np.uint16))
    sources = {"easy": {"path": str(runs.folder / "easy.npy"), "weight": 0.975}}
    sources["main"] = {"path": str(runs.folder / "tokens.npy"), "weight": 0.025}
    words = [f"data.sources={json.dumps(sources)}", "train.steps=90", "train.global_batch=2"]
    words += ["train.micro_batch=2", "optimizer.lr=3e-2", "recovery.window_steps=8"]
    runs.start("run", *words)
    norms = runs.curve("run", "grad_norm")
    assert max(norms[-20:]) > max(0.5, 10 * sorted(norms[-20:])[-3]), "the rare source looks like a spike"
    assert runs.saved("run")[0].optimizer_steps == 90
    runs.start("resumed", *words, "--stop-after=65", status=75)
    runs.start("resumed", *words)
    assert runs.saved("resumed")[0].health == runs.saved("run")[0].health


def die_in_a_rollback():
    wreck_the_weights_at_the_poisoned_batch()
    rollback.with_skips = lambda *_: os.kill(os.getpid(), 9)


def slow_down_rank_one():
    callbacks._STEPS_BETWEEN_COMPARISONS = 5
    if os.environ["RANK"] == "1":
        forward = DenseBlock.forward
        DenseBlock.forward = lambda *inputs: time.sleep(0.05) or forward(*inputs)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_slow_rank_is_named_once(runs, engine):
    words = [f"parallel.engine={engine}", "train.steps=20", "train.micro_batch=9"]
    output = runs.start("run", *words, ranks=2, before=slow_down_rank_one)
    assert output.count("is slowing the run down") == 1 and "warning: Rank 1 on " in output
