"""`pretrain submit`: what it asks Slurm for, what it freezes, and what it refuses."""

import json
import shlex
import subprocess
from importlib import metadata

import pytest
import yaml

from launcher.cli.request import Request
from launcher.cli.submit import array_size, check_cache, checked_submission
from launcher.errors import InputError
from launcher.launch.frozen import freeze
from launcher.launch.submission import prepare_jobs_for
from launcher.recipe.load import load_recipe
from tests.launch.jobs import PRETRAIN


def submission(*overrides, recipe="tiny", **options):
    return checked_submission(Request(recipe, overrides, None, False, False), **options)


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("origin", "git"),
    [({"vcs_info": {"commit_id": "c0de"}}, {"commit": "c0de"}), ({"archive_info": {}}, None)],
)
def test_a_package_installed_from_git_records_its_commit(tmp_path, monkeypatch, origin, git):
    (info := tmp_path / "pretrain_launcher-1.dist-info").mkdir()
    (info / "direct_url.json").write_text(json.dumps(origin))
    monkeypatch.setattr("launcher.launch.frozen._PACKAGE", tmp_path / "launcher")
    freeze(load_recipe("tiny").recipe, "", tmp_path / "runs/tiny/001")
    assert json.loads((tmp_path / "runs/tiny/001/versions.json").read_text())["git"] == git


def test_the_slurm_section_becomes_sbatchs_flags(tmp_path):
    slurm = "{nodes: 3, gpus_per_node: 8, time: 2-00:00:00, partition: p, account: a, options: [--mem=9G]}"
    command = submission(f"slurm={slurm}", "recovery.spare_nodes=1").train_command(after=None)
    frozen = tmp_path / "runs/tiny/submissions/001"
    assert command[-2:] == [f"{frozen}/pretrain.sh", f"--recipe={frozen}/recipe.yaml"]
    assert set(command[:-2]) == {
        *("sbatch", "--parsable", "--job-name=tiny", f"--output={tmp_path}/runs/tiny/logs/slurm-%j.out"),
        *("--nodes=4", "--gpus-per-node=8", "--exclusive", "--mem=9G"),
        *("--time=2-00:00:00", "--partition=p", "--account=a"),
    }


def test_jobs_ask_for_their_share_of_a_nodes_memory(stand_in):
    def memory(*overrides):
        made = submission("slurm.prepare_partition=cpu", *overrides)
        return [
            [w for w in call if w.startswith("--mem")]
            for call in (made.train_command(None), made.prepare_command())
        ]

    stand_in.command("sinfo", "echo 'gpu* 800000 100'; echo 'gpu* 900000 100'; echo cpu 64000 32")
    assert memory("slurm.gpus_per_node=2") == [["--mem=64000M"], ["--mem=32000M"]]
    assert memory("slurm.gpus_per_node=8", "slurm.cpus_per_task=10") == [["--mem=0"], ["--mem=20000M"]]
    stand_in.command("sinfo", "echo 'gpu* 1 100'")
    assert memory("slurm.gpus_per_node=2") == [[], []]


@pytest.mark.parametrize(
    ("limit", "jobs"), [("48:00:00", 4), ("2-0", 4), ("'2880'", 4), ("'1440:00'", 8), ("null", 16)]
)
def test_the_array_is_sized_for_the_time_limit(limit, jobs):
    assert prepare_jobs_for(load_recipe("tiny", [f"slurm.time={limit}"]).recipe, 5400 * 10**9) == jobs


def test_large_text_gets_an_array_and_is_refused_unprepared(runs, caplog):
    def recipe(*words):
        words = ["data.sources.main=a.txt", "data.tokenizer=bytes", "slurm.gpus_per_node=1", *words]
        return load_recipe(runs.recipe, words).recipe

    with (runs.folder / "a.txt").open("w") as text:
        text.truncate(10**12)
    assert (array_size(recipe(), None), array_size(recipe(), 2)) == (3, 2) and "takes 3 jobs" in caplog.text

    (runs.folder / "a.txt").write_text("word " * 200)
    check_cache(recipe(), dry_run=False)
    with pytest.raises(InputError, match=r"(?s)must be tokenised.*--prepare"):
        check_cache(recipe("data.prepare_limit_bytes=500"), dry_run=False)


def test_the_prepare_job_has_the_sites_set_up(stand_in, monkeypatch, tmp_path):
    stand_in.command("python", 'echo "$HF_HOME $4"')
    (tmp_path / "site.sh").write_text("export HF_HOME=/the/sites")
    monkeypatch.setenv("PRETRAIN_SITE", str(tmp_path / "site.sh"))
    made = submission(prepare_jobs=1)
    monkeypatch.setattr("sys.executable", str(stand_in.folder / "python"))
    script = made.prepare_command()[-1].removeprefix("--wrap=")
    assert subprocess.check_output(["sh", "-c", script], text=True) == "/the/sites prepare\n"


def test_a_dry_run_shows_both_calls_and_writes_nothing(stand_in, job, tmp_path):
    words = ["--recipe=tiny", "--set=slurm.prepare_partition=cpu", "--prepare-jobs=4", "--dry-run"]
    *_, prepare, train = map(shlex.split, job.start(*PRETRAIN, "submit", *words).wait(0).out.splitlines())
    assert {"--array=0-3", "--partition=cpu"} < set(prepare) and not any("--gpus" in w for w in prepare)
    assert "--dependency=afterok:PREPARE_JOB" in train and not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("overrides", "gpu", "message"),
    [
        (["slurm.nodes=5"], None, "5 ranks"),
        (["model.layers=400", "model.hidden=8192", "model.ffn=28672"], "h100-sxm", "fit"),
    ],
)
def test_what_cannot_run_is_refused_on_the_login_node(tmp_path, overrides, gpu, message):
    with pytest.raises(InputError, match=message):
        submission(*overrides, gpu=gpu)
    assert not (tmp_path / "runs").exists()


def test_without_slurm_it_says_so(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match="sbatch is not on the PATH"):
        submission().queue()


@pytest.mark.slow
def test_a_job_that_slurm_refuses_leaves_nothing_queued(cluster, monkeypatch, tmp_path):
    monkeypatch.setenv("SLURM_CONF", cluster.env["SLURM_CONF"])
    with pytest.raises(InputError, match=r"(?s)Slurm refused.*invalid partition"):
        submission("slurm.partition=nowhere", "slurm.prepare_partition=main", prepare_jobs=1).queue()
    assert not cluster.call("squeue", "--noheader", "--states=PENDING,RUNNING")
    assert not list(tmp_path.glob("runs/tiny/submissions/*"))


@pytest.mark.slow
def test_an_array_prepares_the_data_and_then_the_frozen_recipe_trains(cluster, new_job, runs):
    job = new_job(scripted=False, env=cluster.env | {"PRETRAIN_PYTHON": ""})
    (runs.folder / "text").mkdir()
    for name in "abc":
        (runs.folder / f"text/{name}.txt").write_text("".join(f"{name} {n * n}.\n\n" for n in range(500)))
    words = [f"data.sources.main={runs.folder}/text", "data.tokenizer=bytes", "train.device=cpu"]
    words += ["train.steps=2", "slurm.cpus_per_task=1", "slurm.options=[--hold]", "--prepare-jobs=2"]
    said = job.start(*PRETRAIN, "submit", *runs.arguments("run", *words)).wait(0).out
    number, frozen = said.split()[2].rstrip(","), job.run / "submissions/001"
    assert cluster.field(number, "Dependency").startswith("afterok:")

    runs.recipe.write_text("edited: while the job waits")
    versions = json.loads((frozen / "versions.json").read_text())
    assert versions["packages"]["torch"] == metadata.version("torch")
    versions["packages"]["torch"] = "1.0"
    (frozen / "versions.json").write_text(json.dumps(versions))
    cluster.call("scontrol", "release", number)

    assert cluster.wait_until_over(number, job) == ("COMPLETED", 0), job.output()
    log = (job.run / f"logs/slurm-{number}.out").read_text()
    prepared = [path.read_text() for path in job.run.glob("logs/prepare-*.out")]
    assert len(prepared) == 2 and "tokenising" in "".join(prepared) and "tokenising" not in log
    assert f"torch 1.0 -> {metadata.version('torch')}" in log and "is finished, at step 2" in log
    assert yaml.safe_load((frozen / "recipe.yaml").read_text())["train"]["steps"] == 2
