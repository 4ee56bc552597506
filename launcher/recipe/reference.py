"""The key reference in docs/recipes.md. `python -m launcher.recipe.reference` prints it."""

from itertools import groupby

from pydantic.fields import FieldInfo

from launcher.recipe.keys import Key, all_keys, section_at
from launcher.recipe.values import Kind, show


def key_reference() -> str:
    """One Markdown table for each section."""
    described = [(key, field) for key, field in all_keys() if field.description]
    by_section = sorted(described, key=lambda item: _heading(item[0]) != "Top level")
    tables = []
    for heading, keys in groupby(by_section, key=lambda item: _heading(item[0])):
        rows = ["| Key | Default | Takes | Meaning |", "|---|---|---|---|", *(_row(*each) for each in keys)]
        tables.append(f"### {heading}\n\n" + "\n".join(rows) + "\n")
    return "\n".join(tables)


def _heading(key: Key) -> str:
    return f"`{key[0]}`" if section_at(key[:1]) else "Top level"


def _row(key: Key, field: FieldInfo) -> str:
    dotted = ".".join(key)
    (kind,) = (each for each in field.metadata if isinstance(each, Kind))
    default = "" if field.is_required() else f"`{show(field.default)}`"
    return f"| `{dotted}` | {default} | {kind.expects} | {field.description} |"


if __name__ == "__main__":
    print(key_reference(), end="")
