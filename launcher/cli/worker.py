"""Run one rank: load and check the recipe, call `train.trainer.train`, and report the outcome."""

import argparse
import atexit
import gc
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from launcher.cli.request import Request, check, describe
from launcher.core.logs import log_to_console
from launcher.core.ranks import Ranks, claim_rank
from launcher.core.redaction import redact_console
from launcher.core.slurm import ask, job_id
from launcher.core.stand_ins import remove_stand_ins
from launcher.data.readers.selection import listing_once
from launcher.launch.policy import Kind, Outcome, Reason, node_folder, outcome_of, report
from launcher.launch.processes import prepare_rendezvous, raise_file_limit
from launcher.launch.snapshot import Snapshot
from launcher.launch.watch import RankMonitor


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    raise_file_limit()
    redact_console(stdout=True)
    request, worker = parse_request(arguments), _Worker()
    try:
        worker.ranks = claim_rank()
        log_to_console(worker.ranks.rank)
        with listing_once():
            outcome = _train(request, worker)
    except KeyboardInterrupt:
        message = "Interrupted before training began."
        outcome = Outcome(kind=Kind.INTERRUPTED, rank=worker.ranks.rank, message=message)
    except Exception as error:
        has_stepped = worker.monitor is not None and worker.monitor.has_stepped
        outcome = outcome_of(error, worker.ranks.rank, has_stepped=has_stepped)
    worker.exit(outcome)


def _train(request: Request, worker: "_Worker") -> Outcome:
    ranks, loaded = worker.ranks, request.load()
    if request.dry_run:
        check(loaded, request, ranks.size)
        with loaded.locating():
            return Outcome(kind=Kind.FINISHED, rank=ranks.rank, message=describe(loaded.recipe, ranks.size))

    monitor = worker.monitor = RankMonitor(loaded.recipe, ranks.rank, worker.exit)
    check(loaded, request, ranks.size)
    with loaded.locating():
        if node_folder() is None:
            prepare_rendezvous(ranks)
        gc.disable()  # Collections would take an eighth of the import's time.
        from launcher.train.trainer import train  # Only now, so that a wrong recipe does not wait for torch.

        gc.freeze()  # Nor should later ones walk those modules. DeepSpeed asks for several as it starts.
        atexit.register(gc.unfreeze)  # Otherwise Triton's bindings would list pages of leaks.
        gc.enable()
        result = train(
            loaded,
            ranks,
            monitor,
            stop_after=request.stop_after,
            allow_change=request.allow_change,
            force=request.force,
            join_before=request.join_before,
        )

    run = loaded.recipe.output
    if result.finished:
        message = f"{run} is finished, at step {result.step}. Its model is in {run}/final"
        message += f" and {remote}/final." if (remote := loaded.recipe.checkpoint.remote) else "."
        return Outcome(kind=Kind.FINISHED, rank=ranks.rank, message=message)
    again = "without --stop-after" if result.step >= (request.stop_after or math.inf) else "again"
    message = f"{run} is stopped, and saved at step {result.step}. "
    message += f"To resume it, run the same command {again}."
    return Outcome(kind=Kind.STOPPED, rank=ranks.rank, reason=monitor.reason, message=message)


def parse_request(arguments: Sequence[str] | None, default_recipe: str | None = None) -> Request:
    """Parse with argparse and not typer, because launchers pass `--local_rank=N` in their own way."""
    parser = argparse.ArgumentParser(description="Train a recipe, or resume it.", allow_abbrev=False)
    parser.add_argument(
        "--recipe",
        default=default_recipe,
        required=default_recipe is None,
        help="a YAML file, or the name of a shipped recipe",
    )
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="override a key")
    parser.add_argument("--stop-after", type=int, metavar="STEP", help="save and stop after this step")
    parser.add_argument("--allow-change", action="store_true", help="resume although the training differs")
    parser.add_argument("--dry-run", action="store_true", help="check and show, but do not train")
    parser.add_argument(
        "--force",
        action="store_true",
        help="start although the run should not fit, replaces another run's final/, or repeats a source "
        "over 1,000 times",
    )
    parser.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)
    # From a supervisor, which calls `main` and so puts nothing on a real command line.
    parser.add_argument("--snapshot", type=Snapshot.from_json, help=argparse.SUPPRESS)
    flags = parser.parse_args(arguments)
    switches = flags.allow_change, flags.dry_run, flags.force
    return Request(flags.recipe, flags.set, flags.stop_after, *switches, snapshot=flags.snapshot)


def show(outcome: Outcome) -> None:
    with suppress(OSError):  # The launcher that read our output may be gone.
        print(outcome.message, file=sys.stdout if outcome.is_orderly else sys.stderr, flush=True)


class _Worker:
    """This process's rank and monitor, as far as they are known, and the way that it exits."""

    def __init__(self) -> None:
        self.ranks = Ranks()
        self.monitor: RankMonitor | None = None
        self._exiting = threading.Lock()

    def exit(self, outcome: Outcome) -> NoReturn:
        self._exiting.acquire()  # The monitor's thread may call this too, and only one may report.
        remove_stand_ins()  # A supervised rank is killed, and runs no exit handlers.
        if self.monitor:
            self.monitor.end(outcome.status)
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):
                stream.flush()
        if report(outcome):
            if self.monitor and outcome.is_orderly:
                self.monitor.await_daemon()
            # The daemon kills all ranks together. If this one exited first, the others would report that.
            threading.Event().wait()
        if outcome.is_orderly:
            if self.ranks.rank == 0:
                show(outcome)
            sys.exit(outcome.status)
        if self._is_my_turn(outcome):
            show(outcome)
            self._end_srun_step()
        if self.monitor:
            self.monitor.exit_now(outcome.status)
        os._exit(outcome.status)

    def _is_my_turn(self, outcome: Outcome) -> bool:
        """Wait for this rank's turn to print. Most errors hit all ranks, and one copy is enough.

        The launcher kills the others once the first has exited.
        """
        ranks = self.ranks
        if outcome.kind == Kind.INTERRUPTED:
            return ranks.rank == 0 or outcome.reason == Reason.SIGUSR1
        reasons_to_wait = (ranks.rank > 0, ranks.rank >= ranks.local_size, outcome.kind == Kind.PEER_LOST)
        turn_s = 3 * reasons_to_wait.count(True) + ranks.local_rank
        if self.monitor is None:
            # srun reports the highest status, and one from a signal would hide ours.
            signal.signal(signal.SIGTERM, lambda *_: os._exit(outcome.status))
        deadline = time.monotonic() + turn_s
        while time.monotonic() < deadline:
            if self.monitor and self.monitor.reason == Reason.SIGTERM:
                return False
            time.sleep(0.05)
        return True

    def _end_srun_step(self) -> None:
        """Unlike the other launchers, srun leaves the remaining ranks waiting, unless it was given -K."""
        env = os.environ
        if self.ranks.size > 1 and env.get("SLURM_STEP_NUM_TASKS") == str(self.ranks.size):
            ask("scancel", "--signal=TERM", f"{job_id()}.{env['SLURM_STEP_ID']}")
