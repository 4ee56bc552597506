"""The two recipes in a run's folder: as resolved, and as the user wrote it. Imports no torch."""

from pathlib import Path

from launcher.checkpoint.files import check_can_be_folder
from launcher.checkpoint.store import CHECKPOINTS
from launcher.errors import InputError, SettingError
from launcher.monitor.results import replace
from launcher.recipe.document import read_text
from launcher.recipe.load import ORIGINAL_FILE, RESOLVED_FILE, LoadedRecipe, dump_recipe
from launcher.recipe.schema import Recipe


def check_output(loaded: LoadedRecipe) -> None:
    """The output may be a project's own folder, with a recipe.yaml of which the run would keep no copy."""
    run = Path(loaded.recipe.output)
    try:
        check_can_be_folder(run)
    except InputError as error:
        raise SettingError("output", f"output is {run}. {error}") from None
    own, is_run = run / RESOLVED_FILE, (run / ORIGINAL_FILE).exists() or (run / CHECKPOINTS).exists()
    if not is_run and own.is_file() and read_text(own) != as_written(loaded):
        raise SettingError(
            "output", f"output is {run}, where the run would overwrite {own}. Rename that, or choose another."
        )


def write_recipes(loaded: LoadedRecipe, resolved: Recipe) -> None:
    run = Path(resolved.output)
    replace(run / ORIGINAL_FILE, as_written(loaded))
    replace(run / RESOLVED_FILE, dump_recipe(resolved))


def as_written(loaded: LoadedRecipe) -> str:
    """The resolved recipe of a run, or of one of its submissions, has the user's own beside it."""
    path, original = loaded.path, loaded.path.with_name(ORIGINAL_FILE)
    is_own = path.name == RESOLVED_FILE and path.resolve().is_relative_to(
        Path(loaded.recipe.output).resolve()
    )
    return read_text(original) if is_own and original.is_file() else loaded.text
