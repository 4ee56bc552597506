"""Score validation data and sample text, on every rank of a run."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from launcher.data.stream import NO_LOSS, ids_of, inputs_and_targets
from launcher.data.tokenizer import Tokenizer
from launcher.model.attention import preferring
from launcher.model.loss import Objective
from launcher.model.parts import logits_of
from launcher.parallel.mesh import DistributedContext, Meshes
from launcher.recipe.sections import Eval

LogitsAt = Callable[[Tensor, Tensor], Tensor]
"""Maps tokens [rows, length] and one position per row to the logits there, [rows, vocabulary]."""
Rows = Sequence[NDArray[np.int64]]
"""Samples in their stored form, the same on every rank."""

_PROMPT_TOKENS = 16


@dataclass(frozen=True)
class Sampling:
    tokens: int
    temperature: float = 1.0
    """0 always takes the likeliest token."""
    top_k: int | None = None
    seed: int = 0


@dataclass
class Evaluator:
    evaluating: Callable[[], AbstractContextManager[Callable[..., Tensor]]]
    objective: Objective
    world: DistributedContext
    micro_batch: int
    tokenizer: Tokenizer | None
    meshes: Meshes = field(default_factory=Meshes)
    attention: str | None = None
    _text_bytes: dict[tuple[str, int], int] = field(default_factory=dict)
    """A cache of the UTF-8 size of this rank's rows of each source, since decoding is slow."""

    def scores(self, sources: Mapping[str, Rows]) -> dict[str, float]:
        """Return the metrics by name: means over all target tokens, and each named source's loss."""
        names = ("tokens", "bytes", *self.objective.score_names)
        totals = torch.zeros(len(sources), len(names), dtype=torch.float64, device=self.world.device)
        with self._model() as model:
            for total, (name, rows) in zip(totals, sources.items(), strict=True):
                # Every rank of a tensor group adds the other sums, so scale the bytes to match.
                total[1] = self._bytes(name, rows) * self.meshes.dims.tp
                for inputs, targets in self._own_batches(rows):
                    total[0] += (targets != NO_LOSS).sum()
                    total[2:] += model(inputs, self.objective.scoring(inputs, targets))
                    self.world.report_progress()
        if self.world.size > 1:
            dist.all_reduce(totals)
        sums = dict(zip(names, totals.sum(0), strict=True))
        means = {name: sums[name] / sums["tokens"] for name in self.objective.score_names}
        means["perplexity"] = means["loss"].exp()
        if self.tokenizer:
            means["bits_per_byte"] = sums["loss"] / math.log(2) / sums["bytes"]
        means |= {f"loss/{name}": own[2] / own[0] for name, own in zip(sources, totals, strict=True) if name}
        return {f"eval_{name}": mean.item() for name, mean in means.items()}

    def samples(self, settings: Eval, held_out: Mapping[str, Rows], context: int) -> list[dict[str, str]]:
        """Return each prompt with its continuation. The random seed is the same each time."""
        if self.tokenizer is None or not settings.samples:
            return []
        prompts = (
            self.tokenizer.encode_prompts(settings.prompts)
            or [
                ids_of(rows[number])[:_PROMPT_TOKENS].tolist()
                for number in range(settings.samples)
                for rows in held_out.values()
                if number < len(rows)
            ][: settings.samples]
        )
        if not prompts:
            return []
        sampling = Sampling(settings.sample_tokens, top_k=50)
        columns = {"prompt": [self.tokenizer.decode(prompt) for prompt in prompts]}
        columns["text"] = self.write(prompts, sampling, context)
        if teacher := self.objective.teacher:
            as_teacher = replace(self, evaluating=lambda: nullcontext(teacher))
            columns["teacher"] = as_teacher.write(prompts, sampling, context)
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def write(self, prompts: Sequence[Sequence[int]], sampling: Sampling, context: int) -> list[str]:
        """Continue each prompt up to the end-of-text token. All ranks must pass the same prompts."""
        assert self.tokenizer
        end = self.tokenizer.eos_id
        with self._model() as model:

            def logits_at(tokens: Tensor, positions: Tensor) -> Tensor:
                self.world.report_progress()
                if self.meshes.ranks > 1:
                    tokens = F.pad(tokens, (0, -tokens.shape[1] % self.meshes.ranks))
                    return model(
                        self.world.put(tokens),
                        partial(self.meshes.logits_at, places=self.world.put(positions)),
                    )
                rows = torch.arange(len(tokens))
                return model(
                    self.world.put(tokens), lambda hidden, weight: logits_of(hidden[rows, positions], weight)
                )

            # An empty prompt is the start of a document.
            prompts = [prompt or [end] for prompt in prompts]
            written = generate(logits_at, prompts, sampling, context=context, vocab=self.tokenizer.vocab_size)
        return [self.tokenizer.decode(ids[: [*ids, end].index(end)]) for ids in written]

    @contextmanager
    def _model(self) -> Iterator[Callable[..., Tensor]]:
        # Eagerly: graphs without gradients, and for each other shape, would all be compiled anew.
        with self.evaluating() as model, torch.compiler.set_stance("force_eager"), preferring(self.attention):
            yield model

    def _own_batches(self, rows: Rows) -> Iterator[tuple[Tensor, Tensor]]:
        rank, size = self.meshes.dims.batch_rank(self.world.rank), self.meshes.dims.batch_ranks
        for first in range(0, len(rows), size * self.micro_batch):
            mine = range(first + rank, min(first + size * self.micro_batch, len(rows)), size)
            # A rank with nothing left must still take part in gathering the weights.
            pair = inputs_and_targets(np.stack([rows[i] for i in mine or [0]]))
            inputs, targets = (self.world.put(torch.from_numpy(part)) for part in pair)
            yield inputs, self.meshes.own_positions(targets if mine else torch.full_like(targets, NO_LOSS))

    def _bytes(self, name: str, rows: Rows) -> int:
        if self.tokenizer and (name, len(rows)) not in self._text_bytes:
            own = (rows[i][1:] for i in range(self.world.rank, len(rows), self.world.size))
            added = [*self.tokenizer.start_ids, self.tokenizer.eos_id]
            texts = (self.tokenizer.decode(ids[(ids >= 0) & ~np.isin(ids, added)]) for ids in own)
            # A character cut by a sample's edge decodes to U+FFFD, which has more bytes than the fragment.
            self._text_bytes[name, len(rows)] = sum(len(t.replace("\ufffd", "?").encode()) for t in texts)
        return self._text_bytes.get((name, len(rows)), 0)


def generate(
    logits_at: LogitsAt, prompts: Sequence[Sequence[int]], sampling: Sampling, *, context: int, vocab: int
) -> list[list[int]]:
    """Generate exactly `sampling.tokens` ids below `vocab` for each prompt, so that ranks stay in step.

    The model sees the last `context` tokens of a row, padded on the right, where attention cannot look.
    """
    rows, random = [list(prompt) for prompt in prompts], torch.Generator().manual_seed(sampling.seed)
    for _ in range(sampling.tokens):
        seen = [torch.tensor(row[-context:]) for row in rows]
        padded = torch.nn.utils.rnn.pad_sequence(seen, batch_first=True)
        logits = logits_at(padded, torch.tensor([len(row) - 1 for row in seen]))
        for row, token in zip(
            rows, _sample_tokens(logits[:, :vocab].float().cpu(), sampling, random), strict=True
        ):
            row.append(token)
    return [row[len(prompt) :] for row, prompt in zip(rows, prompts, strict=True)]


def _sample_tokens(logits: Tensor, sampling: Sampling, random: torch.Generator) -> list[int]:
    logits = logits.nan_to_num()  # A diverged model may write nonsense, but must not end the run here.
    if sampling.temperature == 0:
        return logits.argmax(1).tolist()
    top, ids = logits.topk(min(sampling.top_k or logits.shape[1], logits.shape[1]))
    probabilities = ((top.double() - top[:, :1]) / sampling.temperature).softmax(1)
    return ids.gather(1, torch.multinomial(probabilities, 1, generator=random))[:, 0].tolist()
