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
    device = load_recipe(recipe, overrides or []).recipe.train.device

    from launcher.cli.request import Request
    from launcher.cli.supervise import given_hosts, supervise

    request = Request(recipe, overrides or [], stop_after, allow_change, dry_run, force)
    raise typer.Exit(supervise(request, given_hosts(hostfile, nproc, device, "train")))
