"""The options that `run`, `submit` and `doctor` share."""

from pathlib import Path
from typing import Annotated

import typer

RecipeName = Annotated[str, typer.Option("--recipe", help="A YAML file, or the name of a shipped recipe.")]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a recipe key.")
]
Nproc = Annotated[
    int | None,
    typer.Option("--nproc", min=1, help="Ranks on each node. Default: one per GPU, or one without any."),
]
Hostfile = Annotated[
    Path | None, typer.Option("--hostfile", help="Nodes to reach over ssh, as lines of `node1 slots=8`.")
]
StopAfter = Annotated[
    int | None, typer.Option("--stop-after", metavar="STEP", help="Save and stop after this step.")
]
AllowChange = Annotated[
    bool, typer.Option("--allow-change", help="Resume although the recipe now trains something else.")
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Check and show, but start nothing.")]
Force = Annotated[bool, typer.Option("--force", help="Start although the run should not fit in memory.")]
