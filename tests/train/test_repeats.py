"""Many epochs over a source are named, and absurdly many are refused."""

import json

import pytest

from launcher import api
from launcher.cli.data import prepare
from launcher.core.errors import InputError
from tests.support.runs import write_tokens

ENDLESS = "train.steps=6000"
"""1,080 epochs of 100 samples, at 18 a step."""


def prepared(runs, capsys, *words, force=False):
    prepare(str(runs.recipe), [f"output={runs.folder / 'run'}", *words], force=force)
    return capsys.readouterr().out


def test_each_source_above_four_epochs_is_named(runs, capsys):
    tiny = {"path": write_tokens(runs.folder / "tiny.npy", seed=3, samples=4), "weight": 1}
    sources = {"main": {"path": str(runs.folder / "tokens.npy"), "weight": 8}, "tiny": tiny}
    output = prepared(runs, capsys, f"data.sources={json.dumps(sources)}")
    assert "6.00 epochs on tiny" in output and "epochs on main" not in output
    assert "epochs on" not in prepared(runs, capsys, "train.steps=20", "train.global_batch=20")


def test_prepare_refuses_over_a_thousand_epochs_unless_they_are_meant(runs, capsys):
    with pytest.raises(InputError, match=r"1,080\.0 epochs on data\.sources\.main.*--force"):
        prepared(runs, capsys, ENDLESS)
    assert "1,080.00 epochs" in prepared(runs, capsys, ENDLESS, force=True)
    assert "1,080.00 epochs" in prepared(runs, capsys, "train.epochs=1080")
    assert "1,000.00 epochs" in prepared(runs, capsys, "train.steps=5000", "train.global_batch=20")


@pytest.mark.slow
def test_only_a_start_is_refused(runs):
    with pytest.raises(InputError, match="force=True"):
        api.train(api.load_recipe(runs.recipe, {"output": runs.folder / "run", "train.steps": 6000}))
    assert "1,080.0 epochs" in runs.start("run", ENDLESS, status=2)
    assert "1,080.00 epochs on main" in runs.start("run", ENDLESS, "--force", "--stop-after=1", status=75)
    runs.start("run", ENDLESS, "--stop-after=2", status=75)
    runs.start("branch", ENDLESS, f"train.branch_from={runs.folder / 'run'}", status=2)
