"""`pretrain doctor`."""

from typing import Annotated

import typer

from launcher.cli.options import Hostfile, Nproc, Overrides


def doctor(
    recipe: Annotated[str | None, typer.Option(help="Also check this recipe's data and output.")] = None,
    overrides: Overrides = None,
    nproc: Nproc = None,
    hostfile: Hostfile = None,
) -> None:
    """Check this machine, a host file's nodes or a Slurm allocation: software, GPUs, network and disks.

    Example: salloc --nodes=4 --gpus-per-node=8 --exclusive pretrain doctor --recipe 7b
    """
    import os
    from dataclasses import replace

    from launcher.cli.supervise import given_hosts
    from launcher.doctor.findings import render
    from launcher.doctor.visit import visit
    from launcher.errors import EXIT_FAILED, InputError
    from launcher.launch.allocation import allocated_hosts, in_allocation
    from launcher.launch.job_details import job_details
    from launcher.recipe.load import load_recipe
    from launcher.slurm import job_id

    if overrides and recipe is None:
        raise InputError("--set changes a recipe. Name one with --recipe.")
    loaded = load_recipe(recipe, overrides or []).recipe if recipe else None
    # Inside a step, such as `srun --pty bash`, the doctor keeps to what that step was given.
    in_step = os.environ.get("SLURM_STEP_NUM_TASKS") is not None
    if in_allocation() and hostfile is None and not in_step:
        hosts = allocated_hosts("doctor", job_details(job_id() or "", insist=True))
        hosts = [replace(host, slots=nproc or host.slots) for host in hosts]
    else:
        hosts = given_hosts(hostfile, nproc, loaded.train.device if loaded else "auto", "doctor")
    findings = visit(hosts, loaded)
    print(render(findings))
    raise typer.Exit(EXIT_FAILED if any(finding.level == "FAIL" for finding in findings) else 0)
