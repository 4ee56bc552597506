"""No secret reaches a run's files, its report or W&B."""

import os
import shutil
import sys
from functools import partial
from pathlib import Path

import pytest

from launcher.launch.events import Event, append_event
from launcher.monitor.results import write_results

NET = """
import os
from torch import nn

class Net(nn.Sequential):
    def forward(self, tokens):
        if os.environ.get("FAIL") and not tokens.is_meta and len(tokens) == 18:
            print("connecting with", os.environ["STORE_PASSWORD"])
            raise OSError(f"{self.url} refused {os.environ['STORE_PASSWORD']} and {self.key}")
        return super().forward(tokens)

def build(vocab, url, api_key):
    assert "redacted" not in url + api_key
    net = Net(nn.Embedding(vocab, 8), nn.Linear(8, vocab))
    net.url, net.key = url, api_key
    return net
"""


def files_with(secret, folder):
    return [path for path in folder.rglob("*") if path.is_file() and secret.encode() in path.read_bytes()]


def as_under_slurm(arguments, variables):
    sys.argv[1:] = arguments
    os.environ.update(variables, STORE_PASSWORD="s3cr3t-variable")
    os.environ["SLURM_EXPORT_ENV"] = "ALL,HF_TOKEN=s3cr3t-exported"


@pytest.mark.slow
def test_a_run_that_fails_and_resumes_stores_no_secret(runs):
    (net := runs.folder / "net.py").write_text(NET)
    with runs.recipe.open("a") as recipe:
        recipe.write("slurm: {options: ['--export=ALL,HF_TOKEN=s3cr3t-exported']}\n")

    def start(version, *more, status, **variables):
        options = f"{{url: 'https://me:s3cr3t-{version}@example.org/a', api_key: s3cr3t-key-{version}}}"
        words = [f"model.factory={net}:build", "model.vocab=257", f"model.options={options}", "train.steps=3"]
        words += ["log={report: true, tensorboard: true, wandb: {project: p, offline: true}}", *more]

        before = partial(as_under_slurm, runs.arguments("run", *words), variables)
        said = runs.start("run", *words, status=status, before=before)
        assert "s3cr3t" not in said and not files_with("s3cr3t", runs.folder / "run")
        return said

    start("old", "--stop-after=1", status=75)
    failure = "https://<redacted>@example.org/a refused <redacted> and <redacted>"
    assert failure in start("old", status=1, FAIL="1")
    assert failure in (runs.folder / "run/summary.json").read_text()
    assert "Changed" not in start("new", status=0)
    assert (runs.folder / "run/final/config.json").exists() and list(runs.folder.glob("run/wandb/*/*.wandb"))


def test_the_report_of_an_earlier_releases_run_has_no_secret(tmp_path):
    run = shutil.copytree(Path(__file__).parents[1] / "monitor/version-1", tmp_path / "run")
    (run / "recipe.yaml").write_text("slurm:\n  options:\n  - --export=ALL,HF_TOKEN=s3cr3t\n")
    message = "https://me:s3cr3t@example.org is away"
    append_event(run, Event.model_construct(time=2e9, event="give_up", job="1", step=0, message=message))
    write_results(run)
    assert {path.name for path in files_with("s3cr3t", run)} == {"recipe.yaml", "events.jsonl"}
    assert "example.org is away" in (run / "report.html").read_text()
