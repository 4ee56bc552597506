"""A trained model in one process: to score it, to sample from it, or to use it in a script."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn

from launcher.checkpoint.saved import open_final
from launcher.data.corpus import open_corpus
from launcher.data.tokenizer import Tokenizer, load_tokenizer
from launcher.data.whole_source import KEY, WholeSource
from launcher.engines.base import DTYPES
from launcher.engines.build import network_of
from launcher.engines.frozen import Frozen
from launcher.errors import InputError, SettingError
from launcher.model.documents import check_masking
from launcher.model.generate import Sampling
from launcher.model.network import logits_of
from launcher.origins.origin import Origin
from launcher.origins.teacher import shared_vocab
from launcher.recipe.checks import document_end
from launcher.recipe.schema import Source
from launcher.recipe.shape import ModelShape
from launcher.train.evaluation import Evaluator, Rows
from launcher.train.objective import Distillation, NextToken, Objective, with_first_token
from launcher.train.world import World
from pretrain_kernels.distillation import Blend

_TOKENS_AT_ONCE = 4096


class TrainedModel:
    """Calling it with tokens [rows, length] gives the logits [rows, length, vocabulary]."""

    def __init__(
        self,
        run: str | Path,
        *,
        device: str | torch.device | None = None,
        precision: str | None = None,
        trust_code: Collection[str] = (),
    ) -> None:
        """By default it runs on a GPU in the run's precision if there is one, and otherwise in fp32."""
        saved = open_final(Path(run).expanduser())
        self.checkpoint, self.step, self.recipe = saved.folder, saved.manifest.position.step, saved.recipe
        self._origin, self._trusted = Origin("RUN", str(run), saved), trust_code
        self.device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        precision = precision or ("fp32" if self.device.type == "cpu" else self.recipe.train.precision)
        if precision not in DTYPES:
            raise InputError(f"The precision is {precision}, but must be fp32, bf16 or fp16.")
        self._precision = precision
        self.tokenizer = load_tokenizer(spec) if (spec := self._origin.tokenizer) else None
        self._model = self._load(self._origin)

    @property
    def module(self) -> nn.Module:
        """It holds the weights, under their names in the checkpoint."""
        return self._model.module

    def __call__(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self._model(tokens.to(self.device), logits_of)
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
        """What follows the prompt, up to the end of the document. Temperature 0 is greedy."""
        encoded = [ids.tolist() for ids in self._needed_tokenizer().encode([prompt])]
        sampling = Sampling(tokens, temperature, top_k, seed)
        return self._evaluator(NextToken(fused=True)).write(encoded, sampling, self.recipe.data.seq_len)[0]

    def evaluate(
        self,
        data: str | Path | None = None,
        *,
        text_field: str = "text",
        tokens: int | None = None,
        teacher: str | None = None,
    ) -> dict[str, float]:
        """Scores on the run's validation data, or on all of `data`. With a teacher, how alike the two are."""
        recipe, vocab = self.recipe, self._origin.vocab
        assert vocab is not None, "a saved recipe has it"
        rows: Mapping[str, Rows]
        with _without_keys():
            if data:
                rows = {
                    "": WholeSource(
                        recipe.data,
                        Source(path=str(data), text_field=text_field),
                        self.tokenizer,
                        vocab,
                        tokens,
                    )
                }
            else:
                rows = open_corpus(recipe.data, self.tokenizer, vocab).validation(
                    tokens or recipe.eval.tokens
                )
            if not rows:
                raise InputError(f"{recipe.output} holds no data out. Give a file to score with --data.")
            objective: Objective = NextToken(fused=True)
            if teacher:
                other = Origin.open("--teacher", teacher)
                blend = Blend(1.0, 1.0, shared_vocab(other, self.tokenizer, vocab, recipe.data.seq_len))
                objective = Distillation(
                    with_first_token(self._load(other), other.bos_id()), blend, fused=True
                )
        return self._evaluator(objective).scores(rows)

    def _load(self, origin: Origin) -> Frozen:
        blueprint, data = origin.blueprint(self._trusted), self.recipe.data
        if data.mask_documents and isinstance(blueprint, ModelShape):
            check_masking(self.device, self._precision, blueprint.head_dim, 0.0)
        network = network_of(blueprint, eos_id=document_end(data) if data.mask_documents else None)
        with origin.weights(blueprint) as fill:
            return Frozen(network, fill, DTYPES[self._precision], self.device)

    def _evaluator(self, objective: Objective) -> Evaluator:
        rows = max(1, _TOKENS_AT_ONCE // self.recipe.data.seq_len)
        return Evaluator(self._model.evaluating, objective, World.alone(self.device), rows, self.tokenizer)

    def _needed_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise InputError(
                f"{self.checkpoint} was trained on token files without a tokenizer, so it cannot "
                "write text. Export it, and add the tokenizer that made those files."
            )
        return self.tokenizer


@contextmanager
def _without_keys() -> Iterator[None]:
    """There is no recipe file whose line an error could name."""
    try:
        yield
    except SettingError as error:
        raise InputError(error.message.replace(f"{KEY}.path", "--data").replace(KEY, "--data")) from None
