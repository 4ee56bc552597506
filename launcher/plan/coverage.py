"""Say how far published runs lie from their plans, for the kinds of run that they cover."""

from launcher.plan import units
from launcher.plan.calibration import BLACKWELL_SPEED_RANGE, EXPERT_SPEED_RANGE, SPEED_RANGE
from launcher.plan.hardware import Hardware
from launcher.plan.workload import Workload

# The spans of the runs in benchmarks/data, rounded outwards. A test keeps them true.
DENSE_PARAMETERS, EXPERT_PARAMETERS = (100e6, 75e9), (15e9, 125e9)
DENSE_CONTEXTS, EXPERT_CONTEXTS = (512, 262_144), (2048, 8192)
MOST_DENSE_GPUS, MOST_EXPERT_GPUS = 1024, 64
SLOWEST_NETWORK_GBIT_S = 50


def speed_range(work: Workload, hardware: Hardware) -> tuple[float, float]:
    """Return the multiples of the planned speed that the most similar published runs reached."""
    if work.shape.moe:
        return EXPERT_SPEED_RANGE
    gpu = hardware.gpu
    return BLACKWELL_SPEED_RANGE if gpu.family == "blackwell" or not gpu.proven else SPEED_RANGE


def uncovered(work: Workload, hardware: Hardware) -> str | None:
    """Name what no published run has in common with this one, or return None if they cover it."""
    gpu, moe, parameters = hardware.gpu, work.shape.moe, work.sizes.total
    smallest, largest = EXPERT_PARAMETERS if moe else DENSE_PARAMETERS
    shortest, longest = EXPERT_CONTEXTS if moe else DENSE_CONTEXTS
    experts = "experts with " if moe else ""
    kinds = {
        f"the {gpu.name}": not gpu.proven,
        "another architecture than our decoder": work.traced,
        "a teacher": work.teacher,
        "offloading": work.offload != "none",
        "fp32": work.precision == "fp32",
        "Muon": work.muon,
        f"the attention kernel {work.attention}": work.attention not in ("auto", "flash"),
        f"experts on the {gpu.name}": moe and gpu.family == "ampere",
        f"{experts}{units.count(parameters)} parameters": not smallest <= parameters <= largest,
        f"{experts}a context of {work.seq_len:,} tokens": not shortest <= work.seq_len <= longest,
        f"{experts}{hardware.count:,} GPUs": hardware.count > (MOST_EXPERT_GPUS if moe else MOST_DENSE_GPUS),
        "so slow a network": hardware.nodes > 1 and hardware.network_gbit_s < SLOWEST_NETWORK_GBIT_S,
    }
    return next((kind for kind, applies in kinds.items() if applies), None)
