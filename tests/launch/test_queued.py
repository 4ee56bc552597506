"""`submit`, `status` and `stop` on a run whose job Slurm already has."""

import re
import shutil
from pathlib import Path

import pytest

from launcher.cli.recipes import show
from launcher.cli.run import submit
from launcher.cli.status import status, stop
from launcher.core.errors import InputError
from launcher.core.slurm import release
from launcher.launch.events import Event, append_event
from launcher.launch.slurm import jobs_of
from tests.launch.cluster import SCRIPT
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
    held = [*HELD, "slurm.prepare_options=[--hold]"]
    said(submit, "tiny", held, None, True)
    frozen = RUN.absolute() / "submissions/002"
    words = [frozen / "pretrain.sh", f"--recipe={frozen}/recipe.yaml", "--set=output=runs/other"]
    borrowed = cluster.call("sbatch", "--parsable", "--hold", *words)
    assert "Its prepare job" in said(stop, RUN) and queue() == [borrowed]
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
    stand_in.list_job(state, f"{RUN.absolute()}/submissions/001/pretrain.sh --recipe=r")
    append_event(RUN, Event(event=event, job="7", step=0))
    assert bool(jobs_of(RUN).active) == is_active


@pytest.mark.slow
def test_jobs_from_plain_sbatch_are_shown_and_stopped_before_the_run_has_a_folder(
    cluster, monkeypatch, capsys
):
    def queue(script, *arguments, flags=()):
        return cluster.call("sbatch", "--parsable", "--hold", *flags, script, *arguments)

    monkeypatch.setenv("SLURM_CONF", cluster.env["SLURM_CONF"])
    monkeypatch.setenv("SQUEUE_STATES", "RUNNING")  # as in a user's profile
    if release() >= (23, 2):
        pytest.skip("This Slurm shows a job's arguments only through an accounting database.")
    run, own = Path("runs/it's $a b"), Path("my job.sh")
    bare, other = queue(SCRIPT), queue(SCRIPT, "--recipe", "tiny")
    first = queue(SCRIPT, "--recipe", "tiny", "--set", f"output={run}", "--force")
    show("pretrain.sh", "tiny", [f"output={run}"])
    own.write_text(capsys.readouterr().out)
    second = queue(own, flags=["--array=0-1"])
    own.write_text(own.read_text().replace("\ndefaults=", "\ncd /elsewhere\ndefaults="))
    moving, unclear = queue(own), queue(SCRIPT, "--recipe=tiny", f"--set=output={run} --old")

    status(Path("runs/7b"))
    said = capsys.readouterr().out
    assert f"is queued, as job {bare} " in said and "nodes: 1, but the recipe asks for 8" in said
    assert re.search(r"\d days on 8 x H100-SXM in this job, and [\d.]+ days on 64 x H100-SXM", said), said
    assert "sbatch --nodes=8 --gpus-per-node=8 --time=48:00:00 --partition=main --exclusive" in said
    submit("tiny", [f"output={run}"])
    assert "already has job" in capsys.readouterr().out
    with pytest.raises(InputError, match=r"optimizer\.lr"):
        submit("tiny", [f"output={run}", "optimizer.lr=1e-5"])
    stop(run)
    assert set(re.findall(r"Job (\S+),", capsys.readouterr().out)) == {first, f"{second}_0", f"{second}_1"}
    left = cluster.call("squeue", "--noheader", "--states=PENDING", "--format=%i")
    assert set(left.split()) == {bare, other, moving, unclear} and not Path("runs").exists()


@pytest.mark.parametrize(("recipe", "cancels"), [("tiny", 1), ("1b", 0), (None, 0)])
def test_where_slurm_hides_a_jobs_arguments_they_come_from_sacct_or_it_is_left(
    stand_in, capsys, recipe, cancels
):
    RUN.mkdir(parents=True)
    append_event(RUN, Event(event="stop", job="5", step=0))
    stand_in.list_job("PENDING", str(SCRIPT))
    stand_in.command("scontrol", f"case $1 in --version) echo slurm 24.11.5;; write) cat {SCRIPT};; esac")
    stand_in.command("scancel", "true")
    if recipe:
        stand_in.command("sacct", f"echo sbatch --nodes=2 slurm/pretrain.sh --recipe {recipe}")
    stop(RUN)
    assert len(stand_in.calls("scancel")) == cancels
    assert ("does not show their recipes: 7." in capsys.readouterr().out) == (recipe is None)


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


def test_a_job_that_was_requeued_by_hand_after_it_stopped_counts_from_its_new_start(stand_in):
    stand_in.command("sbatch", "echo 7")
    submit("tiny", HELD)
    append_event(RUN, Event(event="stop", job="7", step=0, time=1000))
    stand_in.list_job("RUNNING", f"{RUN.absolute()}/submissions/001/pretrain.sh", started=2000)
    assert jobs_of(RUN).active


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
