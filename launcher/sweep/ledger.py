"""sweep.json: every trial so far. It is all that a sweep needs to go on, with any release of Optuna."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, JsonValue, ValidationError

from launcher.checkpoint.files import replace
from launcher.errors import InputError, SettingError
from launcher.recipe.changes import differences
from launcher.recipe.load import RESOLVED_FILE
from launcher.recipe.schema import Recipe
from launcher.recipe.secrets import without_secrets
from launcher.redaction import redact
from launcher.sweep.file import Sweep
from launcher.sweep.space import Dimension

LEDGER, BASE, RANKING, BEST = "sweep.json", "base.yaml", "ranking.csv", "best.yaml"
FORMAT_VERSION = 1


class Trial(BaseModel):
    model_config = ConfigDict(validate_assignment=True)

    number: int
    values: dict[str, str]
    state: Literal["running", "pruning", "finished", "pruned", "failed", "dropped"] = "running"
    """`pruning`: it has been told to stop. `dropped`: it was refused before it started."""
    eval_loss: float | None = None
    step: int = 0
    curve: dict[int, float] = {}
    """Validation loss by percent of the trial's length, on which trials of any batch can be compared."""
    validation: str | None = None
    """Identifies the tokens that it was scored on."""
    message: Annotated[str, AfterValidator(redact)] | None = None

    @property
    def name(self) -> str:
        return f"trial-{self.number:03d}"

    @property
    def is_open(self) -> bool:
        return self.state in ("running", "pruning")

    @property
    def note(self) -> str:
        """One line of the message. Of a traceback, the error itself."""
        lines = (self.message or "").strip().splitlines() or [""]
        return lines[-1] if any(line.startswith("Traceback") for line in lines) else lines[0]

    def overrides(self, output: Path) -> list[str]:
        quoted = str(output).replace("'", "''")
        return [*(f"{key}={value}" for key, value in self.values.items()), f"output='{quoted}'"]


def comparable(trials: Sequence[Trial]) -> list[Trial]:
    """The finished trials, without those that were scored on other tokens than most."""
    finished = [trial for trial in trials if trial.state == "finished"]
    counts = Counter(trial.validation for trial in finished if trial.validation)
    usual = max(counts, key=counts.__getitem__, default=None)
    return [trial for trial in finished if trial.validation in (usual, None)]


class Ledger(BaseModel):
    format_version: int = FORMAT_VERSION
    recipe: dict[str, JsonValue]
    search: dict[str, Dimension]
    trials: list[Trial] = []

    def save(self, folder: Path) -> None:
        replace(folder / LEDGER, self.model_dump_json(indent=1) + "\n")


def open_ledger(sweep: Sweep) -> Ledger:
    """The sweep's trials so far. Refuses a folder whose trials could not be compared with new ones."""
    path = sweep.output / LEDGER
    fresh = Ledger(recipe=without_secrets(sweep.recipe), search=sweep.search)
    if not path.exists():
        if any(sweep.output.glob("trial-*")) or (sweep.output / RESOLVED_FILE).exists():
            raise InputError(f"{sweep.output} holds runs, but no {LEDGER}. Give the sweep another output.")
        if taken := [
            str(sweep.output / name) for name in (BASE, RANKING, BEST) if (sweep.output / name).exists()
        ]:
            raise InputError(
                f"The sweep would overwrite {', '.join(taken)}, which it did not write. "
                "Give it another output, or move those files away."
            )
        return fresh
    try:
        ledger = Ledger.model_validate_json(path.read_bytes())
        recipe = Recipe.model_validate(ledger.recipe)
    except (OSError, ValidationError, SettingError):
        ledger = None
    if ledger is None or ledger.format_version > FORMAT_VERSION:
        raise InputError(f"{path} is damaged, or of a later release. Give the sweep another output.")
    changes = [
        str(change)
        for change in differences(recipe, sweep.recipe)
        if change.may_change_training or change.key == "eval.tokens"
    ]
    keys = {**ledger.search, **sweep.search}
    changes += [f"the search over {key}" for key in keys if ledger.search.get(key) != sweep.search.get(key)]
    # Trials that were all refused or failed leave nothing to compare with, and the change may be the cure.
    if changes and any(trial.is_open or trial.eval_loss is not None for trial in ledger.trials):
        listed = "".join(f"\n  {change}" for change in changes)
        raise InputError(
            f"{sweep.output} holds another sweep:{listed}\nUndo that, or choose another output. If files "
            "have only moved, keep their old path in the recipe, and make it a symbolic link."
        )
    if changes and any(sweep.output.glob("trial-*")):
        raise InputError(f"{sweep.output} holds the failed trials of another sweep. Delete it first.")
    was_all_dropped = all(trial.state == "dropped" for trial in ledger.trials)
    return fresh if was_all_dropped else fresh.model_copy(update={"trials": ledger.trials})
