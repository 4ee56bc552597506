"""Downloading a run's hub models before its job is queued, for nodes without a network. Imports no torch."""

import logging

from launcher import hub
from launcher.checkpoint.hf_import import download_weights, missing_weight_bytes
from launcher.data.allowance import show_bytes
from launcher.data.corpus import unprepared_hub_sources
from launcher.errors import PassingError
from launcher.origins.choice import first_weights
from launcher.recipe.schema import Recipe
from launcher.train.intent import read_intent

log = logging.getLogger(__name__)


def download_models(recipe: Recipe, *, dry_run: bool = False) -> None:
    """Fetch the initial weights and the teacher, after saying their size. With `dry_run`, only say it.

    The commits are kept in the run's folder, so that the job takes these very files. Hub datasets are too
    large for a login node, so those that the token cache lacks are only named.
    """
    intent = read_intent(recipe, allow_change=True, keep_commits=not dry_run)
    first = None if intent.saved else first_weights(recipe, intent.commits)
    origins = filter(None, [first, intent.teacher.origin if intent.teacher else None])
    missing = {}
    for name, commit in dict.fromkeys((each.source, each.commit) for each in origins if each.commit):
        try:
            if size_bytes := missing_weight_bytes(name, commit):
                missing[name, commit] = size_bytes
        except (PassingError, hub.Offline) as error:
            if not dry_run:
                raise
            log.warning("Would download the weights of %s, whose size cannot be found now. %s", name, error)
    for (name, commit), size_bytes in missing.items():
        verb = "Would download" if dry_run else "Downloading"
        log.info("%s the weights of %s (commit %s): %s.", verb, name, commit[:8], show_bytes(size_bytes))
    if not dry_run:
        for name, commit in missing:
            download_weights(name, commit)

    data, vocab = intent.recipe.data, intent.shape.vocab
    if unprepared := unprepared_hub_sources(data, intent.tokenizer, vocab, intent.commits):
        log.warning(
            "Hub datasets are not downloaded here, and the token cache lacks %s. If the compute nodes have "
            "no network, first run `pretrain prepare` with this recipe where there is one.",
            " and ".join(unprepared),
        )
