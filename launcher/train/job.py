"""From a recipe as written to what it trains: shape, tokenizer, data and first state. Imports no torch."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from launcher.checkpoint.files import checksum, compact_json
from launcher.checkpoint.hf_import import download_weights
from launcher.checkpoint.manifest import Health, RunState
from launcher.checkpoint.saved import Saved
from launcher.data.allowance import UNLIMITED, Allowance
from launcher.data.corpus import Corpus, needs_tokenizer, open_corpus
from launcher.data.own_dataset import NAME, SOURCE, DatasetCorpus
from launcher.data.run_order import RunOrder
from launcher.data.tokenizer import Tokenizer, load_tokenizer
from launcher.errors import InputError, SettingError
from launcher.model.blueprint import Blueprint, fitted
from launcher.origins.choice import choose_model, default_tokenizer, first_weights
from launcher.origins.origin import Origin
from launcher.origins.teacher import Teacher, open_teacher, shared_vocab
from launcher.position import Position
from launcher.recipe.changes import Difference, Effect
from launcher.recipe.checks import document_end
from launcher.recipe.degrees import check_loss
from launcher.recipe.pace import Pace
from launcher.recipe.schema import Recipe
from launcher.recipe.shape import ModelShape
from launcher.train.custom import Custom
from launcher.train.guards import FIRST_LOSS_SCALE
from launcher.train.resume import check_changes, continued, find_saved
from launcher.train.schedule import Schedule, default_warmup_steps, last_step, run_tokens

_FINGERPRINTED_ROWS = 16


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

    @property
    def files(self) -> dict[str, bytes]:
        """What every checkpoint carries."""
        own = {} if isinstance(self.shape, ModelShape) else self.shape.files
        return {**own, **(self.tokenizer.files() if self.tokenizer else {})}

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        """A teacher's weights are downloaded for this."""
        teacher = {"teacher": self.teacher.origin.fingerprint()} if self.teacher else {}
        return teacher | self.custom.fingerprints()

    @property
    def is_resuming(self) -> bool:
        return self.saved is not None and not self.saved.branch

    @property
    def tokenizer_id(self) -> str | None:
        return self.tokenizer.fingerprint if self.tokenizer else None


@dataclass(frozen=True)
class Job:
    intent: Intent
    recipe: Recipe
    """With the warm-up filled in too."""
    corpus: Corpus

    @cached_property
    def scored_on(self) -> str:
        """A fingerprint of what an evaluation scores, from a few rows of each source."""
        data = self.recipe.data
        parts = [compact_json(data.eos_id if data.mask_documents else None)]
        for rows in self.corpus.validation(self.recipe.eval.tokens).values():
            some = range(0, len(rows), len(rows) // _FINGERPRINTED_ROWS + 1)
            parts += [compact_json(len(rows)), *(rows[number].astype("<i8").tobytes() for number in some)]
        return checksum(b" ".join(parts))

    def first_state(
        self, saved: Saved | None, *, allow_change: bool = False
    ) -> tuple[RunState, list[Difference]]:
        """The state before the next step, and how the recipe differs from the saved one."""
        intent, sources = self.intent, self.corpus.fingerprints
        before, found = RunState(recipe={}, position=Position(), optimizer_steps=0), []
        if saved:
            before = saved.manifest
            found = check_changes(
                saved,
                self.recipe,
                tokenizer=intent.tokenizer_id,
                sources=sources,
                fingerprints=intent.fingerprints,
                allow_change=allow_change or intent.allow_change,
            )
        # Losses can be compared only if they come from the same tokens, and a branch has no earlier steps.
        rescored = saved and (saved.branch or before.fingerprints.get("validation") != self.scored_on)
        altered = any(change.effect > Effect.HARMLESS for change in found)
        state = RunState(
            recipe=self.recipe.model_dump(mode="json"),
            position=continued(before, found),
            optimizer_steps=before.optimizer_steps,
            loss_scale=(before.loss_scale or FIRST_LOSS_SCALE)
            if self.recipe.train.precision == "fp16"
            else None,
            skipped_in_a_row=before.skipped_in_a_row,
            health=Health() if altered else before.health,
            best=None if rescored else before.best,
            # A source that was dropped stays known, so that its name cannot come back with other tokens.
            sources=before.sources | sources,
            tokenizer=intent.tokenizer_id,
            fingerprints=intent.fingerprints | {"validation": self.scored_on},
            eval_loss=None if rescored else before.eval_loss,
        )
        return state, found

    def last_step(self, position: Position) -> int:
        return last_step(self.recipe, position, self.corpus.epoch_samples)

    def is_finished(self, state: RunState) -> bool:
        """Refuses a recipe that ends before the step at which the run stands."""
        step, last = state.position.step, self.last_step(state.position)
        if last < step:
            raise InputError(
                f"The recipe ends at step {last}, but the run is already at step {step}. "
                "Make it longer, or start anew with --set output=..."
            )
        return last == step or state.has_stopped_early(self.recipe.eval.patience)

    def rate(self, position: Position, last_step: int) -> Callable[[int], float]:
        """The learning rate of the step that brings the run to so many tokens."""
        schedule, own = Schedule.of(self.recipe, position, last_step), self.intent.custom.schedule
        return (lambda tokens: float(own(tokens, schedule.total_tokens))) if own else schedule.lr

    def order(self, position: Position) -> RunOrder:
        recipe = self.recipe
        return RunOrder(
            self.corpus,
            recipe.data,
            seed=recipe.seed,
            pace=Pace.of(recipe.train, recipe.data.seq_len),
            position=position,
            run_tokens=run_tokens(recipe, position, self.last_step(position)),
        )


def read_intent(recipe: Recipe, *, allow_change: bool, custom: Custom | None = None) -> Intent:
    """Refuses a recipe that does not match the run in its folder, before any data is tokenised."""
    check_loss(recipe)
    saved, teacher, custom = find_saved(recipe), open_teacher(recipe), custom or Custom()
    first = first_weights(recipe, saved)
    tokenizer = _tokenizer(recipe, saved, first, teacher, is_needed=custom.dataset is None)
    is_given = first or teacher or recipe.model.hf
    ids = None if tokenizer is None else tokenizer.used_ids if is_given else tokenizer.vocab_size
    shape = choose_model(recipe, saved, first, teacher, ids)
    recipe = fitted(recipe, shape, ids)
    recipe = _with_eos_id(recipe, tokenizer, shape.vocab)
    if saved and recipe.schedule.warmup_steps is None:
        recipe = _with_warmup(recipe, saved.recipe.schedule.warmup_steps)
    taught = None
    if teacher:
        taught = Teacher(teacher, shared_vocab(teacher, tokenizer, shape.vocab, recipe.data.seq_len))
    intent = Intent(recipe, shape, tokenizer, saved, allow_change, taught, custom)
    if saved:
        check_changes(
            saved,
            recipe,
            tokenizer=intent.tokenizer_id,
            sources={},
            fingerprints=None,
            allow_change=allow_change,
        )
    return intent


class _DataIntent(Intent):
    @property
    def fingerprints(self) -> dict[str, str]:
        return self.saved.manifest.fingerprints if self.saved else {}


def read_data_intent(recipe: Recipe) -> Intent:
    """For a run's resolved recipe, when only its data matters. It runs no code that the recipe names."""
    if recipe.model.vocab is None:
        raise SettingError("model.vocab", "This is not a run's resolved recipe: it has no model.vocab.")
    saved = find_saved(recipe)
    first, teacher = (None, None) if saved else (first_weights(recipe), open_teacher(recipe))
    tokenizer = _tokenizer(recipe, saved, first, teacher, is_needed=True)
    only_vocab = ModelShape(0, 0, 0, 0, 0, 0, recipe.model.vocab)
    return _DataIntent(recipe, only_vocab, tokenizer, saved, allow_change=True)


def open_job(intent: Intent, allowance: Allowance = UNLIMITED) -> Job:
    """Tokenises whatever the cache lacks, and downloads the weights that will be needed."""
    recipe = intent.recipe
    custom, vocab = intent.custom, intent.shape.vocab
    if intent.is_resuming:
        allowance = replace(allowance, reads_any_size=True)
    if custom.dataset is None and recipe.data.sources.get(NAME) == SOURCE:
        raise InputError(f"{recipe.output} trains on a script's own dataset. Run that script again.")
    if custom.dataset is None:
        corpus = open_corpus(recipe.data, intent.tokenizer, vocab, allowance)
    else:
        corpus = DatasetCorpus(recipe.data, custom.dataset, custom.validation, vocab)
    _ = intent.fingerprints
    if intent.saved is None and (first := first_weights(recipe)) and not first.run:
        download_weights(first.source)
    if recipe.eval.patience and not (recipe.eval.every and corpus.validation(recipe.eval.tokens)):
        raise SettingError(
            "eval.patience",
            "eval.patience is set, but the run is never evaluated. Set eval.every, and hold out at least "
            "one sample with data.validation.",
        )
    if recipe.schedule.warmup_steps is None:
        steps = last_step(recipe, Position(), corpus.epoch_samples)
        recipe = _with_warmup(recipe, default_warmup_steps(recipe, steps))
    return Job(intent, recipe, corpus)


def _tokenizer(
    recipe: Recipe, saved: Saved | None, first: Origin | None, teacher: Origin | None, *, is_needed: bool
) -> Tokenizer | None:
    spec = recipe.data.tokenizer
    if saved and spec == saved.recipe.data.tokenizer and not (spec and Path(spec).expanduser().exists()):
        # The run's own copy: the hub may be out of reach or have changed, and a folder may be gone.
        spec = Origin("output", recipe.output, saved).tokenizer
        if spec is None and saved.recipe.data.sources == recipe.data.sources:
            return None
    spec = spec or default_tokenizer(recipe, first, teacher)
    if not spec and is_needed and needs_tokenizer(recipe.data):
        # Bytes would mean nothing to trained weights, so there the missing file is the error to show.
        spec = first.source if first and not first.run else "bytes"
    return load_tokenizer(spec) if spec else None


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


def _with_warmup(recipe: Recipe, steps: int | None) -> Recipe:
    """A default is fixed when the run starts, so that making the run longer does not warm it up again."""
    return recipe.model_copy(update={"schedule": recipe.schedule.model_copy(update={"warmup_steps": steps})})
