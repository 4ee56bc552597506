"""Temporary folders that stand in for places in a bucket, and are shown to users by their URLs."""

import atexit
import shutil
import tempfile
from pathlib import Path

_roots: dict[tuple[str, int], Path] = {}


def stand_in_for(url: str, version: bytes = b"") -> Path:
    """Return the folder for this version of what is at the URL. It and its parents have the URL's names."""
    if (key := (url, hash(version))) not in _roots:
        _roots[key] = Path(tempfile.mkdtemp(prefix="pretrain-")).resolve()
    folder = _roots[key] / url.partition("://")[2].lstrip(".")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def with_urls(text: str) -> str:
    for (url, _), root in list(_roots.items()):
        text = text.replace(f"{root}/", url.partition("://")[0] + "://")
    return text


@atexit.register
def remove_stand_ins() -> None:
    for root in list(_roots.values()):
        shutil.rmtree(root, ignore_errors=True)
