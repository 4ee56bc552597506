"""The commands as users type them."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from launcher.cli import COMMANDS, application
from tests.support.ranks import free_port

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
RUN_PY = ROOT / "launcher/run.py"


def command(*words, status=0, **options):
    done = subprocess.run(
        [str(word) for word in words], capture_output=True, text=True, timeout=600, **options
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


def imported_by(done):
    """The modules that a command with `-X importtime` has listed."""
    return {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """The curve of a run in one process under plain Python, and what it imported."""
    from tests.support.runs import Runs

    runs = Runs(tmp_path_factory.mktemp("whole"))
    done = command(sys.executable, "-X", "importtime", RUN_PY, *runs.arguments("run"))
    return SimpleNamespace(curve=runs.curve("run"), imported=imported_by(done))


@pytest.mark.slow
def test_one_run_passes_through_every_launcher_and_is_exported(runs, whole):
    arguments = runs.arguments("run")
    deepspeed = [BIN / "deepspeed", "--num_gpus=2", f"--master_port={free_port()}", RUN_PY]
    command(*deepspeed, *arguments, "--set=parallel.engine=deepspeed", "--stop-after=3", status=75)
    stopped = command(BIN / "pretrain", "run", *arguments, "--nproc=1", "--stop-after=6", status=75)
    assert "saved at step 6" in stopped.stdout and "step 4/12" in stopped.stderr
    torchrun = [BIN / "torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", RUN_PY]
    assert command(*torchrun, *arguments).stdout.count("is finished") == 1

    assert runs.curve("run") == pytest.approx(whole.curve, abs=1e-5)
    assert "step-000012" in command(BIN / "pretrain", "verify", runs.folder / "run").stdout
    export = ["export", str(runs.folder / "run"), str(runs.folder / "model"), "--dtype=bf16"]
    assert CliRunner().invoke(application(), export).exit_code == 0
    assert (runs.folder / "model/model.safetensors").exists()


@pytest.mark.parametrize("program", [["-m", "launcher", "run", "--nproc=2"], [RUN_PY]])
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("optimizer:\n  learning_rat: 1e-4", "mine.yaml:3: "),
        ("train:\n  micro_batch: 7", "cannot split"),
        ("data:\n  sources: {mine: ./missing.jsonl}", "mine.yaml:3: "),
    ],
)
def test_a_wrong_recipe_is_refused_before_torch_is_imported(tmp_path, program, text, message):
    (tmp_path / "mine.yaml").write_text(f"extends: tiny\n{text}\n")
    done = command(
        sys.executable, "-X", "importtime", *program, "--recipe", "mine.yaml", status=2, cwd=tmp_path
    )
    assert imported_by(done) & {"pydantic", "torch"} == {"pydantic"}
    assert message in done.stderr and "Traceback" not in done.stderr and not done.stdout
    assert not (tmp_path / "runs").exists()


def test_run_py_does_not_let_our_packages_hide_others(tmp_path):
    (tmp_path / "data.py").write_text("print('the right one')")
    script = f"""
import runpy, sys
sys.path[0] = {str(RUN_PY.parent)!r}
sys.path.append({str(tmp_path)!r})
sys.argv = ['run.py', '--help']
try:
    runpy.run_path({str(RUN_PY)!r}, run_name='__main__')
finally:
    import data
"""
    assert "the right one" in command(sys.executable, "-c", script).stdout


@pytest.mark.slow
def test_token_files_on_fsdp_need_no_optional_library(whole):
    assert whole.imported & {"torch", "deepspeed", "datasets", "transformers", "wandb"} == {"torch"}


@pytest.mark.parametrize("command", [[], *([name] for name in COMMANDS)])
def test_help_shows_no_value_beside_a_flag(command):
    shown = CliRunner().invoke(application(), [*command, "--help"]).output
    assert "--help" in shown and "<bool>" not in shown


@pytest.mark.slow
def test_importing_torchao_prints_nothing():
    script = "from launcher.core.logs import log_to_console; log_to_console(); import torchao.float8"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stderr == b""
