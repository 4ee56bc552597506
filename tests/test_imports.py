"""import-linter leaves out imports for types, since it also checks what needs torch. These tests do not."""

import ast
import graphlib
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]


def imports_by_module():
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in ROOT.glob("launcher/**/*.py")
    }
    paths = {name.removesuffix(".__init__"): path for name, path in paths.items()}

    def imported(node):
        if isinstance(node, ast.ImportFrom):
            return [
                name if (name := f"{node.module}.{each.name}") in paths else node.module
                for each in node.names
            ]
        return [each.name for each in node.names] if isinstance(node, ast.Import) else []

    return {
        module: {
            name for node in ast.walk(ast.parse(path.read_text())) for name in imported(node) if name in paths
        }
        for module, path in paths.items()
    }


def test_no_modules_import_each_other():
    imports = imports_by_module()
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports) > 100


def test_imports_point_downwards():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    rows = {name: row for row, names in enumerate(contracts[0]["layers"]) for name in names.split(" | ")}
    for module, imported in imports_by_module().items():
        own, *others = (".".join(name.split(".")[:2]) for name in (module, *imported))
        upwards = {
            other for other in others if other != own and rows.get(other, len(rows)) <= rows.get(own, -1)
        }
        assert not upwards, module
