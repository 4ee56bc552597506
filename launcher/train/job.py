"""An intent with its data: the first state, the last step, the rates and the order. Imports no torch."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from launcher.checkpoint.hf_import import check_output_biases, download_weights
from launcher.checkpoint.manifest import RunState
from launcher.checkpoint.saved import Saved
from launcher.data.allowance import UNLIMITED, Allowance
from launcher.data.corpus import Corpus, open_corpus
from launcher.data.overlap import check_shared_files, check_shared_tokens
from launcher.data.own_dataset import NAME, SOURCE, DatasetCorpus
from launcher.data.run_order import RunOrder
from launcher.data.summary import check_document_ends, check_epochs
from launcher.errors import InputError, SettingError
from launcher.origins.choice import first_weights
from launcher.origins.origin import Origin
from launcher.position import Position
from launcher.recipe.changes import Difference, Effect
from launcher.recipe.pace import Pace
from launcher.recipe.schema import Recipe
from launcher.recipe.secrets import without_secrets
from launcher.recipe.shape import ModelShape
from launcher.train import guard_state
from launcher.train.continuation import check_continuation, check_not_over
from launcher.train.early_stop import EarlyStop
from launcher.train.guards import FIRST_LOSS_SCALE
from launcher.train.intent import Intent, with_warmup
from launcher.train.resume import check_changes, continued
from launcher.train.schedule import Schedule, default_warmup_steps, last_step, run_tokens
from launcher.train.validation import validation_fingerprint


@dataclass(frozen=True)
class Job:
    intent: Intent
    recipe: Recipe
    """With the warm-up filled in too."""
    corpus: Corpus

    @cached_property
    def scored_on(self) -> str:
        """A fingerprint of what an evaluation scores."""
        return validation_fingerprint(self.corpus.validation(self.recipe.eval.tokens), self.recipe.data)

    def first_state(
        self, saved: Saved | None, *, allow_change: bool = False
    ) -> tuple[RunState, list[Difference]]:
        """The state before the next step, and how the recipe differs from the saved one.

        `allow_change` is for a rollback, whose checkpoint may be older than changes that were accepted.
        """
        intent, sources = self.intent, self.corpus.fingerprints
        before, found = RunState(recipe={}, position=Position(), optimizer_steps=0), []
        if saved:
            before = saved.manifest
            if not allow_change:
                check_continuation(
                    saved,
                    self.recipe,
                    epoch_samples=self.corpus.epoch_samples,
                    has_own_schedule=bool(intent.custom.schedule),
                )
            found = check_changes(
                saved,
                self.recipe,
                tokenizer=intent.tokenizer_id,
                sources=sources,
                fingerprints=intent.fingerprints,
                allow_change=allow_change or intent.allow_change,
            )
        # Losses can be compared only if they come from the same tokens, and a branch has no earlier steps.
        scored_on = self._validation_in_force(saved, found)
        rescored = saved and (saved.branch or before.fingerprints.get("validation") != scored_on)
        if saved and rescored and before.best and not saved.branch:
            now = f"{scored_on} (losses on other tokens no longer count towards the best)"
            was = before.fingerprints.get("validation")
            found.append(Difference("validation tokens", was, now, Effect.HARMLESS))
        state = RunState(
            recipe=without_secrets(self.recipe),
            position=continued(before, found),
            optimizer_steps=before.optimizer_steps,
            loss_scale=(before.loss_scale or FIRST_LOSS_SCALE)
            if self.recipe.train.precision == "fp16"
            else None,
            skipped_in_a_row=before.skipped_in_a_row,
            health=before.health,
            best=None if rescored else before.best,
            # A source that was dropped stays known, so that its name cannot come back with other tokens.
            sources=before.sources | sources,
            tokenizer=intent.tokenizer_id,
            fingerprints=intent.fingerprints | {"validation": scored_on},
            commits=before.commits | intent.commits.known,
            eval_loss=None if rescored else before.eval_loss,
        )
        if saved:
            order, early_stop = self.order(state.position), self.early_stop(state.position)
            state = guard_state.resumed(state, found, order, early_stop, self.chance_loss)
        return state, found

    def _validation_in_force(self, saved: Saved | None, found: list[Difference]) -> str:
        """A run that stopped early stays finished, although its release left sources of weight 0 unscored."""
        data = self.recipe.data
        is_same = not any(each.effect > Effect.HARMLESS or each.key == "eval.tokens" for each in found)
        has_stopped = saved and saved.manifest.has_stopped_early(self.recipe.eval.patience)
        has_unused = isinstance(data.validation, float) and not all(map(data.uses, data.sources))
        if saved and not saved.branch and has_stopped and is_same and has_unused:
            return saved.manifest.fingerprints.get("validation", self.scored_on)
        return self.scored_on

    def last_step(self, position: Position) -> int:
        return last_step(self.recipe, position, self.corpus.epoch_samples)

    def is_finished(self, state: RunState) -> bool:
        """Refuses a recipe that ends before the step at which the run stands."""
        last = self.last_step(state.position)
        check_not_over(state.position, last)
        return last == state.position.step or state.has_stopped_early(self.recipe.eval.patience)

    def rate(self, position: Position, last_step: int) -> Callable[[int], float]:
        """The learning rate of the step that brings the run to so many tokens."""
        schedule, own = Schedule.of(self.recipe, position, last_step), self.intent.custom.schedule
        return (lambda tokens: float(own(tokens, schedule.total_tokens))) if own else schedule.lr

    def decay_start(self, position: Position) -> int | None:
        """The tokens after which a wsd decay begins. A longer run can branch from there."""
        schedule = Schedule.of(self.recipe, position, self.last_step(position))
        is_wsd = schedule.name == "wsd" and not self.intent.custom.schedule
        return int(schedule.decay_start) if is_wsd else None

    @property
    def chance_loss(self) -> float:
        """The loss of a uniform guess."""
        return math.log(self.intent.shape.vocab)

    def early_stop(self, position: Position) -> EarlyStop:
        schedule = Schedule.of(self.recipe, position, self.last_step(position))
        stages, own = self.order(position).stage_tokens, self.intent.custom.schedule
        return EarlyStop.of(self.recipe, schedule, stages, has_own_schedule=bool(own))

    def refuse_endless_repeats(self) -> None:
        """Only for a start. A run that has begun goes on, and so do the first release's branches."""
        saved = self.intent.saved
        goes_on = saved and (not saved.branch or guard_state.has_no_mixture(saved.manifest))
        if self.recipe.train.epochs is None and not goes_on:
            position = self.first_state(saved)[0].position
            check_epochs(self.order(position), position, self.last_step(position))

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


def open_job(intent: Intent, allowance: Allowance = UNLIMITED) -> Job:
    """Tokenises whatever the cache lacks, and downloads the weights that will be needed."""
    recipe = intent.recipe
    custom, vocab = intent.custom, intent.shape.vocab
    if intent.is_resuming:
        allowance = replace(allowance, reads_any_size=True)
    if custom.dataset is None and recipe.data.sources.get(NAME) == SOURCE:
        raise InputError(f"{recipe.output} trains on a script's own dataset. Run that script again.")
    if custom.dataset is None:
        earlier = intent.saved.recipe.data if intent.saved else None
        check_shared_files(recipe.data, earlier)
        corpus = open_corpus(recipe.data, intent.tokenizer, vocab, allowance, intent.commits)
        check_shared_tokens(recipe.data, corpus.fingerprints, earlier)
        if recipe.data.mask_documents and not intent.saved:
            check_document_ends(corpus, recipe.data.eos_id)
    else:
        corpus = DatasetCorpus(recipe.data, custom.dataset, custom.validation, vocab)
    if intent.saved is None and (first := first_weights(recipe, intent.commits)):
        intent = _with_weights(intent, first)
    _ = intent.fingerprints
    if recipe.eval.patience and not corpus.validation(recipe.eval.tokens):
        raise SettingError(
            "eval.patience",
            "eval.patience is set, but the run is never evaluated. Hold out at least one sample with "
            "data.validation.",
        )
    if intent.saved:  # After that refusal, which must not stop a branch that is under way.
        corpus.exclude_trained(intent.saved.manifest.position, intent.saved.recipe.data.seq_len)
    if recipe.schedule.warmup_steps is None:
        steps = last_step(recipe, Position(), corpus.epoch_samples)
        recipe = with_warmup(recipe, default_warmup_steps(recipe, steps))
    return Job(intent, recipe, corpus)


def _with_weights(intent: Intent, first: Origin) -> Intent:
    """Download the initial weights, and add the constants that are stored among them to the model."""
    if not first.run:
        download_weights(first.source, first.commit)
    if not isinstance(intent.shape, ModelShape):
        return replace(intent, shape=first.with_constants(intent.shape))
    if not first.run:
        check_output_biases(first.source, first.commit)
    return intent
