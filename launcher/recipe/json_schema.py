"""A JSON Schema of recipes, for editors. `pretrain schema` prints it."""

from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from launcher.recipe.keys import ANY_SOURCE, SOURCES, Key, section_at
from launcher.recipe.values import Kind


def json_schema() -> dict[str, Any]:
    """It knows every key. Values are left to the loader, which takes more spellings than it could list."""
    schema = _section(())
    schema["properties"] = {
        "extends": {"description": "A recipe file or a shipped name.", "type": "string"}
    } | schema["properties"]
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "A pretrain-launcher recipe",
        **schema,
    }


def _section(key: Key) -> dict[str, Any]:
    if key == SOURCES:
        return {"additionalProperties": _section((*SOURCES, ANY_SOURCE))}
    if (section := section_at(key)) is None:
        return {}
    properties = {}
    for name, field in section.model_fields.items():
        inner = _section((*key, name))
        is_list = inner and get_origin(field.annotation) is tuple
        properties[name] = _about(field) | ({"items": inner} if is_list else inner)
    # No `type`, since a section may also be null, and a source a bare path.
    return {"properties": properties, "additionalProperties": False}


def _about(field: FieldInfo) -> dict[str, Any]:
    takes = [f"Takes {kind.expects}." for kind in field.metadata if isinstance(kind, Kind)]
    about: dict[str, Any] = {"description": " ".join([field.description or "", *takes]).strip()}
    if isinstance(field.default, str | int | float | None):
        about["default"] = field.default
    literals = [
        each for each in (field.annotation, *get_args(field.annotation)) if get_origin(each) is Literal
    ]
    if choices := [choice for literal in literals for choice in get_args(literal)]:
        about["examples"] = choices
    return about
