"""Use pretrain-launcher from a script or a notebook. docs/guides/python.md has examples.

torch is imported only by the functions that need it.
"""

from __future__ import annotations

import json
import logging
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from launcher.core.errors import InputError, PretrainError
from launcher.data.own_dataset import NAME, SOURCE, Dataset
from launcher.recipe import load
from launcher.recipe.load import LoadedRecipe
from launcher.train.user_parts import Progress, ScheduleFn, UserParts

if TYPE_CHECKING:
    import torch

    from launcher.evaluate.trained import TrainedModel
    from launcher.plan.estimate import Plan

__all__ = ["InputError", "PretrainError", "Progress", "Result", "load_model", "load_recipe", "plan", "train"]

RecipeLike = str | Path | Mapping[str, Any] | LoadedRecipe
"""A file, a shipped recipe's name, the content of a recipe, or what `load_recipe` returned."""


@dataclass(frozen=True)
class Result:
    run: Path
    step: int
    finished: bool
    """False after `stop_after`, a callback's request or an interrupt. The same call then resumes."""

    def metrics(self) -> list[dict[str, float | None]]:
        """Read the records of metrics.jsonl."""
        from launcher.monitor.timeline import METRICS, read_lines

        return list(read_lines(self.run / METRICS))


def load_recipe(recipe: RecipeLike, overrides: Mapping[str, Any] | None = None) -> LoadedRecipe:
    """Load and check a recipe, whose values are then in `.recipe`. `overrides` has `--set`'s dotted keys."""
    words = [f"{key}={_yaml(value)}" for key, value in (overrides or {}).items()]
    if isinstance(recipe, LoadedRecipe):
        return load.recipe_from_files(recipe.files, [*recipe.overrides, *words])
    if isinstance(recipe, Mapping):
        return load.recipe_from_text(_yaml(recipe), Path("script.yaml"), words)
    return load.load_recipe(recipe, words)


def plan(recipe: RecipeLike, *, gpu: str = "cpu", gpus: int = 1) -> Plan:
    """Estimate memory, speed and cost. `as_json()` returns what `pretrain plan --json` prints."""
    from launcher.plan.estimate import make_plan
    from launcher.plan.hardware import cluster, cpu_hardware, find_gpu, load_catalogue
    from launcher.plan.subject import shape_of

    if gpus < 1:
        raise InputError(f"gpus is {gpus}, but must be at least 1.")
    loaded = load_recipe(recipe)
    hardware = cpu_hardware(gpus) if gpu.lower() == "cpu" else cluster(find_gpu(gpu, load_catalogue()), gpus)
    with loaded.locating():
        return make_plan(loaded.recipe, shape_of(loaded.recipe, rough=True), hardware)


def train(
    recipe: RecipeLike,
    *,
    dataset: Dataset | None = None,
    validation: Dataset | None = None,
    optimizer: Callable[..., torch.optim.Optimizer] | None = None,
    schedule: ScheduleFn | None = None,
    callbacks: Sequence[object] = (),
    stop_after: int | None = None,
    allow_change: bool = False,
    force: bool = False,
) -> Result:
    """Train in this process, or resume. Under torchrun, DeepSpeed's launcher or srun, each rank calls it."""
    from launcher.core.logs import log_to_console
    from launcher.core.ranks import claim_rank
    from launcher.data.readers.selection import listing_once
    from launcher.recipe.layout import check_layout
    from launcher.train import trainer
    from launcher.train.in_process import InProcess
    from launcher.train.output_check import check_output
    from launcher.train.resume import check_data

    if validation is not None and dataset is None:
        raise InputError("validation= goes with dataset=. For a recipe's own sources, set data.validation.")
    if stop_after is not None and stop_after < 1:
        raise InputError(f"stop_after is {stop_after}, but the first step is 1.")
    own_data = {"data.sources": {NAME: SOURCE.path}, "data.stages": []}
    loaded = load_recipe(recipe, None if dataset is None else own_data)
    user = UserParts(dataset, validation, optimizer, schedule, callbacks).checked()
    with loaded.locating(), listing_once(), InProcess(compiles=loaded.recipe.train.compile) as supervision:
        ranks = claim_rank()
        if not logging.getLogger("launcher").handlers:
            log_to_console(ranks.rank)
        load.check_has_secrets(loaded.recipe)
        check_layout(loaded.recipe, ranks.size)
        check_output(loaded)
        if dataset is None:
            check_data(loaded.recipe)
        result = trainer.train(
            loaded,
            ranks,
            supervision,
            stop_after=stop_after,
            allow_change=allow_change,
            force=force,
            join_before=math.inf if allow_change else None,
            user=user,
        )
    return Result(Path(loaded.recipe.output), result.step, result.finished)


def load_model(
    run: str | Path | Result,
    *,
    device: str | torch.device | None = None,
    precision: str | None = None,
    trust_code: Collection[str] = (),
) -> TrainedModel:
    """Load a checkpoint, a Hugging Face folder or a hub model, unsharded.

    For a run, load the newest checkpoint, or the best after an early stop.
    """
    from launcher.evaluate.trained import TrainedModel

    folder = run.run if isinstance(run, Result) else run
    return TrainedModel(folder, device=device, precision=precision, trust_code=trust_code)


def _yaml(value: object) -> str:
    """Serialise as JSON, which is valid YAML."""
    try:
        return json.dumps(value, default=_plain, ensure_ascii=False)
    except (TypeError, ValueError) as error:
        raise InputError(f"A recipe holds only numbers, text, lists and mappings: {error}.") from None


def _plain(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Path):
        return str(value)
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError(f"{value!r} is none of these")
