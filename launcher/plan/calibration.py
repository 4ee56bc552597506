"""The constants that are fitted to published runs: `python benchmarks/planner_published.py --fit`.

Each has one physical meaning and holds for every source. The shares of a card's peak FLOP/s are
fitted with them, and are in gpus.yaml.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Calibration:
    half_speed_width: float = 210
    """A product whose weight is this wide, or whose input has this many rows, runs at half speed."""
    eager_traffic: float = 2.8
    """The memory traffic of eager norms, RoPE and activations, as a multiple of compiled ones'."""
    launch_s: float = 0.0016
    """The host's time to launch one eager block, forward and backward."""
    tensor_launch_s: float = 0.0029
    """The same for the collectives that tensor parallelism adds to a block."""
    link_share: float = 0.64
    """The share of a node's link rate that a collective achieves."""
    network_share: float = 0.77
    """The same between nodes."""
    hop_s: float = 3.4e-05
    """The latency of one step of a ring that crosses nodes."""
    contention: float = 0.21
    """The share of an overlapped collective's time that it still takes from the kernels beside it."""
    jitter: float = 0.015
    """The wait for the slowest rank, as a share of the step for each doubling of the nodes."""

    fragmentation: float = 0.064
    """Cached but unusable memory, as a share of the tensors that come and go in each micro-batch."""
    idle_block_sets: float = 1.5
    """Temporaries that stay cached but unusable at the peak, in multiples of a block's activations."""
    stranded_share: float = 0.94
    """The share of gathered weights that stock DeepSpeed holds as the host runs ahead. From one source."""


CALIBRATED = Calibration()

FITTED_FAMILIES = ("ampere", "hopper")

# Four in five grade A mixed-precision runs, weighted by source, lie between these multiples of the
# prediction. A test keeps them true.
MEMORY_RANGE = (0.93, 1.11)
SPEED_RANGE = (0.68, 1.18)
# The same for the published runs with experts, which are all grade B.
EXPERT_SPEED_RANGE = (0.62, 1.43)
