"""Names, numbers and generated text as a reader sees them. Text from a run must stay text."""

import html
import re
import sys
from collections.abc import Sequence

from launcher.monitor.metrics import Samples


def plain(text: object, keep: str = "") -> str:
    """With escape codes, line breaks and other unprintable characters spelled out, except those to keep."""
    return "".join(each if each.isprintable() or each in keep else ascii(each)[1:-1] for each in str(text))


def show(text: str) -> None:
    """Print a result, also where the terminal's encoding lacks some of its letters."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def table(rows: Sequence[Sequence[object]]) -> str:
    cells = [[plain(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def markdown(text: object) -> str:
    return re.sub(r"[\\`*_\[\]<>|&#~!$]", r"\\\g<0>", plain(text))


def columns(samples: Samples) -> list[str]:
    return list(dict.fromkeys(name for sample in samples for name in sample))


def samples_table(samples: Samples) -> str:
    """HTML on one line, since TensorBoard would read what follows a blank line as Markdown."""

    def escaped(text: str) -> str:
        return html.escape(plain(text, keep="\n\t")).replace("\n", "&#10;")

    names = columns(samples)
    head = "".join(f"<th>{escaped(name)}</th>" for name in names)
    rows = (
        "".join(f"<td><pre>{escaped(sample.get(name, ''))}</pre></td>" for name in names)
        for sample in samples
    )
    return f"<table><tr>{head}</tr>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"


def number(value: float | None, form: str = ".4g") -> str:
    return "not finite" if value is None else format(value, form)


def duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days} d {hours} h"
    return f"{hours} h {minutes} min" if hours else f"{minutes} min {seconds} s"


def size(bytes_: float) -> str:
    return f"{bytes_ / 2**30:,.1f} GiB" if bytes_ >= 2**30 else f"{bytes_ / 2**20:,.1f} MiB"
