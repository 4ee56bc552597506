"""`pretrain prepare`."""

import os
from typing import Annotated

import typer

from launcher.cli.options import Overrides, RecipeName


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
    from launcher.data.allowance import Allowance
    from launcher.data.corpus import describe_files, prepare_share
    from launcher.data.progress import say
    from launcher.data.summary import describe_data
    from launcher.data.tasks import choose_task
    from launcher.recipe.load import load_recipe
    from launcher.train.intent import read_intent
    from launcher.train.job import open_job
    from launcher.train.resume import check_data
    from launcher.train.schedule import warn_of_long_warmup

    own = choose_task(task, tasks, os.environ)
    loaded = load_recipe(recipe, overrides or [])
    allowance = Allowance(None, f"pretrain prepare {loaded.arguments()}", workers, ignore_room=force)
    with loaded.locating():
        check_data(loaded.recipe)
        intent = read_intent(loaded.recipe, allow_change=True, keep_commits=True)
        data, vocab = intent.recipe.data, intent.shape.vocab
        if files := describe_files(data):
            say(files)
        if own.count > 1 and not prepare_share(data, intent.tokenizer, vocab, allowance, own, intent.commits):
            print(f"Task {own.index} of {own.count} has done its share. The data is ready once all have.")
            return
        job = open_job(intent, allowance)
        position = job.first_state(intent.saved)[0].position
        last_step = job.last_step(position)
        print(describe_data(job.order(position), position, last_step, data.eos_id))
        warn_of_long_warmup(job.recipe, position, last_step)
        if not force:
            job.refuse_endless_repeats()
