"""The manual's commands and examples, as a reader would paste them.

All are parsed by the real command line and schema. Those that need no cluster or download are run too.
"""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
import typer
import yaml

from launcher.cli import application
from launcher.cli.worker import parse_request
from launcher.plan.hardware import load_catalogue
from launcher.recipe.load import load_recipe
from launcher.sweep.file import load_sweep
from tests.support.ranks import start

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
PRETRAIN = typer.main.get_command(application())
RANK_PROGRAMS = ("launcher/run.py", "launcher.run", "slurm/pretrain.sh", "pretrain.sh")
NEED_NOTHING = ("plan", "show", "schema", "from-deepspeed", "--version")
NEED_A_RUN = ("status", "stop", "report", "verify", "export", "eval", "generate", "samples", "average")
SMALL_TINY = f"""
extends: tiny
model: {{layers: 1}}
data: {{seq_len: 16, sources: {{text: {json.dumps(str(ROOT / "README.md"))}}}, validation: 0.1}}
train: {{global_batch: 4}}
log: {{tensorboard: false, report: false}}
"""


def blocks(*languages):
    for page in PAGES:
        for language, text in re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE):
            if language in languages:
                yield page.name, text


def command_lines():
    lines = [line for _, text in blocks("", "sh") for line in text.replace("\\\n", " ").splitlines()]
    lines += [re.search("Example: (.*)", command.help)[1] for command in PRETRAIN.commands.values()]
    for page in PAGES:
        lines += re.findall(
            r"`((?:pretrain|sbatch) [^`]*--(?:recipe|model|extends) [^`]+)`", page.read_text()
        )
    for line in lines:
        # Neither a synopsis, nor output, nor a remark in a column of its own.
        if "[--" not in line and re.search(r"pretrain|launcher.run|^make |python -m", line):
            yield re.split(r" {3,}(?!-)", line.removeprefix("$ ").replace("--wrap '", "").rstrip())[0]


def words_of(line):
    words = shlex.split(line.removesuffix("'") if line.count("'") % 2 else line, comments=True)
    return words[: words.index(">")] if ">" in words else words


def after(words, *programs):
    """The arguments of the first of these programs, or None."""
    return next((words[index + 1 :] for index, word in enumerate(words) if word in programs), None)


LINES = list(dict.fromkeys(command_lines()))
CALLS = {line: call for line in LINES if (call := after(words_of(line), "pretrain"))}


def project_calls():
    lines = [
        line
        for page, text in blocks("sh")
        if page == "experiments.md"
        for line in text.replace("\\\n", " ").splitlines()
    ]
    return [words_of(line)[1:] for line in lines]


def call(arguments):
    assert not PRETRAIN.main(arguments, "pretrain", standalone_mode=False), arguments


@pytest.fixture(autouse=True)
def _readers_folder(tmp_path, monkeypatch):
    """A checkout, as far as the manual goes, with the files that it calls the reader's."""
    monkeypatch.chdir(tmp_path)
    for name in ("recipes", "sweeps", "examples", "docs", "README.md"):
        Path(name).symlink_to(ROOT / name)
    for _, text in blocks("yaml"):
        if named := re.match(r"# (\w+\.yaml)\n", text):
            Path(named[1]).write_text(text)
    Path("notes.txt").write_text("Some notes. " * 20)
    Path("ds_config.json").write_text(json.dumps({"train_batch_size": 512}))


def test_the_manual_is_found():
    assert {arguments[0] for arguments in CALLS.values()} >= PRETRAIN.commands.keys()
    assert len(list(blocks("yaml"))) > 10 and any("launcher/run.py" in line for line in LINES)


@pytest.mark.parametrize("line", LINES)
def test_a_command_parses_and_its_recipe_loads(line):
    words, recipe, overrides = words_of(line), None, ()
    if (arguments := CALLS.get(line)) and arguments[0] != "--version":
        given = PRETRAIN.commands[arguments[0]].make_context(arguments[0], arguments[1:]).params
        recipe, overrides = given.get("recipe"), given.get("overrides") or ()
    elif (arguments := after(words, *RANK_PROGRAMS)) is not None:
        request = parse_request(arguments, default_recipe="7b")
        recipe, overrides = request.recipe, request.overrides
    elif words[0] == "make":
        assert f"\n{words[1]}:" in (ROOT / "Makefile").read_text()
    elif module := re.search(r"python -m ((?:benchmarks|launcher)\.[\w.]+)", line):
        source = (ROOT / f"{module[1].replace('.', '/')}.py").read_text()
        assert all(f'"{word}"' in source for word in words if word.startswith("--"))
    if recipe:
        is_readers = recipe.startswith(("my", "mine", "runs/"))
        load_recipe("1b" if is_readers else recipe, overrides)


@pytest.mark.parametrize(
    "line",
    [
        pytest.param(line, marks=[pytest.mark.slow] * ("--trace" in arguments))
        for line, arguments in CALLS.items()
        if arguments[0] in NEED_NOTHING and not {"--calibrate", "--ladder"} & set(arguments)
    ],
)
def test_a_command_that_needs_nothing_runs(line, capsys):
    if "--recipe mine.yaml" in line:
        Path("mine.yaml").write_text("extends: 1b")
    # Tracing takes a second for each block.
    call([*CALLS[line], "--set=model.layers=2"] if "--trace" in line else CALLS[line])
    assert capsys.readouterr().out


@pytest.mark.slow
def test_the_commands_on_a_runs_folder_run(runs, capsys):
    Path("text.txt").write_text("".join(f"def f{n}(): return {n * n}\n" for n in range(500)))
    words = ["data.sources.main=text.txt", "data.tokenizer=bytes", "data.validation=0.1", "train.steps=2"]
    runs.start("runs/tiny", *words)
    # The pages speak of long runs, of a rollback, and of a teacher with another tokenizer.
    asked = [each for each in CALLS.values() if each[0] in NEED_A_RUN and each not in project_calls()]
    asked = [each for each in asked if not {"--recipe", "--before-rollback", "--teacher"} & set(each)]
    asked = [each for each in asked if "://" not in each[1]]  # tests/train/test_remote.py runs those.
    for name in {name for each in asked for name in re.findall(r"runs/[\w-]+", " ".join(each))}:
        if name != "runs/tiny":
            shutil.copytree("runs/tiny", name)
    for arguments in asked:
        line = re.sub(r"--step [\d-]+", "--step 2", re.sub(r"step-\d+", "step-000002", shlex.join(arguments)))
        call(shlex.split(line))
        assert capsys.readouterr().out, line

    (reader,) = (text for page, text in blocks("python") if page == "checkpoints.md")
    read = {}
    exec(reader.replace("step-000100", "step-000002"), read)
    assert (read["tensor"] == runs.saved("runs/tiny")[1][read["wanted"], "weight"].numpy()).all()


@pytest.mark.slow
@pytest.mark.extended
def test_a_project_goes_from_a_trunk_to_a_longer_context(capfd):
    said = []
    for arguments in project_calls():
        status = PRETRAIN.main(arguments, "pretrain", standalone_mode=False)
        assert (status or 0) == (75 if "--stop-after" in arguments else 0), arguments
        said.append((arguments, capfd.readouterr().out))
    anneals, average, longer = (
        {
            row[0]: [float(cell.replace("-", "nan")) for cell in row[1:]]
            for row in map(str.split, text.splitlines()[1:])
        }
        for arguments, text in said
        if arguments[0] == "eval"
    )
    trunk, plain, mixed = anneals["eval_loss/python"]
    assert plain < trunk and mixed < trunk and min(anneals["eval_loss/docs"]) == anneals["eval_loss/docs"][2]
    assert average["eval_loss"][2] < max(average["eval_loss"][:2])
    assert len(average["eval_task/python_task/acc"]) == 3 and longer["step"] == [120, 160]
    assert json.loads(Path("runs/long/final/config.json").read_text())["max_position_embeddings"] == 256
    assert re.search(r"step 42, row 0: python, sample \d+, loss \d.*\ntokens 0-\d+: .*\.py:1\n", said[-2][1])


@pytest.mark.parametrize(("page", "text"), list(blocks("yaml")), ids=lambda value: value.split()[0])
def test_a_yaml_example_loads(page, text):
    keys, path = yaml.safe_load(text).keys(), Path("example.yaml")
    if "sources" in keys:
        text = "data:\n" + re.sub("(?m)^", "  ", text).rstrip() + "\n"
    is_whole = {"extends", "recipe", "gpus"} & keys or {"model", "data", "train"} <= keys
    path.write_text(text if is_whole else f"extends: 1b\n{text}")
    (load_catalogue if "gpus" in keys else load_sweep if "recipe" in keys else load_recipe)(path)


@pytest.mark.parametrize(("page", "text"), list(blocks("python")), ids=lambda value: value.split()[0])
def test_a_python_example_compiles(page, text):
    compile(text, page, "exec")


@pytest.mark.slow
def test_the_apis_example_runs():
    (example,) = (text for page, text in blocks("python") if page == "python.md")
    # On one small file, in place of the standard library.
    Path("tiny.yaml").write_text(SMALL_TINY)
    (ended,) = start(1, exec, example.replace('"tiny"', '"tiny.yaml"'), {})
    assert ended.status == 0 and Path("runs/notebook/checkpoints").exists(), ended.output
