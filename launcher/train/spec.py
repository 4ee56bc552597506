"""Resolve a run's model, tokenizer, teacher and checkpoint. Imports no torch."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal, Protocol

from launcher.checkpoint.export_config import check_exportable, exported_context, parent_files
from launcher.checkpoint.saved import SavedCheckpoint
from launcher.checkpoint.tokens import with_saved_data
from launcher.core.commits import Commits
from launcher.core.errors import SettingError
from launcher.core.position import Position
from launcher.data.loader import stage_starts
from launcher.data.prepare_limits import UNLIMITED, PrepareLimits
from launcher.data.sources import needs_tokenizer
from launcher.data.tokenizer import Tokenizer
from launcher.evaluate.suite import Suite, open_sets, open_task
from launcher.model.spec import DecoderSpec, ModelSpec
from launcher.optim.schedule import last_step, run_tokens
from launcher.optim.spec import OptimizerSpec
from launcher.pretrained.revisions import run_commits
from launcher.pretrained.source import choose_model, open_init_from
from launcher.pretrained.teacher import Teacher, check_no_new_tokens, open_teacher, shared_vocab
from launcher.pretrained.tokenizer import Extension, choose_tokenizer, find_extension
from launcher.recipe.changes import Difference
from launcher.recipe.hf_config import CONFIG_FILE
from launcher.recipe.layout import check_loss
from launcher.recipe.schema import Recipe, document_end
from launcher.recipe.shape import ModelShape
from launcher.train import rollback
from launcher.train.continuation import (
    check_continuation,
    check_model_revision,
    with_saved_warmup,
)
from launcher.train.resume import check_changes, find_saved
from launcher.train.user_parts import UserParts

Phase = Literal["prepare", "start", "connect", "compile", "step", "evaluate", "save", "export"]
"""`connect` lasts from when all ranks have arrived until a collective has worked.
`compile` is the first step of a start."""


class Supervision(Protocol):
    """The trainer's link to whatever watches it: the watchdog in a worker, or `InProcess` in a script."""

    @property
    def stop_requested(self) -> bool:
        """Whether this rank has been asked to save and stop. The other ranks may not have been."""

    def begin(self, phase: Phase, step: int | None = None) -> None:
        """Announce a phase, on every rank. It counts as hung if `launcher.core.heartbeat` stops advancing."""


@dataclass(frozen=True)
class RunSpec:
    """A run's recipe, model, tokenizer, teacher and checkpoint, resolved without reading the data."""

    recipe: Recipe
    """The recipe with the model's shape and any `data.eos_id` filled in. `open_data` adds the warm-up."""
    model: ModelSpec
    tokenizer: Tokenizer | None
    saved: SavedCheckpoint | None
    allow_change: bool
    teacher: Teacher | None = None
    user: UserParts = field(default_factory=UserParts)
    commits: Commits = field(default_factory=Commits)
    """The commits of the hub repositories in use. `open_data` adds those of datasets."""
    extension: Extension | None = None
    """Set at the first start, if the tokenizer adds tokens to those of `init_from`."""

    @cached_property
    def files(self) -> dict[str, bytes]:
        """The extra files that every checkpoint carries."""
        own = self.model.extra_files()
        tokenizer = self.tokenizer.files(self.recipe.data.seq_len) if self.tokenizer else {}
        return {**parent_files(self.recipe.model, self.saved, tokenizer, self.commits), **own, **tokenizer}

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        """Fingerprints of the user's parts, the model's code and the teacher. Downloads the teacher."""
        found = self.user.fingerprints() | self.model_code
        if self.teacher:
            found["teacher"] = self.teacher.source.fingerprint()
        return found

    @cached_property
    def model_code(self) -> dict[str, str]:
        return self.model.fingerprints()

    def open_suite(self, limits: PrepareLimits = UNLIMITED) -> Suite:
        """Open `eval.sets` and `eval.tasks`, after tokenising and building what the cache lacks."""
        recipe, vocab = self.recipe, self.model.vocab
        context = exported_context(recipe.model, recipe.data.seq_len, self.files) if recipe.eval.tasks else 0
        return Suite(
            open_sets(recipe, self.tokenizer, vocab, limits, self.commits),
            {
                name: open_task(f"eval.tasks.{name}", task, recipe.data.cache, self.tokenizer, vocab, context)
                for name, task in recipe.eval.tasks.items()
            },
        )

    def changes_from(
        self, saved: SavedCheckpoint, sources: Mapping[str, str], parts: Mapping[str, str], allow_change: bool
    ) -> list[Difference]:
        """Return the differences from `saved`, or refuse them. `sources` and `parts` are fingerprints."""
        teacher = self.teacher.source if self.teacher else None
        return check_changes(saved, self.recipe, self.tokenizer_id, sources, parts, teacher, allow_change)

    @property
    def is_resuming(self) -> bool:
        return self.saved is not None and not self.saved.branch

    @property
    def tokenizer_id(self) -> str | None:
        return self.tokenizer.fingerprint if self.tokenizer else None


def read_spec(
    recipe: Recipe,
    *,
    allow_change: bool,
    user: UserParts | None = None,
    keep_commits: bool = False,
    join_before: float | None = None,
    find: Callable[[Recipe], SavedCheckpoint | None] | None = None,
) -> RunSpec:
    """Resolve a recipe. Refuse it if it does not match the run in its folder, before any data is tokenised.

    With `keep_commits`, write the hub commits into the run's folder, which pins the run to them. Files that
    were added to its sources before the time `join_before` join the run.
    """
    check_loss(recipe)
    saved, user = (find or find_saved)(recipe), user or UserParts()
    commits = run_commits(recipe.output, saved, write=keep_commits)
    teacher, first = open_teacher(recipe, commits), open_init_from(recipe, commits, saved)
    # A rollback that is under way moves the position at which they would join.
    recipe = with_saved_data(recipe, saved, None if rollback.is_pending(Path(recipe.output)) else join_before)
    tokenizer, recipe = choose_tokenizer(
        recipe, saved, first, teacher, commits, reads_sources=user.dataset is None
    )
    is_given = first or teacher or recipe.model.hf
    ids = None if tokenizer is None else tokenizer.used_ids if is_given else tokenizer.vocab_size
    extension = None if saved else find_extension(recipe, first, tokenizer, commits)
    model = choose_model(recipe, saved, first, teacher, ids, commits, extension.vocab if extension else None)
    recipe = model.complete(recipe, ids)
    OptimizerSpec.of(recipe.optimizer, model).check(model.parameters(), is_users_own=bool(user.optimizer))
    recipe = _with_eos_id(recipe, tokenizer, model.vocab)
    if saved:
        recipe = with_saved_warmup(recipe, saved)
    teacher_spec = None
    if teacher:
        teacher_spec = Teacher(teacher, shared_vocab(teacher, tokenizer, model.vocab, recipe.data.seq_len))
        if not saved or saved.branch:  # A run that has begun is not stopped: its data may lack them.
            check_no_new_tokens(teacher, tokenizer)
    spec = RunSpec(recipe, model, tokenizer, saved, allow_change, teacher_spec, user, commits, extension)
    if not saved and not recipe.train.epochs:  # Refuses stages that are out of order.
        stage_starts(recipe.data, run_tokens(recipe, Position(), last_step(recipe, Position(), 0)))
    if saved:
        check_continuation(saved, recipe, epoch_samples=None, has_own_schedule=bool(user.schedule))
        # The other fingerprints may need a download.
        spec.changes_from(saved, {}, saved.manifest.fingerprints | spec.model_code, allow_change)
        check_model_revision(saved, recipe.model, commits)
    files = spec.files  # Now, so that `prepare` downloads them, and a parent that is damaged is refused.
    if recipe.model.hf and not saved:
        check_exportable(json.loads(files[CONFIG_FILE]), files)
    return spec


class _DataOnlySpec(RunSpec):
    """Takes its fingerprints from the checkpoint, because it has no real model to compute them from."""

    @property
    def fingerprints(self) -> dict[str, str]:
        return self.saved.manifest.fingerprints if self.saved else {}


def read_data_spec(recipe: Recipe) -> RunSpec:
    """Resolve only the data of a run's resolved recipe, without running any code that the recipe names."""
    if recipe.model.vocab is None:
        raise SettingError("model.vocab", "This is not a run's resolved recipe: it has no model.vocab.")
    saved, only_vocab = find_saved(recipe), DecoderSpec(ModelShape(0, 0, 0, 0, 0, 0, recipe.model.vocab))
    commits = run_commits(recipe.output, saved)
    first = None if saved else open_init_from(recipe, commits)
    teacher = None if saved else open_teacher(recipe, commits)
    recipe = with_saved_data(recipe, saved)
    tokenizer, recipe = choose_tokenizer(recipe, saved, first, teacher, commits, reads_sources=True)
    return _DataOnlySpec(recipe, only_vocab, tokenizer, saved, allow_change=True, commits=commits)


def _with_eos_id(recipe: Recipe, tokenizer: Tokenizer | None, vocab: int) -> Recipe:
    data = recipe.data
    if not data.mask_documents:
        return recipe
    if tokenizer and data.eos_id is None:
        data = data.model_copy(update={"eos_id": tokenizer.eos_id})
    if (eos_id := document_end(data)) >= vocab:
        raise SettingError(
            "data.eos_id",
            f"data.eos_id is {eos_id}, but the vocabulary has ids 0 to {vocab - 1}. Correct it.",
        )
    if tokenizer and eos_id != tokenizer.eos_id and needs_tokenizer(data):
        raise SettingError(
            "data.eos_id",
            f"data.eos_id is {eos_id}, but the tokenizer ends the documents of text sources with "
            f"{tokenizer.eos_id}. Remove data.eos_id.",
        )
    return recipe.model_copy(update={"data": data})
