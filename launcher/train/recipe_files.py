"""The two recipes in a run's folder: as resolved, and as the user wrote it. Imports no torch."""

import logging
from pathlib import Path

import yaml

from launcher.checkpoint.files import dated, replace, replace_keeping_copy
from launcher.checkpoint.saved import Saved
from launcher.checkpoint.store import ever_committed
from launcher.errors import InputError
from launcher.monitor.timeline import read_timeline
from launcher.recipe.document import read_text
from launcher.recipe.load import ORIGINAL_FILE, RESOLVED_FILE, LoadedRecipe, dump_recipe, is_as_dumped
from launcher.recipe.schema import Recipe
from launcher.redaction import redact

log = logging.getLogger(__name__)


def has_recipes(run: Path) -> bool:
    """Whether a start has written both recipes there."""
    return (run / ORIGINAL_FILE).is_file() and is_as_dumped(_text(run / RESOLVED_FILE) or "")


def foreign_recipes(loaded: LoadedRecipe) -> list[Path]:
    """In an output that holds no run yet, the files with those two names of which no copy would be kept."""
    run = Path(loaded.recipe.output)
    paths = [run / RESOLVED_FILE, run / ORIGINAL_FILE]
    # A queued job is not refused for an edit that was made while it waited. `write_recipes` keeps that.
    if _is_resolved(loaded) or has_recipes(run) or ever_committed(run) or read_timeline(run):
        return [path for path in paths if path.is_dir()]
    return [path for path in paths if path.exists() and _text(path) != as_written(loaded)]


def write_recipes(loaded: LoadedRecipe, resolved: Recipe, saved: Saved | None = None) -> None:
    """`saved` is the checkpoint that the run goes on from."""
    run = Path(resolved.output)
    own, original, dumped = run / RESOLVED_FILE, as_written(loaded), dump_recipe(resolved)
    if (text := _text(own)) is not None and text not in (original, dumped):
        if not (run / ORIGINAL_FILE).is_file() or not is_as_dumped(text):
            replace(aside := dated(own), own.read_bytes())
            log.warning("%s was edited, and the run writes its own there. Yours is kept as %s.", own, aside)
        elif text != loaded.text and not (saved and yaml.safe_load(text) == saved.manifest.recipe):
            # Its values were edited, or are those of a start that never saved.
            replace(aside := dated(own), redact(text))
            log.info("This start does not use the settings that were in %s. They are kept as %s.", own, aside)
    replace_keeping_copy(run / ORIGINAL_FILE, original)
    replace(own, dumped)


def as_written(loaded: LoadedRecipe) -> str:
    """The user's text without its secrets. A run's or a submission's resolved recipe has it beside it."""
    return redact(read_text(loaded.path.with_name(ORIGINAL_FILE)) if _is_resolved(loaded) else loaded.text)


def _is_resolved(loaded: LoadedRecipe) -> bool:
    path, run = loaded.path, Path(loaded.recipe.output).resolve()
    is_inside = path.name == RESOLVED_FILE and path.resolve().is_relative_to(run)
    return is_inside and path.with_name(ORIGINAL_FILE).is_file()


def _text(path: Path) -> str | None:
    if not path.is_file():
        return None
    try:
        return read_text(path)
    except InputError:
        return path.read_text(encoding="utf-8", errors="replace")
