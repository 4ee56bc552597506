"""Open a recipe's sources as tokens, divided into training and validation."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from launcher.core.commits import Commits
from launcher.core.errors import SettingError, TransientError
from launcher.core.position import Position
from launcher.data.opening import Opening, unprepared_hub_sources
from launcher.data.order import sample_count
from launcher.data.prepare_limits import UNLIMITED, PrepareLimits
from launcher.data.run_files import GroupTokens, PinnedSource, check_no_copies, into_groups
from launcher.data.sources import VALIDATION
from launcher.data.split import Split, validation_refusal, validation_rows
from launcher.data.stream import FileTokens, TokenStream, stream_of
from launcher.data.tokenizer import Tokenizer
from launcher.recipe.sections import Data, Source

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Group:
    """The training tokens of a source's first files, or of files that joined it later."""

    split: Split
    samples: int
    joined: Position
    missed_epochs: int
    files: Sequence[FileTokens]


class Corpus:
    def __init__(
        self, data: Data, sources: Mapping[str, Sequence[GroupTokens]], joining: Sequence[str] = ()
    ) -> None:
        """`sources` are by recipe key. The last group of each key in `joining` is new to the run."""
        self.joining, self.seq_len = joining, data.seq_len
        self.files = {
            key: [each.record for each in own] for key, own in sources.items() if own[0].record.files
        }
        """The files of each local source, as checkpoints record them."""
        share = 0.0 if isinstance(data.validation, Source) else data.validation
        self.groups = {
            # Files that join hold nothing out, so that validation losses stay comparable.
            name: [self._group(each, 0 if number else share) for number, each in enumerate(own)]
            for name in sorted(data.sources)
            if (own := sources[f"data.sources.{name}"])
        }
        self.is_in_bucket = any(g.split.stream.is_in_bucket for own in self.groups.values() for g in own)
        """Whether reading some samples takes a request."""
        self.splits = {name: groups[0].split for name, groups in self.groups.items()}
        """The tokens that each source began with."""
        self.tokens = {
            name: sum(group.split.training_tokens(data.seq_len) for group in groups)
            for name, groups in self.groups.items()
        }
        """Training tokens of each source."""
        self.samples = {name: sum(group.samples for group in groups) for name, groups in self.groups.items()}
        """Training samples of each source."""
        self.fingerprints = {name: split.stream.fingerprint for name, split in self.splits.items()}
        """The identity of the tokens that each source began with, held-out ones included."""
        used = [group for name, groups in self.groups.items() if data.uses(name) for group in groups]
        self.epoch_samples = sum(group.samples for group in used)
        """The training samples of all sources that have a share at any time."""
        self.missed_samples = sum(group.missed_epochs * group.samples for group in used)
        """What the epochs so far would have been longer by, had all files been there from the start."""
        # Sources of weight 0 are included, so that runs with other weights are scored on the same tokens.
        self._held_out = (
            {"": Split(sources[VALIDATION][0].stream, 1)} if VALIDATION in sources else self.splits
        )

    def _group(self, tokens: GroupTokens, share: float) -> Group:
        split, record = Split(tokens.stream, share), tokens.record
        samples = sample_count(split.training_tokens(self.seq_len), self.seq_len)
        return Group(split, samples, record.joined, record.missed_epochs, tokens.files)

    def samples_at(self, drawn: int) -> dict[str, int]:
        """Count each source's training samples, without the files that join after `drawn` samples."""
        return {
            name: sum(group.samples for group in groups if group.joined.drawn <= drawn)
            for name, groups in self.groups.items()
        }

    def sample(self, source: str, index: int) -> NDArray[np.int64]:
        """Read a source's training tokens from index * seq_len to (index + 1) * seq_len, inclusive."""
        group, index = self.group_of(source, index)
        return group.split.training_sample(index, self.seq_len)

    def group_of(self, source: str, index: int) -> tuple[Group, int]:
        """Return the group that has a sample, and the sample's index in it."""
        for group in self.groups[source]:
            if index < group.samples:
                return group, index
            index -= group.samples
        raise IndexError(f"{source} has no such sample")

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
            now = split.training_tokens(self.seq_len)
            if any(taken.get(name) and split.training_tokens(n) > now for n, taken in lengths):
                log.warning(
                    "data.sources.%s is not scored: it holds out less than one sample of %d tokens, and the "
                    "text around that was trained on. To score such a branch, give data.validation a source.",
                    name,
                    self.seq_len,
                )
                self._held_out = {other: each for other, each in self._held_out.items() if other != name}


class WholeSource(Sequence[NDArray[np.int64]]):
    """Rows in which each token of a source but the first is a target once. Padding has no loss."""

    def __init__(self, stream: TokenStream, seq_len: int, max_tokens: int | None = None) -> None:
        self._stream, self._seq_len = stream, seq_len
        self._end = min(len(stream), (max_tokens or len(stream)) + 1)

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
    commits, keyed = commits or Commits(), data.keyed_sources()
    try:
        opening = Opening(keyed, data, tokenizer, vocab, limits, commits)
    except TransientError:
        # Nodes with GPUs often cannot reach the hub, so advise preparing elsewhere.
        if unprepared := unprepared_hub_sources(data, tokenizer, vocab, commits):
            limits.check_tokenising(" and ".join(unprepared), None)
        raise
    sources = {key: into_groups(key, keyed[key], files) for key, files in opening.open().items()}
    joining = []
    for name, source in data.sources.items():
        groups = sources[key := f"data.sources.{name}"]
        if isinstance(source, PinnedSource) and len(groups) > len(source.growth.groups):
            new = groups.pop()
            if sample_count(len(new.stream), data.seq_len):
                consumed = new.record.joined.samples.get(name, 0)
                missed = _epochs_done(Corpus(data, sources).groups[name], consumed)
                groups.append(replace(new, record=replace(new.record, missed_epochs=missed)))
                joining.append(key)
    corpus = Corpus(data, sources, joining)
    check_no_copies(corpus.files, joining)

    validation = sources[VALIDATION][0].stream if VALIDATION in sources else None
    if validation is not None:
        _check_size(VALIDATION, keyed[VALIDATION], len(validation), len(validation), data.seq_len)
    for name, source in data.sources.items():
        key, split = f"data.sources.{name}", corpus.splits[name]
        if data.uses(name) and not corpus.samples[name]:
            _check_size(key, source, len(split.stream), split.training_tokens(data.seq_len), data.seq_len)
        if validation is not None and validation.fingerprint == corpus.fingerprints[name]:
            raise validation_refusal(key, "the same tokens")
    return corpus


def open_scored(
    sources: Mapping[str, Source],
    data: Data,
    tokenizer: Tokenizer | None,
    vocab: int,
    limits: PrepareLimits = UNLIMITED,
    commits: Commits | None = None,
) -> dict[str, TokenStream]:
    """Open sources that are only scored, by recipe key."""
    opened = Opening(sources, data, tokenizer, vocab, limits, commits).open()
    streams = {key: stream_of(opened[key]) for key in sources}
    for key, stream in streams.items():
        _check_size(key, sources[key], len(stream), len(stream), seq_len=1)
    return streams


def _epochs_done(groups: Sequence[Group], consumed: int) -> int:
    missed = sum(group.missed_epochs * group.samples for group in groups)
    return (consumed + missed) // max(sum(group.samples for group in groups), 1)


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
