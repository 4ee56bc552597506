"""A measured all-reduce beside the one that the plan assumes, and what the difference costs a step."""

import math
from dataclasses import dataclass, replace

from launcher.plan.calibration import CALIBRATED, SPEED_RANGE
from launcher.plan.estimate import Plan
from launcher.plan.hardware import Hardware
from launcher.plan.network import group
from launcher.plan.speed import estimate_speed

FAR_SLOWER = 1 / SPEED_RANGE[0]
"""A step that takes this many times its plan is beyond the planner's usual error."""


@dataclass(frozen=True)
class AllReduce:
    """One over all ranks."""

    ranks: int
    whole_bytes: int
    seconds: float

    @property
    def bus_gb_s(self) -> float:
        """What each link carries in a ring, as nccl-tests count it."""
        return 2 * self.whole_bytes * (self.ranks - 1) / self.ranks / self.seconds / 1e9

    def as_planned(self, hardware: Hardware) -> "AllReduce":
        seconds = group(self.ranks, 1, hardware, CALIBRATED).all_reduce_s(self.whole_bytes)
        return replace(self, seconds=seconds)

    def beside_plan(self, hardware: Hardware) -> str:
        return f"{self.bus_gb_s:.3g} GB/s, where the plan assumes {self.as_planned(hardware).bus_gb_s:.3g}"


def step_s_at(measured: AllReduce, plan: Plan) -> float:
    """The plan's step, with the network, or on one node its links, as slow as was measured."""
    hardware, planned_s = plan.hardware, measured.as_planned(plan.hardware).seconds
    if measured.seconds <= planned_s:
        return plan.speed.step_s
    ranks = group(measured.ranks, 1, hardware, CALIBRATED)
    latency_s = replace(ranks, bytes_per_s=math.inf).all_reduce_s(measured.whole_bytes)
    share = (planned_s - latency_s) / (measured.seconds - latency_s)
    if hardware.nodes == 1:
        slower = replace(
            hardware, gpu=hardware.gpu.model_copy(update={"link_gb_s": hardware.gpu.link_gb_s * share})
        )
    else:
        cards_gbit_s = share * ranks.bytes_per_s * 8 / 1e9 / CALIBRATED.network_share
        slower = replace(hardware, network_gbit_s=cards_gbit_s / hardware.gpus_per_node)
    return estimate_speed(plan.work, slower).step_s


def remedy(hardware: Hardware) -> str:
    if hardware.nodes == 1:
        return "`nvidia-smi topo -m` shows how the GPUs are linked. Look for ACS, and for NCCL_P2P_DISABLE."
    return (
        "NCCL_DEBUG=INFO shows if NCCL has fallen back to sockets; set NCCL_IB_HCA or NCCL_SOCKET_IFNAME. "
        "If the network is no faster, compare layouts with `pretrain plan --network GBIT`."
    )
