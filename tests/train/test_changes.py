"""What a resumed or branched run accepts, refuses and records."""

import json
import shutil

import numpy as np
import pytest
import torch

from launcher.train.trainer import Trainer
from tests.support.runs import SAMPLES, Runs, assert_identical, write_tokens

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    runs = Runs(tmp_path_factory.mktemp("runs"))
    runs.start("run", "data.tokenizer=bytes", "checkpoint.every=2", "--stop-after=4", status=75)
    return runs


def contents(folder):
    return {
        path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and "logs" not in path.parts
    }


def refused(runs, *words):
    before = contents(runs.folder / "run")
    output = runs.start("run", "data.tokenizer=bytes", *words, status=2)
    assert contents(runs.folder / "run") == before
    assert "Traceback" not in output and "--set output=" in output
    return output


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ("train.steps=20", "train.steps: 12 -> 20"),
        ("optimizer.lr=1e-3", "optimizer.lr: 0.003 -> 0.001"),
        ("train.global_batch=36", "train.global_batch: 18 -> 36"),
        ("data.sources.main.weight=2", "data.sources.main.weight: not set -> 2.0"),
    ],
)
def test_other_training_needs_the_flag(stopped, change, shown):
    output = refused(stopped, change)
    assert shown in output and "Add --allow-change" in output


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ("seed=1", "seed: 0 -> 1"),
        ("model.layers=3", "model.layers: 2 -> 3"),
        ("optimizer.name=sgd", "optimizer.name: adamw -> sgd"),
        ("data.validation=0.1", "data.validation: "),
        ("data.seq_len=8", "train.branch_from="),
    ],
)
def test_another_run_is_refused_even_with_the_flag(stopped, change, shown):
    assert shown in refused(stopped, change, "--allow-change")


def test_a_tokenizer_is_known_by_its_content(stopped, tmp_path):
    shutil.copytree(stopped.folder / "run/checkpoints/step-000004/tokenizer", tmp_path / "tokenizer")
    stopped.start("run", f"data.tokenizer={tmp_path}/tokenizer", "--stop-after=4", status=75)

    path = tmp_path / "tokenizer/tokenizer.json"
    definition = json.loads(path.read_text())
    definition["model"]["vocab"] |= {"a": ord("b"), "b": ord("a")}
    path.write_text(json.dumps(definition))
    assert "data.tokenizer: bytes (" in refused(
        stopped, f"data.tokenizer={tmp_path}/tokenizer", "--allow-change"
    )


def test_other_tokens_under_an_old_name_and_old_tokens_under_a_new_one_are_refused(stopped, tmp_path):
    other = write_tokens(tmp_path / "other.npy", seed=5)
    assert "needs a new source name" in refused(stopped, f"data.sources.main.path={other}", "--allow-change")
    renamed = f"data.sources={{new: {stopped.folder}/tokens.npy}}"
    assert "a new name would repeat" in refused(stopped, renamed, "--allow-change")


def test_a_run_cannot_be_made_shorter_than_it_is(stopped):
    assert "already at step 4" in refused(stopped, "train.steps=3", "--allow-change")


def test_a_run_moves_to_another_machine_with_its_data(runs, tmp_path_factory):
    runs.start("run", "--stop-after=5", status=75)
    elsewhere = Runs(tmp_path_factory.mktemp("elsewhere"))
    shutil.move(runs.folder / "run", elsewhere.folder / "moved")
    shutil.rmtree(runs.folder)
    elsewhere.start("moved")
    elsewhere.start("whole")
    assert_identical(elsewhere, "moved", "whole")


def record_inputs():
    """Write every sample that is trained on to a file beside the recipe."""
    train = Trainer.update

    def recorded(self, inputs, *arguments):
        with open(f"seen-{self.world.rank}.txt", "a") as file:  # noqa: PTH123
            np.savetxt(file, inputs.numpy(), fmt="%d")
        return train(self, inputs, *arguments)

    Trainer.update = recorded


def test_a_new_batch_rate_length_and_mixture_repeat_and_skip_no_sample(runs, monkeypatch):
    monkeypatch.chdir(runs.folder)
    extra = write_tokens(runs.folder / "extra.npy", seed=1)
    changes = ["train.global_batch=12", "train.micro_batch=auto", "optimizer.lr=1e-3", "train.steps=14"]
    changes += ["data.sources.main.weight=1", f"data.sources.extra={{path: {extra}, weight: 1}}"]
    runs.start("run", "--stop-after=2", ranks=3, status=75, before=record_inputs)
    runs.start("run", *changes, "--allow-change", "--stop-after=7", ranks=2, status=75, before=record_inputs)
    runs.start("run", *changes, before=record_inputs)  # The change is the run's own by now.

    position = runs.saved("run")[0].position
    assert position.samples == {"main": 36 + 72, "extra": 72}
    (change,) = position.changes
    assert (change.step, change.before["train.global_batch"], change.after["train.global_batch"]) == (
        2,
        18,
        12,
    )
    seen = [tuple(row) for path in runs.folder.glob("seen-*") for row in np.loadtxt(path, dtype=int)]
    main, extra = ([tuple(r) for r in np.load(p)[:-1].reshape(-1, 16)] for p in ("tokens.npy", extra))
    assert sorted(seen.count(sample) for sample in main) == [1] * (SAMPLES - 8) + [2] * 8
    assert sorted(seen.count(sample) for sample in extra) == [0] * (SAMPLES - 72) + [1] * 72
    # Warm-up still ends after three of the first batches: 54 samples.
    assert runs.curve("run", "lr")[:3] == pytest.approx([3e-3 / 3, 3e-3 * 2 / 3, 1e-3 * 48 / 54])


def test_a_longer_run_keeps_its_default_warm_up(runs):
    words = ["schedule.warmup_steps=null", "--stop-after=1"]
    runs.start("run", *words, "train.steps=400", status=75)
    runs.start("run", *words, "train.steps=4000", "--allow-change", "--stop-after=2", status=75)
    assert runs.curve("run", "lr") == pytest.approx([3e-3 / 4, 3e-3 / 2])


def test_a_branch_goes_on_with_the_optimizer_and_leaves_its_parent_alone(stopped):
    before = contents(stopped.folder / "run")
    branch = ["data.tokenizer=bytes", f"train.branch_from={stopped.folder}/run/checkpoints/step-000002"]
    stopped.start("branch", *branch, "--stop-after=3", status=75)
    stopped.start("branch", *branch, "--stop-after=4", status=75)
    assert stopped.curve("branch") == stopped.curve("run")[2:]
    torch.testing.assert_close(stopped.saved("branch")[1], stopped.saved("run")[1], atol=0, rtol=0)
    assert contents(stopped.folder / "run") == before


def test_a_branch_may_change_the_sequence_length_but_not_the_model(stopped):
    branch = ["data.tokenizer=bytes", f"train.branch_from={stopped.folder}/run", "train.steps=6"]
    stopped.start("longer", *branch, "data.seq_len=32", "model.rope_theta=1e6")
    manifest, _ = stopped.saved("longer")
    assert (manifest.position.tokens, manifest.optimizer_steps) == (18 * (4 * 16 + 2 * 32), 6)
    assert manifest.position.changes[0].after["data.seq_len"] == 32
    assert "model.ffn: 50 -> 64" in stopped.start("wider", *branch, "model.ffn=64", status=2)


def test_init_from_a_run_takes_its_weights_shape_and_tokenizer_and_nothing_else(stopped, tmp_path):
    shutil.copytree(stopped.folder / "run", tmp_path / "source")
    words = ["model=null", f"model.init_from={tmp_path}/source", "optimizer.lr=1e-12", "seed=7"]
    stopped.start("initialised", *words, "--stop-after=1", ranks=2, status=75)
    (manifest, state), (source_manifest, source) = stopped.saved("initialised"), stopped.saved("run")
    assert (manifest.optimizer_steps, manifest.tokenizer) == (1, source_manifest.tokenizer)
    for name in manifest.tensors:
        torch.testing.assert_close(state[name, "weight"], source[name, "weight"], atol=1e-9, rtol=0)
        # After one step from zero, Adam's moments are 0.1 g and 0.05 g squared.
        torch.testing.assert_close(
            state[name, "exp_avg_sq"], 5 * state[name, "exp_avg"] ** 2, atol=1e-12, rtol=1e-4
        )
    shutil.rmtree(tmp_path / "source")
    stopped.start("initialised", *words, "--stop-after=2", status=75)
