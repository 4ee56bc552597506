"""pyproject.toml declares what the code imports."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

ROOT = Path(__file__).parents[2]
# `compression` is in the standard library from Python 3.14.
NOT_THIRD_PARTY = {*sys.stdlib_module_names, "compression", "launcher", "pretrain_kernels"}


def distribution(requirement):
    return re.sub(r"[-_.]+", "-", re.match(r"[\w.-]+", requirement)[0]).lower()


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level == 0:
            yield node.module


def test_every_imported_package_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [
        each for name, extra in project["optional-dependencies"].items() if name != "dev" for each in extra
    ]
    declared = set(map(distribution, project["dependencies"] + extras))
    importers = {
        module.partition(".")[0]: str(path.relative_to(ROOT))
        for folder in ("launcher", "kernels")
        for path in (ROOT / folder).rglob("*.py")
        for module in imported_modules(path)
    }
    assert {"torch", "triton"} <= importers.keys()
    providers = packages_distributions()
    undeclared = {
        package: path
        for package, path in importers.items()
        if package not in NOT_THIRD_PARTY
        and declared.isdisjoint(map(distribution, providers.get(package, [package])))
    }
    assert not undeclared
