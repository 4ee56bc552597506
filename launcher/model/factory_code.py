"""Fingerprints of the code behind `model.factory`, so that a run notices when it has been edited."""

import ast
import inspect
import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import xxhash
from torch import nn

from launcher.model.own_modules import source_at
from launcher.recipe.changes import MODEL_CODE

# A script also holds its settings, and those may change freely.
_NEVER = {"__main__", "torch", "launcher", *sys.stdlib_module_names}
_INSTALLED = {"site-packages", "dist-packages"}


def code_fingerprints(home: str, function: Callable[..., object], model: nn.Module) -> dict[str, str]:
    """Of the module `home`, and of the user's others that define the function or the model's classes."""
    while isinstance(function := inspect.unwrap(function), partial):
        function = function.func
    kinds = {kind for each in model.modules() for kind in type(each).__mro__ if issubclass(kind, nn.Module)}
    modules = {home, getattr(function, "__module__", None) or home, *(kind.__module__ for kind in kinds)}
    return {
        MODEL_CODE if module == home else f"{MODEL_CODE}.{module}": source_fingerprint(source)
        for module in sorted(modules)
        if (source := _own_source(module, home)) is not None
    }


def source_fingerprint(source: bytes) -> str:
    """Comments, docstrings and formatting do not count, nor does the Python release that reads it."""
    return xxhash.xxh3_64_hexdigest(json.dumps(_plain(ast.parse(source))).encode())


def _plain(node: object) -> object:
    # `ast.dump` and `ast.unparse` differ between releases, which add empty fields and requote f-strings.
    if isinstance(node, list):
        return [_plain(each) for each in node if not _is_docstring(each)]
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = dict(ast.iter_fields(node))
    if isinstance(node, ast.JoinedStr):  # Some releases pad its parts with empty strings.
        fields["values"] = [part for part in node.values if getattr(part, "value", None) != ""]
    given = {name: _plain(value) for name, value in fields.items() if value is not None}
    return [type(node).__name__, {name: value for name, value in given.items() if value != []}]


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(getattr(node.value, "value", None), str)


def _own_source(module: str, home: str) -> bytes | None:
    package, path = module.partition(".")[0], Path(getattr(sys.modules.get(module), "__file__", None) or "")
    is_library = package != home.partition(".")[0] and not _INSTALLED.isdisjoint(path.parts)
    return None if package in _NEVER or is_library or path.suffix != ".py" else source_at(path)
