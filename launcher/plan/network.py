"""The time of one collective, on a node's links or across the network."""

from dataclasses import dataclass

from launcher.plan.calibration import Calibration
from launcher.plan.collectives import Collective, ranks_and_stride
from launcher.plan.hardware import Hardware
from launcher.plan.workload import Workload

LINK_HOP_S = 3e-6


@dataclass(frozen=True)
class Group:
    """The ranks that take part in a collective."""

    size: int
    bytes_per_s: float
    hop_s: float

    def gather_s(self, whole_bytes: float) -> float:
        """An all-gather, a reduce-scatter or an all-to-all: each rank sends all but its own share."""
        return (self.size - 1) * (whole_bytes / self.size / self.bytes_per_s + self.hop_s)

    def all_reduce_s(self, whole_bytes: float) -> float:
        """A reduce-scatter and an all-gather. Where latency would dominate, NCCL uses a tree."""
        hops = min(self.size - 1, 2 * self.size.bit_length())
        return 2 * ((self.size - 1) * whole_bytes / self.size / self.bytes_per_s + hops * self.hop_s)


def group(size: int, stride: int, hardware: Hardware, fit: Calibration) -> Group:
    """`size` ranks that lie `stride` apart. `stride` such groups work side by side."""
    link = hardware.gpu.link_gb_s * 1e9 * fit.link_share
    if size * stride <= hardware.gpus_per_node:
        return Group(size, link, LINK_HOP_S)
    # NCCL runs one ring through each network card, so a group has the cards of all its members on a node.
    members = max(1, hardware.gpus_per_node // stride)
    network = members * hardware.network_gbit_s / 8 * 1e9 * fit.network_share
    return Group(size, min(link, network), fit.hop_s)


def collective_s(each: Collective, work: Workload, hardware: Hardware, fit: Calibration) -> float:
    """Of its messages in one micro-batch. A reduce passes along a ring once, as a reduce-scatter does."""
    ranks = group(*ranks_and_stride(work, each.group), hardware, fit)
    time_s = ranks.all_reduce_s if each.kind == "all_reduce" else ranks.gather_s
    return each.messages * time_s(each.whole_bytes / each.messages)
