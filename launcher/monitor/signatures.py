"""Tell the files that we wrote from other people's files of the same names.

Content decides, so that it also works in a folder that an earlier release wrote or that was copied.
"""

import json
import os
import re
from pathlib import Path

from launcher.checkpoint.files import reading
from launcher.errors import InputError

Signature = re.Pattern[bytes]

METRICS = re.compile(rb'^\{"step": \d+, .*"(data_wait_s|eval_s)": ', re.MULTILINE)
STEPS = re.compile(rb'^\{"step": \d+, .*"time": [\d.]+\}$', re.MULTILINE)
"""Any metrics of ours. Other trainers write such lines too, so use it only in a run's folder."""
SAMPLES = re.compile(rb'^\{"step": \d+, "samples": \[\{"prompt": ', re.MULTILINE)
READINGS = re.compile(rb'^\{"step": \d+, ("nodes": \d+|"host": ".*"), "cpu_percent": ', re.MULTILINE)
TIMELINE = re.compile(rb'^\{"time": [\d.]+, "event": "\w+", "(host|step|status)": ', re.MULTILINE)
EVENTS = re.compile(rb'^\{"time":[\d.]+,"event":"\w+","job":', re.MULTILINE)
LOG = re.compile(rb"^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d{3} (DEBUG|INFO|WARNING|ERROR) ", re.MULTILINE)
SUMMARY = re.compile(rb'\A\{\s*"format_version": \d+,\s*"status": "\w+",\s*"message": ')
REPORT = re.compile(rb"""content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">\n<title>""")
PLAN = re.compile(rb'<title>Training plan: .*</title>\n<link rel="icon" href="data:,">')
CHART = re.compile(rb"\A\x89PNG.{8}IHDR\0\0\x03\x48\0\0\x01\xd1\x08\x02.{11}IDAT", re.DOTALL)
"""840 x 465 pixels in RGB, without the metadata that matplotlib and other programs add."""
STOP = re.compile(rb"\A[0-9a-f]{16}\Z")

_READ_BYTES = 1 << 16
_TORN_BYTES = 1 << 10


def is_foreign(path: Path, signature: Signature) -> bool:
    """Whether writing to `path` would alter something that we did not write."""
    with reading(path):
        if not path.is_file():
            return path.exists()
        with path.open("rb") as file:
            start = file.read(_READ_BYTES)
            # Earlier releases appended to a file that was already there.
            file.seek(max(os.fstat(file.fileno()).st_size - _READ_BYTES, 0))
            end = file.read(_READ_BYTES)
    if signature.search(start) or signature.search(end):
        return False
    # A power cut can leave zeros in the place of what was written.
    written = start.strip(b"\0")
    return bool(written or end.strip(b"\0")) and not (path.suffix == ".jsonl" and _is_torn_line(written))


def _is_torn_line(content: bytes) -> bool:
    """Whether it may be a first line that a kill or a full disk cut short."""
    if len(content) > _TORN_BYTES or b"\n" in content or not content.startswith((b'{"step', b'{"time')):
        return False
    try:
        json.loads(content)
    except ValueError:
        return True
    return False


def check_ours(path: Path, signature: Signature, way_out: str = "Move it away.") -> None:
    if is_foreign(path, signature):
        raise InputError(f"{path} was not written by pretrain-launcher, and would be overwritten. {way_out}")
