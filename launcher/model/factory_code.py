"""A fingerprint of the code behind `model.factory`, so that a run notices when it has been edited."""

import ast
import sys
from collections.abc import Callable
from pathlib import Path

import xxhash
from torch import nn

# A script also holds its settings, and those may change freely.
_NEVER = {"__main__", "torch", "launcher"}
_INSTALLED = {"site-packages", "dist-packages"}


def code_fingerprint(function: Callable[..., object], model: nn.Module) -> str:
    """Of the user's files that define the function and the model's classes, whatever their paths."""
    home = getattr(function, "__module__", None) or ""
    kinds = {kind for each in model.modules() for kind in type(each).__mro__ if issubclass(kind, nn.Module)}
    files = {_own_file(name, home) for name in {home, *(kind.__module__ for kind in kinds)}}
    # Parsed and written anew, so that comments and formatting do not count.
    texts = sorted(ast.unparse(ast.parse(path.read_bytes())) for path in files if path)
    return xxhash.xxh3_64_hexdigest("\0".join(texts).encode())


def _own_file(module: str, home: str) -> Path | None:
    package, path = module.partition(".")[0], Path(getattr(sys.modules.get(module), "__file__", None) or "")
    is_library = package != home.partition(".")[0] and not _INSTALLED.isdisjoint(path.parts)
    return None if package in _NEVER or is_library or path.suffix != ".py" or not path.is_file() else path
