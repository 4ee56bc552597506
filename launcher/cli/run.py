"""The commands that start something on nodes: `pretrain run`, `submit`, `doctor` and `sweep`."""

import logging
import os
import shutil
import signal
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from launcher.cli.options import (
    AllowChange,
    DryRun,
    Force,
    Hostfile,
    Nproc,
    Overrides,
    RecipeName,
    StopAfter,
    on_a_disk,
)
from launcher.core.errors import EXIT_FAILED, EXIT_STOPPED, InputError, PretrainError, TransientError

if TYPE_CHECKING:
    from launcher.cli.request import Request
    from launcher.launch.submission import Submission
    from launcher.recipe.schema import Recipe
    from launcher.sweep.executors import Executor

log = logging.getLogger(__name__)


def submit(
    recipe: RecipeName,
    overrides: Overrides = None,
    gpu: Annotated[
        str | None, typer.Option(help="The nodes' card, to check the fit. Default: from slurm.constraint.")
    ] = None,
    prepare: Annotated[
        bool, typer.Option("--prepare", help="First tokenise the data, in enough jobs without GPUs.")
    ] = False,
    prepare_jobs: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="As --prepare, in an array of N jobs.")
    ] = None,
    stop_after: StopAfter = None,
    allow_change: AllowChange = False,
    dry_run: DryRun = False,
    force: Force = False,
) -> None:
    """Check a recipe, freeze it, and queue it on Slurm with the resources in its `slurm` section.

    Example: pretrain submit --recipe 7b --set slurm.nodes=16 --set slurm.partition=gpu
    """
    from launcher.cli.request import Request, download_models
    from launcher.data.readers.selection import listing_once
    from launcher.launch.submission import shown
    from launcher.recipe.load import dump_recipe

    request = Request(recipe, overrides or [], stop_after, allow_change, force=force)
    with listing_once():
        submission = checked_submission(request, gpu, prepare_jobs or (1 if prepare else 0))
        if reason := nothing_to_submit(submission.recipe):
            if not dry_run:
                print(reason)
                return
            log.warning("%s", reason)
        _warn_about_gpus(submission.recipe, gpu, force=force)
        _warn_about_warmup(submission.recipe)
        download_models(submission.recipe, dry_run=dry_run)
        if submission.prepare_jobs:
            submission = replace(submission, prepare_jobs=array_size(submission.recipe, prepare_jobs))
        elif not force:
            check_cache(submission.recipe, dry_run=dry_run)
    if dry_run:
        print(dump_recipe(submission.recipe))
        if submission.prepare_jobs:
            print(shown(submission.prepare_command()))
        print(shown(submission.train_command(after="PREPARE_JOB" if submission.prepare_jobs else None)))
        return
    job, preparing = submission.queue()
    waiting = f", to start when job {preparing} has prepared the data" if preparing else ""
    print(f"Submitted job {job}{waiting}. Its log will be {submission.recipe.output}/logs/slurm-{job}.out")


def checked_submission(request: "Request", gpu: str | None = None, prepare_jobs: int = 0) -> "Submission":
    """Check all that a login node can, and return a Submission that is ready to `queue`."""
    from launcher.cli.request import check_elsewhere, check_nodes, check_start
    from launcher.launch.script import expected_slots
    from launcher.launch.submission import SUBMITTED_FILES, Submission, next_folder
    from launcher.recipe.load import RESOLVED_FILE, check_has_secrets
    from launcher.train.output import as_written
    from launcher.train.output_check import check_not_in_sources

    loaded = request.load()
    with loaded.locating():
        slots = expected_slots(loaded.recipe)
    check_nodes(partial(check_elsewhere, gpu=gpu), loaded, request, slots)
    with loaded.locating():
        check_has_secrets(loaded.recipe, with_slurm=True)
        check_not_in_sources(loaded.recipe, SUBMITTED_FILES)
        check_start(loaded.recipe, allow_change=request.allow_change)
    folder = next_folder(loaded.recipe)
    arguments = replace(request, recipe=str(folder / RESOLVED_FILE), overrides=[], snapshot=None).arguments()
    with loaded.locating():
        return Submission(loaded.recipe, as_written(loaded), folder, arguments, prepare_jobs)


def _warn_about_gpus(recipe: "Recipe", gpu: str | None, *, force: bool) -> None:
    from launcher.plan.hardware import slurm_hardware
    from launcher.recipe.sbatch import JobRequest

    if not (job := JobRequest.of(recipe)).gpus:
        return
    if recipe.train.device == "cpu":
        log.warning(
            "train.device is cpu, but the job asks for GPUs. To free them, set slurm.gpus_per_node: 0."
        )
    elif not force and slurm_hardware(recipe, sum(job.slots), gpu) is None:
        log.warning("Whether the run fits will be known when it starts. To know now, add --gpu NAME.")


def _warn_about_warmup(recipe: "Recipe") -> None:
    """Warn now, unless the length depends on the data or on a parent. Then the job warns instead."""
    from launcher.checkpoint.store import ever_committed
    from launcher.core.position import Position
    from launcher.optim.schedule import last_step, warn_of_long_warmup

    is_known = recipe.train.tokens or recipe.train.steps
    if recipe.schedule.warmup_steps and is_known and not ever_committed(Path(recipe.output)):
        warn_of_long_warmup(recipe, Position(), last_step(recipe, Position(), epoch_samples=0))


def nothing_to_submit(recipe: "Recipe") -> str | None:
    """Return why not to submit, if the run already has a job or is finished."""
    from launcher.cli.request import finished_message
    from launcher.launch.slurm import jobs_of
    from launcher.recipe.changes import differences

    run = Path(recipe.output)
    jobs = None if _has_dependency(recipe) else jobs_of(run)
    if job := jobs.active[-1] if jobs and jobs.active else None:
        taken = f"{run} already has job {job.id}, which is {'queued' if job.waits_for else 'running'}"
        theirs = job.load().recipe if job.arguments else recipe
        found = differences(theirs, recipe)
        if changes := "".join(f"\n  {change}" for change in found if change.key != "output"):
            raise InputError(
                f"{taken}, and the recipe has changed:{changes}\n"
                f"End that job first with `pretrain stop {run}`, or choose a new folder with --set output=..."
            )
        return f"{taken}. Nothing was submitted."
    with suppress(TransientError):  # A login node need not reach the bucket.
        return finished_message(recipe)
    return None


def _has_dependency(recipe: "Recipe") -> bool:
    from launcher.recipe.sbatch import SbatchOptions

    return SbatchOptions(recipe.slurm.options).has("dependency")


def array_size(recipe: "Recipe", asked: int | None) -> int:
    """Return the number of prepare jobs: as many as asked for, or else enough to finish in time."""
    from launcher.core.hub import Offline
    from launcher.data.prepare_limits import show_bytes
    from launcher.data.sources import estimate_text_bytes
    from launcher.launch.submission import prepare_jobs_for
    from launcher.train.resume import with_own_tokens

    try:
        text_bytes = estimate_text_bytes(with_own_tokens(recipe).data, ask_hub=True)
    except (TransientError, Offline):
        log.warning("The data's size cannot be found from here. If it is large, use --prepare-jobs N.")
        return asked or 1
    needed = prepare_jobs_for(recipe, text_bytes)
    if needed > (asked or 1):
        advice = " If yours run out of time, submit again: finished work is kept." if asked else ""
        log.warning(
            "Tokenising about %s of text in time takes %d jobs.%s", show_bytes(text_bytes), needed, advice
        )
    return asked or needed


def check_cache(recipe: "Recipe", *, dry_run: bool) -> None:
    """Refuse a job that would wait for its GPUs, only to find that its data must be prepared first."""
    from launcher.data.opening import Opening
    from launcher.data.prepare_limits import PrepareLimits
    from launcher.recipe.sbatch import JobRequest
    from launcher.train.spec import read_spec

    limit_bytes = recipe.data.prepare_limit_bytes
    waits = _has_dependency(recipe)
    if limit_bytes is None or waits or not JobRequest.of(recipe).gpus or recipe.train.device == "cpu":
        return
    limits = PrepareLimits(limit_bytes, "pretrain submit --prepare ...", ignore_room=True)
    try:
        if not (spec := read_spec(recipe, allow_change=True)).is_resuming:
            data = spec.recipe.data
            sources = data.keyed_sources() | recipe.eval.keyed_sets()
            Opening(sources, data, spec.tokenizer, spec.model.vocab, limits, spec.commits).check()
    except (InputError, TransientError) as error:
        if isinstance(error, InputError) and not dry_run:
            raise
        log.warning("The job may find its data unprepared, which --prepare would prevent:\n%s", error)


def run(
    recipe: RecipeName,
    overrides: Overrides = None,
    nproc: Nproc = None,
    hostfile: Hostfile = None,
    nodes: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=1, help="Nodes that each run this command. Default: Kubeflow's or SkyPilot's."
        ),
    ] = None,
    node_rank: Annotated[
        int | None,
        typer.Option(
            metavar="I", min=0, help="This node's number among them, from 0. Default: the platform's."
        ),
    ] = None,
    head: Annotated[
        str | None,
        typer.Option(metavar="HOST[:PORT]", help="Node 0, where they meet. Default: the platform's."),
    ] = None,
    stop_after: StopAfter = None,
    allow_change: AllowChange = False,
    dry_run: DryRun = False,
    force: Force = False,
) -> None:
    """Train on this machine or on several, and restart after faults. The same command resumes.

    Example: pretrain run --recipe tiny --nproc 2 --set optimizer.lr=1e-3
    """
    from launcher.launch.cluster_env import read_cluster_env
    from launcher.recipe.load import load_recipe

    if hostfile and (nodes, node_rank, head) != (None, None, None):
        raise InputError(
            "--hostfile starts the nodes over ssh, but --nodes, --node-rank and --head are for nodes that "
            "start themselves. Use one or the other."
        )
    if cluster := None if hostfile else read_cluster_env(nodes, node_rank, head, os.environ):
        nproc = nproc or cluster.nproc
    switches = stop_after, allow_change, dry_run, force
    if cluster and cluster.nodes > 1:
        from launcher.cli.request import Request
        from launcher.cli.self_started import run_node

        run_node(Request(recipe, overrides or [], *switches), cluster, nproc)

    # Before the other imports, so that a mistake in the recipe does not wait for them.
    loaded = load_recipe(recipe, overrides or [])

    from launcher.cli.request import Request
    from launcher.cli.supervise import given_hosts, supervise

    request = Request(recipe, overrides or [], *switches)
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
    from launcher.cli.supervise import given_hosts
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
    from launcher.cli.supervise import given_hosts
    from launcher.core.lock import lock_run
    from launcher.sweep.file import load_sweep

    settings = load_sweep(file)
    settings = replace(
        settings,
        output=on_a_disk(output) if output else settings.output,
        slurm_jobs=slurm_jobs or settings.slurm_jobs,
    )
    if find_spec("optuna") is None:
        raise InputError("Sweeps need Optuna. Install it with: pip install optuna")

    from launcher.monitor.metrics import plain, show
    from launcher.sweep.runner import SweepRunner
    from launcher.sweep.store import ranking_table, write_ranking

    ranks = 1
    if not settings.slurm_jobs:
        ranks = given_hosts(None, settings.nproc, settings.recipe.train.device, "train")[0].slots
    executor = executor_for(settings.slurm_jobs, ranks, settings.gpu)
    with lock_run(settings.output):
        runner = SweepRunner(settings, executor)
        complete = runner.run(stop_on_signals())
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


def executor_for(slurm_jobs: int | None, ranks: int, gpu: str | None) -> "Executor":
    from launcher.cli.request import Request, check, download_models
    from launcher.sweep.executors import SlurmJobs, ThisMachine

    if slurm_jobs:
        if shutil.which("sbatch") is None:
            raise InputError("sbatch is not on the PATH. Start from a login node, or without Slurm jobs.")
        return SlurmJobs(
            slurm_jobs,
            lambda recipe, sets: checked_submission(Request(str(recipe), sets), gpu),
            download_models,
        )

    def check_trial(recipe: Path, overrides: Sequence[str]) -> None:
        trial = Request(str(recipe), overrides)
        check(trial.load(), trial, ranks)

    return ThisMachine(ranks, check_trial)


def stop_on_signals() -> threading.Event:
    stopping = threading.Event()

    def handle(number: int, frame: object) -> None:
        stopping.set()
        signal.signal(number, signal.SIG_DFL)
        log.info("Stopping. Press Ctrl-C again to quit at once.")

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handle)
    return stopping
