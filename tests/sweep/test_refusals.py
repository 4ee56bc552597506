"""The sweep's runner, with a stand-in for the executor."""

import threading
from types import SimpleNamespace

import pytest

from launcher.core.errors import InputError
from launcher.sweep import runner
from launcher.sweep.file import load_sweep
from launcher.sweep.store import Trial, write_ranking


def sweep(runs, monkeypatch, refusals):
    """The trials, and those that were accepted. `refusals` says how often each is not."""
    monkeypatch.chdir(runs.folder)
    monkeypatch.setattr(runner, "_RESUBMIT_S", 0)
    path, accepted = runs.folder / "search.yaml", []
    path.write_text("{recipe: recipe.yaml, output: out, method: grid, search: {seed: [0, 1, 2, 3]}}")

    def start(run, *arguments):
        refusals[number] = refusals.get(number := int(run.name[-1]), 0) - 1
        if refusals[number] >= 0:
            raise InputError("Slurm refused the job")
        run.mkdir()
        accepted.append(number)

    place = SimpleNamespace(
        at_once=1,
        poll_s=0,
        outlives_sweep=False,
        start=start,
        check=lambda *_: None,
        is_active=lambda run: False,
    )
    sweep_runner = runner.SweepRunner(load_sweep(path), place)
    assert sweep_runner.run(threading.Event())
    return sweep_runner.trials, accepted


def test_a_refused_trial_is_tried_again_and_at_last_fails_alone(runs, monkeypatch):
    trials, accepted = sweep(runs, monkeypatch, {1: 2, 2: 100})
    assert accepted == [0, 1, 3] and (trials[2].state, trials[2].message) == (
        "failed",
        "Slurm refused the job",
    )


def test_a_refusal_of_the_first_trial_ends_the_sweep(runs, monkeypatch):
    with pytest.raises(InputError, match="refused"):
        sweep(runs, monkeypatch, {0: 1})


@pytest.mark.parametrize("prune", [True, False])
def test_a_hopeless_trial_is_stopped_only_in_a_sweep_that_prunes(load, monkeypatch, prune):
    ending, stopped = threading.Event(), []

    def is_active(run):
        ending.set()
        return True

    monkeypatch.setattr(runner, "Progress", lambda run: SimpleNamespace(read_curve=lambda: {50: 9.0}))
    place = SimpleNamespace(
        at_once=1, poll_s=0, outlives_sweep=True, is_active=is_active, stop=stopped.append
    )
    sweep_runner = runner.SweepRunner(load(f"search: {{seed: [0, 1]}}\nprune: {prune}"), place)
    good = {"values": {}, "state": "finished", "eval_loss": 1, "curve": {50: 1}}
    sweep_runner.trials += [*(Trial(number=n, **good) for n in range(3)), Trial(number=3, values={})]
    sweep_runner.run(ending)
    assert [run.name for run in stopped] == ["trial-003"] * prune


@pytest.mark.parametrize("name", ["base.yaml", "best.yaml", "ranking.csv"])
def test_a_new_sweep_refuses_to_overwrite_someones_file(runs, monkeypatch, name):
    (out := runs.folder / "out").mkdir()
    (out / name).write_text("mine")
    with pytest.raises(InputError, match=f"would overwrite out/{name}"):
        sweep(runs, monkeypatch, {})
    assert [path.read_text() for path in out.iterdir()] == ["mine"]


def test_edits_to_a_sweeps_recipes_are_kept(runs, monkeypatch):
    sweep(runs, monkeypatch, {})
    out, search = runs.folder / "out", load_sweep(runs.folder / "search.yaml")
    finished = [Trial(number=0, values={"seed": "0"}, state="finished", eval_loss=1)]
    write_ranking(search, finished)
    base = (out / "base.yaml").read_text().replace("seed: 0", "seed: 77")
    (out / "base.yaml").write_text(base)
    (out / "best.yaml").write_text("# Mine, for HF_TOKEN=s3cr3t\n")
    for _ in range(2):
        sweep(runs, monkeypatch, {})
        write_ranking(search, finished)
    kept = [path.read_text() for path in sorted(out.glob("*.2*.yaml"))]
    assert kept == [base, "# Mine, for HF_TOKEN=<redacted>\n"]
