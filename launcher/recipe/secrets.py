"""A stored recipe has no secrets. A job that starts from one gets them through its environment."""

import json
import os
from collections.abc import Iterator
from functools import reduce
from operator import getitem
from typing import Any

from launcher.errors import SettingError
from launcher.recipe.schema import Recipe
from launcher.redaction import REDACTED, redact_recipe, same_but_for_secrets

SECRETS_VARIABLE = "PRETRAIN_SECRETS"
_Key = tuple[str | int, ...]


def without_secrets(recipe: Recipe) -> dict[str, Any]:
    """The recipe as it may be stored."""
    return redact_recipe(recipe.model_dump(mode="json"))


def secrets_environment(recipe: Recipe, *, with_slurm: bool = False) -> dict[str, str]:
    """What a process needs to load the stored form of this recipe. Only sbatch reads `slurm.options`."""
    real = dict(_leaves(recipe.model_dump(mode="json")))
    keys = [key for key in _redacted_keys(without_secrets(recipe)) if with_slurm or key[0] != "slurm"]
    return {SECRETS_VARIABLE: json.dumps([(key, real[key]) for key in keys])} if keys else {}


def with_secrets(recipe: Recipe) -> Recipe:
    """Put back the secrets that `secrets_environment` passed on."""
    if SECRETS_VARIABLE not in os.environ:
        return recipe
    given = {tuple(key): value for key, value in json.loads(os.environ[SECRETS_VARIABLE])}
    settings = recipe.model_dump(mode="json")
    keys = [key for key in _redacted_keys(settings) if key in given]
    for key in keys:
        parent: Any = reduce(getitem, key[:-1], settings)  # type: ignore[arg-type]
        if same_but_for_secrets(parent[key[-1]], given[key]):
            parent[key[-1]] = given[key]
    return Recipe.model_validate(settings) if keys else recipe


def check_has_secrets(recipe: Recipe, *, with_slurm: bool = False) -> None:
    """Refuse a stored recipe that would pass `<redacted>` on as if it were the secret."""
    for key in _redacted_keys(recipe.model_dump(mode="json")):
        # A template or a prompt may say it of its own accord.
        if key[0] == "model" or (with_slurm and key[0] == "slurm"):
            dotted = ".".join(part for part in key if isinstance(part, str))
            raise SettingError(
                dotted,
                f"{dotted} has {REDACTED} in place of a secret, because stored recipes keep none. "
                f"Use your own recipe, or give the value with --set {dotted}=...",
            )


def _redacted_keys(settings: dict[str, Any]) -> list[_Key]:
    return [key for key, value in _leaves(settings) if isinstance(value, str) and REDACTED in value]


def _leaves(value: Any, key: _Key = ()) -> Iterator[tuple[_Key, Any]]:
    if isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(item, (*key, name))
    else:
        yield key, value
