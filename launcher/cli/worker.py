"""One rank's command line. It uses argparse, because launchers pass `--local_rank=N` in their own way."""

import argparse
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
from launcher.launch.policy import Kind, Outcome, Reason, node_folder, outcome_of, report
from launcher.launch.processes import prepare_to_meet, raise_file_limit
from launcher.launch.snapshot import Snapshot
from launcher.launch.watch import Watch


def parse_request(arguments: Sequence[str] | None, default_recipe: str | None = None) -> Request:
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
    parser.add_argument("--snapshot", type=Snapshot.model_validate_json, help=argparse.SUPPRESS)
    flags = parser.parse_args(arguments)
    switches = flags.allow_change, flags.dry_run, flags.force
    return Request(flags.recipe, flags.set, flags.stop_after, *switches, snapshot=flags.snapshot)


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    raise_file_limit()
    redact_console(stdout=True)
    _Worker().run(parse_request(arguments))


def show(outcome: Outcome) -> None:
    with suppress(OSError):  # The launcher that read our output may be gone.
        print(outcome.message, file=sys.stdout if outcome.is_orderly else sys.stderr, flush=True)


class _Worker:
    def __init__(self) -> None:
        self._ranks = Ranks()
        self._watch: Watch | None = None
        self._leaving = threading.Lock()

    def run(self, request: Request) -> NoReturn:
        try:
            self._ranks = claim_rank()
            log_to_console(self._ranks.rank)
            outcome = self._work(request)
        except KeyboardInterrupt:
            message = "Interrupted before training began."
            outcome = Outcome(kind=Kind.INTERRUPTED, rank=self._ranks.rank, message=message)
        except Exception as error:
            outcome = outcome_of(
                error, self._ranks.rank, has_stepped=bool(self._watch and self._watch.has_stepped)
            )
        self._leave(outcome)

    def _work(self, request: Request) -> Outcome:
        ranks, loaded = self._ranks, request.load()
        if not request.dry_run:
            self._watch = Watch(loaded.recipe, ranks.rank, self._leave)
        check(loaded, request, ranks.size)
        with loaded.locating():
            if self._watch is None:
                message = describe(loaded, request, ranks.size)
                return Outcome(kind=Kind.FINISHED, rank=ranks.rank, message=message)
            if node_folder() is None:
                prepare_to_meet(ranks)
            # Only now, so that a wrong recipe does not wait for torch.
            from launcher.train.trainer import train

            result = train(
                loaded,
                ranks,
                self._watch,
                stop_after=request.stop_after,
                allow_change=request.allow_change,
                force=request.force,
            )
        run = loaded.recipe.output
        if result.finished:
            message = f"{run} is finished, at step {result.step}. Its model is in {run}/final."
            return Outcome(kind=Kind.FINISHED, rank=ranks.rank, message=message)
        again = "without --stop-after" if result.step >= (request.stop_after or math.inf) else "again"
        message = (
            f"{run} is stopped, and saved at step {result.step}. To resume it, run the same command {again}."
        )
        return Outcome(kind=Kind.STOPPED, rank=ranks.rank, reason=self._watch.reason, message=message)

    def _leave(self, outcome: Outcome) -> NoReturn:
        self._leaving.acquire()  # The watch's thread may come here as well, and only one may speak.
        if self._watch:
            self._watch.end(outcome.status)
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):
                stream.flush()
        if report(outcome):
            if self._watch and outcome.is_orderly:
                self._watch.await_daemon()
            # The keeper ends all ranks together. Were this one to go first, the others would report that.
            threading.Event().wait()
        if outcome.is_orderly:
            if self._ranks.rank == 0:
                show(outcome)
            sys.exit(outcome.status)
        if self._is_my_turn(outcome):
            show(outcome)
            self._end_srun_step()
        if self._watch:
            self._watch.exit_now(outcome.status)
        os._exit(outcome.status)

    def _is_my_turn(self, outcome: Outcome) -> bool:
        """Most errors strike every rank alike. They take turns, and after the first the launcher ends all."""
        ranks = self._ranks
        if outcome.kind == Kind.INTERRUPTED:
            return ranks.rank == 0 or outcome.reason == Reason.SIGUSR1
        first_node, echo = ranks.rank < ranks.local_size, outcome.kind == Kind.PEER_LOST
        turn_s = 3 * ((ranks.rank > 0) + (not first_node) + echo) + ranks.local_rank
        if self._watch is None:
            # srun reports the highest status, and one from a signal would hide ours.
            signal.signal(signal.SIGTERM, lambda *_: os._exit(outcome.status))
        deadline = time.monotonic() + turn_s
        while time.monotonic() < deadline:
            if self._watch and self._watch.reason == Reason.SIGTERM:
                return False
            time.sleep(0.05)
        return True

    def _end_srun_step(self) -> None:
        """Unlike the other launchers, srun leaves the remaining ranks waiting, unless it was given -K."""
        env = os.environ
        if self._ranks.size > 1 and env.get("SLURM_STEP_NUM_TASKS") == str(self._ranks.size):
            ask("scancel", "--signal=TERM", f"{job_id()}.{env['SLURM_STEP_ID']}")
