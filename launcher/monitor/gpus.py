"""What NVML says about the GPUs that a node's ranks use."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import pynvml

from launcher.monitor.lines import Line


class Gpus:
    """Raises pynvml.NVMLError if there is no driver to ask."""

    def __init__(self, uuids: Sequence[str | None]) -> None:
        """For each CUDA device in turn, its UUID if CUDA has told it."""
        pynvml.nvmlInit()
        listed = os.environ.get("CUDA_VISIBLE_DEVICES")
        entries = listed.split(",") if listed else [str(index) for index in range(len(uuids))]
        self._devices = [_find(entry.strip(), uuid) for entry, uuid in zip(entries, uuids, strict=False)]

    def read(self) -> list[Line]:
        return [_read(device, card) for device, card in self._devices]


def _find(entry: str, uuid: str | None) -> tuple[Any, Any]:
    """The device, and the whole card that it is on. They differ for a MIG slice.

    NVML ignores CUDA_VISIBLE_DEVICES, and numbers cards by their slot where CUDA may go by their speed.
    So a number is the last resort.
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
    questions: dict[str, Callable[[], object]] = {
        "uuid": lambda: pynvml.nvmlDeviceGetUUID(device),
        "utilization_percent": lambda: pynvml.nvmlDeviceGetUtilizationRates(device).gpu,
        "memory_used_bytes": lambda: pynvml.nvmlDeviceGetMemoryInfo(device).used,
        "temperature_c": lambda: pynvml.nvmlDeviceGetTemperature(card, pynvml.NVML_TEMPERATURE_GPU),
        "power_w": lambda: pynvml.nvmlDeviceGetPowerUsage(card) / 1000,
    }
    reading = {}
    for name, ask in questions.items():
        with suppress(pynvml.NVMLError):  # A MIG slice has no utilisation, and some cards no power meter.
            reading[name] = ask()
    return reading
