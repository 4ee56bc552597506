"""A sweep ranks only losses of the same validation tokens."""

import csv
import threading
from types import SimpleNamespace

import pytest

from launcher.core.errors import InputError
from launcher.sweep.runner import SweepRunner, should_prune
from launcher.sweep.store import Trial, write_ranking
from tests.monitor.folders import Folder


@pytest.mark.parametrize(
    "search",
    [
        "data.seq_len: [16, 32]",
        "data.tokenizer: [bytes, other]",
        "data.mask_documents: [true, false]",
        "data.validation: [0.1, 0.2]",
        "eval.tokens: {min: 100, max: 200}",
        "data.sources.python.max_tokens: [1M, 2M]",
    ],
)
def test_a_search_over_what_is_scored_is_refused(load, search):
    with pytest.raises(InputError, match=r"search.yaml:2: .* cannot be ranked"):
        load(f"search: {{{search}}}")


def test_weights_may_be_searched_and_sources_too_if_validation_is_apart(load):
    assert load("search: {data.sources.python.weight: [1, 2]}").search
    assert load("set: {data.validation: held.txt}\nsearch: {data.sources.python.path: [a, b]}").search


def test_a_trial_that_scored_other_tokens_cannot_win(load):
    results = {"0": (0.5, "other"), "1": (3.0, "usual"), "2": (2.0, "usual")}

    def start(run, base, overrides, code):
        folder = Folder(run, last_step=2)
        loss, folder.validation = results[overrides[0].removeprefix("seed=")]
        folder.start().train(2).evaluate(loss).end("finished")

    sweep = load("search: {seed: [0, 1, 2]}\nmethod: grid")
    place = SimpleNamespace(
        poll_s=0,
        at_once=3,
        outlives_sweep=False,
        start=start,
        check=lambda *_: None,
        is_active=lambda run: False,
    )
    runner = SweepRunner(sweep, place)
    assert runner.run(threading.Event())
    assert "loss of 2.0000" in write_ranking(sweep, runner.trials).read_text()
    rows = list(csv.DictReader((sweep.output / "ranking.csv").read_text().splitlines()))
    assert [(row["rank"], row["seed"]) for row in rows] == [("1", "2"), ("2", "1"), ("", "0")]
    assert "other validation tokens" in rows[-1]["note"]


@pytest.mark.parametrize(("validation", "hopeless"), [("usual", True), ("other", False)])
def test_a_trial_is_pruned_only_against_losses_of_its_own_tokens(validation, hopeless):
    good = {"values": {}, "state": "finished", "eval_loss": 1, "curve": {50: 1}, "validation": "usual"}
    trial = Trial(number=3, values={}, curve={50: 9}, validation=validation)
    assert should_prune(trial, [Trial(number=number, **good) for number in range(3)]) == hopeless
