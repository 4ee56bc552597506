import sys
from types import SimpleNamespace

import pynvml
import pytest

from launcher.core.errors import InputError
from launcher.plan.estimate import make_plan
from launcher.plan.hardware import (
    cluster,
    device_gpu,
    device_peak_flops,
    find_gpu,
    load_catalogue,
    local_hardware,
    match_device,
    slurm_hardware,
)

GIB = 2**30


@pytest.mark.parametrize(
    ("reported", "name"),
    [
        ("NVIDIA H100 80GB HBM3", "H100-SXM"),
        ("NVIDIA H100 PCIe", "H100-PCIe"),
        ("NVIDIA H100 NVL", "H100-NVL"),
        ("NVIDIA H200", "H200"),
        ("NVIDIA A100-SXM4-40GB", "A100-40GB"),
        ("NVIDIA A100-SXM4-80GB", "A100-80GB"),
        ("Tesla V100-SXM2-16GB", "V100-SXM2-16GB"),
        ("Tesla T4", "T4"),
        ("NVIDIA GB200", "GB200"),
        ("NVIDIA GeForce RTX 4090", "RTX-4090"),
        ("NVIDIA RTX 6000 Ada Generation", "RTX-6000-Ada"),
        ("NVIDIA RTX PRO 6000 Blackwell Workstation Edition", "RTX-PRO-6000"),
        ("AMD Instinct MI300X", "MI300X"),
        ("NVIDIA L40", "L40"),
        ("NVIDIA A100-PCIE-40GB", "A100-40GB-PCIe"),
        ("NVIDIA A100 80GB PCIe", "A100-80GB-PCIe"),
        ("NVIDIA H200 NVL", "H200-NVL"),
        ("NVIDIA GH200 480GB", "GH200"),
        ("NVIDIA H800", "H800"),
        ("NVIDIA A800-SXM4-80GB", "A800-80GB"),
        ("NVIDIA H800 PCIe", None),
        ("NVIDIA A800 80GB PCIe", None),
        ("NVIDIA RTX A4000", None),
        ("NVIDIA GeForce RTX 4070 Ti", None),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
    ],
)
def test_a_driver_name_finds_its_card_and_no_lookalike(reported, name):
    gpu = match_device(reported, load_catalogue())
    assert (gpu and gpu.name) == name


@pytest.mark.parametrize(
    ("gres", "constraint", "link_gb_s"),
    [
        ("a100_80gb", "ib", 300),
        ("a100_80gb", "pcie", 31),
        ("a100", "a100-pcie-40gb", 31),
        ("h200", "ib&nvl", 63),
        ("h200_nvl", "ib", 63),
    ],
)
def test_a_slurm_job_on_pcie_cards_gets_no_nvlink(job, gres, constraint, link_gb_s):
    flags = f"slurm.options=['--gres=gpu:{gres}:8', '--constraint={constraint}']"
    assert slurm_hardware(job("7b", flags)[0], 64).gpu.link_gb_s == link_gb_s


def test_peak_flops_follow_the_precision():
    assert device_peak_flops("NVIDIA A100-SXM4-80GB", "bf16") == 312e12
    assert device_peak_flops("NVIDIA A100-SXM4-80GB", "fp32") == 19.5e12
    assert device_peak_flops("Tesla V100-SXM2-16GB", "bf16") is None
    assert device_peak_flops("Some Future Card", "bf16") is None


def test_an_unknown_name_lists_the_near_ones():
    assert find_gpu("h100 sxm", load_catalogue()).name == "H100-SXM"
    with pytest.raises(InputError, match="A100-40GB, A100-80GB"):
        find_gpu("a100", load_catalogue())


def test_a_user_file_overrides_one_figure_and_adds_a_card(tmp_path, monkeypatch):
    file = tmp_path / "gpus.yaml"
    file.write_text(
        "gpus:\n  h100-sxm: {usd_per_hour: 2}\n"
        "  Mine: {family: hopper, memory_mib: 1024, fp16_tflops: 10, memory_gb_s: 100,\n"
        "    price_date: 2026-01-02}\n"
    )
    monkeypatch.setenv("PRETRAIN_GPUS", str(file))
    catalogue = load_catalogue()
    h100, mine = catalogue["H100-SXM"], catalogue["Mine"]
    assert (h100.price_usd_per_hour, h100.price_date, h100.bf16_tflops) == (2, None, 989)
    assert (mine.memory_bytes, mine.price_date, mine.matmul_share) == (GIB, "2026-01-02", h100.matmul_share)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "the one key `gpus`"),
        ("H200: {usd_per_hour: 2}", "the one key `gpus`"),
        ("gpus:\n\tH200: {}", r"gpus.yaml:2: this is not valid YAML"),
        ("gpus:\n  H200: {usd_per_hr: 2}", "Did you mean usd_per_hour"),
        ("gpus:\n  H200: {usd_per_hour: $2}", "plain number"),
        ("gpus:\n  H200: {usd_per_hour: yes}", "plain number"),
        ("gpus:\n  H200: {memory_mib: -1}", "greater than 0"),
        ("gpus:\n  H200: {memory_mib: 141}", "MiB, not GB"),
        ("gpus:\n  H200: {price_date: 12/1/2026}", "YYYY-MM-DD"),
        ("gpus:\n  H200: {family: hoper}", "Use one of"),
        ("gpus:\n  H200: {}\n  H200: {}", "gpus.yaml:3: H200 is given twice"),
        ("gpus:\n  H201: {usd_per_hour: 2}", "H201 is not a shipped card"),
    ],
)
def test_a_bad_user_file_is_explained(tmp_path, text, message):
    (tmp_path / "gpus.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_catalogue(tmp_path / "gpus.yaml")


def test_an_unknown_card_is_sized_by_its_memory_and_given_no_speed(job):
    roomy, small = (cluster(device_gpu("Future Card", gib * GIB, (9, 0)), 1) for gib in (24, 2))
    plan = make_plan(*job("125m"), roomy)
    assert plan.fits and (plan.tokens_per_s_per_gpu, plan.days, plan.mfu) == (None, None, None)
    assert not make_plan(*job("125m"), small).fits
    assert make_plan(*job("125m"), cluster(device_gpu("Old Card", 24 * GIB, (7, 5)), 1)).lacks_precision


@pytest.mark.parametrize(
    ("visible", "count", "gib"),
    [(None, 3, 39), ("0,2", 2, 79), ("GPU-b", 1, 39), ("0,-1,2", 1, 79), ("", 0, 0)],
)
def test_local_gpus_are_the_visible_ones_at_the_smallest_memory(monkeypatch, visible, count, gib):
    cards = [("GPU-aa", 79), ("GPU-bb", 39), ("GPU-cc", 79)]
    driver = SimpleNamespace(
        NVMLError=OSError,
        NVMLError_NotSupported=NotImplementedError,
        nvmlInit=lambda: None,
        nvmlShutdown=lambda: None,
        nvmlDeviceGetCount=lambda: len(cards),
        nvmlDeviceGetHandleByIndex=cards.__getitem__,
        nvmlDeviceGetUUID=lambda card: card[0],
        nvmlDeviceGetName=lambda card: f"NVIDIA A100-SXM4-{card[1] + 1}GB",
        nvmlDeviceGetMemoryInfo=lambda card: SimpleNamespace(total=card[1] * GIB),
        nvmlDeviceGetCudaComputeCapability=lambda card: (8, 0),
    )
    monkeypatch.setitem(sys.modules, "pynvml", driver)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    found = local_hardware()
    expected = (count, gib * GIB, f"A100-{gib + 1}GB") if count else None
    assert (found and (found.count, found.gpu.memory_bytes, found.gpu.name)) == expected


def test_a_gpu_with_unified_memory_shares_the_ram_with_its_rank(monkeypatch, job):
    def not_supported(card):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    answers = {"Init": None, "Shutdown": None, "DeviceGetCount": 1, "DeviceGetHandleByIndex": 0}
    answers |= {
        "DeviceGetUUID": "GPU-a",
        "DeviceGetName": "NVIDIA GB10",
        "DeviceGetCudaComputeCapability": (12, 1),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", lambda *_, answer=answer: answer)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", not_supported)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")

    def plan(ram_bytes):
        monkeypatch.setattr("launcher.plan.hardware.host_ram_bytes", lambda: ram_bytes)
        return make_plan(
            *job("1b", "train.micro_batch=1", "train.activation_checkpointing=full"), local_hardware()
        )

    roomy = plan(120 * GIB)
    assert roomy.fits and roomy.hardware.gpu.memory_bytes == 120 * GIB
    assert not plan(max(roomy.memory.required_bytes, roomy.memory.host_bytes) + GIB).fits
