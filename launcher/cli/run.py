"""`pretrain run`."""

import typer

from launcher.cli.options import AllowChange, DryRun, Force, Hostfile, Nproc, Overrides, RecipeName, StopAfter


def run(
    recipe: RecipeName,
    overrides: Overrides = None,
    nproc: Nproc = None,
    hostfile: Hostfile = None,
    stop_after: StopAfter = None,
    allow_change: AllowChange = False,
    dry_run: DryRun = False,
    force: Force = False,
) -> None:
    """Train on this machine or on a host file's, and restart after faults. The same command resumes.

    Example: pretrain run --recipe tiny --nproc 2 --set optimizer.lr=1e-3
    """
    from launcher.recipe.load import load_recipe

    # Before the other imports, so that a mistake in the recipe does not wait for them.
    loaded = load_recipe(recipe, overrides or [])

    from launcher.cli.request import Request
    from launcher.cli.supervise import given_hosts, supervise
    from launcher.launch.snapshot import Snapshot

    snapshot = Snapshot(files=loaded.files)
    request = Request(recipe, overrides or [], stop_after, allow_change, dry_run, force, snapshot)
    raise typer.Exit(supervise(request, given_hosts(hostfile, nproc, loaded.recipe.train.device, "train")))
