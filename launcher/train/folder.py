"""The files of a run's folder that say what it trains, and hold what came of it."""

import logging
from pathlib import Path

from launcher.checkpoint.export import default_dtype, export, is_export_of
from launcher.checkpoint.manifest import read_manifest
from launcher.monitor.results import replace, says_finished
from launcher.monitor.timeline import End, read_timeline
from launcher.recipe.load import LoadedRecipe, dump_recipe
from launcher.recipe.schema import Recipe

log = logging.getLogger(__name__)

FINAL = "final"


def write_recipes(run: Path, loaded: LoadedRecipe, resolved: Recipe) -> None:
    own, original = run / "recipe.yaml", run / "recipe.original.yaml"
    # Someone who resumes with the folder's own recipe.yaml must not lose the one that they wrote.
    if loaded.path.resolve() != own.resolve() or not original.exists():
        replace(original, loaded.text)
    replace(own, dump_recipe(resolved))


def is_complete(run: Path, checkpoint: Path) -> bool:
    """Whether all that follows the last step was done for this checkpoint."""
    last = next(reversed(read_timeline(run)), None)
    ended = isinstance(last, End) and last.status == "finished" and says_finished(run, last)
    return ended and is_export_of(run / FINAL, checkpoint)


def write_final(run: Path, checkpoint: Path) -> None:
    if not is_export_of(run / FINAL, checkpoint):
        log.info("Writing the model to %s.", run / FINAL)
        export(checkpoint, run / FINAL, default_dtype(read_manifest(checkpoint)))
