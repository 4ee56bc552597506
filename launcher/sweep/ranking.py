"""What a sweep leaves: its trials in order, and the best one's recipe."""

import csv
import io
import math
from collections.abc import Sequence
from pathlib import Path

from launcher.checkpoint.files import replace, replace_keeping_copy
from launcher.monitor.text import table
from launcher.recipe.load import dump_recipe, load_recipe
from launcher.sweep.file import Sweep
from launcher.sweep.ledger import BASE, BEST, RANKING, Trial, comparable

_ORDER = ("finished", "running", "pruning", "pruned", "failed", "dropped")
_LONGEST_NOTE = 80
_OTHER_TOKENS = "Not ranked: it was scored on other validation tokens."


def ranked(trials: Sequence[Trial]) -> list[Trial]:
    """The comparable trials by their losses, and then the others by state."""
    first = sorted(
        comparable(trials), key=lambda trial: math.inf if trial.eval_loss is None else trial.eval_loss
    )
    numbers = {trial.number for trial in first}
    others = (trial for trial in trials if trial.number not in numbers)
    return first + sorted(others, key=lambda trial: _ORDER.index(trial.state))


def ranking_table(sweep: Sweep, trials: Sequence[Trial]) -> str:
    head, *rows = _rows(sweep, trials, digits=4)
    for row in rows:
        row[-1] = row[-1] if len(row[-1]) <= _LONGEST_NOTE else f"{row[-1][: _LONGEST_NOTE - 3]}..."
    return table([[*head[:-1], ""], *rows])


def write_ranking(sweep: Sweep, trials: Sequence[Trial]) -> Path | None:
    """Returns the best recipe's file, if any trial has finished."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(_rows(sweep, trials, digits=8))
    replace(sweep.output / RANKING, text.getvalue())
    best = next((trial for trial in ranked(trials) if trial.state == "finished"), None)
    if best is None:
        return None
    recipe = load_recipe(sweep.output / BASE, best.overrides(sweep.output / "best")).recipe
    origin = f"# As {best.name}, which reached a validation loss of {best.eval_loss:.4f}, in a new output.\n"
    replace_keeping_copy(path := sweep.output / BEST, origin + dump_recipe(recipe))
    return path


def _rows(sweep: Sweep, trials: Sequence[Trial], digits: int) -> list[list[str]]:
    rows = [["rank", "trial", "state", "eval_loss", "step", *sweep.search, "note"]]
    ranks = len(comparable(trials))
    for rank, trial in enumerate(ranked(trials), start=1):
        loss = "" if trial.eval_loss is None else f"{trial.eval_loss:.{digits}f}"
        standing = [
            str(rank) if rank <= ranks else "",
            trial.name,
            trial.state,
            loss,
            str(trial.step or ""),
        ]
        note = _OTHER_TOKENS if trial.state == "finished" and rank > ranks else trial.note
        rows.append([*standing, *(trial.values[key] for key in sweep.search), note])
    return rows
