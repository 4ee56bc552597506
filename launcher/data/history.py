"""The recipe and the position that a run had earlier, found by undoing what its position records."""

import copy
from typing import Any

from launcher.position import Change, Position, Skip
from launcher.recipe.schema import Recipe


def as_before_step(
    recipe: Recipe, position: Position, step: int, rollbacks: int | None = None
) -> tuple[Recipe, Position]:
    """The recipe of a step, and a position from which the run went straight on to it.

    With `rollbacks`, it is the step as it was taken when only so many had happened.
    """
    known = position
    if rollbacks is not None:
        known = _until(position, _drawn(position.skips[rollbacks]) - 1)
    anchor = known.anchor(step - 1)
    anchor = _until(anchor, _drawn(anchor))
    settings = recipe.model_dump(mode="json")
    for change in reversed(position.changes[len(anchor.changes) :]):
        for key, value in change.before.items():
            if key.partition(".")[0] in settings:  # Not a teacher's weights, say.
                _put(settings, key, value)
    sources = settings["data"]["sources"]
    settings["data"]["sources"] = {name: source for name, source in sources.items() if source is not None}
    return Recipe.model_validate(settings), anchor


def _drawn(mark: Position | Change | Skip) -> int:
    """The run's clock: unlike steps, samples never go back."""
    return sum(mark.samples.values())


def _until(position: Position, drawn: int) -> Position:
    changes = tuple(change for change in position.changes if _drawn(change) <= drawn)
    skips = tuple(skip for skip in position.skips if _drawn(skip) <= drawn)
    return position.model_copy(update={"changes": changes, "skips": skips})


def _put(section: dict[str, Any], key: str, value: object) -> None:
    # Not `key.split`, since a source's name may have dots in it.
    within = [name for name in section if key.startswith(f"{name}.") and isinstance(section[name], dict)]
    if key in section or not within:
        section[key] = copy.deepcopy(value)
    else:
        name = max(within, key=len)
        _put(section[name], key.removeprefix(f"{name}."), value)
