"""Datasets that are streamed from the Hugging Face hub."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from launcher.data.documents import Item, record_items
from launcher.data.fields import Fields
from launcher.data.files import HUB_PREFIX
from launcher.data.formats import text_bytes
from launcher.data.text import MOST_PARTS, Part
from launcher.errors import PassingError, PretrainError, SettingError
from launcher.recipe.schema import Source

_BATCH_ROWS = 256


class HubText:
    def __init__(self, key: str, source: Source) -> None:
        self._key, self._source, self._fields = key, source, Fields(source)
        self._name = source.path.removeprefix(HUB_PREFIX)
        self._exists = False

    def identity(self) -> object:
        # Not the commit: a warm start needs no network, and a run keeps its data when a branch moves.
        return ["hub", self._name, self._source.config, self._source.split, self._source.revision]

    def version(self) -> str:
        return str(self._info(self._source.revision).sha)

    def check_unchanged(self) -> None:
        """A commit cannot change."""

    def parts(self, version: str) -> list[Part]:
        import datasets

        source, sizes = self._source, self._sizes(version)
        with self._explained():
            try:
                builder = datasets.load_dataset_builder(self._name, source.config, revision=version)
                rows = builder.as_streaming_dataset(source.split)
            except (ValueError, RuntimeError) as error:
                raise SettingError(
                    self._key,
                    f"Cannot open the dataset {self._name}: {error}\nCheck config and split in {self._key}.",
                ) from None
            if columns := self._fields.columns(rows.column_names or ()):
                # Other columns may be images or sound, which would be decoded for nothing.
                rows = rows.select_columns(columns)
        names = [url.partition(f"@{version}/")[2] for url in builder.config.data_files[source.split]]
        count, each = min(rows.num_shards, MOST_PARTS), None
        if all(name in sizes for name in names):
            each = sum(text_bytes(name, sizes[name]) for name in names) // count
        places = names if len(names) == count else [f"part {n + 1} of {count}" for n in range(count)]
        return [
            Part(place, each, functools.partial(self._items, rows, count, number, place))
            for number, place in enumerate(places)
        ]

    def _items(self, rows: Any, count: int, number: int, place: str) -> Iterator[Item]:
        batches = rows.shard(count, number, contiguous=True).iter(_BATCH_ROWS)
        records = (
            dict(zip(batch, row, strict=True))
            for batch in batches
            for row in zip(*batch.values(), strict=True)
        )
        with self._explained():
            yield from record_items(
                enumerate(records, start=1), self._fields, lambda row: f"{self._name}, {place}, row {row}"
            )

    def _sizes(self, version: str) -> dict[str, int]:
        try:
            files = self._info(version, sizes=True).siblings
        except PretrainError:
            # Listing a very large repository can time out, and sizes only serve estimates.
            files = self._info(version).siblings
        return {file.rfilename: file.size for file in files or () if file.size is not None}

    def _info(self, revision: str | None, sizes: bool = False) -> Any:
        from huggingface_hub import HfApi

        with self._explained(revision):
            info = HfApi().dataset_info(self._name, revision=revision, timeout=60, files_metadata=sizes)
        self._exists = True
        return info

    @contextlib.contextmanager
    def _explained(self, revision: str | None = None) -> Iterator[None]:
        from huggingface_hub import errors

        key, name = self._key, self._name
        try:
            yield
        except PretrainError:
            raise
        except errors.RevisionNotFoundError:
            if revision != self._source.revision:
                raise SettingError(
                    f"{key}.revision",
                    f"{name} no longer has commit {revision}, from which the cache was begun. "
                    f"Set {key}.revision to a commit that it has.",
                ) from None
            raise SettingError(
                f"{key}.revision",
                f"{name} has no revision {self._source.revision!r}. Name a branch, tag or commit.",
            ) from None
        # The client's failures have no common class: they come from fsspec, pyarrow and its HTTP library.
        except Exception as error:
            causes = (error, error.__cause__)
            if any(isinstance(cause, errors.GatedRepoError) for cause in causes):
                raise SettingError(
                    f"{key}.path",
                    f"The dataset {name} is gated. Accept its terms on its hub page, and set HF_TOKEN.",
                ) from None
            if not self._exists and http_status(error) in (401, 404):
                raise SettingError(
                    f"{key}.path",
                    f"{key}.path is {name}, which is neither a local path nor a dataset on the hub. "
                    "Correct it, or set HF_TOKEN if the dataset is private.",
                ) from None
            raise PassingError(
                f"Cannot stream the dataset {name} from the hub: {type(error).__name__}: {error}\n"
                "If the connection failed, run the same command again: it goes on where it stopped."
            ) from error


def http_status(error: BaseException) -> int | None:
    """The HTTP status behind an error of the hub's client, if there was an answer."""
    responses = (getattr(cause, "response", None) for cause in (error, error.__cause__))
    return next((response.status_code for response in responses if response is not None), None)
