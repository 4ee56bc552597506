"""A model is replaced only by a later one of the same run, unless the user says so."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from launcher import api
from launcher.checkpoint.export_folder import read_record
from launcher.cli.models import export
from launcher.cli.request import Request, check
from launcher.cli.run import nothing_to_submit
from launcher.core.errors import InputError
from launcher.recipe.load import load_recipe
from tests.support.runs import Runs

pytestmark = pytest.mark.slow

RELEASED = Path(__file__).parents[1] / "formats/version-1-longer"
"""The first release finished it at step 4, and stopped it at step 6 of 8. Never regenerate it."""
SHORT = ("train.steps=4", "checkpoint.keep_last=1", "checkpoint.keep_every=2")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    runs = Runs(tmp_path_factory.mktemp("trained"))
    runs.start("run", *SHORT)
    runs.start("other", *SHORT, "seed=1")
    return runs


@pytest.fixture
def runs(trained, tmp_path):
    """Copies of two finished runs of four steps."""
    runs = Runs(tmp_path)
    runs.recipe = trained.recipe
    for name in ("run", "other"):
        shutil.copytree(trained.folder / name, tmp_path / name)
    return runs


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def checked(request):
    check(loaded := request.load(), request, 1)
    return loaded


def request(runs, *overrides):
    return Request(str(runs.recipe), [f"output={runs.folder / 'run'}", *SHORT, *overrides], None, True, False)


@pytest.mark.parametrize("deleted", ["checkpoints", "checkpoints/step-000004"])
def test_a_finished_run_stays_finished_without_its_checkpoints(runs, deleted):
    shutil.rmtree((run := runs.folder / "run") / deleted)
    before = contents(run)
    assert "is finished, at step 4" in runs.start("run", *SHORT, "log.every=3", "--force")
    assert "is finished" in nothing_to_submit(checked(request(runs)).recipe)
    for change in ("optimizer.lr=0.1", "train.steps=3"):
        with pytest.raises(InputError, match=f"(?s)whose checkpoint is gone.*{change.partition('=')[0]}"):
            checked(request(runs, change))
    with pytest.raises(InputError, match="whose checkpoint is gone"):
        api.train(load_recipe(runs.recipe, request(runs, "seed=5").overrides), allow_change=True)
    assert contents(run) == before


def test_a_run_is_not_finished_because_its_stored_recipe_was_made_longer(runs):
    shutil.rmtree((run := runs.folder / "run") / "checkpoints")
    (run / "recipe.yaml").write_text((run / "recipe.yaml").read_text().replace("steps: 4", "steps: 9"))
    with pytest.raises(InputError, match="whose checkpoint is gone"):
        checked(Request(str(run / "recipe.yaml"), [f"output={run}"], None, False, False))


def test_force_replaces_the_model_at_the_end_and_keeps_the_earlier_metrics(runs):
    shutil.rmtree((run := runs.folder / "run") / "checkpoints")
    model, metrics = contents(run / "final"), (run / "metrics.jsonl").read_bytes()
    again = (*SHORT, f"model.init_from={run / 'final'}")
    runs.start("run", *again, "--force", "--stop-after=2", status=75)
    assert contents(run / "final") == model
    with pytest.raises(InputError, match="holds the model of another run"):
        checked(request(runs, *again))
    assert "Resuming from" in runs.start("run", *again, "--force")
    assert contents(run / "final")[Path("model.safetensors")] != model[Path("model.safetensors")]
    assert [path.read_bytes() for path in run.glob("earlier-run.*/metrics.jsonl")] == [metrics]
    assert json.loads((run / "summary.json").read_text())["loss"] == runs.curve("run")[-1]


def test_an_export_replaces_only_an_earlier_one_of_its_run(runs):
    run, out = runs.folder / "run", runs.folder / "out"
    early = (run / "checkpoints/step-000002").rename(runs.folder / "archived")
    export(early, out)
    export(run, out)
    before = contents(out)
    for source, why in ((early, "later than step 2"), (runs.folder / "other", "another run")):
        with pytest.raises(InputError, match=why):
            export(source, out)
    assert contents(out) == before
    export(runs.folder / "other", out, force=True)
    assert contents(out) == contents(runs.folder / "other/final")


def test_files_that_were_changed_in_an_export_are_kept(runs):
    final = runs.folder / "run/final"
    original = contents(final)
    (final / "config.json").write_text((final / "config.json").read_text().replace("llama", "vicug"))
    tuned = {name: torch.ones_like(data) for name, data in load_file(final / "model.safetensors").items()}
    save_file(tuned, final / "model.safetensors", {"format": "pt"})
    edited = {name: data for name, data in contents(final).items() if data != original[name]}
    export(runs.folder / "run", final)
    (kept,) = final.glob("edited.*")
    assert len(edited) == 2 and contents(kept) == edited
    assert original.items() <= contents(final).items()


def test_a_released_run_still_replaces_its_own_exports(tmp_path, monkeypatch):
    runs = Runs(tmp_path)
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True))
    export(Path("run"), Path("out"))
    config = Path("run/final/config.json")
    config.write_text(edited := config.read_text().replace("llama", "vicug"))
    runs.start("run", "train.steps=8", "log.report=false", "--stop-after=7", status=75)
    runs.start("run", "train.steps=8", "log.report=false")
    export(Path("run"), Path("out"))
    assert runs.saved_steps("run") == [8]
    assert read_record(Path("run/final")).step == read_record(Path("out")).step == 8
    assert [path.read_text() for path in Path("run/final").glob("edited.*/config.json")] == [edited]


def test_a_released_run_does_not_replace_the_model_of_the_run_before_it(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "copy"))
    with Path("run/timeline.jsonl").open("a") as timeline:
        timeline.write('{"time": 2e9, "event": "train", "step": 0, "last_step": 8}\n')
    with pytest.raises(InputError, match="holds the model of another run"):
        checked(Request("recipe.yaml", ["train.steps=8"], None, False, False))
