"""Every recipe key, with its type, default and description. `checks.py` has the rules that span keys."""

from typing import Annotated, Self

from pydantic import model_validator

from launcher.recipe import values
from launcher.recipe.checks import check_recipe
from launcher.recipe.schema.cluster import Recovery, Slurm
from launcher.recipe.schema.data import Data, Source, Stage
from launcher.recipe.schema.fields import Section, Text
from launcher.recipe.schema.model import Model, RopeScaling
from launcher.recipe.schema.records import Checkpoint, Eval, Log, Wandb
from launcher.recipe.schema.training import BatchRamp, Distill, Optimizer, Parallel, Schedule, Train
from launcher.recipe.values import NULL, whole

__all__ = [
    "BatchRamp",
    "Checkpoint",
    "Data",
    "Distill",
    "Eval",
    "Log",
    "Model",
    "Optimizer",
    "Parallel",
    "Recipe",
    "Recovery",
    "RopeScaling",
    "Schedule",
    "Section",
    "Slurm",
    "Source",
    "Stage",
    "Train",
    "Wandb",
]


class Recipe(Section):
    output: Text
    """The run's folder. Left out: `runs/` and the recipe file's name."""
    seed: Annotated[int, whole(0, suffixes=False)] = 0
    """Decides the initial weights, the order of samples and dropout."""
    trust_code: Annotated[tuple[str, ...], values.sequence(values.TEXT, "a list of text")] = ()
    """Hub ids and folders whose own Python code may run, and factories that a teacher's run may call."""
    model: Model
    data: Data
    train: Train
    optimizer: Optimizer = Optimizer()
    schedule: Schedule = Schedule()
    parallel: Parallel = Parallel()
    checkpoint: Checkpoint = Checkpoint()
    eval: Eval = Eval()
    log: Log = Log()
    recovery: Recovery = Recovery()
    distill: Annotated[Distill | None, values.MAPPING | NULL] = None
    """Also learn from a teacher model's predictions."""
    slurm: Slurm = Slurm()

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        check_recipe(self)
        return self
