"""Load a trained model in one process, to score it, sample from it or use it in a script."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from launcher.checkpoint.export_config import carried_parent_files, exported_context
from launcher.checkpoint.export_folder import model_in
from launcher.checkpoint.hf_import import has_weights
from launcher.checkpoint.manifest import read_extra_files
from launcher.checkpoint.saved import SavedCheckpoint, open_final
from launcher.checkpoint.store import identity_of
from launcher.checkpoint.tokens import with_saved_data
from launcher.core.commits import Commits
from launcher.core.errors import InputError, SettingError
from launcher.data.corpus import WholeSource, open_corpus, open_scored
from launcher.data.own_dataset import NAME, SOURCE
from launcher.data.read_ahead import ahead_if_remote
from launcher.data.readers.files import is_unicode
from launcher.data.readers.selection import SCORED_KEY
from launcher.data.run_files import RESTORE_FILES
from launcher.data.sources import scored_source
from launcher.data.stream import ids_of
from launcher.engines.base import DTYPES
from launcher.engines.fsdp import FrozenModel
from launcher.evaluate.evaluator import Evaluator
from launcher.evaluate.sampling import CachedLogits, Sampling, generate
from launcher.evaluate.suite import Rows, Suite, open_task
from launcher.model.attention import for_inference, preferring
from launcher.model.loss import Distillation, NextToken, Objective, with_first_token
from launcher.model.parts import logits_of
from launcher.model.spec import ModelSpec
from launcher.parallel.mesh import DistributedContext
from launcher.pretrained.source import ModelSource
from launcher.pretrained.teacher import shared_vocab
from launcher.recipe.schema import masked_end
from launcher.recipe.sections import Data, Train
from pretrain_kernels.distillation import Blend

_TOKENS_AT_ONCE = 4096
_LONGEST_ROW = 2048


class TrainedModel:
    """A loaded model. Calling it maps tokens [rows, length] to logits [rows, length, vocabulary]."""

    def __init__(
        self,
        model: str | Path | ModelSource,
        *,
        device: str | torch.device | None = None,
        precision: str | None = None,
        trust_code: Collection[str] = (),
        mask_documents: bool = False,
    ) -> None:
        """Load it: by default on a GPU in the run's precision, and without a GPU in fp32.

        `mask_documents` is for a model that comes from no run, and applies if our decoder can hold it.
        """
        self._source = source = model if isinstance(model, ModelSource) else ModelSource.named(str(model))
        self._run, self._trusted, self.device = run_of(source), trust_code, _checked_device(device)
        self.step = step_of(source)
        self.recipe = self._run.recipe if self._run else None
        """The recipe of the run that it comes from, if that is known."""
        self._data = self.recipe.data if self.recipe else Data(sources={}, seq_len=row_length(source))
        self._commits = Commits(self._run.manifest.commits if self._run else {})
        train = self.recipe.train if self.recipe else Train()
        precision = precision or ("fp32" if self.device.type == "cpu" else train.precision)
        if precision not in DTYPES:
            raise InputError(f"The precision is {precision}, but must be fp32, bf16 or fp16.")
        self._precision = precision
        self._attention = for_inference(train.attention, DTYPES[precision], self.device)
        self.tokenizer = source.tokenizer
        spec = source.model_spec(trust_code)
        if mask_documents and not self.recipe and spec.shape and self.tokenizer:
            masking = {"mask_documents": True, "eos_id": self.tokenizer.eos_id}
            self._data = self._data.model_copy(update=masking)
        self.masks_documents = self._data.mask_documents
        self._model, self._vocab = self._load(source, spec), spec.vocab

    @property
    def module(self) -> nn.Module:
        """The module that holds the weights, under their names in the checkpoint."""
        return self._model.module

    def __call__(self, tokens: Tensor | Sequence[Sequence[int]]) -> Tensor:
        tokens = torch.as_tensor(tokens)
        if tokens.ndim != 2 or tokens.is_floating_point() or not tokens.numel():
            raise InputError(
                f"The tokens are {tokens.dtype} of shape {list(tokens.shape)}. Give integers [rows, length]."
            )
        tokens = tokens.to(self.device, torch.int64)
        # On a GPU, an id out of range would leave the process unable to use the device.
        if not 0 <= (low := int(tokens.min())) <= (high := int(tokens.max())) < self._vocab:
            raise InputError(
                f"The tokens run from {low} to {high}, but the model has 0 to {self._vocab - 1}."
            )
        with preferring(self._attention):
            logits: Tensor = self._model(tokens, logits_of)
        return logits

    def generate(
        self,
        prompt: str,
        *,
        tokens: int = 100,
        temperature: float = 0.8,
        top_k: int | None = 50,
        seed: int = 0,
    ) -> str:
        """Continue the prompt up to the end of the document. Temperature 0 is greedy."""
        if tokens < 1 or not temperature >= 0 or (top_k or 0) < 0:
            raise InputError("tokens must be at least 1, and temperature and top_k at least 0.")
        if not is_unicode(prompt):
            raise InputError("The prompt is not valid Unicode. Give it in UTF-8.")
        if (tokenizer := self.tokenizer) is None:
            raise InputError(
                f"{self._source.source} was trained without a tokenizer, or has lost it, so it cannot write "
                "text. Add the tokenizer that made its token files to its export."
            )
        prompts, context = tokenizer.encode_prompts([prompt]), self._source.context
        sampling = Sampling(tokens, temperature, top_k, seed)
        if not CachedLogits.supports(self.module):
            return self._evaluator(context).write(prompts, sampling, context)[0]
        with preferring(self._attention):
            logits_at = CachedLogits(self.module, self.device)
            return generate(logits_at, prompts, sampling, tokenizer, context, stops_early=True)[0]

    def evaluate(
        self,
        data: str | Path | None = None,
        *,
        text_field: str = "text",
        tokens: int | None = None,
        teacher: str | Path | None = None,
        seq_len: int | None = None,
        validation_of: SavedCheckpoint | None = None,
    ) -> dict[str, float]:
        """Score the run's validation data, or all of `data`. With `teacher`, also compare the two models.

        `seq_len` is the length of the rows of `data`. `validation_of` is another run, whose data to score.
        """
        if tokens is not None and tokens < 1:
            raise InputError(f"tokens is {tokens}, but must be at least 1.")
        seq_len = seq_len or self._data.seq_len
        rows: Mapping[str, Rows]
        with _without_recipe_keys():
            if data:
                source = {SCORED_KEY: scored_source(str(data), text_field)}
                stream = open_scored(source, self._data, self.tokenizer, self._vocab)[SCORED_KEY]
                rows = {"": ahead_if_remote(WholeSource(stream, seq_len, tokens), stream)}
            else:
                rows = self._held_out(validation_of or self._run, tokens)
                seq_len = len(next(iter(rows.values()))[0]) - 1
            if seq_len > (context := self._context):
                raise InputError(
                    f"The rows have {seq_len} tokens, but {self._source.source} takes {context}."
                )
            objective = self._distillation(str(teacher), seq_len) if teacher else None
        return self._evaluator(seq_len, objective).scores(rows)

    def score_tasks(self, tasks: Mapping[str, str | Path]) -> dict[str, float]:
        """Score multiple-choice tasks, given as in `eval.tasks`."""
        cache, context = self._data.cache, self._context
        opened = {
            name: open_task("--task", str(task), cache, self.tokenizer, self._vocab, context)
            for name, task in tasks.items()
        }
        return self._evaluator(_TOKENS_AT_ONCE).suite_scores(Suite(tasks=opened), _TOKENS_AT_ONCE)

    def row_loss(self, stored: NDArray[np.int64]) -> float:
        """Return the mean loss of one sample's targets, or NaN if it has none."""
        if (highest := int(ids_of(stored).max())) >= self._vocab or len(stored) - 1 > self._context:
            raise InputError(
                f"A sample has {len(stored) - 1} tokens and the id {highest}, but {self._source.source} "
                f"takes {self._context} tokens and ids below {self._vocab}."
            )
        return replace(self._evaluator(len(stored)), tokenizer=None).scores({"": [stored]})["eval_loss"]

    @cached_property
    def _context(self) -> int:
        """The context length that the model's config states, or that its export would."""
        if not (run := self._source.run):
            return self._source.context
        files = {**read_extra_files(run.folder, run.manifest), **carried_parent_files(run)}
        return exported_context(run.recipe.model, run.recipe.data.seq_len, files)

    def _held_out(self, run: SavedCheckpoint | None, tokens: int | None) -> Mapping[str, Rows]:
        advice = "For a loss, give a file to score with --data."
        if run is None:
            raise InputError(f"{self._source.source} has no validation data of its own. {advice}")
        recipe = run.recipe
        if recipe.data.sources.get(NAME) == SOURCE:
            raise InputError(f"{recipe.output} was trained on a script's own dataset. {advice}")
        tokenizer = ModelSource("RUN", recipe.output, run).tokenizer
        if tokenizer and not (self.tokenizer and self.tokenizer.has_tokens_of(tokenizer)):
            raise InputError(
                f"{self._source.source} has another tokenizer than {recipe.output}, so it cannot score that "
                f"run's validation tokens. {advice}"
            )
        data = with_saved_data(recipe, run).data
        try:
            corpus = open_corpus(data, tokenizer, self._vocab, commits=Commits(run.manifest.commits))
        except SettingError as error:
            cause = str(error).partition(RESTORE_FILES)[0].rstrip()
            raise InputError(
                f"{cause}\nThe run's paths start from the folder that it was started in. {advice}"
            ) from None
        corpus.exclude_trained(run.manifest.position, data.seq_len)
        if not (rows := corpus.validation(tokens or recipe.eval.tokens)):
            raise InputError(f"{recipe.output} holds no data out. {advice}")
        # If a source has changed, its held-out part may now be text that the model was trained on.
        for name in rows.keys() & corpus.fingerprints:
            if corpus.fingerprints[name] != run.manifest.sources.get(name):
                raise InputError(
                    f"{data.sources[name].path} has changed since {recipe.output} was trained on it, so what "
                    f"was held out is no longer known. {advice}"
                )
        return rows

    def _distillation(self, source: str, seq_len: int) -> Objective:
        distill = self.recipe.distill if self.recipe else None
        revision = distill.revision if distill and distill.teacher == source else None
        teacher = ModelSource.open("--teacher", source, self._commits.of_model(source, revision, has_weights))
        teacher = replace(teacher, gets_bos=distill is None or distill.bos)
        blend = Blend(1.0, 1.0, shared_vocab(teacher, self.tokenizer, self._vocab, seq_len))
        frozen = self._load(teacher, teacher.model_spec(self._trusted))
        return Distillation(with_first_token(frozen, teacher.bos_id()), blend, fused=True)

    def _load(self, source: ModelSource, spec: ModelSpec) -> FrozenModel:
        model = spec.build(
            self.device, self._precision, eos_id=masked_end(self._data) if spec.shape else None
        )
        with source.weights(spec) as weights, preferring(self._attention):
            return FrozenModel(model, weights, DTYPES[self._precision], self.device)

    def _evaluator(self, seq_len: int, objective: Objective | None = None) -> Evaluator:
        rows, world = max(1, _TOKENS_AT_ONCE // seq_len), DistributedContext.alone(self.device)
        objective = objective or NextToken(fused=True)
        return Evaluator(
            self._model.evaluating, objective, world, rows, self.tokenizer, attention=self._attention
        )


def run_of(model: ModelSource) -> SavedCheckpoint | None:
    """Return the model's checkpoint, or for an export in a run's folder, such as final/, that run's."""
    if model.run or model.commit or not (record := model_in(folder := Path(model.source).resolve())):
        return model.run
    with suppress(InputError):
        run = open_final(folder.parent)
        if record.is_from(identity_of(run.folder, run.manifest)):
            return run
    return None


def step_of(model: ModelSource) -> int | None:
    if model.run:
        return model.run.manifest.position.step
    record = None if model.commit else model_in(Path(model.source))
    return record.step if record and record.run else None


def row_length(model: ModelSource) -> int:
    """Return the length of the rows in which to score a model by default."""
    run = run_of(model)
    return run.recipe.data.seq_len if run else min(model.context, _LONGEST_ROW)


def _checked_device(asked: str | torch.device | None) -> torch.device:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    try:
        device = torch.device(asked or ("cuda" if gpus else "cpu"))
    except RuntimeError:
        raise InputError(f"The device is {asked}, which torch does not know. Use cpu or cuda.") from None
    if device.type == "cuda" and (device.index or 0) >= gpus:
        problem = f"{gpus} GPU(s) here. Use cuda" if gpus else "no GPU here. Use cpu"
        raise InputError(f"The device is {device}, but torch can use {problem}.")
    return device


@contextmanager
def _without_recipe_keys() -> Iterator[None]:
    """Make errors name `--data` in place of recipe keys, since there is no recipe file."""
    try:
        yield
    except InputError as error:
        lines = [line for line in str(error).splitlines() if f"{SCORED_KEY}.skip_broken" not in line]
        raise InputError(
            "\n".join(lines).replace(f"{SCORED_KEY}.path", "--data").replace(SCORED_KEY, "--data")
        ) from None
