"""Sampling text. There is no cache of keys and values, so that any model works, sharded or not."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

LogitsAt = Callable[[Tensor, Tensor], Tensor]
"""From tokens [rows, length] and a place in each row, to the logits there: [rows, vocabulary]."""


@dataclass(frozen=True)
class Sampling:
    tokens: int
    temperature: float = 1.0
    """0 always takes the likeliest token."""
    top_k: int | None = None
    seed: int = 0


def generate(
    logits_at: LogitsAt, prompts: Sequence[Sequence[int]], sampling: Sampling, *, context: int, vocab: int
) -> list[list[int]]:
    """Exactly `sampling.tokens` ids below `vocab` for each prompt, so that ranks stay in step.

    The model sees the last `context` tokens of a row, padded on the right, where attention cannot look.
    """
    rows, random = [list(prompt) for prompt in prompts], torch.Generator().manual_seed(sampling.seed)
    for _ in range(sampling.tokens):
        seen = [torch.tensor(row[-context:]) for row in rows]
        padded = torch.nn.utils.rnn.pad_sequence(seen, batch_first=True)
        logits = logits_at(padded, torch.tensor([len(row) - 1 for row in seen]))
        for row, token in zip(rows, _choose(logits[:, :vocab].float().cpu(), sampling, random), strict=True):
            row.append(token)
    return [row[len(prompt) :] for row, prompt in zip(rows, prompts, strict=True)]


def _choose(logits: Tensor, sampling: Sampling, random: torch.Generator) -> list[int]:
    logits = logits.nan_to_num()  # A diverged model may write nonsense, but must not end the run here.
    if sampling.temperature == 0:
        return logits.argmax(1).tolist()
    top, ids = logits.topk(min(sampling.top_k or logits.shape[1], logits.shape[1]))
    shares = ((top.double() - top[:, :1]) / sampling.temperature).softmax(1)
    return ids.gather(1, torch.multinomial(shares, 1, generator=random))[:, 0].tolist()
