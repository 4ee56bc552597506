"""A small Hugging Face hub on the loopback interface, for the real clients."""

import hashlib
import json
import re
import shutil
import sys
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

_ROUTE = re.compile(r"(?:/api)?(?:/models)?/((?:datasets/)?[\w.-]+/[\w.-]+)(?:/([\w-]+)/([^/]+)/?(.*))?")


@dataclass
class Repository:
    commits: dict = field(default_factory=dict)
    """Each commit's files by name."""
    branches: dict = field(default_factory=dict)


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories, self.requests = {}, []
        self.failing = set()
        """Files whose connection is dropped, or `everything`."""
        self.errors = []
        """(pattern, status, headers). Each answers the next request whose path has the pattern."""
        self.is_mirror = False
        """A mirror answers with a bare 404, and has no API."""

    def push(self, name, files, *branches):
        """Add a commit to `owner/name` or `datasets/owner/name`, and move the branches to it."""
        repository = self.repositories.setdefault(name, Repository())
        commit = hashlib.sha1(repr((name, len(repository.commits), files)).encode()).hexdigest()
        repository.commits[commit] = files
        repository.branches |= dict.fromkeys(branches or ["main"], commit)
        return commit


@contextmanager
def serving():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        yield hub
        hub.shutdown()


def environment(url, home):
    return {
        "HF_ENDPOINT": url,
        "HF_HOME": str(home),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_DISABLE_XET": "1",
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


def use_hub(url, home, offline=False, patch=None):
    """Point this process's clients at a hub and a cache. Without `patch`, it is for good."""
    from huggingface_hub import constants

    if patch is None:
        sys.addaudithook(_stay_local)
        patch = pytest.MonkeyPatch()
    for name, value in (environment(url, home) | {"HF_HUB_OFFLINE": str(int(offline))}).items():
        patch.setenv(name, value)
    patch.setenv("HF_HUB_CACHE", f"{home}/hub")
    # The client has read its settings on import.
    patch.setattr(constants, "ENDPOINT", url)
    patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
    patch.setattr(constants, "HF_HUB_CACHE", f"{home}/hub")
    patch.setattr(constants, "HF_HUB_OFFLINE", offline)
    patch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    patch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    patch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", f"{home}/modules")


def purge(*folders):
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)


def _stay_local(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] != "127.0.0.1":
        raise RuntimeError(f"the test would have left this machine for {arguments[0]}")


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        path = unquote(url.path)
        hub.requests.append(path)
        if "everything" in hub.failing:
            self.close_connection = True
            return None
        if error := next((each for each in hub.errors if re.search(each[0], path)), None):
            hub.errors.remove(error)
            return self.send(error[1], **error[2])
        if "/gated" in path:
            return self.send(403, **{"X-Error-Code": "GatedRepo"})
        route = _ROUTE.fullmatch(path)
        if not route or route[1] not in hub.repositories or (hub.is_mirror and path.startswith("/api/")):
            return self.not_found("RepoNotFound")
        repository_name, action, revision, name = route.groups()
        repository = hub.repositories[repository_name]
        sha = repository.branches.get(revision or "main", revision)
        files = repository.commits.get(sha)
        if files is None:
            return self.not_found("RevisionNotFound")
        folders = {file.rpartition("/")[0] for file in files} - {""}
        entries = [{"type": "directory", "path": folder, "oid": sha} for folder in folders]
        entries += [{"type": "file", "path": file, "oid": sha, "size": len(files[file])} for file in files]
        match action:
            case None | "revision":
                siblings = [{"rfilename": file, "size": len(files[file])} for file in files]
                answer = {"id": repository_name.removeprefix("datasets/"), "sha": sha, "siblings": siblings}
            case "paths-info":
                asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
                answer = [entry for entry in entries if entry["path"] in asked]
            case "tree" if name in {"", *folders}:
                deep = "recursive=true" in url.query.lower() and not name
                answer = [entry for entry in entries if deep or entry["path"].rpartition("/")[0] == name]
            case "resolve" if name in hub.failing:
                self.close_connection = True
                return None
            case "resolve" if name in files:
                return self.send_file(files[name], sha)
            case _:
                return self.not_found("EntryNotFound", **{"X-Repo-Commit": sha})
        return self.send(200, json.dumps(answer).encode())

    do_HEAD = do_POST = do_GET

    def do_CONNECT(self):
        """As a proxy, it refuses."""
        self.send(403)

    def not_found(self, code, **headers):
        self.send(404, **({} if self.server.is_mirror else {"X-Error-Code": code, **headers}))

    def send_file(self, content, sha):
        headers = {"ETag": hashlib.sha256(content).hexdigest(), "X-Repo-Commit": sha}
        if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self.send(206, content[int(part[1]) : int(part[2]) + 1], **headers)
        return self.send(200, content, **headers)

    def send(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass
