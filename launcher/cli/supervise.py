"""From a request and its nodes to an exit status, for `pretrain run` and the Slurm script alike."""

import logging
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from launcher.cli.mismatch import describe_mismatch
from launcher.cli.request import Request, check, check_elsewhere, check_team, describe
from launcher.cli.worker import show
from launcher.launch.frozen_code import running_copy
from launcher.launch.hostfile import ssh_hosts
from launcher.launch.job_details import JobDetails
from launcher.launch.nodes import Host, this_machine
from launcher.launch.outcomes import Kind
from launcher.launch.snapshot import JobRecord, Snapshot
from launcher.launch.supervisor import Supervisor
from launcher.model.own_modules import factories_of, read_modules
from launcher.monitor.timeline import TIMELINE
from launcher.plan.hardware import local_hardware
from launcher.ranks import this_host
from launcher.recipe.sbatch import working_nodes
from launcher.recipe.schema import Recipe
from launcher.slurm import exclude_node, requeue
from launcher.train.intent import read_intent

log = logging.getLogger(__name__)


def given_hosts(hostfile: Path | None, nproc: int | None, device: str, task: str) -> list[Host]:
    if nproc is None:
        gpus = local_hardware() if device != "cpu" else None
        nproc = gpus.count if gpus else 1
    return ssh_hosts(hostfile, nproc, task) if hostfile else [this_machine(this_host(), nproc, task)]


def supervise(
    request: Request, hosts: Sequence[Host], batch_job: str | None = None, job: JobDetails | None = None
) -> int:
    # A submission is frozen already.
    record = JobRecord(batch_job, request.arguments()) if batch_job and not running_copy() else None
    recorded, arguments = record.read() if record else None, request.arguments()
    request = replace(request, snapshot=recorded) if recorded else request.frozen()
    loaded, mismatch = request.load(), None
    with loaded.locating():
        if batch_job and job:
            given = arguments if record else None
            mismatch = describe_mismatch(loaded.recipe, batch_job, job, given, is_here=True)
        if mismatch:
            log.warning("%s", mismatch)
        slots = [host.slots for host in hosts[: working_nodes(loaded.recipe, len(hosts))]]
    # ssh may lead from a login node to machines of another kind, whose ranks judge their own memory.
    checker = check_elsewhere if hosts[0].address is None else check
    os.environ["LOCAL_WORLD_SIZE"] = str(slots[0])  # for the planner, which divides a node's RAM by it
    loaded, ranks = check_team(checker, request, slots), sum(slots)
    with loaded.locating():
        if request.dry_run:
            print(describe(loaded, request, ranks))
            return 0
        read_intent(loaded.recipe, allow_change=request.allow_change)

    # Only now, since building the model has shown where its modules are.
    snapshot = Snapshot(files=loaded.files, modules=read_modules(factories_of(loaded.recipe)))
    request = replace(request, snapshot=snapshot)
    if record and not recorded:
        record.write(snapshot, Path(loaded.recipe.output), job.command if job else None)
    checks = partial(check_team, checker, request)
    outcome, again, avoid = Supervisor(loaded.recipe, request.arguments(), hosts, checks, batch_job).run(
        mismatch
    )
    if record and outcome.kind == Kind.FINISHED:  # After any other end, Slurm may yet requeue the job.
        record.remove()
    show(outcome)
    if again and batch_job:
        _requeue(batch_job, avoid)
    if not outcome.is_orderly:
        _leave_results(loaded.recipe)
    return outcome.status


def _requeue(job: str, avoid: str | None) -> None:
    print(f"Requeueing job {job}, which will resume it.", flush=True)
    if not requeue(job):
        print(f"`scontrol requeue {job}` failed. To resume, submit the job again.", file=sys.stderr)
    elif avoid:  # Slurm's TERM has no effect here, which leaves its KillWait for this.
        print(f"It {'will not' if exclude_node(job, avoid) else 'may'} get {avoid} again.", flush=True)


def _leave_results(recipe: Recipe) -> None:
    """Ranks that were killed have left none, or those of an earlier start."""
    if (Path(recipe.output) / TIMELINE).exists():
        from launcher.monitor.results import leave_results

        leave_results(Path(recipe.output), report=recipe.log.report)
