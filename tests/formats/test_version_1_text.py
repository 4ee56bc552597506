"""A run that the first release began on sources which are read otherwise today.

`version-1-text/` is never regenerated. It holds the run at step 4, its cache, and in `expected.json` what
that release went on to compute. The run trained on a test split, a stray script, `val.bin`, spelled special
tokens and a template without its trailing space, with no start token.
"""

import json
import shutil
from pathlib import Path

import pytest

from launcher.cli.samples import samples
from launcher.errors import InputError
from launcher.recipe.load import load_recipe
from launcher.train.intent import read_intent
from launcher.train.job import open_job
from launcher.train.resume import check_data

FIXTURE = Path(__file__).with_name("version-1-text")
EXPECTED = json.loads((FIXTURE / "expected.json").read_text())
THEN = json.loads((FIXTURE / "run/checkpoints/step-000004/manifest.json").read_text())
BRANCH = ["output=branch", "train.branch_from=run"]


@pytest.fixture(autouse=True)
def _copy(runs, monkeypatch):
    shutil.copytree(FIXTURE, runs.folder, dirs_exist_ok=True)
    monkeypatch.chdir(runs.folder)


def start(*overrides, allow_change=False):
    recipe = load_recipe("recipe.yaml", overrides).recipe
    check_data(recipe)
    job = open_job(read_intent(recipe, allow_change=allow_change))
    return job, *job.first_state(job.intent.saved)


def shown(capsys, step):
    capsys.readouterr()
    samples(step, Path("run"), as_json=True)
    return [json.loads(line)["ids"] for line in capsys.readouterr().out.splitlines()]


@pytest.mark.parametrize("overrides", [[], BRANCH], ids=["resume", "branch"])
def test_it_goes_on_with_its_own_tokens_and_no_start_token(overrides):
    job, state, changes = start(*overrides)
    assert (state.sources, state.tokenizer) == (THEN["sources"], THEN["tokenizer"])
    assert job.scored_on == THEN["fingerprints"]["validation"]
    assert job.recipe.data.bos is False and job.intent.tokenizer.start_ids == ()
    assert [change.key for change in changes if change.key.startswith("data.")] == []


@pytest.mark.slow
def test_it_resumes_twice_on_the_same_curve(runs, capsys):
    from transformers import AutoTokenizer

    from launcher.api import load_model

    assert load_model("run").evaluate()["eval_loss"] == pytest.approx(THEN["eval_loss"], abs=1e-5)
    runs.start("run", "--stop-after=6", status=75)
    runs.start("run")
    for name in ("loss", "eval_loss"):
        assert runs.curve("run", name) == pytest.approx(EXPECTED[name], abs=1e-5)
    assert shown(capsys, 6) == EXPECTED["step_6"]
    assert 1 not in AutoTokenizer.from_pretrained("run/final").encode("river")


def test_a_new_run_on_that_cache_gets_the_corrected_tokens():
    job, state, _ = start("output=new", "data.sources.dump.cached_tokens=" + THEN["sources"]["dump"])
    assert not set(state.sources.values()) & set(THEN["sources"].values())
    tokens = {
        name: each.stream.read(0, len(each.stream)).tolist() for name, each in job.corpus.splits.items()
    }
    assert "Z" not in job.intent.tokenizer.decode(tokens["dump"]) and 63 not in tokens["shards"]
    assert [tokens["tales"].count(1), tokens["tales"].count(2), tokens["chat"].count(3)] == [10, 10, 8]


@pytest.mark.parametrize("overrides", [[], BRANCH], ids=["resume", "branch"])
def test_without_the_cache_it_says_why_and_needs_allow_change(overrides):
    shutil.rmtree("cache")
    with pytest.raises(InputError, match=r"(?s)data\.sources\.dump.*not in the cache.*--allow-change"):
        start(*overrides)
    job, state, _ = start(*overrides, allow_change=True)
    assert state.sources["dump"] != THEN["sources"]["dump"] and job.intent.tokenizer.start_ids == ()


@pytest.mark.slow
def test_once_allowed_the_corrected_tokens_are_the_runs_own(runs, capsys):
    shutil.rmtree("cache")
    runs.start("run", "--allow-change", "--stop-after=6", status=75)
    assert shown(capsys, 6) != EXPECTED["step_6"]
    with pytest.raises(InputError, match="other tokens at that step"):
        shown(capsys, 4)
    assert not [change for change in start()[2] if "data.sources" in change.key]
    Path("tales.txt").write_text("river " * 100)
    with pytest.raises(InputError, match="new data needs a new source name"):
        start(allow_change=True)


@pytest.mark.parametrize("damaged", ["tales.txt", "dump/train.jsonl", "shards/train.bin", "cache"])
def test_an_edited_file_is_noticed(damaged):
    for path in Path("cache").rglob("*.bin") if damaged == "cache" else [Path(damaged)]:
        content = path.read_bytes()
        path.write_bytes(content.replace(b"river", b"tide") if b"river" in content else bytes(len(content)))
    with pytest.raises(InputError, match="now give other tokens"):
        start()


def test_a_source_may_move_but_not_become_another():
    Path("dump").rename("moved")
    Path("shards").rename("moved-shards")
    moved = ["data.sources.dump.path=moved", "data.sources.shards.path=moved-shards"]
    assert start(*moved)[1].sources == THEN["sources"]
    with pytest.raises(InputError, match="now give other tokens"):
        start(*moved, "data.sources.tales.path=held.txt", "data.validation.path=tales.txt")


def test_a_start_token_cannot_be_added_midway():
    with pytest.raises(InputError, match=r"data\.bos: false -> true"):
        start("data.bos=true", allow_change=True)
