"""Read which files make up each config and split from a folder's dataset card, its README.md."""

import os
import re
from typing import Any

import yaml

from launcher.core.errors import SettingError
from launcher.core.files import detect_encoding
from launcher.data.readers.bucket_paths import Location
from launcher.data.readers.files import File, glob_in, unreadable

_CARD_HEADER = re.compile(r"\s*---[ \t]*$.*?(?=^---[ \t]*$|\Z)", re.DOTALL | re.MULTILINE)
_CONFIGS_KEY = re.compile(r"""(^|[{,])\s*["']?configs["']?\s*:""", re.MULTILINE)


def card_configs(
    key: str, root: Location, files: list[File]
) -> tuple[dict[str, dict[File, str]], str | None]:
    """Read the configs that have files here from a dataset card (README.md), and the default one's name."""
    by_path = {os.path.normpath(str(file.path)): file for file in files}
    card, configs, default = root / "README.md", {}, None
    try:
        for config in _configs_in(card):
            name, folder = str(config["config_name"]), root / config.get("data_dir", "")
            splits = {
                by_path[path]: split
                for split, pattern in _card_patterns(config.get("data_files", "**"))
                for match in glob_in(folder, pattern)
                if (path := os.path.normpath(str(match))) in by_path
            }
            if splits:
                configs[name] = splits
                default = name if config.get("default") or (name == "default" and not default) else default
    # Without the card, the files that it holds out would be trained on.
    except OSError as error:
        raise unreadable(card, error) from None
    except (ValueError, KeyError, TypeError, AttributeError, yaml.YAMLError) as error:
        problem = f"an entry lacks {error}" if isinstance(error, KeyError) else error
        raise SettingError(
            f"{key}.path",
            f"{card} says which files make up each split, but its `configs` cannot be read: {problem}\n"
            f"Correct it, or name the files with a glob in {key}.path.",
        ) from None
    return configs, default


def _configs_in(card: Location) -> list[Any]:
    """Return the `configs` of a README's YAML header. Most READMEs have none."""
    try:
        content = card.read_bytes()
    except (FileNotFoundError, IsADirectoryError):
        return []
    text = content.decode(detect_encoding(content, needs_bom=True), errors="surrogateescape")
    if not (header := _CARD_HEADER.match("\n".join(text.splitlines()))) or not _CONFIGS_KEY.search(header[0]):
        return []
    configs = yaml.safe_load(header[0]).get("configs") or []
    is_only_names = isinstance(configs, list) and not any(isinstance(each, dict) for each in configs)
    return [] if is_only_names else configs  # As in the hub's older cards.


def _card_patterns(data_files: Any) -> list[tuple[str, str]]:
    """List each glob with its split, which is empty where the card names none."""

    def listed(value: Any) -> list[Any]:
        return value if isinstance(value, list) else [value]

    return [
        ("", pattern) if isinstance(each, str) else (str(each["split"]), pattern)
        for each in listed(data_files)
        for pattern in listed(each if isinstance(each, str) else each["path"])
    ]
