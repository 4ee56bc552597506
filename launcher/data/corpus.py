"""Open a recipe's sources as tokens, divided into training and validation."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from launcher.core.errors import InputError, PretrainError, SettingError, TransientError
from launcher.core.hub import Commits, is_commit
from launcher.core.position import Position
from launcher.data.cache import cache_folder, name_for, once, read_json, unless_busy, write_json
from launcher.data.earlier_tokens import open_earlier
from launcher.data.order import sample_count
from launcher.data.prepare import USUAL_BYTES_PER_TOKEN, Preparation, check_cost, open_all
from launcher.data.prepare_limits import UNLIMITED, PrepareLimits, Task
from launcher.data.prepare_sources import (
    TablePreparation,
    TextPreparation,
    check_masked_template,
    encoding_for,
)
from launcher.data.readers.files import File, is_hub_dataset, suffix_of
from launcher.data.readers.formats import Kind, check_settings, kinds_of, text_bytes
from launcher.data.readers.id_tables import find_id_column
from launcher.data.readers.selection import select_files
from launcher.data.readers.text import HubText, LocalText, Text, ask_commit, dataset_ref, has_commit
from launcher.data.readers.token_files import TokenFiles
from launcher.data.readers.token_formats import EndToken, read_array_info, side_files
from launcher.data.split import Split, hub_split, validation_refusal, validation_rows
from launcher.data.stream import TokenStream
from launcher.data.tokenizer import Tokenizer
from launcher.recipe.sections import Data, Source

log = logging.getLogger(__name__)

_VALIDATION = "data.validation"


class Corpus:
    def __init__(
        self, data: Data, streams: Mapping[str, TokenStream], validation: TokenStream | None
    ) -> None:
        share = 0.0 if isinstance(data.validation, Source) else data.validation
        self.seq_len = data.seq_len
        self.splits = {name: Split(streams[name], share) for name in sorted(streams)}
        self.tokens = {name: split.training_tokens(data.seq_len) for name, split in self.splits.items()}
        """Training tokens of each source."""
        self.samples = {name: sample_count(tokens, data.seq_len) for name, tokens in self.tokens.items()}
        """Training samples of each source."""
        self.fingerprints = {name: split.stream.fingerprint for name, split in self.splits.items()}
        """The identity of each source's tokens, held-out ones included."""
        used = [name for name in self.splits if data.uses(name)]
        self.epoch_samples = sum(self.samples[name] for name in used)
        """The training samples of all sources that have a share at any time."""
        # Sources of weight 0 are included, so that runs with other weights are scored on the same tokens.
        self._held_out = self.splits if validation is None else {"": Split(validation, 1)}

    def sample(self, source: str, index: int) -> NDArray[np.int64]:
        """Read a source's training tokens from index * seq_len to (index + 1) * seq_len, inclusive."""
        return self.splits[source].training_sample(index, self.seq_len)

    def validation(self, max_tokens: int) -> Mapping[str, Sequence[NDArray[np.int64]]]:
        """Return the validation rows by source, the same each time. A validation source is named ''."""
        return validation_rows(self._held_out, self.seq_len, max_tokens)

    def exclude_trained(self, position: Position, seq_len: int) -> None:
        """Stop scoring each source whose held-out sample a run trained on, at `seq_len` or an earlier one."""
        lengths = [(seq_len, position.samples)]
        for change in position.changes:
            if isinstance(before := change.before.get("data.seq_len"), int):
                lengths.append((before, change.samples))
        for name, split in self._held_out.items():
            if any(taken.get(name) and split.training_tokens(n) > self.tokens[name] for n, taken in lengths):
                log.warning(
                    "data.sources.%s is not scored: it holds out less than one sample of %d tokens, and the "
                    "text around that was trained on. To score such a branch, give data.validation a source.",
                    name,
                    self.seq_len,
                )
                self._held_out = {other: each for other, each in self._held_out.items() if other != name}


class WholeSource(Sequence[NDArray[np.int64]]):
    """Rows in which each token of a source but the first is a target once. Padding has no loss."""

    def __init__(
        self, data: Data, source: Source, tokenizer: Tokenizer | None, vocab: int, max_tokens: int | None
    ) -> None:
        alone = {"sources": {"scored": source}, "stages": (), "validation": 0.0, "seq_len": 1}
        self._stream = open_corpus(data.model_copy(update=alone), tokenizer, vocab).splits["scored"].stream
        self._seq_len, self._end = data.seq_len, min(len(self._stream), (max_tokens or len(self._stream)) + 1)

    def __len__(self) -> int:
        return -(-(self._end - 1) // self._seq_len)

    def __getitem__(self, row: Any) -> Any:
        start = range(len(self))[row] * self._seq_len
        tokens = self._stream.read(start, min(start + self._seq_len + 1, self._end))
        return np.pad(tokens, (0, self._seq_len + 1 - len(tokens)), constant_values=~0)


def open_corpus(
    data: Data,
    tokenizer: Tokenizer | None,
    vocab: int,
    limits: PrepareLimits = UNLIMITED,
    commits: Commits | None = None,
) -> Corpus:
    """Open every source, tokenising what the cache lacks. Any number of processes may call this at once."""
    commits = commits or Commits()
    try:
        whole, token_files, preparations = _open_sources(data, tokenizer, vocab, limits, commits)
    except TransientError:
        # Nodes with GPUs often cannot reach the hub, so advise preparing elsewhere.
        if unprepared := unprepared_hub_sources(data, tokenizer, vocab, commits):
            limits.check_tokenising(" and ".join(unprepared), None)
        raise
    whole |= {key: each.open(vocab) for key, each in token_files.items()}
    whole |= open_all(preparations, cache_folder(data.cache), limits)
    streams = {name: whole[f"data.sources.{name}"] for name in data.sources}
    validation = None
    if isinstance(data.validation, Source):
        validation = whole[_VALIDATION]
        _check_size(_VALIDATION, data.validation, len(validation), len(validation), data.seq_len)

    corpus = Corpus(data, streams, validation)
    for name, source in data.sources.items():
        key = f"data.sources.{name}"
        if data.uses(name):
            _check_size(key, source, len(streams[name]), corpus.tokens[name], data.seq_len)
        if validation is not None and validation.fingerprint == corpus.fingerprints[name]:
            raise validation_refusal(key, "the same tokens")
    return corpus


def prepare_share(
    data: Data,
    tokenizer: Tokenizer | None,
    vocab: int,
    limits: PrepareLimits,
    task: Task,
    commits: Commits | None = None,
) -> bool:
    """Do one task's share of every source. Return whether all tasks' work is done."""
    _, token_files, preparations = _open_sources(data, tokenizer, vocab, limits, commits or Commits())
    # Rotate the tasks, or the first one would get every source that has a single part.
    shares = {
        key: Task((task.index - number) % task.count, task.count)
        for number, key in enumerate([*preparations, *token_files])
    }
    for key, preparation in preparations.items():
        preparation.check(shares[key])
    check_cost(list(preparations.values()), limits)
    for key, files in token_files.items():
        files.do_share(shares[key])
    for key, preparation in preparations.items():
        preparation.do_share(shares[key])
    return all(files.is_shared_work_done() for files in token_files.values()) and all(
        each.is_done() and each.is_checked() for each in preparations.values()
    )


def check_prepared(
    data: Data, tokenizer: Tokenizer | None, vocab: int, limits: PrepareLimits, commits: Commits | None = None
) -> None:
    """Refuse what `open_corpus` would, but tokenise nothing. An unreachable hub is a TransientError."""
    _, token_files, preparations = _open_sources(data, tokenizer, vocab, limits, commits or Commits())
    for files in token_files.values():
        files.open(vocab)
    for each in preparations.values():
        each.check()
        if not each.is_done():
            each.text_left()  # `check_cost` would report an unreachable hub as bad input.
    check_cost(list(preparations.values()), limits)


def check_sources(data: Data) -> None:
    """Refuse bad source settings and files, without reading or downloading any data."""
    files = {}
    for key, source in sources_to_read(data).items():
        files[key], kinds = _local_files(key, source)
        check_settings(key, source, kinds)
        if Kind.TOKENS in kinds:
            read_array_info(key, files[key][0], side_files(files[key][0]), source.dtype)
    if held_out := {file.identity for file in files.pop(_VALIDATION, [])}:
        for key, trained in files.items():
            if shared := [file.path for file in trained if file.identity in held_out]:
                raise validation_refusal(key, str(shared[0]))
    if isinstance(data.validation, Source) and is_hub_dataset(data.validation.path):
        for name, source in data.sources.items():
            if hub_split(source) == hub_split(data.validation):
                raise validation_refusal(f"data.sources.{name}", f"the split {source.split} of {source.path}")


def needs_tokenizer(data: Data) -> bool:
    """Return whether any source to read is text. A path that does not exist is judged by its name."""

    def is_text(key: str, source: Source) -> bool:
        try:
            files, kinds = _local_files(key, source)
            has_tokenizer = data.tokenizer is not None
            return not (
                Kind.TOKENS in kinds or find_id_column(key, source, files, kinds, has_tokenizer=has_tokenizer)
            )
        except InputError:
            return source.dtype is None and suffix_of(source.path) not in (".npy", ".bin", ".idx", ".ds")

    return any(is_text(key, source) for key, source in sources_to_read(data).items())


def describe_files(data: Data) -> str:
    """Describe which files each local source takes, and which it leaves out and why."""
    local = {key: source for key, source in sources_to_read(data).items() if not is_hub_dataset(source.path)}
    return "\n".join(select_files(key, source).describe(key) for key, source in local.items())


def unprepared_hub_sources(
    data: Data, tokenizer: Tokenizer | None, vocab: int, commits: Commits
) -> list[str]:
    """List the keys of the hub sources that a start would have to stream. Needs no network."""
    sources = {key: source for key, source in sources_to_read(data).items() if is_hub_dataset(source.path)}
    unprepared = []
    for key, source in sources.items():
        dataset = _HubDataset(dataset_ref(source), sources, tokenizer, vocab, cache_folder(data.cache))
        commit = dataset.known_commit(commits)
        if commit is None or not dataset.preparation(key, commit).is_done():
            unprepared.append(key)
    return unprepared


def estimate_text_bytes(data: Data, *, ask_hub: bool) -> int:
    """Estimate the text to tokenise into an empty cache, from file sizes. Unknown sizes count as 0."""
    total = 0
    for key, source in sources_to_read(data).items():
        files, kinds = _local_files(key, source)
        if Kind.TOKENS in kinds:
            continue
        size = sum(text_bytes(file.path, file.size_bytes) for file in files)
        if not files and ask_hub:
            text = HubText(key, source, ask_commit(key, source))
            size = sum(part.text_bytes or 0 for part in text.parts())
        limit = (source.max_tokens or 0) * USUAL_BYTES_PER_TOKEN
        total += min(filter(None, (size, limit)), default=0)
    return total


def sources_to_read(data: Data) -> dict[str, Source]:
    """Leave out the sources that keep an earlier release's tokens, which today's rules might refuse."""
    return {key: source for key, source in data.keyed_sources().items() if not source.cached_tokens}


def _open_sources(
    data: Data, tokenizer: Tokenizer | None, vocab: int, limits: PrepareLimits, commits: Commits
) -> tuple[dict[str, TokenStream], dict[str, TokenFiles], dict[str, Preparation]]:
    """Return, by recipe key: an earlier release's tokens, files read in place, and cache preparations."""
    cache, end_token = cache_folder(data.cache), EndToken.of(data.eos_id, tokenizer)
    earlier: dict[str, TokenStream] = {}
    token_files: dict[str, TokenFiles] = {}
    preparations: dict[str, Preparation] = {}
    sources = dict(sorted(data.keyed_sources().items()))
    for key, source in sources.items():
        if source.cached_tokens and (stream := open_earlier(key, source, cache, limits, commits)):
            earlier[key] = stream
    sources = {key: source for key, source in sources.items() if key not in earlier}
    on_hub = {key: source for key, source in sources.items() if is_hub_dataset(source.path)}
    for key, source in sources.items():
        files, kinds = _local_files(key, source)
        check_settings(key, source, kinds)
        if Kind.TOKENS in kinds:
            token_files[key] = TokenFiles(key, source, files, cache, end_token, limits)
            continue
        if column := find_id_column(key, source, files, kinds, has_tokenizer=tokenizer is not None):
            tables = dict(zip(files, kinds, strict=True))
            preparations[key] = TablePreparation(key, source, tables, column, end_token, vocab, cache, limits)
            continue
        own = _checked_tokenizer(key, tokenizer, vocab)
        check_masked_template(key, source, data, own)
        source, own = encoding_for(key, source, own, vocab)
        text: Text
        if files:
            text = LocalText(key, source, files, kinds, cache, limits, own.eos_token)
        else:
            dataset = _HubDataset(dataset_ref(source), on_hub, tokenizer, vocab, cache)
            text = HubText(key, source, dataset.commit(commits))
        preparations[key] = TextPreparation(key, source, text, own, cache, limits)
    return earlier, token_files, preparations


class _HubDataset:
    """One revision of a hub dataset. All of a run's sources that name it are read at one commit.

    The token cache lists the commits that the revision has stood for, newest first. A new run takes one of
    those only if its sources have tokens there, and otherwise asks the hub.
    """

    def __init__(
        self,
        ref: str,
        hub_sources: Mapping[str, Source],
        tokenizer: Tokenizer | None,
        vocab: int,
        cache: Path,
    ) -> None:
        self._ref, self._tokenizer, self._vocab, self._cache = ref, tokenizer, vocab, cache
        self._sources = {key: source for key, source in hub_sources.items() if dataset_ref(source) == ref}
        self._key, self._source = next(iter(self._sources.items()))
        self._list_path = cache / "commits" / f"{name_for(ref)}.json"

    def commit(self, commits: Commits) -> str:
        """Return the run's commit. Of the processes that share the run and the cache, one asks the hub."""
        lock = self._list_path.with_suffix(".lock")
        commit = once(lock, self._key, lambda: self.known_commit(commits), lambda: self._choose(commits))

        def append() -> bool:
            write_json(self._list_path, [*self._listed(), commit])
            return True

        # A checkpoint's commit is not listed after a purge, and other runs could not find its tokens.
        if commit != self._source.revision:
            with suppress(PretrainError):  # The cache may be read-only.
                unless_busy(lock, lambda: commit in self._listed() or None, append)
        return commit

    def known_commit(self, commits: Commits) -> str | None:
        """Return the run's commit or one that is fully tokenised. Needs no network."""
        if commit := commits.find(self._ref):
            return commit
        if (revision := self._source.revision) and is_commit(revision):
            return commits.keep(self._ref, revision, "the recipe")
        for commit in self._listed():
            if all(self.preparation(key, commit).is_done() for key in self._sources):
                return commits.keep(self._ref, commit, "the token cache")
        return None

    def preparation(self, key: str, commit: str) -> Preparation:
        tokenizer = _checked_tokenizer(key, self._tokenizer, self._vocab)
        source, tokenizer = encoding_for(key, self._sources[key], tokenizer, self._vocab)
        return TextPreparation(key, source, HubText(key, source, commit), tokenizer, self._cache, UNLIMITED)

    def _choose(self, commits: Commits) -> str:
        """Take a commit that is partly tokenised, if the hub still has it, or else the hub's newest."""
        listed = self._listed()
        for commit in listed:
            is_begun = all(self.preparation(key, commit).has_tokens() for key in self._sources)
            if is_begun and has_commit(self._source, commit):
                return commits.keep(self._ref, commit, "the token cache")
        commit = ask_commit(self._key, self._source)
        write_json(self._list_path, [commit, *(each for each in listed if each != commit)])
        return commits.keep(self._ref, commit, "the hub")

    def _listed(self) -> list[str]:
        listed = read_json(self._list_path)
        return listed if isinstance(listed, list) else []


def _local_files(key: str, source: Source) -> tuple[list[File], list[Kind]]:
    """Return a source's local files and their kinds. A hub dataset has none."""
    files = [] if is_hub_dataset(source.path) else select_files(key, source).files
    return files, kinds_of(key, source, files)


def _checked_tokenizer(key: str, tokenizer: Tokenizer | None, vocab: int) -> Tokenizer:
    if tokenizer is None:
        raise SettingError(
            "data.tokenizer",
            f"{key} is text, so it needs a tokenizer. Set data.tokenizer to bytes, a hub id or a folder.",
        )
    if tokenizer.used_ids > vocab:
        raise SettingError(
            "model.vocab",
            f"model.vocab is {vocab}, but the tokenizer has {tokenizer.vocab_size} ids. "
            "Raise it, or leave it out to use the tokenizer's.",
        )
    return tokenizer


def _check_size(key: str, source: Source, tokens: int, usable: int, seq_len: int) -> None:
    if not tokens:
        raise SettingError(f"{key}.path", f"{key} ({source.path}) is empty. Point it at data, or remove it.")
    if usable <= seq_len:
        held_out = f", {usable:,} of them left after data.validation" if usable < tokens else ""
        raise SettingError(
            f"{key}.path",
            f"{key} ({source.path}) is too small: it has {tokens:,} tokens{held_out}, and one sample "
            f"needs {seq_len + 1:,}. Add data, or lower data.seq_len.",
        )
