"""`pretrain from-deepspeed` and `pretrain schema`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from launcher.errors import InputError


def from_deepspeed(
    config: Annotated[Path, typer.Argument(metavar="CONFIG", help="DeepSpeed's JSON config.")],
    extends: Annotated[str, typer.Option(help="The recipe that supplies the model and the data.")] = "125m",
    gpus: Annotated[
        int | None, typer.Option(min=1, help="Needed if the config has no train_batch_size.")
    ] = None,
) -> None:
    """Print a recipe with a DeepSpeed config's settings, and name every key that has no counterpart.

    Example: pretrain from-deepspeed ds_config.json --extends 7b > mine.yaml
    """
    import yaml

    from launcher.recipe.document import read_text
    from launcher.recipe.from_deepspeed import translate
    from launcher.recipe.load import recipe_from_text

    try:
        content = json.loads(read_text(config))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{config} is not JSON: {error}.") from None
    if not isinstance(content, dict):
        raise InputError(f"{config} is not a DeepSpeed config, which is a JSON object.")
    found = translate(content, gpus)
    recipe: dict[str, Any] = {"extends": extends}
    for key, value in found.settings.items():
        *sections, name = key.split(".")
        place = recipe
        for section in sections:
            place = place.setdefault(section, {})
        place[name] = value
    text = yaml.safe_dump(recipe, sort_keys=False)
    notes = [f"# {json.dumps(key)[1:-1]} {why}." for key, why in found.left_over.items()]
    typer.echo("\n".join([text, *["# Not carried over:"] * bool(notes), *notes]).rstrip())
    # After printing, so that a setting which we refuse can be mended in the file.
    recipe_from_text(text, Path("the printed recipe"))


def schema() -> None:
    """Print a JSON Schema of recipes, with which an editor completes and checks their keys.

    Example: pretrain schema > recipe.schema.json
    """
    from launcher.recipe.json_schema import json_schema

    typer.echo(json.dumps(json_schema(), indent=2))
