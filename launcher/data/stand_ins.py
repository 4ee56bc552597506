"""Recognise files that only stand in for data: pointers, and what a failed download leaves."""

import re

from launcher.data.files import File, suffix_of, uncompressed
from launcher.data.opening import first_bytes

LARGEST_BYTES = 1 << 20

_START_BYTES = 1 << 12
_AGAIN = "Download it again, or leave it out."
_POINTERS = [
    (re.compile(pattern), f"is {what}, not the data itself. Fetch the data with `{command}`.")
    for pattern, what, command in (
        (
            r"version https://(git-lfs|hawser)\.github\.com/spec/v\d\s+(ext-|oid )",
            "a Git LFS pointer",
            "git lfs pull",
        ),
        (r"# xet version \d+\s+filesize", "a Xet pointer", "hf download"),
        (r"((\.\./)*\.git)?/annex/objects/\S+\s*$", "a git-annex pointer", "git annex get"),
        (r"(md5: \w+\s+)?outs:\s+- (md5|hash|etag|path): ", "a DVC pointer", "dvc pull"),
    )
]
# What the hub, GitHub and S3 answer in place of a file.
_ERROR_ANSWER = re.compile(
    r"(Entry not found|Repository not found|Invalid username or password\."
    r"|(40\d:? )?(Not Found|Forbidden))\s*$"
    r"|Access to (dataset|model) \S+ is restricted"
    r"|(Temporary Redirect|Found|Moved Permanently)\. Redirecting to \S+\s*$"
    r'|\{"error": ?"[^"]*"\}\s*$'
    r"|(<\?xml[^>]*>\s*)?<Error>\s*<Code>"
)
_WEB_PAGE = re.compile(
    r"(<\?xml[^>]*>\s*)?(<!--.*?-->\s*)*<(!doctype html|html|head)\b", re.IGNORECASE | re.DOTALL
)
_ERROR_TITLE = re.compile(
    r"<(title|h1)[^>]*>\s*((error )?[345]\d\d\b|error\s*<|((page|file) )?not found|forbidden|access denied"
    r"|too many requests|(sign|log) ?in\b|just a moment|google drive|hugging face)",
    re.IGNORECASE,
)
_TABLE_OR_TOKENS = re.compile(
    r"\.(jsonl?|ndjson|[ct]sv|parquet|pq|arrow|feather|npy|bin|ds)\b", re.IGNORECASE
)


def stand_in_problem(file: File, *, is_stated_text: bool = False) -> str | None:
    """What the file is instead of data and what to do about it, to follow its name. None if it is data."""
    name = file.path.name
    if file.size_bytes > LARGEST_BYTES:
        return None
    if not file.size_bytes:
        has_header = name != uncompressed(name) or suffix_of(name) in (".parquet", ".arrow")
        return f"is empty, which no whole file of its format is. {_AGAIN}" if has_header else None
    start = first_bytes(file.path, _START_BYTES).decode("utf-8-sig", errors="replace").lstrip()
    for pointer, problem in _POINTERS:
        if pointer.match(start):
            return problem
    # In a crawl, a page is a document whatever it says.
    if is_stated_text or suffix_of(name) in (".html", ".htm", ".xhtml", ".xml"):
        return None
    if _ERROR_ANSWER.match(start):
        return f"holds a server's error message, not data: {' '.join(start.split())!r:.100}. {_AGAIN}"
    if _WEB_PAGE.match(start):
        if _TABLE_OR_TOKENS.search(name) or name != uncompressed(name):
            return f"is an HTML page, as a failed download leaves, not data. {_AGAIN}"
        if _ERROR_TITLE.search(start):
            return f"is an HTML error page, not data. {_AGAIN} If it is a document, set the source's format."
    return None
