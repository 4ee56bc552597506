"""The keys for saving, evaluating and logging."""

from typing import Annotated

from launcher.recipe import values
from launcher.recipe.schema.fields import (
    Count,
    Flag,
    Interval,
    OptionalCount,
    OptionalPositive,
    OptionalText,
    Section,
    Text,
)
from launcher.recipe.values import NULL, whole


class Checkpoint(Section):
    every: Interval = 1000
    """Steps between checkpoints."""
    every_minutes: OptionalPositive = 30.0
    """Also save when this long has passed since the last checkpoint."""
    keep_last: Count = 3
    """How many of the newest checkpoints are kept."""
    keep_every: OptionalCount = None
    """Also save and keep each step that is a multiple of this."""
    keep_best: Flag = True
    """Also save and keep the step with the lowest validation loss."""


class Eval(Section):
    every: Interval = 500
    """Steps between evaluations."""
    tokens: Count = 20_000_000
    """At most this many validation tokens, the same ones each time."""
    patience: OptionalCount = None
    """Stop after this many evaluations without a better loss, if no stage or decay is to come."""
    samples: Annotated[int, whole(0, 64)] = 2
    """Texts that the model writes at each evaluation, from the openings of validation samples."""
    prompts: Annotated[tuple[str, ...], values.sequence(values.TEXT, "a list of text")] = ()
    """Your own openings to use instead. `samples: 0` still turns the writing off."""
    sample_tokens: Annotated[int, whole(1, 4096)] = 32
    """The length of each text. Every token costs a forward pass."""


class Wandb(Section):
    project: Text
    """The project that holds the run."""
    entity: OptionalText = None
    """The team or user. Null: the account's default."""
    name: OptionalText = None
    """The run's name. Null: its folder's."""
    offline: Flag = False
    """Keep it all in the run's folder, for `wandb sync` to upload later."""


class Log(Section):
    every: Count = 10
    """Steps between progress lines, and points in TensorBoard and W&B. metrics.jsonl has every step."""
    tensorboard: Flag = True
    """Write TensorBoard events into the run's folder."""
    wandb: Annotated[Wandb | None, values.MAPPING | NULL] = None
    """Send metrics to Weights & Biases."""
    system_every_s: OptionalPositive = 60.0
    """Seconds between readings of each node's CPU, RAM and GPUs. The first few come sooner."""
    report: Flag = True
    """Draw `report.html` and the curves when a start ends. `pretrain report` does so at any time."""
    track_memory: Flag = False
    """Measure peak tensor memory on a CPU too, which slows the run."""
    profile_steps: Annotated[tuple[int, ...], values.sequence(whole(1), "a list of steps")] = ()
    """Steps of which to write a profiler trace and a memory snapshot, into `profiles/`."""
    profile_ranks: Annotated[tuple[int, ...], values.sequence(whole(0), "a list of ranks")] = (0,)
    """The ranks that do so."""
