"""`pretrain prepare` and `pretrain samples`."""

import io
import json
import logging
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from launcher.cli.options import Overrides, RecipeName
from launcher.core.errors import InputError

if TYPE_CHECKING:
    from launcher.core.position import Position
    from launcher.data.loader import RunOrder
    from launcher.train.spec import RunData, RunSpec

log = logging.getLogger(__name__)


def prepare(
    recipe: RecipeName,
    overrides: Overrides = None,
    task: Annotated[
        int | None,
        typer.Option(metavar="I", help="Do share I of --tasks, counted from 0. Default: from Slurm."),
    ] = None,
    tasks: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="How many commands share the work and the cache.")
    ] = None,
    workers: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Tokenising processes. Default: one for each core.")
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Allow a cache disk that seems too small, or over 1,000 epochs.")
    ] = False,
) -> None:
    """Tokenise a recipe's sources into the cache. It needs no GPU, and goes on where it was stopped.

    In a Slurm array or under srun, each task does its own share.

    Example: pretrain prepare --recipe tiny
    """
    from launcher.core.hub import unpinning_if_refused
    from launcher.data.corpus import describe_files, prepare_share
    from launcher.data.prepare_limits import PrepareLimits, choose_task, say
    from launcher.data.summary import describe_data
    from launcher.optim.schedule import warn_of_long_warmup
    from launcher.recipe.load import load_recipe
    from launcher.train.resume import check_data
    from launcher.train.spec import open_data, read_spec

    own = choose_task(task, tasks, os.environ)
    loaded = load_recipe(recipe, overrides or [])
    limits = PrepareLimits(None, f"pretrain prepare {loaded.arguments()}", workers, ignore_room=force)
    with loaded.locating(), unpinning_if_refused(loaded.recipe.output):
        check_data(loaded.recipe)
        spec = read_spec(loaded.recipe, allow_change=True, keep_commits=True)
        data, vocab = spec.recipe.data, spec.model.vocab
        if files := describe_files(data):
            say(files)
        if own.count > 1 and not prepare_share(data, spec.tokenizer, vocab, limits, own, spec.commits):
            print(f"Task {own.index} of {own.count} has done its share. The data is ready once all have.")
            return
        run_data = open_data(spec, limits)
        position = run_data.first_state(spec.saved)[0].position
        last_step = run_data.last_step(position)
        print(describe_data(run_data.order(position), position, last_step, data.eos_id))
        warn_of_long_warmup(run_data.recipe, position, last_step)
        if not force:
            run_data.refuse_endless_repeats()


def samples(
    step: Annotated[int, typer.Option(min=1, help="As in metrics.jsonl: the first update is 1.")],
    run: Annotated[Path | None, typer.Argument(metavar="[RUN]", help="A run's folder.")] = None,
    recipe: Annotated[
        str | None, typer.Option(help="In place of RUN: a YAML file or a shipped recipe.")
    ] = None,
    overrides: Overrides = None,
    rows: Annotated[
        list[int] | None, typer.Option("--row", min=0, help="Only this row, counted from 0. May be repeated.")
    ] = None,
    before_rollback: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="The step as it was taken before the Nth rollback.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="One object for each row, with its ids.")] = False,
) -> None:
    """Print the decoded samples of a step, past or future, to see what caused a spike.

    Example: pretrain samples runs/tiny --step 120
    """
    from launcher.data.stream import ids_of
    from launcher.data.summary import decoded, for_terminal
    from launcher.recipe.load import RESOLVED_FILE, load_recipe
    from launcher.train.spec import read_data_spec, read_spec

    if (run is None) == (recipe is None):
        raise InputError("Give either a run's folder or --recipe, as in: pretrain samples runs/tiny --step 1")
    if run is not None:
        if not (run / RESOLVED_FILE).is_file():
            raise InputError(
                f"{run} is not a run's folder: it has no recipe.yaml. For a recipe, use --recipe."
            )
        # The folder may have been moved since the run was in it.
        overrides = [f"output={json.dumps(str(run), ensure_ascii=False)}", *(overrides or [])]
    loaded = load_recipe(str(run / RESOLVED_FILE if run else recipe), overrides or [])
    with loaded.locating():
        # The folder may be someone else's, so run none of the code that its recipe names.
        spec = read_data_spec(loaded.recipe) if run else read_spec(loaded.recipe, allow_change=True)
        order, position = _order_at(spec, step, before_rollback)
    chosen = order.samples(position)
    if rows and max(rows) >= len(chosen):
        raise InputError(f"--row is {max(rows)}, but step {step} has rows 0 to {len(chosen) - 1}.")

    tokenizer = spec.tokenizer
    if tokenizer is None:
        log.warning("The recipe has no tokenizer, so these are ids. For text, add --set data.tokenizer=...")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    for row in rows or range(len(chosen)):
        source, index = chosen[row]
        stored = order.corpus.sample(source, index)
        if as_json:
            place = {"step": step, "row": row, "source": source, "sample": index}
            content = {"text": tokenizer and decoded(stored, tokenizer), "ids": ids_of(stored).tolist()}
            print(json.dumps(place | content | {"no_loss": (stored < 0).nonzero()[0].tolist()}))
        else:
            print(f"=== step {step}, row {row}: {source}, sample {index} ===")
            print(for_terminal(stored, tokenizer), end="\n\n")


def _order_at(spec: "RunSpec", step: int, before_rollback: int | None) -> "tuple[RunOrder, Position]":
    """Return the sample order in force at a step, and the position just before it."""
    from launcher.checkpoint.tokens import with_earlier_tokens
    from launcher.data.summary import as_before_step
    from launcher.train.spec import open_data

    run_data = open_data(spec)
    newest = run_data.first_state(spec.saved)[0].position
    if before_rollback and before_rollback > len(newest.skips):
        raise InputError(f"--before-rollback is {before_rollback}, but the run has had {len(newest.skips)}.")
    for number, skip in enumerate(newest.skips, start=1):
        if before_rollback == number and step > skip.from_step:
            raise InputError(
                f"Rollback {number} came after step {skip.from_step:,}, so before step {step:,}."
            )
        if (
            before_rollback
            and number >= before_rollback
            and any(c.step == skip.step < step for c in newest.changes)
        ):
            log.warning(
                "A change of recipe is recorded at step %d, to which the run went back. If it was first made "
                "later, the undone steps held other samples than these.",
                skip.step,
            )
        if before_rollback is None and skip.step < step <= skip.from_step:
            log.warning(
                "Step %d was undone once. For what it held then, add --before-rollback %d.", step, number
            )

    recipe, anchor = as_before_step(run_data.recipe, newest, step, before_rollback and before_rollback - 1)
    if recipe != run_data.recipe:
        run_data = open_data(replace(spec, recipe=with_earlier_tokens(recipe, spec.saved)))
    _check_same_tokens(run_data, newest, anchor)
    if step > (last := run_data.last_step(anchor)):
        raise InputError(f"--step is {step:,}, but the run ends with step {last:,}.")
    order = run_data.order(anchor)
    return order, order.after(anchor, step - 1 - anchor.step)


def _check_same_tokens(run_data: "RunData", newest: "Position", anchor: "Position") -> None:
    """Refuse to show other samples than those that a step was trained on."""
    from launcher.train.resume import TOKENS_OF

    later = [key for change in newest.changes[len(anchor.changes) :] for key in change.before]
    changed = [key.removeprefix(TOKENS_OF) for key in later if key.startswith(TOKENS_OF)]
    if (saved := run_data.spec.saved) and anchor.changes != newest.changes:
        then, now = saved.manifest.sources, run_data.corpus.fingerprints
        changed += [f"data.sources.{name}" for name in now if then.get(name, now[name]) != now[name]]
    if changed:
        raise InputError(
            f"{changed[0]} gave other tokens at that step than it does now, so they cannot be shown."
        )
