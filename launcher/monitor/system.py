"""Read CPU, RAM and GPU use in a thread on each node, and pass the readings to rank 0's sinks.

Readings pass through the run's folder, which all nodes share. A collective would make training wait for them.
"""

import logging
import os
import statistics
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import pynvml

from launcher.monitor.metrics import Gauges, Record, Sink
from launcher.monitor.timeline import Line, LineFile, Tail

log = logging.getLogger(__name__)

NODES = "nodes"
_FIRST_PAUSE_S = 0.5
"""The pause between readings doubles up to the recipe's interval, so that a short run has readings too."""
_MAX_GPUS_SHOWN = 64
_GPU_READINGS = ("utilization_percent", "memory_used_bytes", "temperature_c", "power_w")


class Gpus:
    """Reads this node's GPUs through NVML. Raises pynvml.NVMLError if there is no driver."""

    def __init__(self, uuids: Sequence[str | None]) -> None:
        """`uuids` has each CUDA device's UUID, or None where CUDA did not report one."""
        pynvml.nvmlInit()
        listed = os.environ.get("CUDA_VISIBLE_DEVICES")
        entries = listed.split(",") if listed else [str(index) for index in range(len(uuids))]
        self._devices = [_find(entry.strip(), uuid) for entry, uuid in zip(entries, uuids, strict=False)]

    def read(self) -> list[Line]:
        return [_read(device, card) for device, card in self._devices]


def _find(entry: str, uuid: str | None) -> tuple[Any, Any]:
    """Return the NVML handles of the device and of its physical card. They differ for a MIG slice.

    NVML ignores CUDA_VISIBLE_DEVICES, and numbers cards by their slot where CUDA may go by their speed.
    So matching by index is the last resort.
    """
    if entry.startswith("MIG-"):
        device = pynvml.nvmlDeviceGetHandleByUUID(entry)
        return device, pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(device)
    cards = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
    for wanted in (f"GPU-{uuid}", entry):  # An entry may be just the start of a UUID.
        for card in cards:
            if wanted.startswith("GPU-") and pynvml.nvmlDeviceGetUUID(card).startswith(wanted):
                return card, card
    if entry.isdecimal() and int(entry) < len(cards):
        return cards[int(entry)], cards[int(entry)]
    raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)


def _read(device: Any, card: Any) -> Line:
    queries: dict[str, Callable[[], object]] = {
        "uuid": lambda: pynvml.nvmlDeviceGetUUID(device),
        "utilization_percent": lambda: pynvml.nvmlDeviceGetUtilizationRates(device).gpu,
        "memory_used_bytes": lambda: pynvml.nvmlDeviceGetMemoryInfo(device).used,
        "temperature_c": lambda: pynvml.nvmlDeviceGetTemperature(card, pynvml.NVML_TEMPERATURE_GPU),
        "power_w": lambda: pynvml.nvmlDeviceGetPowerUsage(card) / 1000,
    }
    reading = {}
    for name, query in queries.items():
        with suppress(pynvml.NVMLError):  # A MIG slice has no utilisation, and some cards no power meter.
            reading[name] = query()
    return reading


class NodeReader:
    """Takes a node's readings in a background thread. The first rank of each node has one."""

    def __init__(
        self,
        run: Path,
        *,
        rank: int,
        host: str,
        gpu_uuids: Sequence[str | None],
        every_s: float,
        memory: Callable[[], dict[str, int]],
        gauges: Gauges,
        sinks: Sequence[Sink],
    ) -> None:
        self._rank, self._host, self._uuids, self._every_s = rank, host, gpu_uuids, every_s
        self._memory, self._gauges, self._sinks = memory, gauges, sinks
        self._file = LineFile(run / NODES / f"rank-{rank:05d}.jsonl")
        self._process, self._closing = psutil.Process(), threading.Event()
        self._update_memory()
        self._thread = threading.Thread(target=self._serve, name="readings", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self._thread.join(2)  # A hung driver may never return.

    def _serve(self) -> None:
        try:
            nodes = _Nodes(self._file.path.parent, stale_s=3 * self._every_s) if self._sinks else None
            gpus, pause_s, closing = self._open_gpus(), _FIRST_PAUSE_S, False
            psutil.cpu_percent()  # Each call measures since the one before.
            while not closing:
                closing, pause_s = self._closing.wait(min(pause_s, self._every_s)), 2 * pause_s
                self._update_memory()
                self._file.append(self._read(gpus))
                if nodes and (readings := nodes.latest()):
                    record = {"step": self._gauges.step, **aggregate(readings), "time": time.time()}
                    for sink in self._sinks:
                        sink.system(record)
        except Exception as error:
            log.warning("Training goes on without system readings (%s: %s).", type(error).__name__, error)
        finally:
            self._file.close()

    def _open_gpus(self) -> Gpus | None:
        try:
            return Gpus(self._uuids) if self._uuids else None
        except pynvml.NVMLError as error:
            log.warning("Training goes on without GPU readings on %s (NVML: %s).", self._host, error)
            return None

    def _update_memory(self) -> None:
        memory: Record = {"rss_bytes": self._process.memory_info().rss, **self._memory()}
        retries = memory.get("allocator_retries") or 0
        earlier = self._gauges.memory.get("allocator_retries") or 0
        if int(retries).bit_length() > int(earlier).bit_length():  # At each doubling.
            log.warning(
                "Rank %d's GPU is so full that its allocator has had to wait and empty its cache "
                "(allocator_retries: %d). If that keeps rising, lower train.micro_batch or recompute more.",
                self._rank,
                retries,
            )
        self._gauges.memory = memory

    def _read(self, gpus: Gpus | None) -> Line:
        ram = psutil.virtual_memory()
        return {
            "step": self._gauges.step,
            "host": self._host,
            "cpu_percent": psutil.cpu_percent(),
            "ram_used_bytes": ram.total - ram.available,
            "ram_total_bytes": ram.total,
            "gpus": [{"rank": self._rank + n, **gpu} for n, gpu in enumerate(gpus.read() if gpus else [])],
            "time": time.time(),
        }


class _Nodes:
    """Each node's newest reading. Its age is counted from its arrival, since the nodes' clocks may differ."""

    def __init__(self, folder: Path, stale_s: float) -> None:
        self._folder, self._stale_s = folder, stale_s
        self._tails = {path: Tail(path, path.stat().st_size) for path in folder.glob("*.jsonl")}
        self._newest: dict[Path, tuple[float, Line]] = {}

    def latest(self) -> list[Line]:
        now = time.monotonic()
        for path in sorted(self._folder.glob("*.jsonl")):
            for block in self._tails.setdefault(path, Tail(path)).blocks():
                if block:
                    self._newest[path] = now, block[-1]
        return [line for seen_at, line in self._newest.values() if now - seen_at <= self._stale_s]


def aggregate(nodes: Sequence[Line]) -> Record:
    """Reduce readings to means and worst cases. Add each GPU's, unless there are too many for a dashboard."""
    gpus = [gpu for node in nodes for gpu in node["gpus"]]
    record: Record = {"nodes": len(nodes)}

    def add(name: str, combine: Callable[[list[float]], float], lines: Iterable[Line], key: str) -> None:
        if values := [line[key] for line in lines if key in line]:
            record[name] = combine(values)

    add("cpu_percent", statistics.fmean, nodes, "cpu_percent")
    add("ram_used_bytes", max, nodes, "ram_used_bytes")
    add("gpu_utilization_percent", statistics.fmean, gpus, "utilization_percent")
    add("gpu_least_utilization_percent", min, gpus, "utilization_percent")
    add("gpu_memory_used_bytes", max, gpus, "memory_used_bytes")
    add("gpu_temperature_c", max, gpus, "temperature_c")
    add("gpu_power_w", statistics.fmean, gpus, "power_w")
    if len(gpus) <= _MAX_GPUS_SHOWN:
        record |= {f"gpu{gpu['rank']}/{key}": gpu[key] for gpu in gpus for key in _GPU_READINGS if key in gpu}
    return record
