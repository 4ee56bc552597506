"""The keys for running on a cluster and recovering from its faults."""

from typing import Annotated

from launcher.recipe import values
from launcher.recipe.schema.fields import Count, OptionalSize, OptionalText, Positive, Section, Size
from launcher.recipe.values import NULL, real, whole


class Recovery(Section):
    max_restarts: Annotated[int, whole(0)] = 3
    """Restarts in a row without progress, before the run gives up."""
    hang_timeout_s: Positive = 600.0
    """Seconds in which no rank finishes a micro-batch, before a step counts as hung."""
    silence_timeout_s: Annotated[float | None, real(above=5) | NULL] = None
    """Seconds of silence before a node counts as lost. Left out: `hang_timeout_s`, within 15 to 90."""
    spare_nodes: Annotated[int, whole(0)] = 0
    """Idle nodes that stand by to replace a failed one."""
    min_nodes: OptionalSize = None
    """After a node is lost, go on with as few as this. Left out: never with fewer than at the start."""
    max_skipped_steps: Count = 50
    """Skipped updates in a row that count as divergence."""
    spike_factor: Annotated[float | None, real(above=1) | NULL] = 10.0
    """Skip an update whose gradient norm is this many times the usual one. Null: never."""
    blow_up_factor: Annotated[float | None, real(above=1) | NULL] = 1.5
    """A loss this many times its lowest level so far is blown up. Null: never."""
    blow_up_steps: Count = 100
    """Steps in a row with a blown-up loss that count as divergence."""
    window_steps: Annotated[int, whole(4, 10_000)] = 100
    """The latest steps, which say what norm and loss are usual. No norm is judged before so many."""
    max_rollbacks: Annotated[int, whole(0)] = 3
    """Divergences that are rolled back, over the whole run. The next one ends it."""


_TIME_LIMIT = values.pattern(r"(\d+-)?\d+(:\d\d?){0,2}|unlimited", "a time such as 48:00:00 or 2-00:00:00")
_Options = Annotated[tuple[str, ...], values.sequence(values.TEXT, "a list of text")]


class Slurm(Section):
    nodes: Size = 1
    """Nodes that train. `recovery.spare_nodes` come on top."""
    gpus_per_node: Annotated[int | None, whole(0, 1024, suffixes=False) | NULL] = None
    """GPUs on each node. Left out: 8, or none with `train.device: cpu`."""
    cpus_per_task: OptionalSize = None
    """CPU cores on each node. Left out: 4 for each GPU, or the whole node with 8 GPUs."""
    time: Annotated[str | None, _TIME_LIMIT | NULL] = None
    """One job's time limit."""
    save_margin_s: Positive = 300.0
    """Seconds before the time limit at which to save and requeue; at most a third of the job."""
    partition: OptionalText = None
    """sbatch's `--partition`."""
    prepare_partition: OptionalText = None
    """The partition for `pretrain submit --prepare`, which needs no GPUs. Left out: `partition`."""
    account: OptionalText = None
    """sbatch's `--account`."""
    qos: OptionalText = None
    """sbatch's `--qos`."""
    constraint: OptionalText = None
    """sbatch's `--constraint`."""
    options: _Options = ()
    """Further sbatch options, such as `--mem=500G`. One that asks for GPUs replaces `gpus_per_node`."""
    prepare_options: _Options = ()
    """Further sbatch options for the job of `pretrain submit --prepare`, which gets none of `options`."""
