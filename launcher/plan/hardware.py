"""What a run is planned for: cards from the catalogue, this machine's GPUs, or its CPU."""

import math
import os
import re
from dataclasses import dataclass
from pathlib import Path

from launcher.errors import InputError
from launcher.plan.catalogue import Catalogue, Gpu, find_gpu, load_catalogue, match_device
from launcher.recipe.sbatch import JobRequest
from launcher.recipe.schema import Recipe

CPU_CORE_TFLOPS = 0.1
CPU_MEMORY_GB_S = 20
CGROUP_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
OWN_CGROUPS = Path("/proc/self/cgroup")
DEVICE_FOLDER = Path("/dev")
GPU_DEVICE_FILES = ("nvidia[0-9]*", "kfd", "dxg", "nvhost-gpu")
"""Of NVIDIA, AMD, WSL and Jetson."""


@dataclass(frozen=True)
class Hardware:
    gpu: Gpu
    """On a CPU, one rank's share of the machine."""
    count: int
    """Ranks in all."""
    gpus_per_node: int
    network_gbit_s: float
    """Between nodes, per GPU."""
    host_bytes: int | None = None
    """A node's RAM, where it is known."""

    @property
    def is_cpu(self) -> bool:
        return self.gpu.family == "cpu"

    @property
    def ranks_per_node(self) -> int:
        return min(self.count, self.gpus_per_node)

    @property
    def nodes(self) -> int:
        return math.ceil(self.count / self.gpus_per_node)

    def __str__(self) -> str:
        if self.is_cpu:
            return "this machine's CPU" + (f" ({self.count} ranks)" if self.count > 1 else "")
        return f"{self.count} x {self.gpu.name}"


def cluster(
    gpu: Gpu,
    count: int,
    gpus_per_node: int | None = None,
    network_gbit_s: float | None = None,
    host_bytes: int | None = None,
) -> Hardware:
    """`count` of a card, in the nodes and on the network that it usually comes with."""
    if count < 1:
        raise InputError(f"A run needs at least 1 GPU, not {count}.")
    per_node = gpus_per_node or gpu.gpus_per_node
    return Hardware(gpu, count, per_node, network_gbit_s or gpu.network_gbit_s, host_bytes)


def cpu_hardware(ranks: int = 1, ranks_per_node: int | None = None, ram_bytes: int | None = None) -> Hardware:
    """This machine's CPU. The ranks of a node share its cores and its RAM."""
    sharing = ranks_per_node or ranks
    ram_bytes = ram_bytes or host_ram_bytes()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    tflops = CPU_CORE_TFLOPS * cores / sharing
    share = Gpu(
        name="cpu",
        family="cpu",
        memory_mib=ram_bytes / sharing / 2**20,
        fp16_tflops=tflops,
        bf16_tflops=tflops,
        fp8_tflops=tflops,  # Emulated.
        fp32_share=1,
        memory_gb_s=CPU_MEMORY_GB_S / sharing,
        link_gb_s=1,
        network_gbit_s=1,
        matmul_share=1,
        attention_share=0.5,
        for_sale=False,
    )
    return cluster(share, ranks, sharing, host_bytes=ram_bytes)


def host_ram_bytes() -> int:
    """All of the RAM, or a job's or container's limit. Not what is free, on which ranks could disagree."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in (root.parent / group / root.name for group in _memory_cgroups() for root in CGROUP_LIMITS):
        try:
            limits.append(int(path.read_text()))
        except (OSError, ValueError):
            continue  # No such controller, or no limit.
    return min(limits)


def _memory_cgroups() -> set[Path]:
    """This process's and all above it, from the root. Slurm limits a job several levels down."""
    try:
        own = re.findall(r"^\d+:(?:[^:]*\bmemory\b[^:]*)?:/(.*)$", OWN_CGROUPS.read_text(), re.MULTILINE)
    except OSError:
        own = []
    return {Path(), *(group for name in own for group in (Path(name), *Path(name).parents))}


def device_gpu(
    device_name: str,
    memory_bytes: int,
    capability: tuple[int, int] | None = None,
    catalogue: Catalogue | None = None,
    *,
    unified_memory: bool = False,
) -> Gpu:
    """The card that a driver reports. Its memory is taken as reported, whatever the catalogue says.

    An unknown card gets middling rates: enough to rank layouts, but no speed is shown for it.
    """
    memory_mib = memory_bytes / 2**20
    known = match_device(device_name, catalogue or load_catalogue())
    if known is not None:
        return known.model_copy(update={"memory_mib": memory_mib, "unified_memory": unified_memory})
    return Gpu(
        name=device_name,
        family="unknown",
        memory_mib=memory_mib,
        unified_memory=unified_memory,
        fp16_tflops=150,
        bf16_tflops=150 if capability is None or capability >= (8, 0) else None,
        fp8_tflops=300 if capability is None or capability >= (8, 9) else None,
        memory_gb_s=1000,
        for_sale=False,
    )


def local_hardware(catalogue: Catalogue | None = None) -> Hardware | None:
    """The visible NVIDIA GPUs, all taken to be like the smallest. None if there are none."""
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None
    try:
        handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
        visible = [handles[i] for i in _visible([pynvml.nvmlDeviceGetUUID(handle) for handle in handles])]
        if not visible:
            return None
        smallest = min(visible, key=lambda handle: _own_memory_bytes(handle) or 0)
        memory_bytes = _own_memory_bytes(smallest)
        gpu = device_gpu(
            pynvml.nvmlDeviceGetName(smallest),
            memory_bytes or host_ram_bytes(),
            pynvml.nvmlDeviceGetCudaComputeCapability(smallest),
            catalogue,
            unified_memory=memory_bytes is None,
        )
    except pynvml.NVMLError as error:
        raise InputError(
            f"The NVIDIA driver would not describe this machine's GPUs: {error}. "
            "Check nvidia-smi, or name the cards with --gpu and --gpus."
        ) from error
    finally:
        pynvml.nvmlShutdown()
    return cluster(gpu, len(visible), len(visible), host_bytes=host_ram_bytes())


def _own_memory_bytes(handle: object) -> int | None:
    """None for a GPU that uses the machine's RAM."""
    import pynvml

    try:
        return int(pynvml.nvmlDeviceGetMemoryInfo(handle).total)
    except pynvml.NVMLError_NotSupported:
        return None


def launch_hardware(device: str, ranks: int) -> Hardware | None:
    """What `ranks` ranks get on machines like this one. None where only torch can tell.

    `device` is the recipe's. NVML sees neither AMD's cards nor MIG slices, and containers may lack it.
    """
    if device != "cpu":
        try:
            local = local_hardware()
        except InputError:
            return None
        if local is not None:
            return cluster(local.gpu, ranks, node_ranks(ranks), host_bytes=local.host_bytes)
        if device == "cuda" or _may_have_gpus():
            return None
    return cpu_hardware(ranks, node_ranks(ranks))


def slurm_hardware(recipe: Recipe, ranks: int, gpu: str | None = None) -> Hardware | None:
    """The named card, or the one that a constraint or a typed request such as `--gres=gpu:h200:8` names."""
    job, catalogue = JobRequest.of(recipe), load_catalogue()
    per_node = math.ceil(ranks / job.working_nodes)
    if gpu is not None:
        return cluster(find_gpu(gpu, catalogue), ranks, per_node)
    names = [job.gpu_type or "", job.constraint or ""]
    # A family's name, such as a100, matches nothing: its cards differ in memory. `|` offers a choice.
    cards = (match_device(name, catalogue) for name in names if "|" not in name)
    card = next(filter(None, cards), None)
    return cluster(card, ranks, per_node) if card and recipe.train.device != "cpu" else None


def node_ranks(ranks: int) -> int:
    """Those on this machine: all of them, unless a launcher says otherwise."""
    return max(1, min(ranks, int(os.environ.get("LOCAL_WORLD_SIZE", ranks))))


def _may_have_gpus() -> bool:
    if os.environ.get("SLURM_GPUS_ON_NODE", "0") != "0" or os.environ.get("SLURM_JOB_GPUS"):
        return True
    # Any other value says nothing: DeepSpeed's launcher sets one on machines without GPUs too.
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and any(any(DEVICE_FOLDER.glob(pattern)) for pattern in GPU_DEVICE_FILES)


def _visible(uuids: list[str]) -> list[int]:
    """NVML ignores CUDA_VISIBLE_DEVICES. CUDA stops at the first entry that names no device."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        return list(range(len(uuids)))
    indices = []
    for entry in (part.strip() for part in listed.split(",")):
        named = [i for i, uuid in enumerate(uuids) if entry == str(i) or (entry and uuid.startswith(entry))]
        if not named:
            break
        indices.append(named[0])
    return indices
