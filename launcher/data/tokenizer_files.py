"""Find a tokenizer's files, and read them as transformers' `AutoTokenizer` does.

That can differ from tokenizer.json: a model's tokenizer class rebuilds parts of it, and the files beside it
add tokens. Importing transformers takes seconds, so a child process does it, and the result is cached.
"""

import json
import logging
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from launcher.core import hub
from launcher.core.errors import SettingError, TransientError
from launcher.data.cache import cache_folder, name_for, read_json, write_json

log = logging.getLogger(__name__)

# transformers imports twice as fast when it finds no torch.
_CHILD = (
    "import sys; sys.path[:] = sys.argv[4:]; sys.modules['torch'] = None; "
    "from launcher.data.tokenizer_files import save; save(*sys.argv[1:4])"
)
_ERROR_FILE = "error.txt"

Json = dict[str, Any]

DEFINITION = "tokenizer.json"
CONFIG = "tokenizer_config.json"
END_OF_TEXT = "<|endoftext|>"

_KEY = "data.tokenizer"
_MODEL_CONFIG = "config.json"
_SETTINGS = ("special_tokens_map.json", "added_tokens.json", _MODEL_CONFIG, "chat_template.jinja", CONFIG)
# transformers builds a tokenizer from these where there is no tokenizer.json.
_VOCABULARIES = ("vocab.json", "vocab.txt", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model")
_MERGES = "merges.txt"
_USUAL_EOS_TOKENS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")


class TokenizerFiles(NamedTuple):
    definition: Json
    """The parsed tokenizer.json."""
    eos_token: str
    config: Json
    """The parsed tokenizer_config.json."""


class _NotLoadable(Exception):
    """transformers cannot load the files as a fast tokenizer. The message is its own."""


def load_files(spec: str, revision: str | None) -> TokenizerFiles:
    """Load a tokenizer's files as `AutoTokenizer` does. A lone tokenizer.json is taken as it is."""
    source, files = _locate(spec, revision)
    if not files.keys() & {DEFINITION, *_VOCABULARIES}:
        raise SettingError(
            _KEY,
            f"The tokenizer {spec} has no {DEFINITION}, nor any of {', '.join(_VOCABULARIES)}. "
            "Set data.tokenizer to bytes, a hub id, or a folder that holds a saved tokenizer.",
        )
    model_config = _read(files.get(_MODEL_CONFIG))
    if files.keys() == {DEFINITION}:
        return _with_eos(spec, _read(files[DEFINITION]), {}, model_config)
    try:
        saved = _converted(source, revision, files.values())
    except (_NotLoadable, OSError) as error:
        raise SettingError(_KEY, f"transformers cannot load the tokenizer {spec}. {error}") from None
    return _with_eos(spec, saved[DEFINITION], saved[CONFIG], model_config)


def read_files(folder: Path) -> TokenizerFiles:
    """Read a folder's tokenizer files as they are, without transformers."""
    config = _read(folder / CONFIG) if (folder / CONFIG).exists() else {}
    return _with_eos(str(folder), _read(folder / DEFINITION), config, {})


def raw_definition(spec: str, revision: str | None) -> Json:
    """Return the parsed tokenizer.json as it is, or {} if there is none."""
    return _read(_locate(spec, revision)[1].get(DEFINITION))


def has_tokenizer(source: str, revision: str | None) -> bool:
    """Return whether a model's folder or hub repository holds a tokenizer."""
    if hub.is_model_id(source):
        return holds_tokenizer(_download(source, revision))
    path = Path(source).expanduser()
    # Loading says what is wrong with a path that does not exist.
    return not path.exists() or holds_tokenizer(path)


def holds_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in (DEFINITION, *_VOCABULARIES))


def hub_files(repository: str, revision: str | None = None) -> dict[str, Path]:
    """Download a hub tokenizer's files, and return them by name."""
    return _files_in(_download(repository, revision, required=True))


def not_a_tokenizer(spec: str, error: Exception) -> SettingError:
    return SettingError(_KEY, f"{spec} is not a tokenizer ({error!r}). Use a {DEFINITION}.")


def _converted(source: str, revision: str | None, files: Iterable[Path]) -> dict[str, Any]:
    """Return the parsed `tokenizer.json` and `tokenizer_config.json` that `save_pretrained` writes.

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


def save(source: str, revision: str, folder: str) -> None:
    """Write the tokenizer into `folder`, or an error file if it cannot be loaded."""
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
            # It names no class, or a custom one whose code we do not run.
            tokenizer = PreTrainedTokenizerFast.from_pretrained(
                source, revision=revision, local_files_only=True
            )
        if not tokenizer.is_fast:
            raise TypeError(f"{type(tokenizer).__name__} cannot be saved as a tokenizer.json")
        tokenizer.save_pretrained(folder, save_jinja_files=False)
    except Exception as error:  # Bad files raise nearly any class.
        Path(folder, _ERROR_FILE).write_text(f"{type(error).__name__}: {error}")


def _convert(source: str, revision: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as name:
        if "transformers" in sys.modules:
            save(source, revision, name)
        else:
            command = [sys.executable, "-c", _CHILD, source, revision, name, *sys.path]
            child = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
            if child.returncode:
                raise TransientError(
                    f"The process that loads the tokenizer {source} ended with status {child.returncode}:\n"
                    f"{child.stderr[-2000:]}"
                )
        if (error := Path(name, _ERROR_FILE)).exists():
            raise _NotLoadable(error.read_text())
        return {path.name: json.loads(path.read_bytes()) for path in Path(name).glob("tokenizer*.json")}


def _with_eos(spec: str, definition: Json, config: Json, model_config: Json) -> TokenizerFiles:
    try:
        own = definition["model"]["vocab"]
        # A Unigram model lists its tokens with their scores.
        ids = own if isinstance(own, dict) else {token: number for number, (token, _) in enumerate(own)}
        ids = ids | {token["content"]: token["id"] for token in definition.get("added_tokens", ())}
    except (KeyError, TypeError, ValueError) as error:
        raise not_a_tokenizer(spec, error) from None
    eos_id = model_config.get("eos_token_id")
    eos_id = eos_id[0] if isinstance(eos_id, list) and eos_id else eos_id
    by_id = [token for token, number in ids.items() if number == eos_id]
    for token in (config.get("eos_token"), *by_id, *_USUAL_EOS_TOKENS):
        if isinstance(token, str) and token in ids:
            return TokenizerFiles(definition, token, config)
    raise SettingError(
        _KEY,
        f"The tokenizer {spec} names no end-of-text token, which goes between documents. "
        f'Put {{"eos_token": "..."}}, with one of its tokens, in a {CONFIG} beside its {DEFINITION}.',
    )


def _locate(spec: str, revision: str | None) -> tuple[str, dict[str, Path]]:
    """Return the folder or hub id to give transformers, and the tokenizer's files by name."""
    path = Path(spec).expanduser()
    if path.is_file() and path.name not in (DEFINITION, *_VOCABULARIES):
        # The files beside it may belong to another tokenizer.
        return spec, {DEFINITION: path}
    if path.exists():
        folder = path if path.is_dir() else path.parent
        return str(folder), _files_in(folder)
    if not hub.is_model_id(spec):
        raise SettingError(
            _KEY, f"The tokenizer {spec!r} does not exist. Use bytes, a hub id, a folder or a {DEFINITION}."
        )
    files = hub_files(spec, revision)
    # Offline, transformers cannot tell that a hub id has no config, so it then gets the folder.
    return spec if _MODEL_CONFIG in files or not files else str(next(iter(files.values())).parent), files


def _download(repository: str, revision: str | None, *, required: bool = False) -> Path:
    """Fetch whatever tokenizer files a repository has. Return their folder in the cache."""
    with hub.blaming(_KEY, f"{_KEY}_revision"):
        commit = hub.model_commit(repository, revision)
        folder = hub.snapshot(repository, commit)
        try:
            # `hf download` does not record which files are missing, so only these two are looked for. We
            # fetch them last.
            if not hub.is_cached(repository, commit, (CONFIG, DEFINITION)):
                hub.download(repository, commit, (*_SETTINGS, DEFINITION))
            if not (folder / DEFINITION).is_file():
                hub.download(repository, commit, (*_VOCABULARIES, _MERGES))
            if required and not holds_tokenizer(folder):
                hub.download(repository, commit, [DEFINITION], required=True)
        except hub.Offline:
            # A folder with weights is taken to have all of the tokenizer's files.
            if not any(folder.glob("*.safetensors")):
                raise
            if not holds_tokenizer(folder):
                # transformers caches a model without its tokenizer. Only a whole download has this file.
                if required or not (folder / ".gitattributes").is_file():
                    raise
                log.warning(
                    "The cached copy of %s has no tokenizer, and HF_HUB_OFFLINE forbids looking for one. "
                    "So the run's tokenizer was not compared with that model's.",
                    repository,
                )
    return folder


def _files_in(folder: Path) -> dict[str, Path]:
    paths = [folder / name for name in (DEFINITION, *_SETTINGS, *_VOCABULARIES, _MERGES)]
    paths += folder.glob("additional_chat_templates/*.jinja")
    return {each.name: each for each in paths if each.is_file()}


def _read(path: Path | None) -> Json:
    if path is None:
        return {}
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise SettingError(_KEY, f"Cannot read {path} as JSON: {error}. Use a whole {DEFINITION}.") from None
    if not isinstance(content, dict):
        raise SettingError(_KEY, f"{path} does not hold a JSON object. Use the files of a saved tokenizer.")
    return content
