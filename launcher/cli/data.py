"""`pretrain prepare`, `samples` and `rollback`."""

import io
import json
import logging
import math
import os
import re
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from launcher.cli.options import Overrides, RecipeName, RunFolder, TrustCode, on_a_disk
from launcher.core.errors import InputError

if TYPE_CHECKING:
    from launcher.evaluate.trained import TrainedModel
    from launcher.recipe.load import LoadedRecipe
    from launcher.train.spec import RunSpec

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
    """Tokenise a recipe's data and build its tasks. It needs no GPU, and goes on where it was stopped.

    In a Slurm array or under srun, each task does its own share.

    Example: pretrain prepare --recipe tiny
    """
    from launcher.core.commits import unpinning_if_refused
    from launcher.data.opening import Opening
    from launcher.data.prepare_limits import PrepareLimits, choose_task, say
    from launcher.data.readers.selection import listing_once
    from launcher.data.run_files import describe_added
    from launcher.data.sources import describe_files
    from launcher.data.summary import describe_data
    from launcher.optim.schedule import warn_of_long_warmup
    from launcher.recipe.load import load_recipe
    from launcher.train.branch import describe_rates
    from launcher.train.resume import check_data
    from launcher.train.run_data import open_data
    from launcher.train.spec import read_spec

    own = choose_task(task, tasks, os.environ)
    loaded = load_recipe(recipe, overrides or [])
    limits = PrepareLimits(None, f"pretrain prepare {loaded.arguments()}", workers, ignore_room=force)
    with loaded.locating(), unpinning_if_refused(loaded.recipe.output), listing_once():
        check_data(loaded.recipe)
        spec = read_spec(loaded.recipe, allow_change=True, keep_commits=True, join_before=math.inf)
        data, vocab = spec.recipe.data, spec.model.vocab
        if files := describe_files(data):
            say(files)
        if own.count > 1:
            sources = data.keyed_sources() | spec.recipe.eval.keyed_sets()
            if not Opening(sources, data, spec.tokenizer, vocab, limits, spec.commits).do_share(own):
                print(f"Task {own.index} of {own.count} has done its share. The data is ready once all have.")
                return
        suite, run_data = spec.open_suite(limits), open_data(spec, limits)
        for line in describe_added(data.keyed_sources(), run_data.corpus.joining):
            print(line)
        if run_data.corpus.joining:
            print("That is, if the run is resumed with --allow-change. The table counts them in.")
        position = run_data.first_state(spec.saved)[0].position
        last_step = run_data.last_step(position)
        print(describe_data(run_data.order(position), position, last_step, data.eos_id))
        for name, each in suite.tasks.items():
            print(f"The task {name} has {len(each.questions):,} questions.")
        if position.branch:
            print(describe_rates(run_data.recipe, position, last_step))
        warn_of_long_warmup(run_data.recipe, position, last_step)
        if not force:
            run_data.refuse_endless_repeats()


def samples(
    step: Annotated[
        str,
        typer.Option(metavar="N", help="As in metrics.jsonl: the first update is 1. Or a range: 118-122."),
    ],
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
    where: Annotated[
        bool, typer.Option("--where", help="Name each document's file, and its line or row.")
    ] = False,
    loss: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Show each row's loss under this checkpoint or model.")
    ] = None,
    trust_code: TrustCode = None,
    as_json: Annotated[bool, typer.Option("--json", help="One object for each row, with its ids.")] = False,
) -> None:
    """Print the decoded samples of a step, past or future, to see what caused a spike.

    Example: pretrain samples runs/tiny --step 120 --where
    """
    from launcher.data.stream import ids_of
    from launcher.data.summary import Origins, decoded, for_terminal
    from launcher.monitor.metrics import plain
    from launcher.recipe.load import load_recipe
    from launcher.train.run_data import Replay
    from launcher.train.spec import read_data_spec, read_spec

    if (run is None) == (recipe is None):
        raise InputError("Give either a run's folder or --recipe, as in: pretrain samples runs/tiny --step 1")
    steps = _parse_steps(step)
    loaded = _resolved_recipe(run, overrides or []) if run else load_recipe(str(recipe), overrides or [])
    with loaded.locating():
        # The folder may be someone else's, so run none of the code that its recipe names.
        spec = read_data_spec(loaded.recipe) if run else read_spec(loaded.recipe, allow_change=True)
        replay = Replay.of(spec, before_rollback)
        replay.check(steps)
    model = _scoring_model(loss, spec, trust_code or []) if loss else None
    origins, tokenizer = Origins(), spec.tokenizer
    if tokenizer is None:
        log.warning("The recipe has no tokenizer, so these are ids. For text, add --set data.tokenizer=...")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    for number in steps:
        with loaded.locating():
            order, position = replay.order_at(number)
        chosen = order.samples(position)
        if rows and max(rows) >= len(chosen):
            raise InputError(f"--row is {max(rows)}, but step {number} has rows 0 to {len(chosen) - 1}.")
        for row in rows or range(len(chosen)):
            source, index = chosen[row]
            stored = order.corpus.sample(source, index)
            documents = origins.of_sample(order.corpus, source, index) if where else []
            row_loss = model.row_loss(stored) if model else math.nan
            if as_json:
                shown: dict[str, object] = {"step": number, "row": row, "source": source, "sample": index}
                shown |= {"text": tokenizer and decoded(stored, tokenizer), "ids": ids_of(stored).tolist()}
                shown["no_loss"] = (stored < 0).nonzero()[0].tolist()
                if where:
                    shown["documents"] = [asdict(each) for each in documents]
                if model:
                    shown["loss"] = row_loss if math.isfinite(row_loss) else None
                print(json.dumps(shown))
                continue
            scored = f", loss {row_loss:.4f}" if model else ""
            print(f"=== step {number}, row {row}: {source}, sample {index}{scored} ===")
            for each in documents:
                print(f"tokens {each.start}-{each.start + each.tokens - 1}: {plain(each)}")
            print(for_terminal(stored, tokenizer), end="\n\n")


def rollback(
    run: RunFolder,
    to: Annotated[int, typer.Option("--to", metavar="STEP", min=0, help="The step of a checkpoint.")],
    skip_steps: Annotated[
        int | None,
        typer.Option(min=0, metavar="N", help="Skip the data of N steps. Default: all that was read since."),
    ] = None,
) -> None:
    """Return a stopped run to a checkpoint, and skip the data that followed. Nothing is deleted.

    Example: pretrain rollback runs/tiny --to 100 --skip-steps 20
    """
    from launcher.train.manual_rollback import roll_back

    typer.echo(roll_back(run, _resolved_recipe(run, []), to, skip_steps))


def _parse_steps(text: str) -> range:
    match = re.fullmatch(r"([0-9]{1,15})(?:(?:-|\.\.|:)([0-9]{1,15}))?", text.strip())
    if not match or not 1 <= int(match[1]) <= int(match[2] or match[1]):
        raise InputError(f"--step is {text!r}, but must be a step from 1 on, or a range such as 118-122.")
    return range(int(match[1]), int(match[2] or match[1]) + 1)


def _resolved_recipe(run: Path, overrides: list[str]) -> "LoadedRecipe":
    from launcher.recipe.load import RESOLVED_FILE, load_recipe

    if not (on_a_disk(run) / RESOLVED_FILE).is_file():
        raise InputError(f"{run} is not a run's folder: it has no recipe.yaml. Give a recipe's `output`.")
    # The folder may have been moved since the run was in it.
    return load_recipe(
        run / RESOLVED_FILE, [f"output={json.dumps(str(run), ensure_ascii=False)}", *overrides]
    )


def _scoring_model(name: str, spec: "RunSpec", trust_code: list[str]) -> "TrainedModel":
    from launcher.evaluate.trained import TrainedModel

    model = TrainedModel(name, trust_code=trust_code)
    if model.tokenizer and spec.tokenizer and not model.tokenizer.has_tokens_of(spec.tokenizer):
        raise InputError(f"--loss is {name}, which has another tokenizer than these samples.")
    return model
