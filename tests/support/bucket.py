"""A real S3 server on loopback, and a proxy in front of it that injects faults."""

import http.client
import os
import socket
import subprocess
import threading
import time
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from tests.support.ranks import free_port
from tests.support.system import tool

BUCKET = "bucket"
KEY_ID, SECRET = "test-key-id", "test-secret-4f9a1c7e"


def environment(endpoint):
    """With an endpoint and keys given, a client asks no other host for either."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ALLOW_HTTP": "true",
        "AWS_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": KEY_ID,
        "AWS_SECRET_ACCESS_KEY": SECRET,
    }


@contextmanager
def minio(folder, host="127.0.0.1", inside=()):
    """Yields the port of a server with one empty bucket. `inside` is a command that enters a namespace."""
    (folder / BUCKET).mkdir(parents=True)
    port = free_port()
    command = [*inside, tool("minio"), "server", "--quiet", f"--address={host}:{port}", str(folder)]
    settings = {"MINIO_ROOT_USER": KEY_ID, "MINIO_ROOT_PASSWORD": SECRET, "HOME": str(folder.parent)}
    settings |= {
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_CI_CD": "1",
        "PATH": os.environ["PATH"],
    }
    with subprocess.Popen(command, env=settings, stdout=subprocess.DEVNULL) as server:
        try:
            while not (inside or _is_ready(host, port)):
                assert server.poll() is None, "MinIO did not start"
                time.sleep(0.1)
            yield port
        finally:
            server.kill()


def _is_ready(host, port):
    with suppress(OSError), closing(http.client.HTTPConnection(host, port)) as connection:
        connection.request("GET", "/minio/health/cluster")
        return connection.getresponse().status == 200
    return False


@dataclass
class Request:
    method: str
    key: str
    query: str
    headers: dict
    sent_bytes: int = 0
    """Of the answer's body."""


class Proxy(ThreadingHTTPServer):
    """Passes requests on, and lists them in `seen`.

    `fault(request)` may sleep, and may return: `(status, code)` to answer with that error, "cut" to hang up
    at once, "cut after" to hang up once the server has acted, or "cut halfway" through the answer.
    """

    daemon_threads, request_queue_size = True, 256

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.port, self.seen, self.fault = port, [], lambda request: None
        self.endpoint = f"http://127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.socket.close()

    def handle_error(self, *_):
        pass  # A killed client.


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def handle_request(self):
        body = self.rfile.read(length := int(self.headers.get("Content-Length", 0)))
        path, _, query = self.path.partition("?")
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.command, unquote(path).removeprefix(f"/{BUCKET}/"), unquote(query), headers)
        self.server.seen.append(request)
        if len(body) < length or (fault := self.server.fault(request)) == "cut":
            return self.hang_up()
        if isinstance(fault, tuple):
            # S3 quotes the credentials in some of its errors.
            text = f"<Error><Code>{fault[1]}</Code><Token-0>{SECRET}</Token-0></Error>".encode()
            return self.answer(fault[0], [("Content-Length", len(text))], text)
        with closing(http.client.HTTPConnection("127.0.0.1", self.server.port)) as server:
            server.request(self.command, self.path, body, dict(self.headers))
            response = server.getresponse()
            content = response.read()
        if fault == "cut after":
            return self.hang_up()
        kept = [each for each in response.getheaders() if each[0].lower() != "transfer-encoding"]
        if response.getheader("Content-Length") is None:
            kept.append(("Content-Length", len(content)))
        request.sent_bytes = len(content)
        self.answer(response.status, kept, content[: len(content) // 2] if fault else content)
        return self.hang_up() if fault else None

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = handle_request

    def answer(self, status, headers, content):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    def hang_up(self):
        self.close_connection = True
        self.connection.shutdown(socket.SHUT_RDWR)
