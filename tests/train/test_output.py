"""A run is refused an output in which it would harm someone's files, or its own inputs."""

import shutil
from pathlib import Path

import pytest

from launcher import api
from launcher.cli.request import Request, check_elsewhere
from launcher.cli.run import checked_submission
from launcher.core.errors import InputError

RELEASED = Path(__file__).parents[1] / "monitor/version-1-readme"
EVERYTHING = ("log.tensorboard=true", "log.report=true", "log.profile_steps=[1]", "log.wandb.project=p")


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("data/a.txt")


def write(name, text='{"step": 1, "loss": 2.5, "time": 3.5, "text": "mine"}\n'):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def check(*overrides, force=True):
    request = Request("tiny", ["output=out", *EVERYTHING, *overrides], None, False, False, force)
    check_elsewhere(request.load(), request, 1)


@pytest.mark.parametrize(
    "name",
    [
        *("metrics.jsonl", "samples.jsonl", "system.jsonl", "timeline.jsonl", "events.jsonl", "summary.json"),
        *("report.html", "recipe.yaml", "recipe.original.yaml", "curves/loss.png"),
        *("logs/rank-00000.log", "nodes/rank-00000.jsonl", "profiles/step-000001-rank-00000.memory.json"),
        *("tensorboard/events.out.tfevents.1.host", "checkpoints/rollback.json"),
        *("logs", "checkpoints", "final"),
    ],
)
def test_someones_file_is_refused_by_name_even_with_force(name):
    write(f"out/{name}")
    with pytest.raises(InputError, match=f"out/{name}"):
        check()
    assert [path for path in Path("out").rglob("*") if path.is_file()] == [Path("out", name)]


@pytest.mark.parametrize("name", ["final/model.pt", "checkpoints/step-000100/model.pt", "metrics.jsonl/a"])
def test_someones_folder_is_refused(name):
    write(f"out/{name}")
    with pytest.raises(InputError, match=f"out/{Path(name).parent}"):
        check()


def test_files_that_the_run_does_not_touch_are_no_obstacle():
    for name in (
        "README.md",
        "logs/a.log",
        "curves/roc.png",
        "checkpoints/best.pt",
        "wandb/debug.log",
        "a.py",
    ):
        write(f"out/{name}")
    check()
    write("out/report.html")
    check("log.report=false")


@pytest.mark.parametrize("content", ["", "\0" * 300, '{"step": 1, "lo'])
def test_what_a_killed_start_leaves_is_ours(content):
    write("out/metrics.jsonl", content)
    check()


def test_a_released_runs_folder_is_ours_until_someone_puts_a_file_there():
    shutil.copytree(RELEASED, "out")
    check()
    write("out/samples.jsonl")
    with pytest.raises(InputError, match=r"overwrite out/samples\.jsonl, which"):
        check()


@pytest.mark.parametrize(
    ("key", "path", "output"),
    [
        ("data.sources.mine", "data", "data/runs/a"),
        ("data.sources.mine", "link", "data"),
        ("data.sources.mine", "data/*", "data/run"),
        ("data.sources.mine", "**/*.jsonl", "runs/a"),
        ("data.sources.mine", "**/*.html", "runs/a"),
        ("data.validation", ".", "out"),
    ],
)
def test_a_source_must_not_take_in_the_runs_files(key, path, output):
    Path("link").symlink_to("data")
    with pytest.raises(InputError, match=f"{key} is .* would take in files that the run writes"):
        check(f"{key}={path}", f"output={output}")


@pytest.mark.parametrize(("path", "taken"), [("**/*.txt", "command.txt"), ("**/*.py", "code/launcher")])
def test_a_source_must_not_take_in_a_submissions_files(path, taken):
    write("data/a.py")
    check(source := f"data.sources={{mine: '{path}'}}")
    request = Request("tiny", ["output=out", "train.device=cpu", source], None, False, False)
    with pytest.raises(InputError, match=f"would take in .*out/submissions/001/{taken}"):
        checked_submission(request)


@pytest.mark.parametrize(
    ("path", "output"), [("data", "."), ("data/*.txt", "data"), ("data", "data/.run"), ("*.md", ".")]
)
def test_a_source_may_lie_beside_the_runs_files(path, output):
    write("README.md")
    write("book.md")
    check(f"data.sources={{mine: '{path}'}}", f"output={output}", "data.cache=cache")


@pytest.mark.parametrize(
    "setting",
    [
        "distill.teacher=out/final",
        "distill.teacher=out/checkpoints/step-000004",
        "data.cache=out/final/cache",
    ],
)
def test_what_a_run_needs_must_not_lie_where_it_replaces_files(setting):
    with pytest.raises(InputError, match=setting.replace("=", " is ")):
        check(setting)


def test_a_script_is_refused_too():
    write("out/metrics.jsonl")
    with pytest.raises(InputError, match=r"out/metrics\.jsonl"):
        api.train(api.load_recipe("tiny", {"output": "out"}))
    assert list(Path("out").iterdir()) == [Path("out/metrics.jsonl")]
