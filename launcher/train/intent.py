"""What a recipe trains, before its data is read: shape, tokenizer and teacher. Imports no torch."""

import json
from dataclasses import dataclass, field
from functools import cached_property

from launcher.checkpoint.export_tokenizer import check_exportable
from launcher.checkpoint.parent import parent_files
from launcher.checkpoint.saved import Saved
from launcher.data.corpus import needs_tokenizer
from launcher.data.run_order import stage_starts
from launcher.data.tokenizer import Tokenizer
from launcher.errors import SettingError
from launcher.hub import Commits
from launcher.model.blueprint import Blueprint, fitted
from launcher.origins.choice import choose_model, first_weights
from launcher.origins.revisions import run_commits
from launcher.origins.teacher import Teacher, open_teacher, shared_vocab
from launcher.origins.tokenizer import choose_tokenizer
from launcher.position import Position
from launcher.recipe.checks import document_end
from launcher.recipe.degrees import check_loss
from launcher.recipe.hf_config import CONFIG_FILE
from launcher.recipe.schema import Recipe
from launcher.recipe.shape import ModelShape
from launcher.train.continuation import check_continuation, check_model_revision
from launcher.train.custom import Custom
from launcher.train.earlier_data import with_earlier_tokens
from launcher.train.resume import check_changes, find_saved
from launcher.train.schedule import last_step, run_tokens


@dataclass(frozen=True)
class Intent:
    """What can be known without reading the data."""

    recipe: Recipe
    """With the model's shape filled in, and `data.eos_id` if documents are masked."""
    shape: Blueprint
    tokenizer: Tokenizer | None
    saved: Saved | None
    allow_change: bool
    teacher: Teacher | None = None
    custom: Custom = field(default_factory=Custom)
    commits: Commits = field(default_factory=Commits)
    """Opening the data adds those of hub datasets."""

    @cached_property
    def files(self) -> dict[str, bytes]:
        """What every checkpoint carries."""
        own = {} if isinstance(self.shape, ModelShape) else self.shape.files
        tokenizer = self.tokenizer.files(self.recipe.data.seq_len) if self.tokenizer else {}
        return {**parent_files(self.recipe.model, self.saved, tokenizer, self.commits), **own, **tokenizer}

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        """A teacher's weights are downloaded for this."""
        found = self.custom.fingerprints() | self.model_code
        if self.teacher:
            found["teacher"] = self.teacher.origin.fingerprint()
        return found

    @cached_property
    def model_code(self) -> dict[str, str]:
        shape = self.shape
        if isinstance(shape, ModelShape) or not shape.code_fingerprints:
            return {}
        return shape.code_fingerprints(shape.outline)

    @property
    def is_resuming(self) -> bool:
        return self.saved is not None and not self.saved.branch

    @property
    def tokenizer_id(self) -> str | None:
        return self.tokenizer.fingerprint if self.tokenizer else None


def read_intent(
    recipe: Recipe, *, allow_change: bool, custom: Custom | None = None, keep_commits: bool = False
) -> Intent:
    """Refuses a recipe that does not match the run in its folder, before any data is tokenised.

    With `keep_commits`, the hub commits that it takes are written into the run's folder, and bind the run.
    """
    check_loss(recipe)
    saved, custom = find_saved(recipe), custom or Custom()
    commits = run_commits(recipe.output, saved, write=keep_commits)
    teacher, first = open_teacher(recipe, commits), first_weights(recipe, commits, saved)
    recipe = with_earlier_tokens(recipe, saved)
    tokenizer, recipe = choose_tokenizer(
        recipe, saved, first, teacher, commits, reads_sources=custom.dataset is None
    )
    is_given = first or teacher or recipe.model.hf
    ids = None if tokenizer is None else tokenizer.used_ids if is_given else tokenizer.vocab_size
    shape = choose_model(recipe, saved, first, teacher, ids, commits)
    recipe = fitted(recipe, shape, ids)
    recipe = _with_eos_id(recipe, tokenizer, shape.vocab)
    if saved and recipe.schedule.warmup_steps is None:
        recipe = with_warmup(recipe, saved.recipe.schedule.warmup_steps)
    taught = None
    if teacher:
        taught = Teacher(teacher, shared_vocab(teacher, tokenizer, shape.vocab, recipe.data.seq_len))
    intent = Intent(recipe, shape, tokenizer, saved, allow_change, taught, custom, commits)
    if not saved and not recipe.train.epochs:  # Refuses stages that are out of order.
        stage_starts(recipe.data, run_tokens(recipe, Position(), last_step(recipe, Position(), 0)))
    if saved:
        check_continuation(saved, recipe, epoch_samples=None, has_own_schedule=bool(custom.schedule))
        check_changes(
            saved,
            recipe,
            tokenizer=intent.tokenizer_id,
            sources={},
            fingerprints=saved.manifest.fingerprints | intent.model_code,  # The rest may need a download.
            allow_change=allow_change,
        )
        check_model_revision(saved, recipe.model, commits)
    files = intent.files  # Now, so that `prepare` downloads them, and a parent that is damaged is refused.
    if recipe.model.hf and not saved:
        check_exportable(json.loads(files[CONFIG_FILE]), files)
    return intent


class _DataIntent(Intent):
    @property
    def fingerprints(self) -> dict[str, str]:
        return self.saved.manifest.fingerprints if self.saved else {}


def read_data_intent(recipe: Recipe) -> Intent:
    """For a run's resolved recipe, when only its data matters. It runs no code that the recipe names."""
    if recipe.model.vocab is None:
        raise SettingError("model.vocab", "This is not a run's resolved recipe: it has no model.vocab.")
    saved, only_vocab = find_saved(recipe), ModelShape(0, 0, 0, 0, 0, 0, recipe.model.vocab)
    commits = run_commits(recipe.output, saved)
    first, teacher = (
        (None, None) if saved else (first_weights(recipe, commits), open_teacher(recipe, commits))
    )
    recipe = with_earlier_tokens(recipe, saved)
    tokenizer, recipe = choose_tokenizer(recipe, saved, first, teacher, commits, reads_sources=True)
    return _DataIntent(recipe, only_vocab, tokenizer, saved, allow_change=True, commits=commits)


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


def with_warmup(recipe: Recipe, steps: int | None) -> Recipe:
    """A default is fixed when the run starts, so that making the run longer does not warm it up again."""
    return recipe.model_copy(update={"schedule": recipe.schedule.model_copy(update={"warmup_steps": steps})})
