"""`pretrain samples` shows what a run really trained on."""

import json
import math
import sys
from pathlib import Path

import numpy as np
import pytest

from launcher import cli
from launcher.data.summary import for_terminal
from launcher.data.tokenizer import load_tokenizer

RECIPE = """
model: {layers: 1, hidden: 8, heads: 2, ffn: 8}
train: {steps: 3, global_batch: 2}
data:
  tokenizer: bytes
  seq_len: 12
  validation: 0
  sources:
    qa: {path: a.jsonl, template: "{q}? {a}", prompt_loss: false}
"""


@pytest.fixture
def samples(monkeypatch, capsys):
    monkeypatch.setattr("launcher.core.logs.log_to_console", lambda: None)

    def samples(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["pretrain", "samples", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            cli.main()
        printed = capsys.readouterr()
        assert ending.value.code == status, printed.err
        return printed.err if status else printed.out

    Path("a.jsonl").write_text(json.dumps({"q": "Why", "a": "So\x1b[2J."}))
    Path("r.yaml").write_text(RECIPE)
    return samples


def test_a_recipes_step_is_shown_as_text_with_prompts_marked(samples):
    assert samples("--recipe=r.yaml", "--step=3", "--row=1") == (
        "=== step 3, row 1: qa, sample 0 ===\n<no loss>Why? </no loss>So\\x1b[2J.<|endoftext|>\n\n"
    )
    rows = [json.loads(line) for line in samples("--recipe=r.yaml", "--step=1", "--json").splitlines()]
    assert [row["row"] for row in rows] == [0, 1]
    assert rows[0]["ids"] == [*b"Why? So\x1b[2J.", 256]
    assert (rows[0]["text"], rows[0]["no_loss"]) == ("Why? So\x1b[2J.<|endoftext|>", [0, 1, 2, 3, 4])


def test_ids_without_text_are_shown_as_numbers():
    assert for_terminal(np.array([97, 300, 98]), load_tokenizer("bytes")) == "a<id 300>b"
    assert for_terminal(np.array([97, 300]), None) == "97 300"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--step=1", "either a run's folder or --recipe"),
        (". --step=1", "not a run's folder"),
        ("--recipe=r.yaml --step=4", "ends with step 3"),
        ("--recipe=r.yaml --step=1 --row=2", "rows 0 to 1"),
        ("--recipe=r.yaml --step=1 --before-rollback=1", "has had 0"),
    ],
)
def test_a_wrong_request_is_refused(samples, arguments, message):
    assert message in samples(*arguments.split(), status=2)


def record_batches_and_diverge_once():
    """The ninth to eleventh batches that the run reads give no finite loss."""
    from launcher.model.decoder import DenseBlock
    from launcher.train.trainer import Trainer

    train, forward, factor = Trainer.update, DenseBlock.forward, [1]

    def recording(self, inputs, *arguments):
        with Path("batches.jsonl").open("a") as file:
            print(json.dumps(inputs.tolist()), file=file)
        factor.append(math.nan if 9 <= len(Path("batches.jsonl").read_text().splitlines()) <= 11 else 1)
        return train(self, inputs, *arguments)

    Trainer.update, DenseBlock.forward = recording, lambda *inputs: forward(*inputs) * factor[-1]


@pytest.mark.slow
def test_every_step_is_what_was_trained_on_through_changes_a_rollback_and_a_move(runs, samples, caplog):
    from tests.support.runs import write_tokens

    def start(*words, status=0):
        usual = [
            "checkpoint.every=2",
            "recovery.max_skipped_steps=3",
            "train.micro_batch=1",
            "--allow-change",
        ]
        runs.start("run", *usual, *words, status=status, before=record_batches_and_diverge_once)

    early, late = write_tokens("early.npy", seed=1), write_tokens("late.npy", seed=2)
    weighted = ["data.sources.main.weight=1"]
    start(*weighted, f"data.sources.early={{path: {early}, weight: 2}}", "--stop-after=3", status=75)
    start(*weighted, f"data.sources.late={{path: {late}, weight: 3}}", "train.global_batch=5")
    Path("run").rename("moved")

    def shown(step, *more):
        printed = samples("moved", f"--step={step}", "--json", *more)
        return [json.loads(line)["ids"][:-1] for line in printed.splitlines()]

    trained = [json.loads(line) for line in Path("batches.jsonl").read_text().splitlines()]
    assert len(trained) == 15
    assert [shown(step) for step in range(1, 13)] == trained[:8] + trained[11:]
    assert "add --before-rollback 1" in caplog.text
    assert [shown(step, "--before-rollback=1") for step in range(1, 12)] == trained[:11]
