"""Stored samples as text for people to read."""

import itertools
import re

import numpy as np
from numpy.typing import NDArray

from launcher.data.rows import ids_of
from launcher.data.tokenizer import Tokenizer

# Scraped text can hold escape sequences, which a terminal would obey.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def decoded(stored: NDArray[np.int64], tokenizer: Tokenizer) -> str:
    """An id that the tokenizer lacks is shown as its number, where the library would drop it."""
    runs = itertools.groupby(ids_of(stored).tolist(), key=lambda token: token < tokenizer.vocab_size)
    return "".join(
        tokenizer.decode(ids) if known else "".join(f"<id {token}>" for token in ids) for known, ids in runs
    )


def for_terminal(stored: NDArray[np.int64], tokenizer: Tokenizer | None) -> str:
    if tokenizer is None:
        return " ".join(map(str, stored.tolist()))
    stretches = np.split(stored, np.flatnonzero(np.diff(stored < 0)) + 1)
    text = "".join(
        f"<no loss>{decoded(each, tokenizer)}</no loss>" if each[0] < 0 else decoded(each, tokenizer)
        for each in stretches
    )
    return _CONTROL.sub(lambda control: f"\\x{ord(control[0]):02x}", text)
