import threading
from types import SimpleNamespace

import pynvml
import pytest

from launcher.monitor.metrics import Gauges, Sink
from launcher.monitor.system import Gpus, NodeReader, aggregate
from launcher.monitor.timeline import read_lines
from tests.launch.jobs import wait_for

CARDS = [
    SimpleNamespace(uuid=f"GPU-{letter * 8}-0000", busy=10 * n, used=n, heat=40 + n, card=None)
    for n, letter in enumerate("abcdef")
]
SLICE = SimpleNamespace(uuid="MIG-12345678-0000", used=99, card=CARDS[2])


@pytest.fixture
def driver(monkeypatch):
    """Six cards and a MIG slice, in place of the hardware. Returns the threads that have asked it."""
    threads = set()

    def of_card(device):
        threads.add(threading.current_thread())
        if device.card:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return device

    answers = {
        "Init": lambda: threads.add(threading.current_thread()),
        "DeviceGetCount": lambda: len(CARDS),
        "DeviceGetHandleByIndex": CARDS.__getitem__,
        "DeviceGetHandleByUUID": {each.uuid: each for each in (*CARDS, SLICE)}.__getitem__,
        "DeviceGetDeviceHandleFromMigDeviceHandle": lambda device: device.card,
        "DeviceGetUUID": lambda device: device.uuid,
        "DeviceGetUtilizationRates": lambda device: SimpleNamespace(gpu=of_card(device).busy),
        "DeviceGetMemoryInfo": lambda device: device,
        "DeviceGetTemperature": lambda device, sensor: of_card(device).heat,
        "DeviceGetPowerUsage": lambda device: 1000 * (300 + of_card(device).used),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", answer)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return threads


@pytest.mark.parametrize(
    ("visible", "from_cuda", "cards"),
    [
        (None, [None, None], [0, 1]),
        ("4,5", [None, None], [4, 5]),
        ("3, 1", [None, None], [3, 1]),
        ("3,1,2", [None], [3]),
        ("GPU-ffffffff-0000,GPU-bb", [None, None], [5, 1]),
        # CUDA puts the fastest card first, and NVML the one in the first slot.
        ("0,1", ["eeeeeeee-0000", "aaaaaaaa-0000"], [4, 0]),
    ],
)
def test_cudas_devices_are_found_among_nvmls(driver, monkeypatch, visible, from_cuda, cards):
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert Gpus(from_cuda).read() == [
        {
            "uuid": CARDS[n].uuid,
            "utilization_percent": 10 * n,
            "memory_used_bytes": n,
            "temperature_c": 40 + n,
            "power_w": 300 + n,
        }
        for n in cards
    ]


def test_a_mig_slice_has_its_own_memory_and_its_cards_heat_and_power(driver, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", SLICE.uuid)
    expected = {"uuid": SLICE.uuid, "memory_used_bytes": 99, "temperature_c": 42, "power_w": 302}
    assert Gpus(["cccccccc-0000"]).read() == [expected]


class Recorder(Sink):
    def __init__(self):
        self.records = []

    def system(self, record):
        self.records.append(record)


def reader(run, rank, cards, sinks=(), memory=dict):
    return NodeReader(
        run,
        rank=rank,
        host=f"node-{rank}",
        gpu_uuids=[CARDS[n].uuid.removeprefix("GPU-") for n in cards],
        every_s=0.05,
        memory=memory,
        gauges=Gauges(step=7),
        sinks=sinks,
    )


def test_rank_zero_hears_every_node_until_it_falls_silent(driver, tmp_path):
    sink = Recorder()
    first, second = reader(tmp_path, 0, [0, 1], [sink]), reader(tmp_path, 2, [4, 5])
    both = wait_for(lambda: [each for each in sink.records if each["nodes"] == 2], "both nodes")[0]
    second.close()
    wait_for(lambda: sink.records[-1]["nodes"] == 1, "the second node to drop out")
    first.close()

    assert (both["gpu_utilization_percent"], both["gpu_least_utilization_percent"]) == (25, 0)
    assert (both["step"], both["gpu_temperature_c"], both["gpu2/power_w"]) == (7, 45, 304)
    line = next(read_lines(tmp_path / "nodes/rank-00002.jsonl"))
    assert (line["host"], [gpu["rank"] for gpu in line["gpus"]]) == ("node-2", [2, 3])
    assert 0 < line["ram_used_bytes"] < line["ram_total_bytes"]
    assert driver and threading.current_thread() not in driver


def test_allocator_retries_are_warned_of_at_each_doubling(tmp_path, warnings):
    counts = [0, 0, 1, 1, 2, 3, 9]
    node = reader(tmp_path, 8, [], memory=lambda: {"allocator_retries": counts.pop(0) if counts else 9})
    wait_for(lambda: not counts, "readings")
    node.close()
    assert [each.partition("allocator_retries: ")[2][0] for each in warnings] == ["1", "2", "9"]


def test_a_thousand_gpus_are_not_a_series_each():
    nodes = [{"gpus": [{"rank": 8 * n + i, "power_w": n} for i in range(8)]} for n in range(128)]
    assert aggregate(nodes) == {"nodes": 128, "gpu_power_w": 63.5}


def test_without_nvml_there_is_one_warning_and_cpu_and_ram_are_still_read(tmp_path, warnings, monkeypatch):
    def no_library():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(pynvml, "nvmlInit", no_library)
    sink = Recorder()
    node = reader(tmp_path, 0, [0], [sink])
    wait_for(lambda: len(sink.records) >= 3, "readings")
    node.close()
    assert len(warnings) == 1 and "without GPU readings on node-0" in warnings[0]
    assert set(sink.records[0]) == {"step", "nodes", "cpu_percent", "ram_used_bytes", "time"}
