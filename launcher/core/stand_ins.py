"""Temporary folders that stand in for places in a bucket, and are shown to users by their URLs."""

import atexit
import shutil
import tempfile
from pathlib import Path

_folders: dict[tuple[str, int], Path] = {}


def stand_in_for(url: str, version: bytes = b"") -> Path:
    """Return the folder for this version of what is at the URL. It is deleted when the process exits."""
    if (key := (url, hash(version))) not in _folders:
        _folders[key] = Path(tempfile.mkdtemp(prefix="pretrain-")).resolve()
        atexit.register(shutil.rmtree, _folders[key], ignore_errors=True)
    return _folders[key]


def with_urls(text: str) -> str:
    for (url, _), folder in list(_folders.items()):
        text = text.replace(str(folder), url)
    return text
