import json
import os
import subprocess
import sys

import pytest

from launcher.core import lock
from launcher.core.lock import is_running, lock_run
from tests.monitor.folders import Folder, pretrain


@pytest.mark.parametrize(
    ("ending", "status", "said"),
    [
        (lambda f: f.end("finished"), "finished", None),
        (lambda f: f.end("stopped"), "stopped", None),
        (lambda f: f.end("failed", message="The disk is full."), "failed", "disk is full"),
        (lambda f: f, "failed", "killed"),
        (lambda f: f.end("stopped").event("requeue", message="pre-emption"), "stopped", "7 was requeued"),
        (lambda f: f.event("stop", message="SIGINT"), "stopped", "SIGINT"),
        (lambda f: f.end("failed", message="echo").event("give_up", message="Rank 3"), "failed", "Rank 3"),
        (lambda f: f.event("fault").event("restart"), "failed", "supervisor was killed"),
        (lambda f: f.event("give_up", message="old").wait(1).start().end("stopped"), "stopped", None),
        (lambda f: f.end("finished").event("launch").event("give_up", message="refused"), "finished", None),
    ],
)
def test_how_a_run_ended(folder, ending, status, said):
    summary = ending(folder.event("launch").wait(1).start().train(3)).summary()
    assert summary.status == status
    assert said in summary.message if said else summary.message is None


@pytest.mark.parametrize("holder", [".", lock.SUPERVISOR_LOCK])
def test_a_run_is_running_while_its_rank_or_its_supervisor_lives(folder, holder):
    with lock_run(folder.run / holder):
        assert is_running(folder.run)
    assert not is_running(folder.run)


def test_a_lock_that_a_killed_job_left_is_no_sign_of_life(folder, monkeypatch):
    monkeypatch.setattr(lock, "_SILENCE_S", 0.2)
    (folder.run / ".lock-1").touch()
    assert not is_running(folder.run)


def test_status_tells_progress_from_the_folder_and_imports_no_torch(folder):
    folder.start().train(4, loss=3.0).evaluate(2.5).save().train(1).start(step=4).train(
        4, step_s=2, loss=1.25
    )
    with lock_run(folder.evaluate(2.75).run):
        done = pretrain("status", folder.run, python=["-X", "importtime"])
    said = " ".join(done.stdout.split())
    for fact in (
        "run is running.",
        "Step 8 of 20 (40%)",
        "Loss 1.2500",
        "Validation loss 2.7500",
        "Best validation loss 2.5000 at step 4",
        "Speed 75 tokens/s",
        "Time left 18.0 s",
        "Last checkpoint step 4",
        "Restarts 1",
    ):
        assert fact in said
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "numpy" in imported and not imported & {"torch", "matplotlib", "wandb", "optuna"}
    assert not (folder.run / "summary.json").exists()
    assert json.loads(pretrain("status", folder.run, "--json").stdout)["status"] == "failed"


def test_names_and_messages_cannot_steer_the_terminal(tmp_path):
    folder = Folder(tmp_path / "\x1b[2J[red]é")
    folder.start().end("failed", message="\x1b]0;title\x07")
    shown = pretrain("status", folder.run, env=os.environ | {"PYTHONIOENCODING": "ascii"}).stdout
    assert "\\x1b[2J[red]\\xe9 has failed" in shown and "\\x1b]0;title\\x07" in shown and "\x1b" not in shown


def test_a_folder_without_a_run_is_bad_input(tmp_path):
    assert "holds no run" in pretrain("status", tmp_path, status=2).stderr
    assert "is not a folder" in pretrain("report", tmp_path / "missing", status=2).stderr


def test_reading_a_history_imports_no_sink():
    modules = "launcher.monitor.results, launcher.cli.status, launcher.cli.supervise"
    unwanted = {"launcher.monitor.sinks", "rich.progress"}
    code = f"import sys, {modules}; sys.exit(', '.join({unwanted} & sys.modules.keys()) or None)"
    subprocess.run([sys.executable, "-c", code], check=True)
