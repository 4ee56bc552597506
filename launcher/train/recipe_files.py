"""The two recipes in a run's folder: as resolved, and as the user wrote it. Imports no torch."""

import logging
import time
from pathlib import Path

from launcher.checkpoint.files import check_can_be_folder, replace
from launcher.checkpoint.store import ever_committed
from launcher.errors import InputError, SettingError
from launcher.recipe.document import read_text
from launcher.recipe.load import ORIGINAL_FILE, RESOLVED_FILE, LoadedRecipe, dump_recipe, is_as_dumped
from launcher.recipe.schema import Recipe

log = logging.getLogger(__name__)


def check_output(loaded: LoadedRecipe) -> None:
    """The output may be a project's own folder, with a recipe.yaml of which the run would keep no copy."""
    run = Path(loaded.recipe.output)
    try:
        check_can_be_folder(run)
    except InputError as error:
        raise SettingError("output", f"output is {run}. {error}") from None
    if (own := _in_the_way(loaded)) and not _is_resolved(loaded):
        raise SettingError(
            "output", f"output is {run}, where the run would overwrite {own}. Rename that, or choose another."
        )


def write_recipes(loaded: LoadedRecipe, resolved: Recipe) -> None:
    run = Path(resolved.output)
    own, original = run / RESOLVED_FILE, as_written(loaded)
    text = own.read_text(encoding="utf-8", errors="replace") if own.is_file() else original
    if text != original and (_in_the_way(loaded) or not is_as_dumped(text)):
        replace(aside := run / time.strftime("recipe.%Y%m%d-%H%M%S.yaml"), text)
        log.warning("%s was edited, and the run writes its own there. Yours is kept as %s.", own, aside)
    replace(run / ORIGINAL_FILE, original)
    replace(own, dump_recipe(resolved))


def as_written(loaded: LoadedRecipe) -> str:
    """The resolved recipe of a run, or of one of its submissions, has the user's own beside it."""
    return read_text(loaded.path.with_name(ORIGINAL_FILE)) if _is_resolved(loaded) else loaded.text


def _is_resolved(loaded: LoadedRecipe) -> bool:
    path, run = loaded.path, Path(loaded.recipe.output).resolve()
    is_inside = path.name == RESOLVED_FILE and path.resolve().is_relative_to(run)
    return is_inside and path.with_name(ORIGINAL_FILE).is_file()


def _in_the_way(loaded: LoadedRecipe) -> Path | None:
    """A recipe.yaml in the output that is neither a run's nor the one that this run keeps a copy of."""
    run = Path(loaded.recipe.output)
    own = run / RESOLVED_FILE
    if not own.is_file() or (run / ORIGINAL_FILE).exists() or ever_committed(run):
        return None
    return None if read_text(own) == as_written(loaded) else own
