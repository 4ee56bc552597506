"""Open sources as tokens: in place, from the cache, or by tokenising the files that the cache lacks."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial

from launcher.core.commits import Commits
from launcher.core.errors import PretrainError
from launcher.core.hub import is_commit
from launcher.data.cache import cache_folder, name_for, once, read_json, unless_busy, write_json
from launcher.data.earlier_tokens import open_earlier
from launcher.data.encoders import Encoder, TableEncoder, TextEncoder, check_masked_template
from launcher.data.prepare import Preparation, check_cost, prepare_all
from launcher.data.prepare_limits import UNLIMITED, PrepareLimits, Task
from launcher.data.readers.bucket_paths import Location
from launcher.data.readers.files import is_hub_dataset
from launcher.data.readers.formats import Kind, check_settings
from launcher.data.readers.id_tables import find_id_column
from launcher.data.readers.text import HubText, LocalText, ask_commit, dataset_ref, has_commit
from launcher.data.readers.token_files import TokenFiles
from launcher.data.readers.token_formats import EndToken
from launcher.data.run_files import PinnedSource
from launcher.data.sources import local_files, sources_to_read
from launcher.data.stream import FileTokens, TokenStream, stream_of
from launcher.data.tokenizer import Tokenizer
from launcher.recipe.sections import Data, Source


class Opening:
    """The work of opening some sources. Any number of processes may do it at once."""

    def __init__(
        self,
        sources: Mapping[str, Source],
        data: Data,
        tokenizer: Tokenizer | None,
        vocab: int,
        limits: PrepareLimits = UNLIMITED,
        commits: Commits | None = None,
    ) -> None:
        """`sources` are by recipe key. `data` has the settings that they share."""
        self._data, self._tokenizer, self._vocab, self._limits = data, tokenizer, vocab, limits
        self._cache, self._commits = cache_folder(data.cache), commits or Commits()
        self._earlier: dict[str, list[FileTokens]] = {}
        self._token_files: dict[str, TokenFiles] = {}
        self._preparations: dict[str, Preparation] = {}
        self._readers: dict[str, Callable[[], list[FileTokens]]] = {}
        rests = {key: self._after_earlier(key, source) for key, source in sorted(sources.items())}
        to_read = {key: source for key, source in rests.items() if source}
        self._on_hub = {key: source for key, source in to_read.items() if is_hub_dataset(source.path)}
        for key, source in to_read.items():
            self._add(key, source)

    def open(self) -> dict[str, list[FileTokens]]:
        """Return the tokens of each source's files, after tokenising what the cache lacks."""
        found = {key: each.open(self._vocab) for key, each in self._token_files.items()}
        prepare_all(list(self._preparations.values()), self._cache, self._limits)
        found |= {key: read() for key, read in self._readers.items()}
        return found | {key: earlier + found.get(key, []) for key, earlier in self._earlier.items()}

    def do_share(self, task: Task) -> bool:
        """Do one task's share of every source. Return whether all tasks' work is done."""
        preparations, token_files = self._preparations, self._token_files
        # Rotate the tasks, or the first one would get every source that has a single part.
        shares = {
            key: Task((task.index - number) % task.count, task.count)
            for number, key in enumerate([*preparations, *token_files])
        }
        for key, preparation in preparations.items():
            preparation.check(shares[key])
        check_cost(list(preparations.values()), self._limits)
        for key, files in token_files.items():
            files.do_share(shares[key])
        for key, preparation in preparations.items():
            preparation.do_share(shares[key])
        return all(files.is_shared_work_done() for files in token_files.values()) and all(
            each.is_done() and each.is_checked() for each in preparations.values()
        )

    def check(self) -> None:
        """Refuse what `open` would, but tokenise nothing. An unreachable hub is a TransientError."""
        for files in self._token_files.values():
            files.open(self._vocab)
        for each in self._preparations.values():
            each.check()
            if not each.is_done():
                each.text_left()  # `check_cost` would report an unreachable hub as bad input.
        check_cost(list(self._preparations.values()), self._limits)

    def _after_earlier(self, key: str, source: Source) -> Source | None:
        """Take the tokens that an earlier release made for the run, if any. Return what is left to read."""
        if not source.cached_tokens:
            return source
        first, later = source, []
        if isinstance(source, PinnedSource):
            first = source.model_copy(update={"files": source.growth.kept[0]})
            later = list(source.files[len(source.growth.kept[0]) :])
        if not (stream := open_earlier(key, first, self._cache, self._limits, self._commits)):
            return source
        self._earlier[key] = [FileTokens.whole(stream)]
        max_tokens = source.max_tokens and source.max_tokens - len(stream)
        return source.model_copy(update={"files": later, "max_tokens": max_tokens}) if later else None

    def _add(self, key: str, source: Source) -> None:
        cache, limits, tokenizer, vocab = self._cache, self._limits, self._tokenizer, self._vocab
        files, kinds = local_files(key, source)
        check_settings(key, source, kinds)
        end_token = EndToken.of(self._data.eos_id, tokenizer)
        if Kind.TOKENS in kinds:
            self._token_files[key] = TokenFiles(key, source, files, cache, end_token, limits)
            return
        by_file = dict(zip(files, kinds, strict=True))
        if column := find_id_column(key, source, files, kinds, has_tokenizer=tokenizer is not None):
            tables = LocalText(key, source, by_file, cache, limits, eos_token="")
            self._add_files(TableEncoder(key, source, by_file, column, end_token, vocab), tables)
            return
        encoder = TextEncoder(key, source, tokenizer, vocab)
        check_masked_template(key, source, self._data, encoder.tokenizer)
        if files:
            text = LocalText(key, encoder.source, by_file, cache, limits, encoder.tokenizer.eos_token)
            self._add_files(encoder, text)
            return
        commit = _HubDataset(source, self._on_hub, tokenizer, vocab, cache).commit(self._commits)
        self._preparations[key] = Preparation(encoder, HubText(key, encoder.source, commit), cache, limits)
        self._readers[key] = lambda: [FileTokens.whole(stream_of(self._preparations[key].open()))]

    def _add_files(self, encoder: Encoder, text: LocalText) -> None:
        """Prepare only the files whose tokens no source in the cache has."""
        key, prepare = encoder.label, partial(Preparation, encoder, cache=self._cache, limits=self._limits)
        # An empty file has no span, and so no place in an index.
        filled = {file: content for file, content in text.contents.items() if file.size_bytes}
        whole = prepare(text.only(filled))
        found = whole.find_elsewhere(set(filled.values()))
        new = {file: content for file, content in filled.items() if content not in found}
        if new:
            self._preparations[key] = prepare(text.only(new)) if found else whole

        def read() -> list[FileTokens]:
            # Files beyond max_tokens have no tokens.
            made = dict(zip(new, self._preparations[key].open(), strict=False)) if new else {}
            assert all(each.content == filled[file] for file, each in made.items())
            empty = FileTokens.whole(TokenStream([]))
            return [
                replace(made[file] if file in made else found.get(content, empty), file=file)
                for file, content in text.contents.items()
            ]

        self._readers[key] = read


def unprepared_hub_sources(
    data: Data, tokenizer: Tokenizer | None, vocab: int, commits: Commits
) -> list[str]:
    """List the keys of the hub sources that a start would have to stream. Needs no network."""
    sources = {key: source for key, source in sources_to_read(data).items() if is_hub_dataset(source.path)}
    unprepared = []
    for key, source in sources.items():
        dataset = _HubDataset(source, sources, tokenizer, vocab, cache_folder(data.cache))
        commit = dataset.known_commit(commits)
        if commit is None or not dataset.preparation(key, commit).is_done():
            unprepared.append(key)
    return unprepared


class _HubDataset:
    """One revision of a hub dataset. All of a run's sources that name it are read at one commit.

    The token cache lists the commits that the revision has stood for, newest first. A new run takes one of
    those only if its sources have tokens there, and otherwise asks the hub.
    """

    def __init__(
        self,
        source: Source,
        hub_sources: Mapping[str, Source],
        tokenizer: Tokenizer | None,
        vocab: int,
        cache: Location,
    ) -> None:
        self._ref, self._tokenizer, self._vocab, self._cache = dataset_ref(source), tokenizer, vocab, cache
        self._sources = {key: each for key, each in hub_sources.items() if dataset_ref(each) == self._ref}
        self._key, self._source = next(iter(self._sources.items()))
        self._list_path = cache / "commits" / f"{name_for(self._ref)}.json"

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
        encoder = TextEncoder(key, self._sources[key], self._tokenizer, self._vocab)
        return Preparation(encoder, HubText(key, encoder.source, commit), self._cache, UNLIMITED)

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
