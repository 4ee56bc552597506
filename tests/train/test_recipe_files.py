"""A run never loses a recipe that someone wrote."""

from pathlib import Path

import pytest

from launcher.cli.request import Request, check_elsewhere
from launcher.cli.run import checked_submission
from launcher.core.errors import InputError
from launcher.core.files import writing
from launcher.launch.submission import freeze
from launcher.recipe.load import dump_recipe, is_as_dumped, load_recipe
from launcher.train.output import write_recipes

MINE = "# Mine.\nextends: tiny\noutput: .\n"


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("recipe.yaml").write_text(MINE)


def request(recipe, *overrides):
    return Request(str(recipe), overrides, None, False, False)


def start(recipe, *overrides):
    asked = request(recipe, *overrides)
    check_elsewhere(loaded := asked.load(), asked, 1)
    write_recipes(loaded, loaded.recipe)


def test_a_parent_recipe_in_the_output_is_not_overwritten():
    Path("quick.yaml").write_text("extends: recipe.yaml\ntrain: {steps: 2}")
    with pytest.raises(InputError, match=r"would overwrite recipe\.yaml"):
        start("quick.yaml")
    assert Path("recipe.yaml").read_text() == MINE


@pytest.mark.parametrize("submitted", [False, True])
def test_the_file_as_written_outlasts_starts_from_the_resolved_one(submitted):
    first = "recipe.yaml"
    if submitted:
        submission = checked_submission(request(first))
        freeze(submission.recipe, submission.as_written, submission.folder)
        first = submission.folder / "recipe.yaml"
    start(first)
    start("recipe.yaml", "log.every=7")
    assert Path("recipe.original.yaml").read_text() == MINE
    assert load_recipe("recipe.yaml").recipe.log.every == 7
    assert not list(Path().glob("recipe.2*"))


@pytest.mark.parametrize("name", ["tiny", "7b"])
def test_a_resolved_recipe_is_told_from_a_written_one(name):
    loaded = load_recipe(name)
    assert is_as_dumped(dump_recipe(loaded.recipe))
    assert not is_as_dumped(loaded.text) and not is_as_dumped(f"# Mine.\n{dump_recipe(loaded.recipe)}")


def test_a_folder_of_other_checkpoints_does_not_make_a_project_a_run():
    Path("checkpoints/other").mkdir(parents=True)
    with pytest.raises(InputError, match="would overwrite"):
        start("tiny", "output=.")


@pytest.mark.parametrize("requeued", [False, True])
def test_an_edit_while_the_job_waits_neither_stops_it_nor_is_lost(caplog, requeued):
    submission = checked_submission(request("recipe.yaml"))
    freeze(submission.recipe, submission.as_written, submission.folder)
    if requeued:
        start(submission.folder / "recipe.yaml")
    Path("recipe.yaml").write_text(edited := MINE + "seed: 5\n")
    start(submission.folder / "recipe.yaml")
    (aside,) = Path().glob("recipe.2*.yaml")
    assert aside.read_text() == edited and aside.name in caplog.text
    assert Path("recipe.original.yaml").read_text() == MINE


@pytest.mark.slow
def test_values_that_were_edited_in_the_resolved_recipe_are_kept(runs):
    resolved = runs.folder / "run/recipe.yaml"
    runs.start("run", "train.steps=3", "--stop-after=1", status=75)
    runs.start("run", "train.steps=3", "log.every=7", "--stop-after=2", status=75)
    assert not list(resolved.parent.glob("recipe.2*"))
    resolved.write_text(edited := resolved.read_text().replace("  steps: 3\n", "  steps: 9\n"))
    assert is_as_dumped(edited)
    said = runs.start("run", "train.steps=3")
    (aside,) = resolved.parent.glob("recipe.2*")
    assert aside.read_text() == edited and aside.name in said


def test_a_file_in_the_place_of_a_folder_is_bad_input():
    with pytest.raises(InputError, match=r"output is recipe.yaml/run. recipe.yaml is a file"):
        start("tiny", "output=recipe.yaml/run")
    with pytest.raises(InputError, match="is a file"), writing(path := Path("recipe.yaml/page.html")):
        path.parent.mkdir(exist_ok=True)
