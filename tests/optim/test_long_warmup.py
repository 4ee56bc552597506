"""The warning for a warm-up that was meant for a longer run."""

import pytest

from launcher.cli.data import prepare
from launcher.cli.run import submit
from launcher.core.position import Position
from launcher.optim.schedule import warn_of_long_warmup
from launcher.recipe.load import load_recipe

ADVICE = "set schedule.warmup_steps: null"


@pytest.mark.parametrize(
    ("name", "steps", "tokens", "said"),
    [
        ("cosine", 5, 0, "the run ends at 25% of optimizer.lr"),
        ("cosine", 25, 0, "the run is 80% warm-up"),
        ("cosine", 40, 0, ""),
        ("cosine", 25, 10**9, ""),
        ("one_cycle", 25, 0, ""),
        ("one_cycle", 10, 0, "the run ends at 50% of optimizer.lr"),
    ],
)
def test_it_says_what_the_warmup_costs_while_that_lasts(caplog, name, steps, tokens, said):
    recipe = load_recipe("tiny", ["schedule.warmup_steps=20", f"schedule.name={name}"]).recipe
    warn_of_long_warmup(recipe, Position(tokens=tokens), steps)
    assert said in caplog.text and (ADVICE in caplog.text) == bool(said)


def test_submit_and_prepare_warn_before_any_gpu_is_held(runs, caplog):
    words = [f"output={runs.folder / 'run'}", "train.device=cpu", "schedule.warmup_steps=100"]
    submit(str(runs.recipe), words, dry_run=True)
    assert caplog.text.count(ADVICE) == 1
    prepare(str(runs.recipe), [*words, "train.epochs=1"])
    assert caplog.text.count(ADVICE) == 2
    submit(str(runs.recipe), [*words, "schedule.warmup_steps=null"], dry_run=True)
    assert caplog.text.count(ADVICE) == 2


@pytest.mark.slow
def test_a_run_warns_too_and_its_advice_works_after_a_checkpoint(runs):
    def warnings():
        lines = (runs.folder / "run/logs/rank-00000.log").read_text().splitlines()
        return [line for line in lines if "schedule.warmup_steps is" in line]

    runs.start("run", "train.steps=4", "schedule.warmup_steps=16", "--stop-after=1", status=75)
    runs.start("run", "train.steps=4", "schedule.warmup_steps=null", "--stop-after=2", status=75)
    runs.start("run", "train.steps=4", "schedule.warmup_steps=1", "--allow-change")
    first, second = warnings()
    assert "ends at 25%" in first and ADVICE in first and "Set a smaller number" in second
