"""A copy of our code and of the recipe's own modules, and how a command is run on that copy."""

import json
import os
import shutil
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from launcher.errors import InputError
from launcher.model.own_modules import Module, Modules, use_modules

CODE_VARIABLE = "PRETRAIN_CODE"
"""The folder of the copy that this process runs."""
_INDEX, _MODULES = "modules.json", "own-modules"


def copy_code(modules: Modules, folder: Path, source: Path | None = None) -> None:
    """`source` is an earlier copy to take our packages from, in place of the installed ones."""
    for name in ("launcher", "pretrain_kernels"):
        _copy_tree(source / name if source else _package_folder(name), folder / name)
    _write_modules(modules, folder)


def on_copy(folder: Path, command: Sequence[str]) -> list[str]:
    """The command, made to import the copy first. PYTHONPATH keeps what it has where the command runs."""
    path = str(folder.absolute())
    # An entry of PYTHONPATH cannot have a colon, so such a folder is reached through a descriptor.
    opening, entry = ('exec 9<"$0"; ', "/proc/$$/fd/9") if ":" in path else ("", "$0")
    variables = f'{CODE_VARIABLE}="$0" PYTHONPATH="{entry}${{PYTHONPATH:+:$PYTHONPATH}}"'
    return ["sh", "-c", f'{opening}export {variables}; exec "$@"', path, *command]


def running_copy() -> Path | None:
    return Path(name) if (name := os.environ.get(CODE_VARIABLE)) else None


def use_copied_modules() -> None:
    """If this process runs a copy, import the recipe's modules from it too."""
    if (folder := running_copy()) is None:
        return
    try:
        index = json.loads((folder / _INDEX).read_bytes())
        use_modules(
            {
                name: Module(path=path, source=(folder / copy).read_bytes() if copy else None)
                for name, (path, copy) in index.items()
            }
        )
    except (OSError, ValueError) as error:
        raise InputError(f"The code in {folder} cannot be read: {error}. Submit the job again.") from None


def _write_modules(modules: Modules, folder: Path) -> None:
    parents = [Path(module.path).absolute().parent for module in modules.values()]
    index: dict[str, tuple[str, str | None]] = {}
    for name, module in modules.items():
        copy = None
        if module.source is not None:
            copy = Path(_MODULES, os.path.relpath(module.path, os.path.commonpath(parents)))
            (folder / copy).parent.mkdir(parents=True, exist_ok=True)
            (folder / copy).write_bytes(module.source)
        index[name] = module.path, str(copy) if copy else None
    (folder / _INDEX).write_text(json.dumps(index, indent=2) + "\n")


def _copy_tree(source: Path, target: Path) -> None:
    """Without the modes, which are read-only in some installations and would make the run hard to delete."""
    for path in source.rglob("*"):
        relative = path.relative_to(source)
        if path.is_file() and "__pycache__" not in relative.parts and not path.name.startswith("."):
            (target / relative).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target / relative)


def _package_folder(name: str) -> Path:
    spec = find_spec(name)
    assert spec and spec.origin
    return Path(spec.origin).parent
