"""Every token of a source, as rows to score."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from launcher.data.corpus import open_corpus
from launcher.data.tokenizer import Tokenizer
from launcher.recipe.schema import Data, Source

KEY = "data.sources.scored"


class WholeSource(Sequence[NDArray[np.int64]]):
    """Each token but the first is a target once. The last row is padded with tokens that are none."""

    def __init__(
        self, data: Data, source: Source, tokenizer: Tokenizer | None, vocab: int, most: int | None
    ) -> None:
        alone = {"sources": {"scored": source}, "stages": (), "validation": 0.0, "seq_len": 1}
        self._stream = open_corpus(data.model_copy(update=alone), tokenizer, vocab).splits["scored"].stream
        self._seq_len, self._end = data.seq_len, min(len(self._stream), (most or len(self._stream)) + 1)

    def __len__(self) -> int:
        return -(-(self._end - 1) // self._seq_len)

    def __getitem__(self, row: Any) -> Any:
        start = range(len(self))[row] * self._seq_len
        tokens = self._stream.read(start, min(start + self._seq_len + 1, self._end))
        return np.pad(tokens, (0, self._seq_len + 1 - len(tokens)), constant_values=~0)
