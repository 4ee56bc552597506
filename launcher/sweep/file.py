"""A sweep's YAML file."""

import difflib
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher.errors import InputError
from launcher.recipe import values
from launcher.recipe.document import Node, parse, read_text
from launcher.recipe.load import load_recipe
from launcher.recipe.lookup import find_recipe, shipped_folder
from launcher.recipe.schema import Recipe
from launcher.redaction import redact_options
from launcher.sweep.space import Choices, Dimension, read, read_dimension, read_value, spelled
from launcher.sweep.validation import changes_validation

_KINDS = {
    "recipe": values.TEXT,
    "output": values.TEXT,
    "method": values.choice("grid", "random", "tpe"),
    "trials": values.whole(1, 100_000),
    "seed": values.whole(0, 2**31, suffixes=False),
    "prune": values.FLAG,
    "nproc": values.whole(1) | values.NULL,
    "slurm_jobs": values.whole(1) | values.NULL,
    "gpu": values.TEXT_OR_NULL,
}
_SECTIONS = ("set", "search", "start")
KEYS = (*_KINDS, *_SECTIONS)
_DEFAULT_TRIALS = 20


@dataclass(frozen=True)
class Sweep:
    recipe: Recipe
    """With `set` applied."""
    output: Path
    method: str
    trials: int
    seed: int
    search: dict[str, Dimension]
    start: dict[str, str]
    """Values for the first trial."""
    prune: bool
    nproc: int | None
    slurm_jobs: int | None
    gpu: str | None


def load_sweep(path: Path) -> Sweep:
    """`path` may also be the name of a shipped sweep."""
    shipped = {each.stem: each for each in shipped_folder("sweeps").glob("*.yaml")}
    if str(path) in shipped and not path.is_file():
        path = shipped[str(path)]
    root = parse(read_text(path), str(path))
    nodes = _mapping("a sweep", root)
    for name, node in nodes.items():
        if name not in KEYS:
            close = difflib.get_close_matches(name[:100], KEYS, n=1)
            advice = f"Did you mean {close[0]}?" if close else f"Its keys are {', '.join(KEYS)}."
            raise InputError(f"{node.place}: {values.show(name)} is not a key of a sweep. {advice}")
    given: dict[str, Any] = {name: read(_KINDS[name], name, nodes[name]) for name in nodes if name in _KINDS}
    fixed, searched, first = (_mapping(name, nodes[name]) if name in nodes else {} for name in _SECTIONS)
    if "recipe" not in given or not searched:
        raise InputError(f"{path}: a sweep needs `recipe`, and under `search` at least one recipe key.")
    if given.get("nproc") and given.get("slurm_jobs"):
        raise InputError(
            f"{nodes['nproc'].place}: nproc is for this machine. Slurm jobs get the recipe's `slurm` section."
        )

    method = given.get("method", "tpe")
    search = {key: read_dimension(key, node, grid=method == "grid") for key, node in searched.items()}
    for key, dimension in search.items():
        words = [f"{key}={option}" for option in dimension.options] if isinstance(dimension, Choices) else []
        if redact_options(words) != words:
            raise InputError(
                f"{searched[key].place}: a value of {key} holds a secret, and searched values are stored and "
                "shown. Put the secret in the recipe, under `set`, or in an environment variable."
            )
    for key, node in first.items():
        if key not in search:
            raise InputError(f"{node.place}: {values.show(key)} is not under `search`, so it has no start.")
    recipe = _recipe(path, given["recipe"], nodes["recipe"], fixed)
    for key, dimension in search.items():
        if changes_validation(key, recipe) and not (
            isinstance(dimension, Choices) and len(dimension.options) == 1
        ):
            own = ", or give data.validation a source of its own" if key.startswith("data.sources") else ""
            raise InputError(
                f"{searched[key].place}: {key} changes the tokens that a trial is scored on, and losses of "
                f"different tokens cannot be ranked. Run one sweep for each value, with it under `set`{own}."
            )
    grid_size = math.prod(len(each.options) for each in search.values() if isinstance(each, Choices))
    return Sweep(
        recipe=recipe,
        output=Path(given.get("output", f"runs/{path.stem}")),
        method=method,
        trials=given.get("trials", grid_size if method == "grid" else _DEFAULT_TRIALS),
        seed=given.get("seed", 0),
        search=search,
        start={key: read_value(key, search[key], node) for key, node in first.items()},
        prune=given.get("prune", True),
        nproc=given.get("nproc"),
        slurm_jobs=given.get("slurm_jobs"),
        gpu=given.get("gpu"),
    )


def _mapping(name: str, node: Node) -> dict[str, Node]:
    if not isinstance(node.value, dict) and node.value != "":
        raise InputError(
            f"{node.place}: {name} must be `key: value` lines, but is {values.show(node.bare())}."
        )
    return node.value if isinstance(node.value, dict) else {}


def _recipe(path: Path, name: str, node: Node, fixed: dict[str, Node]) -> Recipe:
    try:
        found = find_recipe(name, path.parent, path)
    except InputError as error:
        raise InputError(f"{node.place}: {error}") from None
    try:
        recipe = load_recipe(found, [f"{key}={spelled(value)}" for key, value in fixed.items()]).recipe
    except InputError as error:
        message = str(error)
        for key, value in fixed.items():
            message = message.replace(f"--set {key}:", f"{value.place}:")
        raise InputError(message) from None
    if recipe.data.validation == 0:
        raise InputError(f"{node.place}: trials are judged on validation loss, but data.validation is 0.")
    return recipe
