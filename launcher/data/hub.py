"""Datasets that are streamed from the Hugging Face hub."""

import contextlib
import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from launcher import hub
from launcher.data.cache import name_for, once, read_json, write_json
from launcher.data.documents import Item, record_items
from launcher.data.fields import Fields
from launcher.data.files import HUB_PREFIX
from launcher.data.formats import text_bytes
from launcher.data.text import MOST_PARTS, Part
from launcher.errors import PassingError, SettingError
from launcher.recipe.schema import Source

_BATCH_ROWS = 256


def known_commit(source: Source, cache: Path, commits: hub.Commits) -> str | None:
    """A hub source's commit, if that can be found without the hub."""
    return commits.find(_ref(source)) or _cached_commit(source, cache)


def dataset_commit(key: str, source: Source, cache: Path, commits: hub.Commits) -> str:
    """The run's commit of a hub source, or else the one that the token cache first saw for its revision."""
    path = _ref_path(source, cache)

    def ask() -> str:
        with _blaming(key):
            commit = str(hub.dataset_info(_name(source), source.revision).sha)
        write_json(path, commit)
        return commit

    find = functools.partial(_cached_commit, source, cache)
    return commits.resolve(_ref(source), lambda: once(path.with_suffix(".lock"), key, find, ask))


def _name(source: Source) -> str:
    return source.path.removeprefix(HUB_PREFIX)


def _ref(source: Source) -> str:
    return hub.ref_name("dataset", _name(source), source.revision)


def _ref_path(source: Source, cache: Path) -> Path:
    return cache / "commits" / f"{name_for(_ref(source))}.json"


def _cached_commit(source: Source, cache: Path) -> str | None:
    return source.revision if hub.is_commit(source.revision) else read_json(_ref_path(source, cache))


def _blaming(key: str) -> contextlib.AbstractContextManager[None]:
    return hub.blaming(f"{key}.path", f"{key}.revision")


class HubText:
    def __init__(self, key: str, source: Source, commit: str) -> None:
        self._key, self._source, self._fields = key, source, Fields(source)
        self._name, self._commit = _name(source), commit

    def identity(self) -> object:
        return ["hub", self._name, self._source.config, self._source.split, self._commit]

    def check_unchanged(self) -> None:
        """A commit cannot change."""

    def parts(self) -> list[Part]:
        sizes = self._sizes()
        with self._explained():
            urls, rows = hub.retrying(self._open)
            if columns := self._fields.columns(rows.column_names or ()):
                # Other columns may be images or sound, which would be decoded for nothing.
                rows = rows.select_columns(columns)
        names = [url.partition(f"@{self._commit}/")[2] for url in urls]
        count, each = min(rows.num_shards, MOST_PARTS), None
        if all(name in sizes for name in names):
            each = sum(text_bytes(name, sizes[name]) for name in names) // count
        places = names if len(names) == count else [f"part {n + 1} of {count}" for n in range(count)]
        return [
            Part(place, each, functools.partial(self._items, rows, count, number, place))
            for number, place in enumerate(places)
        ]

    def _open(self) -> tuple[list[str], Any]:
        """The split's files and its rows."""
        import datasets
        from datasets.data_files import EmptyDatasetError
        from datasets.exceptions import DataFilesNotFoundError

        if datasets.config.HF_HUB_OFFLINE:
            raise hub.Offline(f"HF_DATASETS_OFFLINE forbids streaming the dataset {self._name}. Unset it.")
        source = self._source
        # Without the prefix, `datasets` would take a local folder of the same name.
        path = HUB_PREFIX + self._name if Path(self._name).is_dir() else self._name
        try:
            # If the hub fails, it would fall back on any commit that `load_dataset` has left in its cache.
            with tempfile.TemporaryDirectory() as empty:
                builder = datasets.load_dataset_builder(
                    path, source.config, revision=self._commit, cache_dir=empty
                )
                rows = builder.as_streaming_dataset(source.split)
        except (ValueError, RuntimeError, DataFilesNotFoundError, EmptyDatasetError) as error:
            raise SettingError(
                self._key,
                f"Cannot open the dataset {self._name}: {error}\nCheck config and split in {self._key}.",
            ) from None
        return builder.config.data_files[source.split], rows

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

    def _sizes(self) -> dict[str, int]:
        with _blaming(self._key):
            try:
                files = self._info(sizes=True).siblings
            except PassingError:
                # Listing a very large repository can time out, and sizes only serve estimates.
                files = self._info().siblings
        return {file.rfilename: file.size for file in files or () if file.size is not None}

    def _info(self, *, sizes: bool = False) -> Any:
        return hub.dataset_info(self._name, self._commit, sizes=sizes)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        with _blaming(self._key), hub.explained("dataset", self._name, self._commit, is_open=True):
            yield
