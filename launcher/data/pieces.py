"""Tokenising a document in pieces of bounded size, with the same ids as for the whole.

A tokenizer needs about a hundred bytes for each character, and a text file may be one document of gigabytes.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from launcher.data.rows import ids_of
from launcher.data.tokenizer import Tokenizer

PIECE_CHARS = 1 << 17
MAX_PIECE_CHARS = 1 << 24

_CONTEXT_CHARS = 256
_TRIES = 16
# Where tokenizers most likely split: before a space, then where a word ends or begins, then anywhere.
_LIKELY_CUTS = [re.compile(pattern, re.DOTALL) for pattern in (r"(?<=\S) ", r"\b", r".")]


class Piece(NamedTuple):
    """A document, or part of one."""

    text: str
    ends_document: bool
    prompt_chars: int = 0
    """The first characters, which get no loss."""
    context_chars: int = 0
    """The first characters, which the piece before it ended with. Their tokens are not kept.

    Without them, a tokenizer that puts a space before a text would put one at each cut.
    """


class NoCut(Exception):
    """A stretch of MAX_PIECE_CHARS has no place where cutting it keeps its ids."""


class Cutter:
    """Takes the pieces of one document after another, and cuts them anew where that changes no id."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._text, self._prompt_chars, self._context_chars = "", 0, 0

    def add(self, piece: Piece) -> Iterator[Piece]:
        if not self._text:
            if piece.ends_document and len(piece.text) <= PIECE_CHARS:
                yield piece
                return
            self._prompt_chars = piece.prompt_chars
        for start in range(0, len(piece.text), PIECE_CHARS):
            self._text += piece.text[start : start + PIECE_CHARS]
            if len(self._text) > max(PIECE_CHARS, 4 * _CONTEXT_CHARS) and (cut := self._find_cut()):
                yield Piece(self._text[:cut], False, min(self._prompt_chars, cut), self._context_chars)
                kept = cut - _CONTEXT_CHARS
                self._text, self._prompt_chars = self._text[kept:], max(self._prompt_chars - kept, 0)
                self._context_chars = _CONTEXT_CHARS
            if len(self._text) > MAX_PIECE_CHARS:
                raise NoCut(self._text[-40:])
        if piece.ends_document:
            yield Piece(self._text, True, self._prompt_chars, self._context_chars)
            self._text, self._prompt_chars, self._context_chars = "", 0, 0

    def _find_cut(self) -> int | None:
        last = len(self._text) - _CONTEXT_CHARS
        first = max(last - 16 * _CONTEXT_CHARS, 2 * _CONTEXT_CHARS)
        # Unigram settles ties by rounding errors that add up along a word, which no short test can show.
        only_between_words = self._tokenizer.is_unigram and len(self._text) < MAX_PIECE_CHARS // 4
        for pattern in _LIKELY_CUTS[:1] if only_between_words else _LIKELY_CUTS:
            for _, match in zip(range(_TRIES), pattern.finditer(self._text, first, last), strict=False):
                if self._keeps_ids(match.start()):
                    return match.start()
        return None

    def _keeps_ids(self, cut: int) -> bool:
        """Whether a token ends here, and what follows has the same ids wherever the text began.

        Within a long number or a row of dashes it has not, since those are split by counting.
        """
        after = self._text[cut : cut + _CONTEXT_CHARS]
        befores = [self._text[cut - _CONTEXT_CHARS - more : cut] for more in (0, 1, _CONTEXT_CHARS - 1)]
        following = set()
        for before in befores:
            alone, joined, shorter = self._tokenizer.encode([before, before + after, before + after[:-1]])
            if not all(np.array_equal(ids[: len(alone)], alone) for ids in (joined, shorter)):
                return False
            following.add(joined[len(alone) :].tobytes())
        return len(following) == 1


def encode_pieces(tokenizer: Tokenizer, pieces: Sequence[Piece]) -> NDArray[np.int32]:
    """Their ids, joined. A document that has its start or end token already gets no second one."""
    start, end = np.array(tokenizer.start_ids, np.int32), np.array([tokenizer.eos_id], np.int32)
    encoded = tokenizer.encode([piece.text for piece in pieces], [piece.prompt_chars for piece in pieces])
    parts = [end[:0]]
    for piece, ids in zip(pieces, encoded, strict=True):
        if piece.context_chars:
            ids = ids[len(tokenizer.encode([piece.text[: piece.context_chars]])[0]) :]
        elif len(start) and not np.array_equal(ids_of(ids[: len(start)]), start):
            parts.append(~start if piece.prompt_chars else start)
        parts.append(ids)
        if piece.ends_document and not (len(ids) and ids[-1] == tokenizer.eos_id):
            parts.append(end)
    return np.concatenate(parts)
