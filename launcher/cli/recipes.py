"""`pretrain show`, `pretrain from-deepspeed` and `pretrain schema`."""

import json
import logging
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from launcher.cli.options import Overrides
from launcher.core.errors import InputError

log = logging.getLogger(__name__)


def _for_kubernetes(metavar: str, text: str, least: int | None = None) -> Any:
    return typer.Option(metavar=metavar, help=text, min=least, rich_help_panel="For kubernetes")


def show(
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="Left out: list what ships with the package.")
    ] = None,
    recipe: Annotated[
        str | None,
        typer.Option(metavar="R", help="For pretrain.sh or kubernetes: the recipe to train."),
    ] = None,
    overrides: Overrides = None,
    image: Annotated[str | None, _for_kubernetes("NAME", "The image, as the Dockerfile builds it.")] = None,
    nodes: Annotated[
        int | None, _for_kubernetes("N", "Pods. Default: slurm.nodes and any spares.", 1)
    ] = None,
    gpus_per_node: Annotated[int | None, _for_kubernetes("N", "Default: slurm.gpus_per_node.", 0)] = None,
    secret: Annotated[str | None, _for_kubernetes("NAME", "A Secret with the pods' variables.")] = None,
    service_account: Annotated[str | None, _for_kubernetes("NAME", "The pods' identity in a cloud.")] = None,
    claim: Annotated[str | None, _for_kubernetes("NAME", "A shared volume, as the working folder.")] = None,
    job_name: Annotated[str | None, _for_kubernetes("NAME", "Default: from the run's folder.")] = None,
) -> None:
    """Print a shipped recipe or sweep, the Slurm script, or with `kubernetes` a manifest for a recipe.

    Example: pretrain show 1b > mine.yaml
    """
    from launcher.recipe.load import check_has_secrets, load_recipe, shipped_files

    files, options = shipped_files(), (image, nodes, gpus_per_node, secret, service_account, claim, job_name)
    if (name or "").lower() == "kubernetes":
        if not recipe:
            raise InputError("A manifest is for one recipe: pretrain show kubernetes --recipe R")
        from launcher.launch.kubernetes import JobOptions, manifest_for

        loaded = load_recipe(recipe, overrides or [])
        with loaded.locating():
            check_has_secrets(loaded.recipe)
            typer.echo(manifest_for(loaded.recipe, JobOptions(*options)), nl=False)
    elif any(each is not None for each in options):
        raise InputError("These flags are for a manifest: pretrain show kubernetes --recipe R")
    elif recipe or overrides:
        if not recipe or Path(name or "").name.lower() != "pretrain.sh":
            raise InputError(
                "--recipe and --set are for the script or a manifest: pretrain show pretrain.sh --recipe R, "
                "or pretrain show kubernetes --recipe R"
            )
        typer.echo(_script(recipe, overrides or []), nl=False)
    elif name is None:
        for each, path in files.items():
            comment = next(line for line in path.read_text(encoding="utf-8").splitlines() if line[:2] == "# ")
            first_sentence = comment[2:].partition(". ")[0].rstrip(".")
            typer.echo(f"{each:<{max(map(len, files))}}  {first_sentence}")
    elif found := files.get(Path(name).name.lower().removesuffix(".yaml")):
        typer.echo(found.read_text(encoding="utf-8"), nl=False)
    else:
        raise InputError(f"{name} does not ship with the package. These do: {', '.join(files)}.")


def _script(recipe: str, overrides: list[str]) -> str:
    from launcher.launch.script import expected_slots, script_for
    from launcher.recipe.layout import check_slots
    from launcher.recipe.load import check_has_secrets, load_recipe

    loaded = load_recipe(recipe, overrides)
    with loaded.locating():
        check_has_secrets(loaded.recipe, with_slurm=True)
        check_slots(loaded.recipe, expected_slots(loaded.recipe))
        return script_for(loaded.recipe, [f"--recipe={recipe}", *(f"--set={each}" for each in overrides)])


def from_deepspeed(
    config: Annotated[Path, typer.Argument(metavar="CONFIG", help="DeepSpeed's JSON config.")],
    extends: Annotated[str, typer.Option(help="The recipe that supplies the model and the data.")] = "125m",
    gpus: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="N",
            help="In all, for the Slurm job. Needed if the config has no train_batch_size.",
        ),
    ] = None,
) -> None:
    """Print a recipe with a DeepSpeed config's settings, and name every key that has no counterpart.

    Example: pretrain from-deepspeed ds_config.json --extends 7b > mine.yaml
    """
    import yaml

    from launcher.recipe.from_deepspeed import read_config, translate
    from launcher.recipe.layout import check_layout
    from launcher.recipe.load import recipe_from_text

    found = translate(read_config(config), gpus)
    if gpus:
        found.settings |= _nodes_for(gpus, extends)
    text = yaml.safe_dump({"extends": extends, **found.nested()}, sort_keys=False)
    notes = [f"{json.dumps(key)[1:-1]} {why}." for key, why in found.left_over.items()]
    if notes:
        text += "\n# Not carried over:\n" + "".join(f"# {note}\n" for note in notes)
    typer.echo(text, nl=False)
    if notes and not sys.stdout.isatty():
        log.warning("Not carried over:\n  %s", "\n  ".join(notes))
    # After printing, so that a setting which we refuse can be fixed in the file.
    loaded = recipe_from_text(text, Path("the printed recipe"))
    if gpus:
        with loaded.locating():
            check_layout(loaded.recipe, gpus)


def _nodes_for(gpus: int, extends: str) -> dict[str, int]:
    """Split the GPUs over nodes of the size that a multi-node recipe gives, or else of eight."""
    from launcher.recipe.degrees import divisors
    from launcher.recipe.load import load_recipe

    most = 8
    with suppress(InputError):  # It may be complete only with the config's settings.
        slurm = load_recipe(extends).recipe.slurm
        most = slurm.gpus_per_node if slurm.nodes > 1 and slurm.gpus_per_node else most
    each = max(count for count in divisors(gpus) if count <= most)
    if each < min(most, gpus):
        log.warning(
            "%d GPUs do not fill nodes of %d, so the job asks for %d nodes with %d each.",
            *(gpus, most, gpus // each, each),
        )
    return {"slurm.nodes": gpus // each, "slurm.gpus_per_node": each}


def schema() -> None:
    """Print a JSON Schema of recipes, with which an editor completes and checks their keys.

    Example: pretrain schema > recipe.schema.json
    """
    from launcher.recipe.reference import json_schema

    typer.echo(json.dumps(json_schema(), indent=2))
