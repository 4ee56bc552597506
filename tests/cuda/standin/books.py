"""What a stretch of code did to the device. It runs in a process that is on the stand-in."""

import ctypes
import itertools
import re
import sys
import traceback
from collections import Counter
from contextlib import contextmanager

import torch
from torch._dynamo.utils import counters as dynamo_counters

_library = ctypes.CDLL("libcuda.so.1")
_library.standin_counter.restype = ctypes.c_char_p
_on_wait = ctypes.c_void_p.in_dll(_library, "standin_on_wait")
_waits = Counter()

_TABLES = ("launches", "matmul_flops", "misaligned_flops", "collectives", "memcpy_bytes", "ignored_calls")
_NUMBERS = ("mallocs", "frees")


@contextmanager
def counting():
    """Yields a dict, which is filled when the block ends. README.md describes its keys."""
    counts, before = {}, _read()
    _waits.clear()
    _on_wait.value = ctypes.cast(_note_wait, ctypes.c_void_p).value
    try:
        yield counts
    finally:
        _on_wait.value = None
    after = _read()
    during, so_far = _nested(after - before), _nested(after)
    stats = torch.cuda.memory_stats()
    counts |= {name: during.get(name, {}) for name in _TABLES}
    counts |= {name: during.get(name, 0) for name in (*_NUMBERS, "new_graphs")}
    counts["waits"] = {kind: {} for kind in ("stream", "device", "event")}
    for (kind, place), times in _waits.items():
        counts["waits"][kind][place] = times
    counts["so_far"] = {
        "allocated_bytes": stats["allocated_bytes.all.peak"],
        "reserved_bytes": stats["reserved_bytes.all.peak"],
        "retries": stats["num_alloc_retries"],
        "pinned_bytes": so_far.get("pinned_bytes", 0),
        "contexts": sorted(map(int, so_far.get("contexts", {}))),
        "communicators": so_far.get("communicators", {}),
        "graphs": so_far.get("new_graphs", 0),
        "graph_breaks": dict(dynamo_counters["graph_break"]),
        "recompiles": _recompiles(),
    }


def _read():
    totals, total = Counter(new_graphs=dynamo_counters["stats"]["unique_graphs"]), ctypes.c_double()
    for index in itertools.count():
        if (name := _library.standin_counter(index, ctypes.byref(total))) is None:
            break
        totals[name.decode()] = int(total.value)
    return totals


def _nested(totals):
    tree = {}
    for path, total in sorted(totals.items()):
        *folders, name = path.split("/")
        node = tree
        for folder in folders:
            node = node.setdefault(folder, {})
        node[name] = total
    return tree


def _recompiles():
    """For each function that was compiled again, the guards that failed."""
    failures = torch._dynamo.utils.guard_failures
    return {code.co_qualname: [str(reason) for reason in reasons] for code, reasons in failures.items()}


@ctypes.CFUNCTYPE(None, ctypes.c_char_p)
def _note_wait(kind):
    """Names the innermost line outside torch and the stand-in. Autograd's own thread may have none."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())][1:]
    ours = [frame for frame in frames if not re.search("/torch/|/standin/hooks", frame.f_code.co_filename)]
    place = "autograd"
    if frame := next(iter(ours or frames), None):
        file = re.sub(r".*/(?:site-packages/|(?=launcher/|pretrain_kernels/))", "", frame.f_code.co_filename)
        place = f"{file}:{frame.f_lineno} {frame.f_code.co_name}"
    _waits[kind.decode(), place] += 1
