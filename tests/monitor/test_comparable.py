"""Losses of different tokens are never set against one another."""

import json

import numpy as np
import pytest
import yaml

from launcher.monitor.curves import charts_of
from launcher.monitor.history import mixture_ids, read_history, validation_ids
from launcher.monitor.report import page_of
from launcher.monitor.summary import summarize
from tests.monitor.folders import Folder, pretrain
from tests.monitor.test_report import Page
from tests.support.runs import write_tokens


def made_up(run, loss, scored_on=None, weights=(1, 1), **data):
    folder = Folder(run, last_step=4)
    folder.validation = scored_on
    sources = {name: {"path": name, "weight": weight} for name, weight in zip("ab", weights, strict=True)}
    (run / "recipe.yaml").write_text(yaml.safe_dump({"data": {"sources": sources, **data}}))
    folder.start().train(4, loss=loss + 1).evaluate(loss, eval_bits_per_byte=loss).end("finished")
    return run


def page(*runs):
    histories = [read_history(run) for run in runs]
    return Page(page_of([(history, summarize(history, running=False)) for history in histories]))


def row(page, label, cells):
    return page.texts[page.texts.index(label) + 1 :][:cells]


def test_runs_share_a_row_and_a_chart_only_if_they_scored_the_same_tokens(tmp_path):
    runs = [
        made_up(tmp_path / name, loss, ids) for name, loss, ids in zip("xyz", (3, 1, 2), "ABA", strict=True)
    ]
    shown = page(*runs)
    assert "Validation loss" not in shown.texts
    assert row(shown, "Validation loss (validation set 1)", 2) == ["3.0000", "2.0000"]
    assert row(shown, "Validation loss (validation set 2)", 1) == ["1.0000"]
    assert row(shown, "Loss", 3) == ["4.0000", "2.0000", "3.0000"]
    assert {title for title in shown.pictures() if title.startswith(("Loss (", "Lea"))} == {
        "Loss (training, mixture 1)",
        "Loss (validation set 1)",
        "Loss (validation set 2)",
        "Learning rate",
    }
    assert "set 1 for x, z; validation set 2 for y" in pretrain("report", *runs, cwd=tmp_path).stdout


def test_two_anneals_are_compared_on_validation_and_not_on_their_training_losses(tmp_path):
    shown = page(made_up(tmp_path / "x", 3, "A", weights=(0, 1)), made_up(tmp_path / "y", 1, "A"))
    assert row(shown, "Validation loss", 2) == ["3.0000", "1.0000"]
    assert "Loss" not in shown.texts and "Loss" not in shown.pictures()
    assert row(shown, "Loss (mixture 2)", 1) == ["2.0000"]


def test_bits_per_byte_are_still_compared_across_tokenizers(tmp_path):
    runs = [made_up(tmp_path / name, 2, name, tokenizer=name) for name in "xy"]
    assert "Bits per byte" in page(*runs).pictures()
    other_text = made_up(tmp_path / "z", 2, "z", tokenizer="z", validation=0.5)
    assert "Bits per byte" not in page(runs[0], other_text).pictures()


@pytest.mark.parametrize(
    ("settings", "same"),
    [
        ({"weights": (3, 3), "cache": "elsewhere"}, True),
        ({"weights": (1, 2)}, False),
        ({"weights": (None, None)}, False),
        ({"stages": [{"after": 0.5, "weights": {"a": 1}}]}, False),
        ({"seq_len": 8}, False),
        ({"mask_documents": True}, False),
    ],
)
def test_a_mixture_is_known_by_its_shares_and_tokens(tmp_path, settings, same):
    runs = made_up(tmp_path / "x", 1), made_up(tmp_path / "y", 1, **settings)
    first, second = mixture_ids([read_history(run) for run in runs])
    assert (first == second) == same


def test_the_best_loss_and_the_curve_start_again_when_validation_changes(folder):
    folder.validation = "A"
    folder.start().train(2).evaluate(1.0).start(step=2).train(2).evaluate(1.5)
    assert folder.summary().best_step == 2
    folder.validation = "B"
    folder.start(step=4).train(2).evaluate(3.0).train(2).evaluate(2.0)
    assert (folder.summary().best_step, folder.summary().best_eval_loss) == (8, 2.0)
    curves = charts_of(read_history(folder.run), folder.summary())[0].curves[1:]
    assert [list(curve.y) for curve in curves] == [[1.0, 1.5], [3.0, 2.0]]


@pytest.mark.parametrize(("sources", "best_step"), [("a", 2), ("ab", 4)])
def test_a_released_runs_best_counts_only_if_it_scored_the_same_sources(folder, sources, best_step):
    folder.start().train(2).evaluate(1.0, **{"eval_loss/a": 1.0})
    folder.validation = "A"
    folder.start(step=2).train(2).evaluate(2.0, **{f"eval_loss/{name}": 2.0 for name in sources})
    assert folder.summary().best_step == best_step


def forget_validation(run):
    """Make the timeline as the first release wrote it."""
    lines = [json.loads(line) for line in (run / "timeline.jsonl").read_text().splitlines()]
    kept = ({key: value for key, value in line.items() if "validation" not in key} for line in lines)
    (run / "timeline.jsonl").write_text("".join(json.dumps(line) + "\n" for line in kept))


@pytest.mark.slow
def test_real_runs_are_told_apart_with_or_without_a_record_in_the_timeline(runs):
    other = write_tokens(runs.folder / "other.npy", seed=1)
    words = ["data.sources.main.weight=1", f"data.sources.other={{path: {other}, weight: 1}}"]
    words += ["data.validation=0.1", "eval.every=1", "train.steps=2"]
    runs.start("parent", *words)
    words += [f"train.branch_from={runs.folder}/parent", "train.steps=4", "data.sources.main.weight=0"]
    runs.start("branch", *words, "--stop-after=3", status=75)
    runs.start("branch", *words, "eval.tokens=32")
    folders = [runs.folder / "parent", runs.folder / "branch"]

    recorded = [validation_ids(read_history(run)) for run in folders]
    (first, second), (third, fourth) = recorded
    assert first == second == third != fourth
    assert len(set(mixture_ids([read_history(run) for run in folders]))) == 2
    for run in folders:
        forget_validation(run)
    assert [validation_ids(read_history(run)) for run in folders] == recorded


@pytest.mark.slow
def test_one_other_validation_token_sets_a_run_apart(runs):
    tokens = np.load(write_tokens(runs.folder / "x.npy", seed=1, samples=40))
    tokens[20] += 1  # In the second row, which the fingerprint leaves out.
    np.save(runs.folder / "y.npy", tokens)
    for name, file in (("x", "x"), ("y", "y"), ("released", "x")):
        runs.start(name, f"data.validation={runs.folder / file}.npy", "train.steps=1")
    forget_validation(runs.folder / "released")
    assert "Validation loss (validation set 2)" in page(runs.folder / "x", runs.folder / "y").texts
    assert "Validation loss" in page(runs.folder / "x", runs.folder / "released").texts
