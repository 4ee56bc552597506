"""Rewrite a generated Markdown file, and keep what people have added to it.

The file ends with a comment that lists a checksum of each generated line. Every other line is a note.
"""

import re
import zlib
from collections.abc import Sequence
from difflib import SequenceMatcher

_COMMENT = "<!-- Lines that you add or change are kept. pretrain-launcher wrote these: {} -->"
_COMMENT_PATTERN = re.compile(_COMMENT.format("([0-9a-f ]*)"))
_ABOVE_ALL, _FIRST_SECTION = "", "#"

Notes = dict[str, list[str]]
"""Lines by the generated section that they stand in."""


def checksums(text: str) -> list[str]:
    return [_checksum(line) for line in text.split("\n") if line.strip()]


def listed_checksums(text: str) -> list[str] | None:
    """Of the generated lines. None if the file does not list them."""
    lists = _COMMENT_PATTERN.findall(text)
    return lists[-1].split() if lists else None


def find_notes(text: str, generated: Sequence[str]) -> Notes:
    """`generated` has the checksums of the generated lines, in their order."""
    lines = _COMMENT_PATTERN.sub("", text.removeprefix("\ufeff")).split("\n")
    filled = [number for number, line in enumerate(lines) if line.strip()]
    # Matched in order, because a note may repeat a generated line, such as the rule of a table.
    matcher = SequenceMatcher(None, [_checksum(lines[n]) for n in filled], generated, autojunk=False)
    ours = {n for block in matcher.get_matching_blocks() for n in filled[block.a : block.a + block.size]}

    notes: Notes = {}
    section, block = _ABOVE_ALL, list[str]()
    for number, line in enumerate([*lines, ""]):
        if number not in ours and number < len(lines):
            block.append(line.removesuffix("\r"))
            continue
        if note := re.sub(r"\A\s*\n|\n\s*\Z", "", "\n".join(block)).strip("\n"):
            notes.setdefault(section, []).extend([note] if note.strip() else [])
        section, block = line.strip() if line.startswith("## ") else section or _FIRST_SECTION, []
    return notes


def with_notes(generated: str, notes: Notes) -> str:
    """Put each note at the end of its section, where it cannot split a table."""
    first, *others = re.split(r"\n\n(?=## )", generated.rstrip("\n"))
    sections = [(_FIRST_SECTION, first), *((each.partition("\n")[0], each) for each in others)]
    # A section that has no content this time keeps its heading, so that its notes stay under it.
    present = {_ABOVE_ALL, *dict(sections)}
    sections += [(heading, heading) for heading in notes if heading not in present]
    parts = list(notes.get(_ABOVE_ALL, []))
    for heading, content in sections:
        parts += [content, *notes.get(heading, [])]
    listed = " ".join(checksums("\n".join(content for _, content in sections)))
    return "\n\n".join([*parts, _COMMENT.format(listed)]) + "\n"


def _checksum(line: str) -> str:
    return f"{zlib.crc32(line.rstrip().encode(errors='backslashreplace')):08x}"
