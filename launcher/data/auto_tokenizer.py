"""A tokenizer's files as transformers' `AutoTokenizer` loads them.

That can differ from tokenizer.json: a model's tokenizer class rebuilds parts of it, and the files beside it
add tokens. Importing transformers takes seconds, so a child process does it, and the result is cached.
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import xxhash

from launcher.data.cache import cache_folder, name_for, read_json, write_json
from launcher.errors import PassingError

# transformers imports twice as fast when it finds no torch.
_CHILD = (
    "import sys; sys.path[:] = sys.argv[4:]; sys.modules['torch'] = None; "
    "from launcher.data.auto_tokenizer import save; save(*sys.argv[1:4])"
)
_ERROR_FILE = "error.txt"


class NotLoadable(Exception):
    """transformers cannot load the files as a fast tokenizer. The message is its own."""


def converted(source: str, revision: str | None, files: Iterable[Path]) -> dict[str, Any]:
    """The parsed `tokenizer.json` and `tokenizer_config.json` that `save_pretrained` writes, by name.

    `source` is a folder, or a hub id whose `files` at `revision` are downloaded already.
    """
    contents = {path.name: xxhash.xxh3_128_hexdigest(path.read_bytes()) for path in files}
    releases = [metadata.version(name) for name in ("transformers", "tokenizers")]
    # transformers overrides the tokenizer class of some hub ids.
    hub_id = None if Path(source).is_dir() else source
    path = cache_folder(None).with_name("tokenizers") / f"{name_for([contents, releases, hub_id])}.json"
    result: dict[str, Any] | None = read_json(path)
    if result is None:
        result = _convert(source, revision or "main")
        with suppress(OSError):  # A read-only cache only costs time.
            path.parent.mkdir(parents=True, exist_ok=True)
            write_json(path, result)
    return result


def _convert(source: str, revision: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as name:
        if "transformers" in sys.modules:
            save(source, revision, name)
        elif (child := _run_child(source, revision, name)).returncode:
            raise PassingError(
                f"The process that loads the tokenizer {source} ended with status {child.returncode}:\n"
                f"{child.stderr[-2000:]}"
            )
        if (error := Path(name, _ERROR_FILE)).exists():
            raise NotLoadable(error.read_text())
        return {path.name: json.loads(path.read_bytes()) for path in Path(name).glob("tokenizer*.json")}


def _run_child(source: str, revision: str, folder: str) -> "subprocess.CompletedProcess[str]":
    command = [sys.executable, "-c", _CHILD, source, revision, folder, *sys.path]
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")


def save(source: str, revision: str, folder: str) -> None:
    """Write the tokenizer into `folder`, or else why it cannot be loaded."""
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    try:
        try:
            tokenizer = AutoTokenizer.from_pretrained(
                source,
                revision=revision,
                local_files_only=True,
                trust_remote_code=False,
                mistral_format=False,
            )
        except ValueError:
            # It has a class of its own, whose code we do not run, or none at all.
            tokenizer = PreTrainedTokenizerFast.from_pretrained(
                source, revision=revision, local_files_only=True
            )
        if not tokenizer.is_fast:
            raise TypeError(f"{type(tokenizer).__name__} cannot be saved as a tokenizer.json")
        tokenizer.save_pretrained(folder, save_jinja_files=False)
    except Exception as error:  # Bad files raise nearly any class.
        Path(folder, _ERROR_FILE).write_text(f"{type(error).__name__}: {error}")
