"""Finding and reading the files of a tokenizer: a tokenizer.json, a folder or a hub id."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from launcher.data.auto_tokenizer import NotLoadable, converted
from launcher.errors import PassingError, SettingError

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
_USUAL_ENDS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")


class TokenizerFiles(NamedTuple):
    definition: Json
    """The parsed tokenizer.json."""
    eos_token: str
    config: Json
    """The parsed tokenizer_config.json."""


def load_files(spec: str) -> TokenizerFiles:
    """As `AutoTokenizer` loads them. A tokenizer.json on its own is taken as it is."""
    source, files = _locate(spec)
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
        saved = converted(source, files.values())
    except (NotLoadable, OSError) as error:
        raise SettingError(_KEY, f"transformers cannot load the tokenizer {spec}. {error}") from None
    return _with_eos(spec, saved[DEFINITION], saved[CONFIG], model_config)


def read_files(folder: Path) -> TokenizerFiles:
    """As they are, without transformers."""
    config = _read(folder / CONFIG) if (folder / CONFIG).exists() else {}
    return _with_eos(str(folder), _read(folder / DEFINITION), config, {})


def raw_definition(spec: str) -> Json:
    """Empty if there is no tokenizer.json."""
    return _read(_locate(spec)[1].get(DEFINITION))


def has_tokenizer(source: str) -> bool:
    """Whether a model's folder holds one. A hub model is taken to."""
    path = Path(source).expanduser()
    return not path.exists() or any((path / name).exists() for name in (DEFINITION, *_VOCABULARIES))


def not_a_tokenizer(spec: str, error: Exception) -> SettingError:
    return SettingError(_KEY, f"{spec} is not a tokenizer ({error!r}). Use a {DEFINITION}.")


def _with_eos(spec: str, definition: Json, config: Json, model_config: Json) -> TokenizerFiles:
    try:
        vocabulary = _vocabulary(definition)
    except (KeyError, TypeError, ValueError) as error:
        raise not_a_tokenizer(spec, error) from None
    for token in _possible_ends(config, model_config, vocabulary):
        if isinstance(token, str) and token in vocabulary:
            return TokenizerFiles(definition, token, config)
    raise SettingError(
        _KEY,
        f"The tokenizer {spec} names no end-of-text token, which goes between documents. "
        f'Put {{"eos_token": "..."}}, with one of its tokens, in a {CONFIG} beside its {DEFINITION}.',
    )


def _vocabulary(definition: Json) -> dict[str, int]:
    own = definition["model"]["vocab"]
    # A Unigram model lists its tokens with their scores.
    ids = own if isinstance(own, dict) else {token: number for number, (token, _) in enumerate(own)}
    return ids | {token["content"]: token["id"] for token in definition.get("added_tokens", ())}


def _possible_ends(config: Json, model_config: Json, vocabulary: Mapping[str, int]) -> Iterator[object]:
    yield config.get("eos_token")
    eos_id = model_config.get("eos_token_id")
    eos_id = eos_id[0] if isinstance(eos_id, list) and eos_id else eos_id
    yield from (token for token, number in vocabulary.items() if number == eos_id)
    yield from _USUAL_ENDS


def _locate(spec: str) -> tuple[str, dict[str, Path]]:
    """The folder or hub id to give transformers, and the tokenizer's files by name."""
    path = Path(spec).expanduser()
    if path.is_file() and path.name not in (DEFINITION, *_VOCABULARIES):
        # The files beside it may belong to another tokenizer.
        return spec, {DEFINITION: path}
    if path.exists():
        folder = path if path.is_dir() else path.parent
        paths = [folder / name for name in (DEFINITION, *_SETTINGS, *_VOCABULARIES, _MERGES)]
        paths += folder.glob("additional_chat_templates/*.jinja")
        return str(folder), {each.name: each for each in paths if each.is_file()}
    if spec.endswith(".json") or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", spec):
        raise SettingError(
            _KEY, f"The tokenizer {spec!r} does not exist. Use bytes, a hub id, a folder or a {DEFINITION}."
        )
    files = hub_files(spec)
    # Without the network, transformers cannot tell that a hub id has no config, but it can of a folder.
    return spec if _MODEL_CONFIG in files else str(next(iter(files.values())).parent), files


def hub_files(repository: str) -> dict[str, Path]:
    """A hub tokenizer's files by name, from the hub's cache if it has them."""
    from huggingface_hub import errors, try_to_load_from_cache

    names = (*_SETTINGS, DEFINITION)
    try:
        found = {name: try_to_load_from_cache(repository, name) for name in (*names, *_VOCABULARIES, _MERGES)}
    except errors.HFValidationError:
        raise _not_on_hub(repository) from None
    # A thousand ranks should not each ask the hub, and compute nodes often cannot. These two are fetched
    # last, so once they are here, a file that is not here does not exist.
    if found[CONFIG] is None or found[DEFINITION] is None:
        found = {name: _download(repository, name) for name in names}
    if not isinstance(found[DEFINITION], str):
        missing = (name for name in (*_VOCABULARIES, _MERGES) if found.get(name) is None)
        found |= {name: _download(repository, name) for name in missing}
    files = {name: Path(path) for name, path in found.items() if isinstance(path, str)}
    if not files:
        raise _not_on_hub(repository)
    return files


def _download(repository: str, name: str) -> str | None:
    from huggingface_hub import errors, hf_hub_download

    from launcher.data.hub import http_status

    try:
        return hf_hub_download(repository, name)
    except errors.GatedRepoError:
        raise SettingError(
            _KEY, f"The tokenizer {repository} is gated. Accept its terms on its hub page, and set HF_TOKEN."
        ) from None
    except errors.RepositoryNotFoundError:
        raise _not_on_hub(repository) from None
    except Exception as error:  # Which class a lost connection raises depends on the client's release.
        # Mirrors answer with a bare 404, which the client reports as if the connection had failed.
        if http_status(error) == 404:
            return None
        raise PassingError(
            f"Cannot download the tokenizer {repository}: {error.__cause__ or error}\n"
            "Check the name and the connection, or set data.tokenizer to a local copy's folder."
        ) from error


def _not_on_hub(repository: str) -> SettingError:
    return SettingError(
        _KEY,
        f"The tokenizer {repository} is neither a local path nor a model on the hub. "
        "Correct the name, or set HF_TOKEN if it is private.",
    )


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
