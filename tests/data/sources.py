"""Writing a source's files, and the tokens that `bytes` makes of its documents."""

from pathlib import Path


def packed(*texts):
    return [token for text in texts for token in (*text.encode(), 256)]


def write(name, content):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path
