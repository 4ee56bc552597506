"""`model.factory`: the user's own module. docs/models.md states the contract that this checks."""

import importlib
import inspect
import re
import sys
import traceback
import zlib
from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from torch import Tensor, nn

from launcher.errors import PretrainError, SettingError
from launcher.model.adapter import Forward
from launcher.model.factory_code import code_fingerprints
from launcher.model.foreign import Foreign
from launcher.model.own_modules import factory_file

_T = TypeVar("_T")
_KEY = "model.factory"
_MIXED_TYPES = re.compile(r"same (dtype|device)|mixed dtype|expected scalar type|type .* should be the same")


def factory_model(name: str, options: Mapping[str, Any], *, vocab: int, seq_len: int) -> Foreign:
    home, function = _find(name)
    signature = inspect.signature(function)
    offered = {"vocab": vocab, "seq_len": seq_len}
    arguments = {key: value for key, value in offered.items() if key in signature.parameters} | dict(options)
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise SettingError(
            "model.options",
            f"{name}{signature} cannot be called with {', '.join(arguments) or 'no arguments'}: {error}. "
            "It gets vocab and seq_len if it names them, and the keys of model.options.",
        ) from None

    def construct() -> nn.Module:
        module = _running(f"{name} raised", lambda: function(**arguments))
        if not isinstance(module, nn.Module):
            raise SettingError(
                _KEY, f"{name} returned a {type(module).__name__}, but must return an nn.Module."
            )
        return module

    fingerprints = partial(code_fingerprints, home, function)
    return Foreign(_KEY, construct, _forward_of, vocab, context=seq_len, code_fingerprints=fingerprints)


def _forward_of(module: nn.Module) -> Forward:
    forward = module.forward
    try:
        inspect.signature(forward).bind("tokens")
    except TypeError as error:
        raise SettingError(
            _KEY, f"{type(module).__name__}.forward must take the tokens as its only argument: {error}."
        ) from None

    def run(tokens: Tensor) -> tuple[Any, Tensor | None]:
        try:
            out = forward(tokens)
        except (RuntimeError, TypeError) as error:
            if _MIXED_TYPES.search(str(error)):
                raise SettingError(
                    _KEY,
                    f"{type(module).__name__}.forward mixes types or devices: {error!r}. Parameters are in "
                    "train.precision and on the tokens' device. Buffers keep their type, and new tensors are "
                    "fp32 on the CPU: convert them where they are used, as in `table.to(x)`.",
                ) from error
            raise
        if isinstance(out, tuple) and len(out) == 2 and isinstance(out[1], Tensor) and not out[1].ndim:
            return out
        return getattr(out, "logits", out), None

    return run


def _find(name: str) -> tuple[str, Callable[..., object]]:
    """The name of the module, and the function in it."""
    source, _, attribute = name.rpartition(":")
    module = _running(f"Importing {source} failed", lambda: _import(source, Path.cwd()))
    function = getattr(module, attribute, None)
    if not callable(function):
        raise SettingError(_KEY, f"{source} has no function or class named {attribute}.")
    return module.__name__, function


def _import(source: str, folder: Path) -> ModuleType:
    """A module's name is also looked for in the working folder, as a recipe's paths are."""
    _search(folder)
    if source.endswith(".py"):
        if file := factory_file(source):
            return _import_file(Path(file.path), file.source)
    else:
        try:
            return importlib.import_module(source)
        except ModuleNotFoundError as error:
            if not f"{source}.".startswith(f"{error.name}."):
                raise
    raise SettingError(
        _KEY,
        f"{source} is neither installed nor in {folder}. Give a module or a .py file, as in net.py:build.",
    )


@cache
def _import_file(path: Path, code: bytes) -> ModuleType:
    """Once for each content, since a notebook's user may edit the file between two runs."""
    _search(path.parent)
    module = ModuleType(f"pretrain_factory_{zlib.crc32(code):08x}")
    module.__file__, sys.modules[module.__name__] = str(path), module
    exec(compile(code, path, "exec"), vars(module))
    return module


def _search(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def _running(what: str, action: Callable[[], _T]) -> _T:
    try:
        return action()
    except PretrainError:
        raise
    except Exception as error:
        last = traceback.extract_tb(error.__traceback__)[-1]
        raise SettingError(_KEY, f"{what}: {error!r}, at {last.filename}:{last.lineno}.") from error
