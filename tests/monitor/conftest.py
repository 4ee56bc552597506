import logging
import socket

import pytest

from tests.monitor.folders import Folder


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path / "run")


@pytest.fixture
def warnings():
    """The texts of the launcher's warnings, from any thread."""
    said, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: said.append(record.getMessage())
    logging.getLogger("launcher").addHandler(handler)
    yield said
    logging.getLogger("launcher").removeHandler(handler)


@pytest.fixture
def silent_wandb(tmp_path, monkeypatch):
    """A W&B server that never answers, and a user who has never logged in."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.getsockname()[1]}")
        monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
        for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR", "NETRC"):
            monkeypatch.setenv(name, str(tmp_path / name.lower()))
        for name in ("WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE", "WANDB_MODE", "WANDB_RUN_ID"):
            monkeypatch.delenv(name, raising=False)
        yield server
