"""Which format each of a source's files has, and which of its settings apply to that."""

import enum
from collections.abc import Sequence
from pathlib import Path

from launcher.data.files import File, suffix_of
from launcher.errors import SettingError
from launcher.recipe.schema import Source


class Kind(enum.StrEnum):
    """The values are part of the cache's keys."""

    TEXT = "text"
    JSON = "json"
    CSV = "csv"
    PARQUET = "parquet"
    ARROW = "arrow"
    TOKENS = "tokens"


_KINDS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), Kind.JSON),
    **dict.fromkeys((".csv", ".tsv"), Kind.CSV),
    **dict.fromkeys((".parquet", ".pq"), Kind.PARQUET),
    **dict.fromkeys((".arrow", ".feather"), Kind.ARROW),
    **dict.fromkeys((".npy", ".bin"), Kind.TOKENS),
}
_UNREADABLE = {".idx", ".npz", ".pt", ".zip", ".tar", ".tgz", ".7z", ".lz4", ".xlsx", ".xls"}
_USUAL_COMPRESSION = 2.5

_HUB_SETTINGS = ("config", "split", "revision")
_FIELD_SETTINGS = ("text_field", "template")
_TEXT_SETTINGS = ("skip_broken", "max_document_chars")


def kinds_of(key: str, source: Source, files: Sequence[File]) -> list[Kind]:
    if source.format != "auto":
        return [Kind(source.format)] * len(files)
    kinds = [_kind(key, source, file.path) for file in files]
    example = {kind is Kind.TOKENS: file.path for file, kind in zip(files, kinds, strict=True)}
    if len(example) > 1:
        raise SettingError(
            f"{key}.path",
            f"{key}.path includes both token files ({example[True]}) and text ({example[False]}). "
            "Pick one kind with a glob such as folder/*.npy, or make them two sources.",
        )
    return kinds


def _kind(key: str, source: Source, path: Path) -> Kind:
    suffix = suffix_of(path)
    kind = _KINDS.get(suffix, Kind.TOKENS if source.dtype and suffix != ".txt" else Kind.TEXT)
    if suffix == ".idx":
        problem = "which has no .bin file beside it. Restore that"
    elif suffix in _UNREADABLE:
        problem = "whose format cannot be read. Unpack it, or save it as JSON Lines, CSV, Parquet or .npy"
    elif kind is Kind.TOKENS and suffix != path.suffix.lower():
        problem = "but token files are read in place. Decompress it"
    elif suffix == ".bin" and source.dtype is None and not path.with_suffix(".idx").exists():
        problem = f"which has no Megatron .idx file. If it is a raw array, set {key}.dtype, such as uint16"
    else:
        return kind
    raise SettingError(
        f"{key}.path",
        f"{key}.path includes {path}, {problem}. A glob such as folder/*.jsonl leaves files out.",
    )


def check_settings(key: str, source: Source, kinds: Sequence[Kind]) -> None:
    """Refuse a setting that would have no effect. A hub dataset has no kinds."""
    unused: dict[str, tuple[str, ...]]
    if not kinds:
        unused = {"local files": ("format", "dtype")}
    elif Kind.TOKENS in kinds:
        unused = {"hub datasets": _HUB_SETTINGS, "text": (*_FIELD_SETTINGS, *_TEXT_SETTINGS)}
    else:
        unused = {"hub datasets": _HUB_SETTINGS, "token files": ("dtype",)}
        if set(kinds) == {Kind.TEXT}:
            unused["files with fields"] = _FIELD_SETTINGS
    found = "a hub dataset" if not kinds else f"read as local {kinds[0]}"
    for owner, settings in unused.items():
        for setting in settings:
            if getattr(source, setting) != Source.model_fields[setting].default:
                advice = f"Remove it, or set {key}.format." if owner == "files with fields" else "Remove it."
                raise SettingError(
                    f"{key}.{setting}",
                    f"{key}.{setting} applies to {owner}, but {source.path} is {found}. {advice}",
                )


def text_bytes(path: Path | str, size_bytes: int) -> int:
    """A guess at how much text a file holds."""
    suffix = suffix_of(path)
    compressed = suffix != Path(path).suffix.lower() or _KINDS.get(suffix) is Kind.PARQUET
    return int(size_bytes * _USUAL_COMPRESSION) if compressed else size_bytes
