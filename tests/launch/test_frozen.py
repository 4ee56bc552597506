"""A run stays the run that was started: restarts, requeues and queued jobs read no edited file."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from launcher.cli.run import submit
from launcher.core.errors import InputError
from launcher.launch.snapshot import JOBS_FOLDER, JobRecord, Snapshot, copy_code, on_copy, recorded_run
from launcher.model.external.user_code import code_of, read_modules
from launcher.recipe.load import load_recipe, recipe_from_files
from tests.launch.jobs import LATIN_1, PRETRAIN, ROOT

NET = """
from torch import nn
from parts.width import WIDTH

class Net(nn.Module):
    def __init__(self, vocab):
        super().__init__()
        self.embed, self.head = nn.Embedding(vocab, WIDTH), nn.Linear(WIDTH, vocab)

    def forward(self, tokens):
        import late
        return self.head(self.embed(tokens)) * late.SCALE

def build(vocab, api_key):
    assert api_key.split("-") == ["the", "real", "key", "1"]
    return Net(vocab)
"""
OWN_MODEL = ["model.factory=net.py:build", "model.vocab=257", "model.options.api_key=the-real-key-1"]
ON_CPU = "train.device=cpu"


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def write_model():
    write({"net.py": NET, "parts/width.py": "WIDTH = 8", "late.py": "SCALE = 1"})


def break_model():
    Path("net.py").write_text("raise ValueError('edited')")
    Path("late.py").write_text("raise ValueError('edited')")
    shutil.rmtree("parts")


def files_with(secret, folder):
    return [path for path in folder.rglob("*") if path.is_file() and secret.encode() in path.read_bytes()]


def test_a_snapshot_needs_no_file_and_still_names_the_users_lines():
    write({"parent.yaml": "extends: tiny\nseed: 7", "mine.yaml": "extends: parent\n\noptimizer: {lr: 0.5}"})
    loaded = load_recipe("mine.yaml")
    sent = Snapshot(files=loaded.files).to_json()
    Path("parent.yaml").unlink()
    Path("mine.yaml").unlink()
    again = recipe_from_files(Snapshot.from_json(sent).files)
    assert (again.recipe, again.text) == (loaded.recipe, loaded.text) and again.recipe.output == "runs/mine"
    assert (again.where("seed"), again.where("optimizer.lr")) == ("parent.yaml:2", "mine.yaml:3")


def test_only_a_requeue_of_the_same_job_finds_its_record(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    snapshot = Snapshot(files=load_recipe("tiny").files)
    JobRecord("7", ["a"]).write(snapshot, Path("run"), None)
    assert [path.stat().st_mode & 0o777 for path in Path(JOBS_FOLDER).glob("7-*")] == [0o600]
    assert JobRecord("7", ["a"]).read() is None
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert JobRecord("7", ["a"]).read() == snapshot
    assert JobRecord("8", ["a"]).read() is None and JobRecord("7", ["b"]).read() is None

    (tmp_path / "home").mkdir()
    (tmp_path / "work").mkdir()
    monkeypatch.chdir("work")
    JobRecord("9", []).write(snapshot, Path(), None)
    assert JobRecord("9", []).read() == snapshot and not list(Path().iterdir())


def test_a_job_may_be_submitted_and_requeued_in_a_folder_whose_name_is_not_utf_8(stand_in, monkeypatch):
    write({f"{LATIN_1}/mine.yaml": "extends: tiny"})
    monkeypatch.chdir(LATIN_1)
    snapshot = Snapshot(files=load_recipe(Path("mine.yaml").absolute()).files)
    JobRecord("7", []).write(snapshot, Path("run"), "pretrain.sh")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert JobRecord("7", []).read() == snapshot
    assert recorded_run(["7"], Path.cwd(), "pretrain.sh") == Path("run").absolute()

    stand_in.command("sbatch", 'echo "sbatch: a note on $PWD" >&2; echo 7')
    command = [*PRETRAIN, "submit", "--recipe=mine.yaml", f"--set={ON_CPU}", "--prepare"]
    strict = os.environ | {"PYTHONIOENCODING": "utf-8"}  # as in en_US.UTF-8
    assert b"caf\xe9/runs/mine/submissions" in subprocess.check_output([*command, "--dry-run"], env=strict)
    assert b"Submitted job 7" in subprocess.check_output(command, env=strict)


def test_a_run_is_not_named_after_a_file_whose_name_is_not_utf_8(stand_in):
    write({f"{LATIN_1}.yaml": "extends: tiny"})
    with pytest.raises(InputError, match=r"not UTF-8.* or set output"):
        submit(f"{LATIN_1}.yaml", [ON_CPU], dry_run=True)


@pytest.mark.parametrize("folder", ["copy", "at 12:00/copy"])
def test_a_copy_runs_our_code_and_the_recipes_modules_without_their_files(tmp_path, folder):
    own = {
        "own/__init__.py": "",
        "own/net.py": "import importlib, numpy\nfrom .deep import a\ndef build():\n    import late, space.b\n"
        "    return a.A + late.A + space.b.A + importlib.import_module('own.' + 'named').A",
        "own/deep/__init__.py": "",
        "own/deep/a.py": "A = 1",
        "own/named.py": "A = 20",
        "late.py": "A = 300",
        "space/b.py": "A = 4000",
    }
    write(own | {"unused.py": ""})
    taught = load_recipe("tiny", ["trust_code=[own.net:build, some/model]"]).recipe
    copy_code(read_modules(code_of(taught)), tmp_path / folder)
    copied = tmp_path / folder / "own-modules"
    assert {str(path.relative_to(copied)) for path in copied.rglob("*.py")} == own.keys()
    shutil.rmtree("own")
    shutil.rmtree("space")
    Path("late.py").write_text("A = 0")

    script = (
        "from launcher.launch.snapshot import use_copied_modules; use_copied_modules()\n"
        "import inspect, os, own.net, pretrain_kernels; from launcher.plan.hardware import SHIPPED\n"
        "assert 'importlib' in inspect.getsource(own.net.build) and SHIPPED.is_file()\n"
        "ours = map(os.path.realpath, [SHIPPED, *pretrain_kernels.__path__])\n"
        "print(own.net.build(), own.net.__file__, *ours, sep='|')"
    )
    said = subprocess.check_output(on_copy(tmp_path / folder, [sys.executable, "-c", script]), text=True)
    copies = [str(tmp_path / folder / name) for name in ("launcher/plan/gpus.yaml", "pretrain_kernels")]
    assert said.strip().split("|") == ["4321", str(tmp_path / "own/net.py"), *copies]


def test_sbatch_gets_the_secret_and_the_submission_does_not(stand_in, capsys):
    stand_in.command("sbatch", "echo 7")
    write({"mine.yaml": "extends: tiny\nslurm:\n  options: ['--export=ALL,HF_TOKEN=a-made-up-one'] # mine\n"})
    submit("mine.yaml", [ON_CPU], dry_run=True)
    submit("mine.yaml", [ON_CPU])
    assert "--export=ALL,HF_TOKEN=a-made-up-one" in stand_in.calls("sbatch")[0]
    assert not files_with("a-made-up-one", Path("runs")) and "a-made-up-one" not in capsys.readouterr().out
    frozen = Path("runs/mine/submissions/001")
    assert (frozen / "recipe.original.yaml").read_text().endswith("HF_TOKEN=<redacted>'] # mine\n")

    stand_in.list_job("PENDING", f"{frozen.absolute()}/pretrain.sh")
    submit("mine.yaml", [ON_CPU])
    assert "already has job 7" in capsys.readouterr().out


@pytest.mark.slow
def test_a_restart_reads_neither_the_recipe_nor_the_models_code_again(new_job, runs):
    job = new_job(scripted=False)
    write_model()
    with Path("late.py").open("a") as file:
        file.write("\n#" + "more than a pipe holds " * 10_000)
    write({"mine.yaml": (text := "extends: recipe.yaml # mine\noutput: run\ncheckpoint: {every: 2}\n")})
    order = job.order("block", "step", rank=0, step=4)
    job.start(*PRETRAIN, "run", "--recipe=mine.yaml", *(f"--set={word}" for word in [ON_CPU, *OWN_MODEL]))
    job.reach(order)
    Path("mine.yaml").write_text("extends: tiny\noutput: next")
    runs.recipe.unlink()
    break_model()
    job.ranks()[0].kill()
    order.unlink()
    job.wait(0)
    assert job.story() == ["launch", "fault", "restart", "finish"] and not Path("next").exists()
    assert runs.curve("run", "step")[-1] == 12 and (job.run / "recipe.original.yaml").read_text() == text
    assert not files_with("the-real-key-1", job.run)


@pytest.mark.slow
def test_a_submitted_job_runs_its_copies_and_the_users_own_files_resume_it(cluster, new_job, runs, tmp_path):
    checkout = tmp_path / "checkout"
    for source in (ROOT / "launcher", ROOT / "slurm", ROOT / "kernels/pretrain_kernels"):
        shutil.copytree(source, checkout / source.name)
    job = new_job(scripted=False, env=cluster.env | {"PYTHONPATH": str(checkout)})
    write_model()
    export = f"--export=PYTHONPATH={checkout},PATH={os.environ['PATH']},SLURM_CONF,HF_TOKEN=a-made-up-one"
    words = [
        ON_CPU,
        *OWN_MODEL,
        "slurm.nodes=2",
        "slurm.cpus_per_task=1",
        f"slurm.options=[--hold, '{export}']",
    ]
    said = job.start(*PRETRAIN, "submit", *runs.arguments("run", *words, "--stop-after=2")).wait(0).out
    number = said.split()[2].rstrip(".")

    for package in ("launcher", "pretrain_kernels"):
        (checkout / package / "__init__.py").write_text("raise ValueError('pulled')")
    break_model()
    cluster.call("scontrol", "release", number)
    assert cluster.wait_until_over(number, job)[1] == 75, job.output()
    assert "Changed since" not in job.output()

    write_model()
    assert "Changed" not in runs.start("run", *words, "--stop-after=3", status=75)
    assert runs.saved_steps("run") == [2, 3]
    assert not files_with("the-real-key-1", job.run) + files_with("a-made-up-one", job.run)
