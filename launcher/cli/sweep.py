"""`pretrain sweep`."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from threading import Event

    from launcher.sweep.file import Sweep
    from launcher.sweep.places import Place

log = logging.getLogger(__name__)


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

    from launcher.checkpoint.lock import lock_run
    from launcher.errors import EXIT_STOPPED, InputError, PretrainError
    from launcher.sweep.file import load_sweep

    wanted = load_sweep(file)
    wanted = replace(wanted, output=output or wanted.output, slurm_jobs=slurm_jobs or wanted.slurm_jobs)
    if find_spec("optuna") is None:
        raise InputError("Sweeps need Optuna. Install it with: pip install optuna")

    from launcher.monitor.text import plain, show
    from launcher.sweep.conductor import Conductor
    from launcher.sweep.ranking import ranking_table, write_ranking

    place = _place(wanted)
    with lock_run(wanted.output):
        conductor = Conductor(wanted, place)
        complete = conductor.run(_stop_on_signals())
        best = write_ranking(wanted, conductor.trials)
    show(ranking_table(wanted, conductor.trials) + "\n")
    if not complete:
        jobs = " Its Slurm jobs go on." * place.outlives_sweep
        show(f"The sweep is stopped.{jobs} To resume it, run the same command again.")
        raise typer.Exit(EXIT_STOPPED)
    if best is None:
        error = InputError if all(trial.state == "dropped" for trial in conductor.trials) else PretrainError
        first = conductor.trials[0]
        raise error(plain(f"No trial has finished. What ended {first.name}:\n{first.message}", keep="\n"))
    show(f"The best recipe is {plain(best)}")


def _place(wanted: "Sweep") -> "Place":
    import shutil

    from launcher.cli.request import Request, check
    from launcher.cli.submit import checked_submission
    from launcher.cli.supervise import given_hosts
    from launcher.errors import InputError
    from launcher.sweep.places import SlurmJobs, ThisMachine
    from launcher.train.downloads import download_models

    def request(recipe: Path, overrides: Sequence[str]) -> Request:
        return Request(str(recipe), overrides, stop_after=None, allow_change=False, dry_run=False)

    if wanted.slurm_jobs:
        if shutil.which("sbatch") is None:
            raise InputError("sbatch is not on the PATH. Sweep from a login node, or without slurm_jobs.")
        return SlurmJobs(
            wanted.slurm_jobs, lambda *trial: checked_submission(request(*trial), wanted.gpu), download_models
        )
    ranks = given_hosts(None, wanted.nproc, wanted.recipe.train.device, "train")[0].slots or 1
    return ThisMachine(ranks, lambda *trial: check(request(*trial), ranks))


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
