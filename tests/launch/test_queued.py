"""`submit`, `status` and `stop` on a run whose job Slurm already has."""

import shutil
from pathlib import Path

import pytest

from launcher.cli.status import status
from launcher.cli.stop import stop
from launcher.cli.submit import submit
from launcher.errors import InputError
from launcher.launch.events import Event, append_event
from launcher.launch.queue import submitted_job
from tests.support.runs import write_tokens

RUN = Path("runs/tiny")
HELD = ["train.device=cpu", "slurm.gpus_per_node=0", "slurm.options=[--hold]"]


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
def test_a_waiting_job_is_shown_is_not_doubled_and_can_be_stopped(cluster, monkeypatch, capsys):
    def said(command, *arguments):
        command(*arguments)
        return capsys.readouterr().out

    def queue():
        return cluster.call("squeue", "--noheader", "--states=PENDING", "--format=%i").split()

    monkeypatch.setenv("SLURM_CONF", cluster.env["SLURM_CONF"])
    job = said(submit, "tiny", HELD).split()[2].rstrip(".")
    assert f"is queued, as job {job} (JobHeld" in said(status, RUN)
    assert f"already has job {job}" in said(submit, "tiny", HELD)
    with pytest.raises(InputError, match=r"(?s)slurm.nodes: 1 -> 2.*pretrain stop"):
        submit("tiny", [*HELD, "slurm.nodes=2"])
    assert said(stop, shutil.copytree(RUN, Path("copy"))) == "Nothing is running in copy.\n"
    assert queue() == [job]

    assert f"Job {job}, which would have started it, is cancelled" in said(stop, RUN) and not queue()
    assert f"Job {job} was cancelled" in said(status, RUN)
    assert "Submitted" in said(submit, "tiny", HELD)
    assert "Submitted" in said(submit, "tiny", [*HELD, "slurm.options=[--hold, --dependency=singleton]"])


@pytest.mark.parametrize(
    ("state", "event", "is_active"),
    [
        ("RUNNING", "launch", True),
        ("COMPLETING", "requeue", True),
        ("RUNNING", "stop", False),
        ("PENDING", "stop", True),
    ],
)
def test_a_job_that_has_ended_its_run_no_longer_counts_unless_slurm_requeued_it(
    stand_in, state, event, is_active
):
    stand_in.command("sbatch", "echo 7")
    submit("tiny", HELD)
    stand_in.command(
        "squeue", f"echo '7|{state}|None|{RUN.absolute()}/submissions/001/pretrain.sh --recipe=r'"
    )
    append_event(RUN, Event(event=event, job="7", step=0))
    assert submitted_job(RUN).is_active == is_active


@pytest.mark.slow
def test_a_finished_run_is_submitted_only_to_go_further(stand_in, runs, capsys):
    stand_in.command("sbatch", "echo 7")
    words = [f"output={runs.folder / 'run'}", "train.steps=1", *HELD]
    runs.start("run", *words)
    submit(str(runs.recipe), [*words, "slurm.nodes=2"])
    assert "run is finished" in capsys.readouterr().out
    submit(str(runs.recipe), [*words, "train.steps=2"], allow_change=True)
    assert "Submitted job 7" in capsys.readouterr().out and len(stand_in.calls("sbatch")) == 1
    other = write_tokens(runs.folder / "other.npy", seed=1)
    submit(str(runs.recipe), [*words, f"data.sources.main.path={other}"])  # The job compares the content.
    assert "Submitted job 7" in capsys.readouterr().out


def test_status_does_not_leave_one_waiting_for_a_requeued_job_that_is_gone(stand_in, capsys):
    stand_in.command("sbatch", "echo 7")
    submit("tiny", HELD)
    append_event(RUN, Event(event="requeue", job="7", step=0))
    status(RUN)
    assert "left the queue" not in capsys.readouterr().out, "Slurm has not answered"
    stand_in.command("squeue", "true")
    status(RUN)
    assert "Job 7 has since left the queue" in capsys.readouterr().out


def test_a_cpu_run_that_would_hold_gpus_is_warned_of(caplog):
    submit("tiny", HELD, dry_run=True)
    assert "asks for GPUs" not in caplog.text
    submit("tiny", ["train.device=cpu", "slurm.gpus_per_node=1"], dry_run=True)
    assert "asks for GPUs" in caplog.text


@pytest.mark.parametrize(
    ("log", "said"),
    [("prepare-6.out", "if preparing the data fails. See"), ("slurm-7.out", "logs/slurm-7.out")],
)
def test_status_names_the_log_of_a_job_that_never_trained(stand_in, capsys, log, said):
    stand_in.command("sbatch", "echo 7")
    stand_in.command("squeue", "true")
    submit("tiny", HELD)
    (RUN / "logs" / log).touch()
    capsys.readouterr()
    status(RUN)
    assert said in capsys.readouterr().out
