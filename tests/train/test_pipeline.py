"""Whole runs in a pipeline, beside runs of one process."""

import json
import os
import re
import threading
from pathlib import Path

import pytest

from launcher.model.decoder import DenseBlock
from tests.support.runs import assert_identical, write_tokens
from tests.train.test_divergence import WATCHFUL, on_each_step

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[2] / "examples/activation_norms.py"
HOOKS = """
import torch

def mean_logit(progress):
    with torch.no_grad():
        progress.log({"logit": progress.model(torch.arange(8)[None]).square().mean()})
"""
TIMES = re.compile(r"time|.*_s|mfu|.*_bytes|activation_rms/.*")


def die_in_step_six():
    def act(trainer, _, count):
        trainer.checkpointer.wait()
        if count == 6:
            os._exit(9)

    on_each_step(act)


def test_a_killed_run_goes_on_as_four_stages_and_under_deepspeed_with_all_metrics_of_one_process(runs):
    (runs.folder / "hooks.py").write_text(HOOKS)
    words = [
        *("model.layers=5", "train.global_batch=12", "train.batch_ramp={start: 4, tokens: 400}"),
        f"data.sources.more={write_tokens(runs.folder / 'more.npy', seed=1)}",
        *("data.tokenizer=bytes", "data.mask_documents=true", "data.eos_id=3", "eval.sample_tokens=4"),
        *("optimizer.name=muon", "log.norms_every=1", "eval.every=2", "checkpoint.every=2"),
        f"train.callbacks=[{EXAMPLE}:ActivationNorms, {runs.folder}/hooks.py:mean_logit]",
    ]
    two = ("parallel.pipeline=2", "parallel.pipeline_chunks=2")
    output = runs.start("run", *words, *two, ranks=4, status=9, before=die_in_step_six)
    assert "pipeline 2 in 2 chunks" in output
    runs.start("run", *words, "parallel.pipeline=4", "--stop-after=10", ranks=4, status=75)
    runs.start("run", *words, "parallel.engine=deepspeed", ranks=2)
    runs.start("plain", *words)

    for ours, theirs in zip(runs.metrics("run"), runs.metrics("plain"), strict=True):
        assert ours.keys() == theirs.keys()
        same = [name for name in ours if not TIMES.fullmatch(name)]
        assert [ours[name] for name in same] == pytest.approx([theirs[name] for name in same], rel=2e-5), same
    assert {"loss/more", "grad_norm/layers.4", "max_logit", "logit", "activation_rms/layers.4"} <= {
        name for line in runs.metrics("run") for name in line
    }
    samples = [(runs.folder / name / "samples.jsonl").read_text().splitlines() for name in ("run", "plain")]
    ours, theirs = ([json.loads(line)["samples"] for line in lines] for lines in samples)
    assert len(ours) == 6 and ours == theirs


def wreck_at_step_seven():
    def act(trainer, _, count):
        if trainer.state.position.step == 6 and not trainer.state.position.skips:
            trainer.engine.fill(lambda piece: piece.name == "norm.weight" and piece.data.mul_(30), 6)

    on_each_step(act)


def test_with_dropout_experts_and_a_rollback_a_resume_is_bit_identical(runs):
    words = ["parallel.pipeline=2", "model.dropout=0.1", "checkpoint.every=2", "recovery.spike_factor=null"]
    words += ["model.moe={experts: 4, active: 2, ffn: 16, router: sigmoid}", *WATCHFUL]
    options = {"ranks": 2, "before": wreck_at_step_seven}
    assert "Rolling back to step 6" in runs.start("run", *words, **options)
    runs.start("resumed", *words, "--stop-after=3", status=75, **options)
    runs.start("resumed", *words, **options)
    assert_identical(runs, "resumed", "run")


def hang_in_the_middle_stage():
    def act(trainer, _, count):
        if (count, trainer.world.rank) == (2, 1):
            DenseBlock.forward = lambda *_: threading.Event().wait()

    on_each_step(act)


def test_a_hung_stage_is_named_and_not_those_that_wait_for_it(runs):
    words = ["model.layers=3", "parallel.pipeline=3", "recovery.hang_timeout_s=3"]
    output = runs.start("run", *words, ranks=3, status=1, before=hang_in_the_middle_stage)
    assert re.search(r"Rank 1 on \S+ is behind, in no collective\. Ranks 0, 2 on", output), output


def run_out_of_memory():
    def fail(*_):
        raise MemoryError

    on_each_step(lambda *_: setattr(DenseBlock, "forward", fail))


def test_an_error_in_a_stage_keeps_its_kind(runs):
    output = runs.start("run", "parallel.pipeline=2", ranks=2, status=2, before=run_out_of_memory)
    assert "Rank 0: MemoryError" in output and "Traceback" not in output
