"""The arguments and options that several commands share."""

import re
from pathlib import Path
from typing import Annotated

import typer

from launcher.core.errors import InputError


def on_a_disk(path: Path) -> Path:
    """Refuse a URL, which pathlib would turn into a folder named `s3:`."""
    if url := re.match(r"(s3|gs|az):/", str(path)):
        raise InputError(
            f"This needs a folder on a disk, not a place in {url[1]}://. Give a folder, and copy it to or "
            "from the bucket with your provider's tool."
        )
    return path


RunFolder = Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder.", callback=on_a_disk)]
RunOrCheckpoint = Annotated[
    str, typer.Argument(metavar="RUN", help="A run or one of its checkpoints, in a folder or a bucket.")
]
RecipeName = Annotated[
    str, typer.Option("--recipe", metavar="R", help="A YAML file, or the name of a shipped recipe.")
]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a recipe key.")
]
Nproc = Annotated[
    int | None,
    typer.Option(
        "--nproc", metavar="N", min=1, help="Ranks on each node. Default: one per GPU, or one without any."
    ),
]
Hostfile = Annotated[
    Path | None,
    typer.Option(
        "--hostfile", metavar="FILE", help="Nodes to reach over ssh, in a DeepSpeed or MPI host file."
    ),
]
StopAfter = Annotated[
    int | None, typer.Option("--stop-after", metavar="STEP", help="Save and stop after this step.")
]
AllowChange = Annotated[
    bool, typer.Option("--allow-change", help="Resume although the recipe now trains something else.")
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Check and show, but start nothing.")]
Force = Annotated[
    bool,
    typer.Option(
        "--force",
        help="Start although the run should not fit in memory, replaces another run's final/, or repeats "
        "a source over 1,000 times.",
    ),
]
TrustCode = Annotated[
    list[str] | None,
    typer.Option(
        "--trust-code", metavar="NAME", help="A factory, or a model with its own code, that may run."
    ),
]
