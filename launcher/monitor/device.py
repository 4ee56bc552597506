"""Measure a rank's device: peak memory, matmul rate and a step's profile."""

import gc
import json
import logging
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from launcher.core.torch_private import (
    counting_all_threads,
    event_tree,
    gpu_allocations,
    record_gpu_allocations,
)

log = logging.getLogger(__name__)

PROFILES = "profiles"
# Building the model, then three steps: every later step allocates what the second and third did.
_WATCHED_ON_CPU = 4
_MATMUL_OPS = ("aten::mm", "aten::addmm", "aten::addmm_", "aten::bmm")
_MAX_ALLOCATIONS = 200_000


class PeakMemory:
    """Tracks peak tensor memory: from the allocator on a GPU, and through the slow profiler on a CPU."""

    def __init__(self, device: torch.device, *, track_on_cpu: bool) -> None:
        self._device = device
        self._watches_left = _WATCHED_ON_CPU if track_on_cpu and device.type == "cpu" else 0
        self._tracker = _AllocationTracker()
        if device.type == "cuda":  # A script may have used the device before.
            torch.cuda.reset_peak_memory_stats(device)
            self._earlier_retries = torch.cuda.memory_stats(device).get("num_alloc_retries", 0)

    @property
    def peak_bytes(self) -> int | None:
        if self._device.type == "cuda":
            return torch.cuda.max_memory_allocated(self._device)
        return self._tracker.peak_bytes or None

    def readings(self) -> dict[str, int]:
        """Return the available readings, by their names in a run's metrics and summary."""
        readings = {"peak_tensor_bytes": peak} if (peak := self.peak_bytes) else {}
        if self._device.type == "cuda":
            stats = torch.cuda.memory_stats(self._device)
            readings["peak_reserved_bytes"] = stats.get("reserved_bytes.all.peak", 0)
            # A retry means that the GPU was full, so the allocator synchronized and emptied its cache.
            readings["allocator_retries"] = stats.get("num_alloc_retries", 0) - self._earlier_retries
        return readings

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Track allocations in the model's construction or a step, but not a checkpoint's host buffer."""
        if not self._watches_left:
            yield
            return
        self._watches_left -= 1
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Kineto would log each start and stop.
        with (
            profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler,
            counting_all_threads(),
        ):
            yield
            gc.collect()  # A tensor freed outside the profiler would count as live for ever.
        self._tracker.add_events(event_tree(profiler))


def matmul_flops(device: torch.device, dtype: torch.dtype, seconds: float, *, alone: bool = False) -> float:
    """Measure the best matmul FLOP/s over about `seconds`. `alone` discounts other load on the CPU."""
    size = 8192 if device.type == "cuda" else 1024
    a, b, out = (torch.full((size, size), 0.01, device=device, dtype=dtype) for _ in range(3))
    fastest_s, deadline = float("inf"), time.perf_counter() + seconds
    for repeat in range(10_000):
        started, thread_s, process_s = time.perf_counter(), time.thread_time(), time.process_time()
        torch.mm(a, b, out=out)
        torch.get_device_module(device).synchronize(device)
        fastest_s = min(fastest_s, time.perf_counter() - started)
        if alone and device.type == "cpu":
            each_s = (time.process_time() - process_s) / torch.get_num_threads()
            fastest_s = min(fastest_s, max(time.thread_time() - thread_s, each_s) or fastest_s)
        if repeat and time.perf_counter() > deadline:
            break
    return 2 * size**3 / fastest_s


@contextmanager
def profiling(run: Path, step: int, rank: int, device: torch.device) -> Iterator[None]:
    """Profile a step. The trace and memory snapshot are written even if it fails, as on out-of-memory."""
    on_gpu, stem = device.type == "cuda", run / PROFILES / f"step-{step:06d}-rank-{rank:05d}"
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Kineto would log each start and stop.
    activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA] if on_gpu else [ProfilerActivity.CPU]
    if on_gpu:
        record_gpu_allocations(_MAX_ALLOCATIONS)
    profiler = profile(activities=activities, record_shapes=True, profile_memory=True)
    try:
        with profiler:
            yield
    finally:
        try:
            stem.parent.mkdir(exist_ok=True)
            profiler.export_chrome_trace(f"{stem}.trace.json.gz")
            snapshot, page = gpu_allocations() if on_gpu else (_cpu_snapshot(profiler), None)
            Path(f"{stem}.memory.json").write_text(json.dumps(snapshot, default=str), encoding="utf-8")
            if page:
                Path(f"{stem}.memory.html").write_text(page, encoding="utf-8")
            log.info("Step %d's profile is in %s.", step, stem.parent)
        except (OSError, RuntimeError) as error:
            log.warning("Step %d's profile cannot be written: %s", step, error)
        if on_gpu:
            record_gpu_allocations(None)


class _AllocationTracker:
    """Adds up the allocator's events, so that the peak does not depend on how threads were scheduled.

    What gloo allocates for itself inside a collective is left out, as NCCL's buffers are on a GPU.
    And gloo's thread may be the last to let go of a collective's tensors. That free has no event, and
    comes as late as the scheduler likes: it shows in the allocator's total, and is dated to the
    collective's end. Other threads' own tensors, such as oneDNN's scratch space, count while they show.
    """

    def __init__(self) -> None:
        self._live_bytes = 0
        self._total_bytes: int | None = None
        """The allocator's total according to the events."""
        self._gloo_blocks: dict[int, int] = {}
        self._others_bytes = 0
        """Live bytes that other threads allocated without an event."""
        self._earlier_peak = self._recent_peak = 0
        """The peaks before and since the end of the last collective."""

    @property
    def peak_bytes(self) -> int:
        return max(self._earlier_peak, self._recent_peak)

    def add_events(self, events: Sequence[Any]) -> None:
        running = 0
        for _, started, block, by_gloo in sorted(_flatten_events(events), key=lambda event: event[0]):
            running += started
            if started < 0:
                self._earlier_peak, self._recent_peak = self.peak_bytes, 0
            if block is None:
                continue
            if self._total_bytes is None:
                self._total_bytes = block.total_allocated - block.alloc_size
            self._total_bytes += block.alloc_size
            # While gloo runs, two threads' events may be out of order.
            if not running and (unseen := self._total_bytes - block.total_allocated):
                self._free_unseen(unseen)
            if by_gloo and block.alloc_size > 0:
                self._gloo_blocks[block.ptr] = block.alloc_size
            elif block.alloc_size > 0 or self._gloo_blocks.pop(block.ptr, None) is None:
                self._live_bytes += block.alloc_size
                self._recent_peak = max(self._recent_peak, self._live_bytes)

    def _free_unseen(self, size: int) -> None:
        assert self._total_bytes is not None
        self._total_bytes -= size
        others = min(size, self._others_bytes)
        self._others_bytes -= others
        self._live_bytes -= others
        size -= others
        for address, own in sorted(self._gloo_blocks.items(), key=lambda block: -block[1]):
            if own <= size:
                size -= self._gloo_blocks.pop(address)
        self._live_bytes -= size
        self._recent_peak -= size


def _flatten_events(events: Sequence[Any], by_gloo: bool = False) -> Iterator[tuple[int, int, Any, bool]]:
    """Yield (time, change in running collectives, allocated or freed block or None, whether by gloo)."""
    for event in events:
        if event.name == "[memory]":
            yield event.start_time_ns, 0, event.extra_fields, by_gloo
        # A pipeline's messages allocate nothing, and stay open for whole passes.
        elif event.name.startswith("gloo:") and event.name not in ("gloo:send", "gloo:recv"):
            yield event.start_time_ns, 1, None, True
            yield event.end_time_ns, -1, None, True
        inner = _without_scratch(event.children) if event.name in _MATMUL_OPS else event.children
        yield from _flatten_events(inner, by_gloo or event.name.startswith(("c10d::", "gloo:")))


def _without_scratch(events: Sequence[Any]) -> list[Any]:
    """Drop blocks that are freed at once. They are oneDNN's workspace, and MKL's is not counted either."""
    kept: list[Any] = []
    for event in events:
        blocks = [each.extra_fields for each in (*kept[-1:], event) if each.name == "[memory]"]
        if len(blocks) == 2 and blocks[0].ptr == blocks[1].ptr and blocks[1].alloc_size < 0:
            kept.pop()
        else:
            kept.append(event)
    return kept


def _cpu_snapshot(profiler: profile) -> list[dict[str, object]]:
    """List what each kind of operation allocated, since the CPU's allocator keeps no history."""
    operations = profiler.key_averages(group_by_input_shape=True)
    return [
        {
            "operation": each.key,
            "shapes": each.input_shapes,
            "calls": each.count,
            "bytes": each.self_cpu_memory_usage,
        }
        for each in sorted(operations, key=lambda each: -each.self_cpu_memory_usage)
        if each.self_cpu_memory_usage > 0
    ]
