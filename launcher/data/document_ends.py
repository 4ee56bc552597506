"""Deciding which token, if any, to put after the documents of pre-tokenised data."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from launcher.data.stream import Tokens
from launcher.data.tokenizer import Tokenizer
from launcher.errors import SettingError

# An id that documents hold more often than this, such as a line break's, is not an end token.
_MOST_INSIDE_A_DOCUMENT = 2
# Sequences of one length are packed if at least this share of them holds an end token.
_PACKED_SHARE = 0.25


@dataclass(frozen=True)
class EndToken:
    """What the recipe and its tokenizer say about the token that ends a document."""

    eos_id: int | None = None
    special_ids: tuple[int, ...] = ()
    tokenizer_ids: int | None = None

    @classmethod
    def of(cls, eos_id: int | None, tokenizer: Tokenizer | None) -> Self:
        if tokenizer is None:
            return cls(eos_id)
        special_ids = tuple(sorted(tokenizer.special_ids().values()))
        return cls(tokenizer.eos_id if eos_id is None else eos_id, special_ids, tokenizer.vocab_size)

    def is_special(self, token: int) -> bool:
        """Whether it is known that no text gives this id."""
        is_beyond = self.tokenizer_ids is not None and token >= self.tokenizer_ids
        return is_beyond or token == self.eos_id or token in self.special_ids

    def choose(self, path: Path, documents: Sequence[Tokens], *, same_length: bool) -> int | None:
        """The id to put after each of a file's documents that does not end in it. None: add nothing.

        `documents` is a sample of the file's. None of them is empty.
        """
        if not documents:
            return None
        last = int(documents[0][-1])
        all_end_alike = all(each[-1] == last for each in documents)
        if all_end_alike and self.is_special(last):
            return last
        if self.eos_id is None:
            inside = sum(np.count_nonzero(each[1:-1] == last) for each in documents)
            if len(documents) == 1:
                return None
            if all_end_alike and inside <= _MOST_INSIDE_A_DOCUMENT * len(documents):
                return last
            raise SettingError(
                "data.eos_id",
                f"The documents of {path} have no end token, so they would run into one another. Set "
                "data.eos_id to the id to put after each, or data.tokenizer to the tokenizer that made them.",
            )
        if all(each[0] == self.eos_id for each in documents):
            return None  # It is before each document instead, as in llm.c.
        holding = sum(1 for each in documents if self.eos_id in each[:-1])
        if same_length and holding >= _PACKED_SHARE * len(documents):
            return None
        return self.eos_id
