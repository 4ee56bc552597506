"""Whole sweeps through the command, each trial a real run."""

import csv
import json
import signal
from contextlib import suppress

import psutil
import pytest
import yaml

from launcher.recipe.load import load_recipe
from launcher.sweep.file import load_sweep
from launcher.sweep.store import Trial, open_store
from tests.launch.cluster import slurm_cluster
from tests.launch.jobs import PRETRAIN, Job, lines_of, wait_for

pytestmark = pytest.mark.slow

TOO_WIDE = 2**20


@pytest.fixture
def job(runs):
    job = Job(runs.folder / "out")
    yield job
    job.end()


def write(runs, fixed, **keys):
    sweep = {"recipe": "recipe.yaml", "output": "out", "method": "grid", **keys}
    sweep["set"] = {"train.device": "cpu", "train.global_batch": 3, "checkpoint.every": 5, **fixed}
    (runs.folder / "search.yaml").write_text(yaml.safe_dump(sweep, sort_keys=False))
    return [*PRETRAIN, "sweep", "search.yaml"]


def trials(job):
    path = job.run / "sweep.json"
    return json.loads(path.read_text())["trials"] if path.exists() else []


def test_a_killed_sweep_resumes_drops_what_cannot_fit_and_finds_the_better_rate(runs, job):
    search = {"optimizer.lr": [1e-7, 1e-2], "model.hidden": [48, TOO_WIDE]}
    start = {"optimizer.lr": 1e-7, "model.hidden": 48}
    command = write(runs, {"train.steps": 60}, search=search, start=start)
    job.start(*command)
    wait_for(lambda: list(job.run.glob("trial-000/checkpoints/*/manifest.json")), "a save", job.output)
    job.process.kill()
    job.assert_none_left()
    assert [trial["state"] for trial in trials(job)] == ["running"]

    job.start(*command).wait(0)
    ranking = list(csv.DictReader((job.run / "ranking.csv").read_text().splitlines()))
    assert [row["state"] for row in ranking] == ["finished", "finished", "dropped", "dropped"]
    best, poor, dropped, _ = ranking
    assert (best["rank"], best["optimizer.lr"], poor["trial"]) == ("1", "0.01", "trial-000")
    assert "fit" in dropped["note"] and not (job.run / dropped["trial"]).exists()
    assert job.out.index(best["trial"]) < job.out.index(poor["trial"])

    curves = [runs.curve(f"out/{row['trial']}") for row in (best, poor)]
    assert curves[0][0] == curves[1][0] and len(curves[1]) == 60, "fresh weights, and each step once"
    assert "Resuming from" in (job.run / "trial-000/logs/sweep.out").read_text()
    assert float(best["eval_loss"]) == pytest.approx(runs.curve(f"out/{best['trial']}", "eval_loss")[-1])
    recipe = load_recipe(job.run / "best.yaml").recipe
    assert (recipe.optimizer.lr, recipe.train.steps, recipe.output) == (1e-2, 60, "out/best")

    assert "starts" not in job.start(*command).wait(0).err


def test_a_crash_does_not_end_a_sweep_ctrl_c_pauses_it_and_a_poor_trial_is_pruned(runs, job, monkeypatch):
    fixed = {"train.steps": 240, "eval.every": 12, "checkpoint.every": None, "checkpoint.keep_best": False}
    command = write(runs, fixed, search={"seed": [0, 1, 2, 3, 4]})
    monkeypatch.chdir(runs.folder)
    stored = open_store(load_sweep(runs.folder / "search.yaml"))
    unbeatable = {"state": "finished", "eval_loss": 0.1, "curve": dict.fromkeys(range(5, 101, 5), 0.1)}
    stored.trials += [Trial(number=n, values={"seed": str(n)}, **unbeatable) for n in range(3)]
    stored.save(job.run)

    def trial_process(name):
        with suppress(psutil.Error):
            children = psutil.Process(job.process.pid).children()
            return next((each for each in children if name in " ".join(each.cmdline())), None)

    job.start(*command)
    wait_for(lambda: trial_process("trial-003"), "a trial", job.output).kill()
    wait_for(lambda: trial_process("trial-004"), "the next trial", job.output)
    job.process.send_signal(signal.SIGINT)
    assert "run the same command again" in job.wait(75).out
    job.assert_none_left()
    assert [trial["state"] for trial in trials(job)[3:]] == ["failed", "running"]

    job.start(*command).wait(0)
    failed, pruned = trials(job)[3:]
    assert (failed["state"], pruned["state"]) == ("failed", "pruned") and 60 <= pruned["step"] < 240


@pytest.mark.extended
def test_later_trials_get_the_first_code_and_the_secret_that_no_file_has(runs, job):
    (runs.folder / "net.py").write_text(
        "from torch import nn\ndef build(vocab, api_key):\n    assert api_key.startswith('made')\n"
        "    return nn.Sequential(nn.Embedding(vocab, 8), nn.Linear(8, vocab))"
    )
    model = {"factory": "net.py:build", "vocab": 257, "options": {"api_key": "made-up-key"}}
    job.start(*write(runs, {"model": model, "train.steps": 1}, search={"seed": [0, 1]}))
    job.until(lambda: trials(job), "the first trial")
    (runs.folder / "net.py").write_text("raise ValueError('edited')")
    job.wait(0)
    assert [trial["state"] for trial in trials(job)] == ["finished", "finished"]
    assert not [path for path in job.run.rglob("*.*") if path.is_file() and b"made-up" in path.read_bytes()]


def test_a_sweep_in_which_nothing_fits_says_why(runs, job):
    job.start(*write(runs, {}, search={"model.hidden": [TOO_WIDE]})).wait(2)
    assert "No trial has finished" in job.err and "fit" in job.err


def test_slurm_jobs_outlive_a_killed_sweep_and_are_not_submitted_twice(runs, job):
    fixed = {"slurm": {"gpus_per_node": 0, "cpus_per_task": 1, "time": "00:20:00"}}
    command = write(runs, fixed, search={"optimizer.lr": [1e-7, 1e-2]}, slurm_jobs=2)
    with slurm_cluster() as cluster:
        job.env |= cluster.env
        job.start(*command)
        wait_for(
            lambda: len(list(job.run.glob("*/submissions/001/command.txt"))) == 2, "two jobs", job.output
        )
        job.process.kill()
        job.process.wait()
        job.start(*command).wait(0)
    assert [trial["state"] for trial in trials(job)] == ["finished", "finished"]
    launches = [line for path in job.run.glob("*/events.jsonl") for line in lines_of(path)]
    assert sorted(line["job"] for line in launches if line["event"] == "launch") == ["1", "2"]
    assert load_recipe(job.run / "best.yaml").recipe.optimizer.lr == 1e-2
