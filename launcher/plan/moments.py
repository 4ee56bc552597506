"""What both engines' memory formulas are written in."""

from typing import NamedTuple

from launcher.plan.activations import FP32
from launcher.plan.workload import Workload


class Moment(NamedTuple):
    """The bytes that come and go, at one point of a step that can be its peak."""

    phase: str
    weights: float = 0
    """The working copies, gathered blocks included."""
    gradients: float = 0
    buffers: float = 0
    """Of collectives, and the engine's temporary copies."""
    activations: float = 0
    loss: float = 0

    @property
    def total(self) -> float:
        return self.weights + self.gradients + self.buffers + self.activations + self.loss


def backward_phase(block: int, layers: int) -> str:
    return "early backward" if 2 * (block + 1) > layers else "late backward"


def state_bytes(work: Workload) -> tuple[float, float]:
    """The rank's share of the masters, and of the optimizer's moments."""
    share = work.sizes.total / work.tensor / work.shards
    width = FP32 if work.traits.master_weights else work.width
    return share * width, share * width * work.moments


def tied_sum_bytes(work: Workload) -> float:
    """The plain loss gives the head a view as its gradient, so autograd adds the embedding's into a third."""
    return (
        work.sizes.embedding / work.tensor * work.width * (work.shape.tie_embeddings and not work.fused_loss)
    )


def offloads(work: Workload) -> bool:
    """Whether offloading frees the device's memory. On a CPU it moves tensors to where they already are."""
    return work.offload != "none" and work.device != "cpu"
