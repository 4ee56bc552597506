"""Pin a run to one commit of each hub repository that it uses."""

import logging
import os
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

from launcher.core import hub
from launcher.core.errors import InputError, TransientError

log = logging.getLogger(__name__)

_COMMITS_FOLDER = ".hub-commits"
"""The folder, in a run's folder, that holds its pinned commits."""


class Commits:
    """The commit that each branch or tag stands for in one run, by `hub.ref_name`.

    The checkpoint's record comes first, then the pins in the run's folder, then the cache or the hub. Pins
    make `prepare`, `submit` and every rank take the same commit before the first checkpoint.
    """

    def __init__(
        self,
        recorded: Mapping[str, str] | None = None,
        run: str | None = None,
        *,
        write: bool = False,
        configs_only: bool = False,
    ) -> None:
        """With `write`, new commits are pinned in the folder `run`, and each commit is logged once.

        With `configs_only`, as for a plan, any cached commit that has a config will do.
        """
        self._configs_only = configs_only
        self.known = dict(recorded or {})
        self._folder, self._write = Path(run, _COMMITS_FOLDER) if run else None, write
        self._logged: set[str] = set()

    def find(self, ref: str) -> str | None:
        """Return the run's commit, if it has one yet."""
        if ref in self.known:
            return self._take(ref, self.known[ref], "the checkpoint")
        pinned = self._pinned(ref)
        return self._take(ref, pinned, str(self._folder)) if pinned else None

    def keep(self, ref: str, commit: str, found_in: str) -> str:
        """Make `commit` the run's, unless the run has one already. Return the run's commit."""
        if ref not in self.known:
            self._pin(ref, commit)
            if self._pinned(ref) in (None, commit):
                self._take(ref, commit, found_in)
        return self.find(ref) or commit

    def of_model(
        self, source: str, revision: str | None, is_usable: Callable[[Path], bool] = hub.has_config
    ) -> str | None:
        """Return the run's commit of a model or tokenizer, or None for a local path.

        The cache's commit is taken only if its folder `is_usable`: a later commit may have what it lacks.
        """
        if not hub.is_model_id(source):
            return None
        if commit := self.find(ref := hub.ref_name("model", source, revision)):
            return commit
        with hub.one_at_a_time(source):
            if commit := self.find(ref):
                return commit
            commit = cached = hub.cached_commit(source, revision)
            if commit is None:
                commit = hub.ask_model_commit(source, revision)
            elif not hub.is_commit(revision) and not self._has_enough(
                hub.snapshot(source, commit), is_usable
            ):
                with suppress(TransientError, hub.Offline):  # The caller may need only what is cached.
                    commit = hub.ask_model_commit(source, revision)
            if self._write:
                hub.recheck_missing(source, commit)
            found_in = "the hub's cache" if commit == cached else "the hub"
            return self.keep(ref, commit, "the recipe" if commit == revision else found_in)

    def _has_enough(self, folder: Path, is_usable: Callable[[Path], bool]) -> bool:
        return is_usable(folder) or (self._configs_only and hub.has_config(folder))

    def _pinned(self, ref: str) -> str | None:
        with suppress(OSError, ValueError):
            if self._folder and hub.is_commit(commit := (self._folder / quote(ref, safe="@")).read_text()):
                return commit
        return None

    def _pin(self, ref: str, commit: str) -> None:
        """Write the pin, unless another process was first."""
        if not (self._folder and self._write) or self._pinned(ref):
            return
        # If the pin cannot be written, the ranks still compare their commits when they meet.
        with suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            draft = self._folder / f"{uuid.uuid4().hex}.partial"
            try:
                draft.write_text(commit)
                os.link(draft, self._folder / quote(ref, safe="@"))
            finally:
                draft.unlink(missing_ok=True)

    def _take(self, ref: str, commit: str, found_in: str) -> str:
        self.known[ref] = commit
        if self._write and ref not in self._logged:
            self._logged.add(ref)
            log.info("%s is commit %s, from %s.", ref, commit, found_in)
        return commit


@contextmanager
def unpinning_if_refused(run: str) -> Iterator[None]:
    """Delete a run's pins on bad input, since the remedy may be a push to one of its repositories."""
    try:
        yield
    except hub.Offline:
        raise
    except InputError:
        shutil.rmtree(Path(run, _COMMITS_FOLDER), ignore_errors=True)
        raise
