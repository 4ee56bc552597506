"""Train on a dataset that a script passes in, instead of a recipe's sources. Each item is one sample."""

import hashlib
import math
import threading
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from launcher.core.errors import InputError
from launcher.data.corpus import Corpus
from launcher.data.run_files import FileGroup, GroupTokens
from launcher.data.stream import NO_LOSS, TokenStream
from launcher.recipe.sections import Data, Source

NAME = "dataset"
SOURCE = Source(path="python:dataset")
"""The source that stands for the dataset in the run's recipe."""

_FINGERPRINTED_ITEMS = 256
_ITEMS_READ_TWICE = 16
_ONE_READER = threading.Lock()
"""The prefetch thread also reads during evaluation, and a dataset may share one open file between reads."""


class Dataset(Protocol):
    """An item is token ids, or a mapping with `input_ids` and perhaps `labels` or `attention_mask`."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Any: ...


class DatasetCorpus(Corpus):
    def __init__(self, data: Data, dataset: Dataset, validation: Dataset | None, vocab: int) -> None:
        """Without `validation`, the recipe's share is held out from the dataset's end."""
        items = range(_length(dataset))
        if validation is None and isinstance(data.validation, Source):
            raise InputError(
                "data.validation names a source, but a dataset was passed in. Pass validation= too."
            )
        if validation is None:
            assert not isinstance(data.validation, Source)
            kept = len(items) - math.ceil(data.validation * len(items))
            items, self._scored = items[:kept], _Rows(dataset, items[kept:], data.seq_len, vocab)
        else:
            self._scored = _Rows(validation, range(_length(validation)), data.seq_len, vocab)
        if not items:
            raise InputError(f"The dataset has {len(dataset)} items, and none is left to train on.")
        self._rows = _Rows(dataset, items, data.seq_len, vocab)
        whole = data.model_copy(update={"validation": 0.0})
        stream = _DatasetStream(self._rows)
        group = GroupTokens(FileGroup((), stream.fingerprint, len(stream)), (), stream)
        super().__init__(whole, {f"data.sources.{NAME}": [group]})

    def sample(self, source: str, index: int) -> NDArray[np.int64]:
        row: NDArray[np.int64] = self._rows[index]
        return row

    def validation(self, max_tokens: int) -> dict[str, Sequence[NDArray[np.int64]]]:
        rows = self._scored.spread(max(max_tokens // self.seq_len, 1))
        return {"": rows} if rows else {}


class _Rows(Sequence[NDArray[np.int64]]):
    """A dataset's items as stored samples: padded to full length, with `~id` for a token without loss."""

    def __init__(self, dataset: Dataset, items: Sequence[int], seq_len: int, vocab: int) -> None:
        self._dataset, self._items, self.seq_len, self._vocab = dataset, items, seq_len, vocab

    def __len__(self) -> int:
        return len(self._items)

    def spread(self, most: int) -> "_Rows":
        count = min(most, len(self))
        items = [self._items[row * len(self) // count] for row in range(count)]
        return _Rows(self._dataset, items, self.seq_len, self._vocab)

    def __getitem__(self, row: Any) -> Any:
        number = self._items[row]
        try:
            with _ONE_READER:
                stored = self._stored(self._dataset[number])
        except _BadItem as problem:
            raise InputError(f"Item {number} of the dataset {problem}") from None
        return np.pad(stored, (0, self.seq_len + 1 - len(stored)), constant_values=~0)

    def _stored(self, item: Any) -> NDArray[np.int64]:
        fields = item if isinstance(item, Mapping) else {"input_ids": item}
        if "input_ids" not in fields:
            raise _BadItem(f"has no input_ids, only {', '.join(map(str, fields))}. Tokenise it first.")
        ids = _ids(fields["input_ids"], "input_ids")
        labels = ids if fields.get("labels") is None else _ids(fields["labels"], "labels")
        if len(ids) > self.seq_len + 1:
            raise _BadItem(
                f"has {len(ids)} tokens, and data.seq_len is {self.seq_len}. Truncate it, or raise seq_len."
            )
        if not 0 <= ids.min() <= ids.max() < self._vocab:
            raise _BadItem(
                f"has ids from {ids.min()} to {ids.max()}, but the model has 0 to {self._vocab - 1}."
            )
        if labels.shape != ids.shape or ((labels != ids) & (labels != NO_LOSS)).any():
            raise _BadItem(
                "has labels that are neither its input_ids nor -100. As in transformers, do not shift them: "
                "each token is the target of the one before it."
            )
        counts = labels != NO_LOSS
        if fields.get("attention_mask") is not None:
            mask = _ids(fields["attention_mask"], "attention_mask") != 0
            if mask.shape != ids.shape or (mask[1:] > mask[:-1]).any():
                raise _BadItem("has an attention_mask that hides more than its end. Pad on the right.")
            counts &= mask
        return np.where(counts, ids, ~ids)


class _DatasetStream(TokenStream):
    """A stream that only gives the length and fingerprint of a dataset's samples."""

    def __init__(self, rows: _Rows) -> None:
        super().__init__([])
        self._tokens = len(rows) * rows.seq_len + 1
        digest = hashlib.sha256(str(len(rows)).encode())
        chosen = rows.spread(_FINGERPRINTED_ITEMS)
        for number in range(len(chosen)):
            row = chosen[number]
            # Otherwise this would only show when the run fails to resume.
            if number < _ITEMS_READ_TWICE and not np.array_equal(row, chosen[number]):
                raise InputError(
                    "The dataset gives other tokens each time that an item is read, so the run could not "
                    "resume. Make an item's random choices with a generator that is seeded by its index."
                )
            digest.update(row.tobytes())
        self.fingerprint = digest.hexdigest()[:16]

    def __len__(self) -> int:
        return self._tokens

    def read(self, start: int, stop: int) -> NDArray[np.int64]:
        """Return nothing, because a dataset's items do not form one continuous text."""
        return np.empty(0, np.int64)


class _BadItem(Exception):
    pass


def _ids(values: Any, name: str) -> NDArray[np.int64]:
    try:
        array = np.asarray(values)
    except (ValueError, TypeError):
        raise _BadItem(f"has {name} that are not one row of numbers on the CPU.") from None
    if array.ndim != 1 or not len(array) or array.dtype.kind not in "iub":
        raise _BadItem(
            f"has {name} of type {array.dtype} and shape {list(array.shape)}. Give one row of integers."
        )
    return array.astype(np.int64)


def _length(dataset: Dataset) -> int:
    if isinstance(dataset, Mapping | str):
        raise InputError(
            f"The dataset is a {type(dataset).__name__}, not a sequence of samples. For a DatasetDict, "
            "pass one split. A path belongs in data.sources."
        )
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise InputError(
            f"A {type(dataset).__name__} has no length or no index, and without those a run cannot resume at "
            "the right item. Pass a list or a map-style dataset."
        )
    return len(dataset)
