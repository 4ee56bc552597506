"""From a record, which is a JSON object or a table's row, to the text of a document."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from launcher.data.opening import is_unicode
from launcher.recipe.schema import Source
from launcher.recipe.schema.data import template_parts

MAX_DOCUMENT_CHARS = 50_000_000

_SURROGATE = re.compile("[\ud800-\udfff]")
_ABSENT = object()
_LISTED_FIELDS = 40


class Flaw(NamedTuple):
    """Why a record gives no document."""

    problem: str
    lacks_field: bool = False


Record = tuple[int, Mapping[str, object] | Flaw]
"""With the number of its line or row."""


class Fields:
    def __init__(self, source: Source) -> None:
        self._setting = "template" if source.template else "text_field"
        self._parts = template_parts(source.template) if source.template else [("", source.text_field)]
        self._names = [name for _, name in self._parts if name]
        self._prompt_loss = source.prompt_loss
        self.max_chars = source.max_document_chars or MAX_DOCUMENT_CHARS
        self.max_text_file_chars = source.max_document_chars

    def columns(self, present: Collection[str]) -> list[str] | None:
        """The columns that are needed, as `present` spells them. None if it lacks one."""
        found = [_spelled(name, present) or _spelled(name.split(".")[0], present) for name in self._names]
        return list(dict.fromkeys(filter(None, found))) if all(found) else None

    def lacking(self, present: Collection[str]) -> Flaw:
        return self._lacks(
            next((n for n in self._names if not _spelled(n, present)), self._names[0]), present
        )

    def document(self, record: Mapping[str, object]) -> tuple[str, int] | Flaw:
        """The text, and how many of its first characters get no loss. It is empty if all fields are."""
        text, prompt_chars, filled = "", 0, False
        for fixed, name in self._parts:
            text += fixed
            if name is None:
                continue
            value = record[name] if name in record else _nested(record, name)
            if value is _ABSENT:
                return self._lacks(name, record)
            if not isinstance(value, str) and isinstance(value := self._as_text(name, value), Flaw):
                return value
            prompt_chars, filled = len(text), filled or bool(value)
            text += value
        if len(text) > self.max_chars:
            return Flaw(too_long(self.max_chars))
        if not is_unicode(text):
            # Scraped text often has half of an escaped emoji, which JSON allows and UTF-8 cannot hold.
            text = _SURROGATE.sub("\ufffd", text)
        return text if filled else "", 0 if self._prompt_loss else prompt_chars

    def _as_text(self, name: str, value: object) -> str | Flaw:
        # pandas writes NaN for an empty cell.
        if value is None or value != value:
            return ""
        if isinstance(value, int | float) and self._setting == "template":
            return str(value)
        if isinstance(value, bytes) and is_unicode(text := value.decode(errors="surrogateescape")):
            return text
        return Flaw(
            f"the field {name!r} holds {value!r:.60}, which is not text. "
            f"Correct the record, or change the source's {self._setting}."
        )

    def _lacks(self, name: str, present: Iterable[str]) -> Flaw:
        listed = ", ".join([f"{each!r:.60}" for each in present][:_LISTED_FIELDS]) or "none"
        return Flaw(
            f"there is no field {name!r}. The fields present are: {listed}. "
            f"Name the right one in the source's {self._setting}.",
            lacks_field=True,
        )


def too_long(max_chars: int) -> str:
    return (
        f"the document has over {max_chars:,} characters. Split it, or raise the source's max_document_chars."
    )


def _spelled(name: str, present: Collection[str]) -> str | None:
    """`name` itself, or else the only one that differs from it just by case and outer spaces."""
    if name in present:
        return name
    alike = {each for each in present if each.strip().casefold() == name.strip().casefold()}
    return alike.pop() if len(alike) == 1 else None


def _nested(value: object, name: str) -> object:
    """A field in any case, or one within another, as in `meta.title` or `turns.0`."""
    if value is None:
        return None
    if isinstance(value, list):
        value = {str(number): item for number, item in enumerate(value)}
    if not isinstance(value, Mapping):
        return _ABSENT
    if key := _spelled(name, value):
        return value[key]
    outer, dot, inner = name.partition(".")
    return _nested(value[key], inner) if dot and (key := _spelled(outer, value)) else _ABSENT
