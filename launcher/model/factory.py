"""`model.factory`: the user's own module. docs/models.md states the contract that this checks."""

import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from launcher.errors import PretrainError, SettingError
from launcher.model.adapter import Forward
from launcher.model.foreign import Foreign

_KEY = "model.factory"


def factory_model(name: str, options: Mapping[str, Any], *, vocab: int, seq_len: int) -> Foreign:
    function = _find(name, Path.cwd())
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

    return Foreign(_KEY, construct, _forward_of, vocab, context=seq_len)


def _forward_of(module: nn.Module) -> Forward:
    forward = module.forward
    try:
        inspect.signature(forward).bind("tokens")
    except TypeError as error:
        raise SettingError(
            _KEY, f"{type(module).__name__}.forward must take the tokens as its only argument: {error}."
        ) from None

    def run(tokens: Tensor) -> tuple[Any, Tensor | None]:
        out = forward(tokens)
        if isinstance(out, tuple) and len(out) == 2 and isinstance(out[1], Tensor) and not out[1].ndim:
            return out
        return getattr(out, "logits", out), None

    return run


@cache
def _find(name: str, folder: Path) -> Callable[..., object]:
    source, _, attribute = name.rpartition(":")
    module = _running(f"Importing {source} failed", lambda: _import(source, folder))
    function = getattr(module, attribute, None)
    if not callable(function):
        raise SettingError(_KEY, f"{source} has no function or class named {attribute}.")
    return function  # type: ignore[no-any-return]


def _import(source: str, folder: Path) -> object:
    """A module's name is also looked for in the working folder, as a recipe's paths are."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    if source.endswith(".py"):
        path = Path(source).expanduser().resolve()
        spec = importlib.util.spec_from_file_location(f"pretrain_factory_{path.stem}", path)
        if spec and spec.loader and path.is_file():
            sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            return module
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


def _running(what: str, action: Callable[[], object]) -> object:
    try:
        return action()
    except PretrainError:
        raise
    except Exception as error:
        last = traceback.extract_tb(error.__traceback__)[-1]
        raise SettingError(_KEY, f"{what}: {error!r}, at {last.filename}:{last.lineno}.") from error
