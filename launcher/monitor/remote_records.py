"""Copy a run's metrics, events and results to its bucket, and back to an empty disk."""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import orjson

from launcher.checkpoint.fetch import checked_url, listed_steps, newest_step
from launcher.checkpoint.lease import Lease, is_held
from launcher.core import bucket, files
from launcher.core.errors import InputError
from launcher.core.redaction import redact
from launcher.core.stand_ins import stand_in_for
from launcher.monitor.expert_loads import EXPERT_LOADS
from launcher.monitor.history import History, read_history
from launcher.monitor.results import CURVES, README, REPORT, is_someones_readme
from launcher.monitor.summary import SUMMARY
from launcher.monitor.timeline import EVENTS, METRICS, SAMPLES, SYSTEM, TIMELINE
from launcher.recipe.load import ORIGINAL_FILE, RESOLVED_FILE, is_as_dumped

_DATE = r"\d{8}-\d{6}(-\d+)?"
_ANY = re.compile(b"")
_LOG = "logs/rank-00000.log"
_CURVE = (METRICS, SAMPLES)
"""The files that a start cuts back to its checkpoint."""
_HISTORY = {
    METRICS: files.STEPS,
    SAMPLES: files.SAMPLES,
    SYSTEM: files.READINGS,
    TIMELINE: files.TIMELINE,
    SUMMARY: files.SUMMARY,
    EXPERT_LOADS: files.EXPERT_LOADS,
    _LOG: files.LOG,
    "wandb/run-id": _ANY,
}
"""The files that belong to one line of checkpoints, and so go with those that the run goes on from."""
_RECORDS = {re.escape(name): signature for name, signature in _HISTORY.items()} | {
    re.escape(EVENTS): files.EVENTS,
    re.escape(REPORT): files.REPORT,
    "|".join(map(re.escape, (README, RESOLVED_FILE, ORIGINAL_FILE))): _ANY,
    rf"{CURVES}/[\w-][\w.-]*\.png": files.CHART,
    r"tensorboard/events\.out\.tfevents\.[\w.-]+": _ANY,
    rf"(metrics|samples)\.{_DATE}\.jsonl": _ANY,
    rf"earlier-run\.{_DATE}/((metrics|samples)\.jsonl|summary\.json)": _ANY,
}
"""The pattern of each record's name, and how to tell it from someone else's file of that name."""
_FOLDERS = re.compile(rf"{CURVES}|tensorboard|logs|wandb|earlier-run\.{_DATE}")
_MESSAGE = re.compile(rb'(?:(?<="message":")|(?<="message": "))(?:[^"\\]|\\.)*')
_ONE_REQUEST_BYTES = 4 * bucket.PART_BYTES


def stored_records(url: str) -> dict[str, bucket.Object]:
    """List the objects that have the names of records, by their paths in a run's folder."""
    folders, stored = bucket.children(url)
    for folder in filter(_FOLDERS.fullmatch, folders):
        stored += bucket.children(f"{url}/{folder}")[1]
    named = {each.url.removeprefix(f"{url}/"): each for each in stored}
    return {name: each for name, each in named.items() if _signature(name)}


def history_at(location: str) -> tuple[History, bool]:
    """Read the history of the run at a URL, and whether a job is running there."""
    url = checked_url(location)
    run, running = stand_in_for(url), is_held(url)
    for name in (METRICS, SYSTEM, TIMELINE, EVENTS, RESOLVED_FILE):
        while stored := bucket.stat(f"{url}/{name}"):
            with suppress(bucket.Conflict):  # The running job has just replaced it.
                bucket.download(stored, run / name)
                break
    if not (running or any(run.iterdir()) or listed_steps(url)):
        raise InputError(f"{url} holds no run: it has no {METRICS}. Give a recipe's checkpoint.remote.")
    return replace(read_history(run), checkpoint_step=newest_step(url)), running


class RemoteRecords:
    def __init__(self, run: Path, lease: Lease) -> None:
        self._run, self._lease = run, lease
        self._stored = stored_records(lease.url)
        self._sent: dict[str, tuple[int, int]] = {}
        self._log = b"", b""
        """The log's whole lines when it was last read, and the same without secrets."""

    def restore(self, *, prefer_theirs: bool, keep_theirs: bool = False) -> None:
        """Download what the folder lacks. Where both have a curve, the one that loses is kept with a date.

        With `prefer_theirs` that is the folder's. Otherwise it is the bucket's, if `keep_theirs`.
        """
        for name, stored in self._stored.items():
            path = self._run / name
            if not path.exists():
                bucket.download(stored, path)
                self._sent[name] = _stamp(path)
            elif self._content(name) is None:
                continue
            elif name == EVENTS:  # The supervisor has already recorded this launch.
                theirs = bucket.read(stored.url)[0]
                files.replace(path, _merged(theirs, path.read_bytes()))
            elif name in _HISTORY and prefer_theirs:
                ours = path.read_bytes()
                bucket.download(stored, path)
                if name in (*_CURVE, _LOG) and not path.read_bytes().startswith(ours):
                    files.replace(files.dated(path), ours)
            elif name in _CURVE and keep_theirs:
                bucket.download(stored, copy := files.dated(path))
                if path.read_bytes().startswith(copy.read_bytes()):
                    copy.unlink()

    def send(self, *, with_curve: bool) -> None:
        """Upload the records that have changed."""
        with files.reading(self._run):
            folders = [
                each for each in self._run.iterdir() if _FOLDERS.fullmatch(each.name) and each.is_dir()
            ]
            paths = [path for folder in (self._run, *folders) for path in folder.iterdir()]
            names = [name for path in paths if _signature(name := path.relative_to(self._run).as_posix())]
        self._lease.renew()
        bucket.in_parallel(self._send, [name for name in names if with_curve or name not in _CURVE])

    def _send(self, name: str) -> None:
        path, url = self._run / name, f"{self._lease.url}/{name}"
        if not path.is_file() or (stamp := _stamp(path)) == self._sent.get(name):
            return
        expected = self._stored.get(name)
        if name.startswith("tensorboard/") and expected and expected.size >= stamp[0]:  # These only grow.
            return
        if (content := self._content(name)) is None:
            return
        # Conditional, so that a job that has lost the lease cannot overwrite what the next one wrote.
        try:
            is_large = len(content) > _ONE_REQUEST_BYTES
            self._stored[name] = bucket.write(url, content, "anything" if is_large else expected or "nothing")
        except bucket.Conflict:
            expected = bucket.stat(url)
            self._lease.renew()
            self._stored[name] = bucket.write(url, content, expected or "nothing")
        self._sent[name] = stamp

    def _content(self, name: str) -> bytes | None:
        """Return None for a file that we did not write, which may be private."""
        path, signature = self._run / name, _signature(name)
        assert signature
        if files.is_external(path, signature) or (name == README and is_someones_readme(self._run)):
            return None
        with files.reading(path):
            content = path.read_bytes()
        if name == RESOLVED_FILE and not is_as_dumped(content.decode(errors="replace")):
            return None
        # The first release did not redact what it wrote.
        if name == _LOG:
            return self._redacted_log(content)
        if name == ORIGINAL_FILE:
            return _redacted(content)
        has_messages = name in (EVENTS, TIMELINE, SUMMARY)
        return _MESSAGE.sub(lambda found: _redacted(found[0]), content) if has_messages else content

    def _redacted_log(self, content: bytes) -> bytes:
        """Redact each line only once. A long run's whole log takes seconds, during which training waits."""
        earlier, done = self._log if content.startswith(self._log[0]) else (b"", b"")
        lines = content[: content.rfind(b"\n") + 1]
        done += _redacted(lines[len(earlier) :])
        self._log = lines, done
        return done + _redacted(content[len(lines) :])


def _redacted(text: bytes) -> bytes:
    return redact(text.decode(errors="surrogateescape")).encode(errors="surrogateescape")


def _signature(name: str) -> files.Signature | None:
    return next((each for pattern, each in _RECORDS.items() if re.fullmatch(pattern, name)), None)


def _stamp(path: Path) -> tuple[int, int]:
    found = path.stat()
    return found.st_size, found.st_mtime_ns


def _merged(*logs: bytes) -> bytes:
    times = {}
    for line in (line for each in logs for line in each.splitlines()):
        with suppress(ValueError, KeyError, TypeError):  # A kill may have cut it.
            times[line] = float(orjson.loads(line)["time"])
    return b"".join(line + b"\n" for line in sorted(times, key=times.__getitem__))
