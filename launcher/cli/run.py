"""`pretrain run`, `pretrain doctor` and `pretrain sweep`."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from launcher.cli.options import AllowChange, DryRun, Force, Hostfile, Nproc, Overrides, RecipeName, StopAfter

if TYPE_CHECKING:
    from threading import Event

    from launcher.sweep.file import Sweep
    from launcher.sweep.runner import Executor

log = logging.getLogger(__name__)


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

    request = Request(recipe, overrides or [], stop_after, allow_change, dry_run, force)
    hosts = given_hosts(hostfile, nproc, loaded.recipe.train.device, "train")
    raise typer.Exit(supervise(request, hosts, loaded=loaded))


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
    from launcher.core.errors import EXIT_FAILED, InputError
    from launcher.core.slurm import job_id
    from launcher.doctor.findings import render, run_checks
    from launcher.launch.hosts import allocated_hosts, in_allocation
    from launcher.launch.slurm import job_details
    from launcher.recipe.load import load_recipe

    if overrides and recipe is None:
        raise InputError("--set changes a recipe. Name one with --recipe.")
    loaded = load_recipe(recipe, overrides or []).recipe if recipe else None
    # Inside a step, such as `srun --pty bash`, the doctor keeps to what that step was given.
    in_step = os.environ.get("SLURM_STEP_NUM_TASKS") is not None
    if in_allocation() and hostfile is None and not in_step:
        hosts = allocated_hosts("doctor", job_details(job_id() or "", retry=True))
        hosts = [replace(host, slots=nproc or host.slots) for host in hosts]
    else:
        hosts = given_hosts(hostfile, nproc, loaded.train.device if loaded else "auto", "doctor")
    findings = run_checks(hosts, loaded)
    print(render(findings))
    raise typer.Exit(EXIT_FAILED if any(finding.level == "FAIL" for finding in findings) else 0)


def sweep(
    file: Annotated[
        Path,
        typer.Argument(
            metavar="SWEEP_FILE", help="A YAML file. `pretrain show tiny-lr` prints the shipped one."
        ),
    ],
    output: Annotated[Path | None, typer.Option(help="The sweep's folder, in place of the file's.")] = None,
    slurm_jobs: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Run the trials on Slurm, N at a time.")
    ] = None,
) -> None:
    """Search over recipe keys for the lowest validation loss. The same command resumes.

    Example: pretrain sweep tiny-lr
    """
    from dataclasses import replace
    from importlib.util import find_spec

    from launcher.core.errors import EXIT_STOPPED, InputError, PretrainError
    from launcher.core.lock import lock_run
    from launcher.sweep.file import load_sweep

    settings = load_sweep(file)
    settings = replace(
        settings, output=output or settings.output, slurm_jobs=slurm_jobs or settings.slurm_jobs
    )
    if find_spec("optuna") is None:
        raise InputError("Sweeps need Optuna. Install it with: pip install optuna")

    from launcher.monitor.metrics import plain, show
    from launcher.sweep.runner import SweepRunner
    from launcher.sweep.store import ranking_table, write_ranking

    executor = _executor(settings)
    with lock_run(settings.output):
        runner = SweepRunner(settings, executor)
        complete = runner.run(_stop_on_signals())
        best = write_ranking(settings, runner.trials)
    show(ranking_table(settings, runner.trials) + "\n")
    if not complete:
        jobs = " Its Slurm jobs go on." if executor.outlives_sweep else ""
        show(f"The sweep is stopped.{jobs} To resume it, run the same command again.")
        raise typer.Exit(EXIT_STOPPED)
    if best is None:
        error = InputError if all(trial.state == "dropped" for trial in runner.trials) else PretrainError
        first = runner.trials[0]
        raise error(plain(f"No trial has finished. What ended {first.name}:\n{first.message}", keep="\n"))
    show(f"The best recipe is {plain(best)}")


def _executor(settings: "Sweep") -> "Executor":
    import shutil

    from launcher.cli.request import Request, check, download_models
    from launcher.cli.submit import checked_submission
    from launcher.cli.supervise import given_hosts
    from launcher.core.errors import InputError
    from launcher.sweep.runner import SlurmJobs, ThisMachine

    def request(recipe: Path, overrides: Sequence[str]) -> Request:
        return Request(str(recipe), overrides, stop_after=None, allow_change=False, dry_run=False)

    if settings.slurm_jobs:
        if shutil.which("sbatch") is None:
            raise InputError("sbatch is not on the PATH. Sweep from a login node, or without slurm_jobs.")
        return SlurmJobs(
            settings.slurm_jobs,
            lambda *trial: checked_submission(request(*trial), settings.gpu),
            download_models,
        )
    ranks = given_hosts(None, settings.nproc, settings.recipe.train.device, "train")[0].slots or 1

    def check_trial(recipe: Path, overrides: Sequence[str]) -> None:
        trial = request(recipe, overrides)
        check(trial.load(), trial, ranks)

    return ThisMachine(ranks, check_trial)


def _stop_on_signals() -> "Event":
    import signal
    import threading

    stopping = threading.Event()

    def handle(number: int, frame: object) -> None:
        stopping.set()
        signal.signal(number, signal.SIG_DFL)
        log.info("Stopping the sweep. Press Ctrl-C again to quit at once.")

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handle)
    return stopping
