"""Talk to the Hugging Face hub: resolve commits, download cache-first, retry, and explain errors.

Files are fetched one by one at a commit. `snapshot_download` would need the hub's API, which some mirrors
lack, and returns an incomplete folder without an error if it cannot reach the hub.
"""

import errno
import fcntl
import functools
import logging
import os
import re
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, TypeVar

from launcher.core.errors import InputError, PretrainError, SettingError, TransientError

log = logging.getLogger(__name__)

T = TypeVar("T")
Kind = Literal["model", "dataset"]

# In a model's cache folder. Not the client's `.no_exist`, which transformers trusts for good.
_MISSING_FOLDER = ".pretrain-missing"
_COMMIT = re.compile(r"[0-9a-f]{40}")
_MODEL_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
# Every model or tokenizer has one of these.
_PROBED_FILES = ("config.json", "tokenizer_config.json", "tokenizer.json")
_RETRIED_STATUSES = (408, 429, 500, 502, 503, 504)
_RETRY_WAITS_S = (1, 2, 4, 8, 8)
_LONGEST_WAIT_S = 600
_DISK_ERRNOS = (errno.EACCES, errno.EROFS, errno.ENOSPC, errno.EDQUOT)


class Refused(InputError):
    """The hub has no such repository, or does not let this user read it."""


class NoSuchRevision(Refused):
    """The repository has no such branch, tag or commit."""


class Offline(InputError):
    """Something is not in the cache, and HF_HUB_OFFLINE forbids asking the hub."""


def is_model_id(source: str) -> bool:
    """Return whether a model's or tokenizer's name is a hub id. A local path of that name wins."""
    if not _MODEL_ID.fullmatch(source) or source.endswith(".json"):
        return False
    return not os.path.exists(source)  # noqa: PTH110 (Path.exists raises for a name that is too long)


def is_commit(revision: str | None) -> bool:
    return bool(revision and _COMMIT.fullmatch(revision))


def ref_name(kind: Kind, name: str, revision: str | None) -> str:
    """Return a name such as `owner/model@main` or `datasets/owner/text@v1`."""
    return f"{'datasets/' if kind == 'dataset' else ''}{name}@{revision or 'main'}"


def has_config(folder: Path) -> bool:
    return (folder / "config.json").is_file()


def cached_commit(name: str, revision: str | None) -> str | None:
    """Return the commit that the hub's cache has for a model's revision."""
    if is_commit(revision):
        return revision
    with suppress(OSError, ValueError):
        if is_commit(commit := (_cache_of(name) / "refs" / (revision or "main")).read_text().strip()):
            return commit
    return None


def model_commit(name: str, revision: str | None) -> str:
    """Return the commit of a model's revision. The hub is asked only if the cache does not know it."""
    if commit := cached_commit(name, revision):
        return commit
    with one_at_a_time(name):
        return cached_commit(name, revision) or ask_model_commit(name, revision)


def download(name: str, revision: str | None, files: Collection[str], *, required: bool = False) -> Path:
    """Fetch, in order, those of `files` that a model's commit has. Return the commit's folder in the cache.

    The hub is asked only about files that the cache knows nothing of, and by one process at a time. If a
    `required` file is missing, a mirror is asked again about all that it denied, before the caller refuses.
    """
    commit = model_commit(name, revision)
    folder = snapshot(name, commit)
    if _unknown(name, commit, files):
        with one_at_a_time(name), explained("model", name, commit):
            missing = [
                each for each in _unknown(name, commit, files) if not _download_file(name, commit, each)
            ]
            # The client remembers a missing file only if the answer names the commit, unlike a mirror's.
            if missing := _unknown(name, commit, missing):
                if not folder.is_dir():
                    raise _not_found("model", name, commit)
                _remember_missing(name, commit, missing)
    if required and not all((folder / file).is_file() for file in files):
        with one_at_a_time(name):
            recheck_missing(name, commit)
    return folder


def download_code(name: str, revision: str | None, modules: Collection[str]) -> Path:
    """Fetch a model's Python files, which include `modules`. Return the commit's folder in the cache."""
    from huggingface_hub import HfApi

    commit = model_commit(name, revision)
    if _unknown(name, commit, modules):
        with one_at_a_time(name), explained("model", name, commit):
            if _unknown(name, commit, modules):
                listed = retrying(lambda: HfApi().model_info(name, revision=commit, timeout=60)).siblings
                code = [each.rfilename for each in listed or () if re.fullmatch(r"[^/]+\.py", each.rfilename)]
                # The modules come last, so that whatever they import is there once they are.
                for file in sorted(code, key=lambda each: each in modules):
                    _download_file(name, commit, file)
    return download(name, commit, modules, required=True)


def snapshot(name: str, commit: str) -> Path:
    """Return the cache's folder for a model's commit. It need not exist."""
    return _cache_of(name) / "snapshots" / commit


def is_cached(name: str, commit: str, files: Collection[str]) -> bool:
    """Return whether `download` would make no request."""
    return not _unknown(name, commit, files)


def size_bytes(name: str, commit: str, file: str) -> int | None:
    """Return the size of a model's file on the hub, or None if the commit has no such file."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    url = hf_hub_url(name, file, revision=commit)
    with explained("model", name, commit):
        metadata = _unless_missing(lambda: retrying(lambda: get_hf_file_metadata(url, timeout=60)))
    return None if metadata is None else metadata.size or 0


def dataset_info(name: str, revision: str | None, *, sizes: bool = False) -> Any:
    """Fetch the `DatasetInfo`. `sizes` is slow for a large repository, so its timeout is not retried."""
    from huggingface_hub import HfApi

    with explained("dataset", name, revision):
        return retrying(
            lambda: HfApi().dataset_info(name, revision=revision, timeout=60, files_metadata=sizes),
            lost_connections=not sizes,
        )


def cache_dataset_settings(name: str, commit: str) -> None:
    """Fetch the file that may hold a dataset's splits in place of its card.

    If that download fails in `datasets`, it takes the file for absent, and guesses the splits.
    """
    from huggingface_hub import hf_hub_download

    _unless_missing(lambda: hf_hub_download(name, ".huggingface.yaml", repo_type="dataset", revision=commit))


def retrying(call: Callable[[], T], *, lost_connections: bool = True) -> T:
    """Retry an API call while the hub is busy or unreachable. The client retries only downloads."""
    for usual_wait_s in _RETRY_WAITS_S:
        try:
            return call()
        except Exception as error:
            if (response := _response(error)) is None:
                is_transient = lost_connections and _is_lost_connection(error)
                wait_s: float = usual_wait_s
            else:
                is_transient = response.status_code in _RETRIED_STATUSES
                wait_s = max(_requested_wait_s(response.headers), usual_wait_s)
            if not is_transient or wait_s > _LONGEST_WAIT_S:
                raise
            log.warning("The hub did not answer (%s). Trying again in %.0f s.", _describe(error), wait_s)
            time.sleep(wait_s)
    return call()


@contextmanager
def explained(kind: Kind, name: str, revision: str | None, *, is_open: bool = False) -> Iterator[None]:
    """Turn the clients' errors into ours. With `is_open`, a 4xx is transient: a link may have expired."""
    from huggingface_hub import constants, errors

    try:
        yield
    except PretrainError:
        raise
    # The errors have no common class: they come from the hub's client, its HTTP library, fsspec and pyarrow.
    except Exception as error:
        response = _response(error)
        status = None if response is None or is_open else response.status_code
        if _caused_by(error, errors.GatedRepoError):
            raise Refused(
                f"The {kind} {name} is gated. Accept its terms on its hub page, "
                "then run `hf auth login` or set HF_TOKEN."
            ) from None
        if _caused_by(error, errors.RevisionNotFoundError):
            if is_commit(revision):
                raise NoSuchRevision(f"{name} never had or no longer has commit {revision}.") from None
            raise NoSuchRevision(
                f"{name} has no revision {revision or 'main'!r}: no such branch, tag or commit."
            ) from None
        if _caused_by(error, errors.HFValidationError, errors.RepositoryNotFoundError) and not is_open:
            raise _not_found(kind, name, None) from None
        if status == 404:
            raise _not_found(kind, name, revision) from None
        if status in (401, 403):
            raise Refused(
                f"The hub refuses access to the {kind} {name} ({_describe(error)}). "
                "Check its spelling, HF_TOKEN and HF_ENDPOINT."
            ) from None
        if isinstance(error, OSError) and error.errno in _DISK_ERRNOS:
            raise PretrainError(
                f"Cannot store the {kind} {name}: {error}. Set HF_HOME to a writable folder that has room."
            ) from error
        if constants.HF_HUB_OFFLINE or _caused_by(error, errors.OfflineModeIsEnabled):
            raise Offline(
                f"The {kind} {name} is not fully cached, and HF_HUB_OFFLINE puts the hub out of reach. "
                "Unset it, or run `pretrain prepare` where there is a network."
            ) from None
        verb = "stream" if kind == "dataset" else "download"
        raise TransientError(
            f"Cannot {verb} the {kind} {name} from the hub: {_describe(error)}\n"
            "If the connection failed, run the same command again: it goes on where it stopped. "
            "For a machine without a network, first run `pretrain prepare` on one that has it."
        ) from error


@contextmanager
def blaming(name_key: str, revision_key: str) -> Iterator[None]:
    """Attribute the hub's refusals to the recipe keys that name the repository and its revision."""
    try:
        yield
    except NoSuchRevision as error:
        raise SettingError(revision_key, f"{error} Set {revision_key} to one that it has.") from None
    except Refused as error:
        raise SettingError(name_key, str(error)) from None


def ask_model_commit(name: str, revision: str | None) -> str:
    """Ask the hub for a revision's commit, by way of a download, which a mirror answers too."""
    before = cached_commit(name, revision)
    with explained("model", name, revision):
        for file in _PROBED_FILES:
            # The client writes the commit into the cache, also when the hub says that the file is missing.
            if _download_file(name, revision, file) or cached_commit(name, revision) != before:
                break
    if commit := cached_commit(name, revision):
        return commit
    raise _not_found("model", name, revision)


def _not_found(kind: Kind, name: str, revision: str | None) -> Refused:
    """Build the error for a 404 that does not say whether the repository or the revision is missing."""
    at = f" with the revision {revision}" if revision else ""
    return Refused(
        f"{name} is neither a local path nor a {kind} on the hub{at}. "
        "Check its spelling. If it is private, run `hf auth login` or set HF_TOKEN."
    )


def _cache_of(name: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE, "--".join(["models", *name.split("/")]))


def _unknown(name: str, commit: str, files: Collection[str]) -> list[str]:
    """List the files that are neither in the cache nor known to be missing from the commit."""
    folders = (snapshot(name, commit), _cache_of(name) / ".no_exist" / commit, _missing_folder(name, commit))
    return [file for file in files if not any((folder / file).is_file() for folder in folders)]


def _missing_folder(name: str, commit: str) -> Path:
    """Return the folder with an empty marker for each file that got a bare 404."""
    return _cache_of(name) / _MISSING_FOLDER / commit


def _remember_missing(name: str, commit: str, files: Collection[str]) -> None:
    with suppress(OSError):  # A read-only cache only costs requests.
        (folder := _missing_folder(name, commit)).mkdir(parents=True, exist_ok=True)
        for file in files:
            (folder / file).touch()


def recheck_missing(name: str, commit: str) -> None:
    """Ask again for the files that got a bare 404, which may have been a mirror's or a proxy's mistake."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    with suppress(TransientError, Offline), explained("model", name, commit):
        for marker in sorted(_missing_folder(name, commit).glob("*")):
            # Unlike a download, this is not retried, so a node without a network does not wait long.
            ask = functools.partial(get_hf_file_metadata, hf_hub_url(name, marker.name, revision=commit))
            if _unless_missing(ask) and _download_file(name, commit, marker.name):
                marker.unlink(missing_ok=True)


@contextmanager
def one_at_a_time(name: str) -> Iterator[None]:
    """Make the processes that share a cache take turns, so that all but the first find their files in it."""
    cache = _cache_of(name)
    path = cache.parent / ".locks" / cache.name / "pretrain.lock"
    with ExitStack() as stack:
        with suppress(OSError):  # Without a lock, each process asks for itself.
            path.parent.mkdir(parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context(path.open("ab")), fcntl.LOCK_EX)
        yield


def _download_file(name: str, revision: str | None, file: str) -> str | None:
    from huggingface_hub import hf_hub_download

    return _unless_missing(lambda: hf_hub_download(name, file, revision=revision))


def _unless_missing(call: Callable[[], T], *, confirm: bool = True) -> T | None:
    """Return None if the hub says that a file does not exist. A mirror's bare 404 must come twice."""
    from huggingface_hub import errors

    try:
        return call()
    except Exception as error:
        response = _response(error)
        is_about_repository = _caused_by(error, errors.RepositoryNotFoundError, errors.RevisionNotFoundError)
        if response is None or response.status_code != 404 or is_about_repository:
            raise
    is_bare = "X-Error-Code" not in response.headers
    return _unless_missing(call, confirm=False) if confirm and is_bare else None


def _causes(error: BaseException) -> list[BaseException]:
    causes = [error]
    while (cause := causes[-1].__cause__) is not None and cause not in causes:
        causes.append(cause)
    return causes


def _caused_by(error: BaseException, *kinds: type[BaseException]) -> bool:
    return any(isinstance(cause, kinds) for cause in _causes(error))


def _response(error: BaseException) -> Any:
    """Return the HTTP response behind an error, if there was one."""
    responses = (getattr(cause, "response", None) for cause in _causes(error))
    return next((response for response in responses if response is not None), None)


def _is_lost_connection(error: BaseException) -> bool:
    from huggingface_hub import errors

    if _caused_by(error, errors.OfflineModeIsEnabled):
        return False
    # By name, because the HTTP library depends on the client's release: requests, httpx or httpx2.
    names = {kind.__name__ for kind in type(error).__mro__}
    return bool(names & {"TransportError", "ConnectionError", "Timeout"})


def _requested_wait_s(headers: Mapping[str, str]) -> float:
    """Read the wait from `Retry-After` (seconds or a date), or else from the hub's `RateLimit` header."""
    from email.utils import parsedate_to_datetime

    if (asked := headers.get("Retry-After", "").strip()).isdecimal():
        return int(asked)
    with suppress(ValueError, TypeError):
        return (parsedate_to_datetime(asked) - datetime.now(UTC)).total_seconds()
    used_up = re.search(r"\br=0\s*;\s*t=(\d+)", headers.get("RateLimit", ""))
    return int(used_up[1]) if used_up else 0


def _describe(error: BaseException) -> str:
    if (response := _response(error)) is not None:
        return f"HTTP {response.status_code}"
    cause = error.__cause__ or error
    return f"{type(cause).__name__}: {cause}"
