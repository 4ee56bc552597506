"""Load a trained model in one process, to score it, sample from it or use it in a script."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from launcher.checkpoint.hf_import import has_weights
from launcher.checkpoint.store import open_final
from launcher.checkpoint.tokens import with_earlier_tokens
from launcher.core.errors import InputError
from launcher.core.hub import Commits
from launcher.data.corpus import WholeSource, open_corpus
from launcher.data.own_dataset import NAME, SOURCE
from launcher.data.readers.files import is_unicode
from launcher.data.readers.selection import SCORED_KEY
from launcher.data.tokenizer import Tokenizer
from launcher.engines.base import DTYPES
from launcher.engines.fsdp import FrozenModel
from launcher.evaluate.evaluator import Evaluator, Rows, Sampling
from launcher.model.attention import for_inference, preferring
from launcher.model.loss import Distillation, NextToken, Objective, with_first_token
from launcher.model.parts import logits_of
from launcher.parallel.mesh import DistributedContext
from launcher.pretrained.source import ModelSource
from launcher.pretrained.teacher import shared_vocab
from launcher.recipe.schema import masked_end
from launcher.recipe.sections import Source
from pretrain_kernels.distillation import Blend

_TOKENS_AT_ONCE = 4096


class TrainedModel:
    """A checkpoint's model. Calling it maps tokens [rows, length] to logits [rows, length, vocabulary]."""

    def __init__(
        self,
        run: str | Path,
        *,
        device: str | torch.device | None = None,
        precision: str | None = None,
        trust_code: Collection[str] = (),
    ) -> None:
        """Load it: by default on a GPU in the run's precision, and without a GPU in fp32."""
        saved = open_final(Path(run).expanduser())
        self.checkpoint, self.step, self.recipe = saved.folder, saved.manifest.position.step, saved.recipe
        self._source, self._trusted = ModelSource("RUN", str(run), saved), trust_code
        assert self.recipe.model.vocab is not None, "a saved recipe has it"
        self._vocab = self.recipe.model.vocab
        self._data_fingerprints, self.device = saved.manifest.sources, _checked_device(device)
        self._commits = Commits(saved.manifest.commits)
        precision = precision or ("fp32" if self.device.type == "cpu" else self.recipe.train.precision)
        if precision not in DTYPES:
            raise InputError(f"The precision is {precision}, but must be fp32, bf16 or fp16.")
        self._precision = precision
        self._attention = for_inference(self.recipe.train.attention, DTYPES[precision], self.device)
        self.tokenizer = self._source.tokenizer
        self._model = self._load(self._source)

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
        encoded = self._require_tokenizer().encode_prompts([prompt])
        sampling = Sampling(tokens, temperature, top_k, seed)
        return self._evaluator(NextToken(fused=True)).write(encoded, sampling, self.recipe.data.seq_len)[0]

    def evaluate(
        self,
        data: str | Path | None = None,
        *,
        text_field: str = "text",
        tokens: int | None = None,
        teacher: str | Path | None = None,
    ) -> dict[str, float]:
        """Score the run's validation data, or all of `data`. With `teacher`, also compare the two models."""
        if tokens is not None and tokens < 1:
            raise InputError(f"tokens is {tokens}, but must be at least 1.")
        rows: Mapping[str, Rows]
        with _without_recipe_keys():
            if data:
                source = Source(path=str(data), text_field=text_field)
                rows = {"": WholeSource(self.recipe.data, source, self.tokenizer, self._vocab, tokens)}
            else:
                rows = self._held_out(tokens or self.recipe.eval.tokens)
            objective = self._distillation(str(teacher)) if teacher else NextToken(fused=True)
        return self._evaluator(objective).scores(rows)

    def _held_out(self, tokens: int) -> Mapping[str, Rows]:
        data = with_earlier_tokens(self.recipe, self._source.run).data
        advice = "Give a file to score with --data."
        if data.sources.get(NAME) == SOURCE:
            raise InputError(f"{self.recipe.output} was trained on a script's own dataset. {advice}")
        corpus = open_corpus(data, self.tokenizer, self._vocab, commits=self._commits)
        if saved := self._source.run:
            corpus.exclude_trained(saved.manifest.position, saved.recipe.data.seq_len)
        if not (rows := corpus.validation(tokens)):
            raise InputError(f"{self.recipe.output} holds no data out. {advice}")
        # If a source has changed, its held-out part may now be text that the model was trained on.
        for name in rows.keys() & corpus.fingerprints:
            if corpus.fingerprints[name] != self._data_fingerprints.get(name):
                raise InputError(
                    f"{data.sources[name].path} has changed since {self.recipe.output} was trained on it, so "
                    f"what was held out is no longer known. {advice}"
                )
        return rows

    def _distillation(self, source: str) -> Objective:
        distill = self.recipe.distill
        revision = distill.revision if distill and distill.teacher == source else None
        teacher = ModelSource.open("--teacher", source, self._commits.of_model(source, revision, has_weights))
        teacher = replace(teacher, gets_bos=distill is None or distill.bos)
        blend = Blend(1.0, 1.0, shared_vocab(teacher, self.tokenizer, self._vocab, self.recipe.data.seq_len))
        return Distillation(with_first_token(self._load(teacher), teacher.bos_id()), blend, fused=True)

    def _load(self, source: ModelSource) -> FrozenModel:
        spec = source.model_spec(self._trusted)
        model = spec.build(self.device, self._precision, eos_id=masked_end(self.recipe.data))
        with source.weights(spec) as weights, preferring(self._attention):
            return FrozenModel(model, weights, DTYPES[self._precision], self.device)

    def _evaluator(self, objective: Objective) -> Evaluator:
        rows = max(1, _TOKENS_AT_ONCE // self.recipe.data.seq_len)
        world = DistributedContext.alone(self.device)
        return Evaluator(
            self._model.evaluating, objective, world, rows, self.tokenizer, attention=self._attention
        )

    def _require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise InputError(
                f"{self.checkpoint} was trained on token files without a tokenizer, so it cannot "
                "write text. Export it, and add the tokenizer that made those files."
            )
        return self.tokenizer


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
