"""The keys that say how to train."""

from typing import Annotated, Literal

from launcher.recipe import values
from launcher.recipe.schema.fields import (
    FRACTION,
    SHARE,
    SIZE,
    Count,
    Flag,
    OptionalCount,
    OptionalNonNegative,
    OptionalPositive,
    OptionalSize,
    OptionalText,
    Positive,
    Revision,
    Section,
    Size,
    Text,
)
from launcher.recipe.values import choice, real, whole

_TORCH_NAMES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}
_PRECISION = choice("fp32", "bf16", "fp16", "fp8", aliases=_TORCH_NAMES)
_TEACHER_PRECISION = choice("fp32", "bf16", "fp16", aliases=_TORCH_NAMES)
_ATTENTION = choice("auto", "flash", "flash3", "cudnn", "efficient")
_RECOMPUTE = choice(
    "none", "elementwise", "selective", "full", "auto", aliases=dict.fromkeys(("true", "yes", "on"), "full")
)


class BatchRamp(Section):
    start: Size
    """Sequences in the first update."""
    increment: OptionalSize = None
    """Sequences added at each rise. Null: `start`."""
    tokens: Count
    """The tokens after which the batch is full. The smaller sizes share them equally."""


class Train(Section):
    tokens: OptionalCount = None
    """The run's length in tokens. Give exactly one of `tokens`, `steps` and `epochs`."""
    steps: OptionalCount = None
    """The run's length in updates."""
    epochs: OptionalPositive = None
    """The run's length in passes over the data."""
    global_batch: Size = 256
    """Sequences in an update, over all ranks."""
    batch_ramp: Annotated[BatchRamp | None, values.MAPPING | values.NULL] = None
    """Begin with a smaller batch, and raise it to `global_batch`."""
    micro_batch: Annotated[int | Literal["auto"], SIZE | choice("auto")] = "auto"
    """Sequences in one forward pass on one rank. Accumulation makes up the rest."""
    precision: Annotated[Literal["fp32", "bf16", "fp16", "fp8"], _PRECISION] = "bf16"
    """Type of the working weights and activations. Master weights are always fp32."""
    activation_checkpointing: Annotated[
        Literal["none", "elementwise", "selective", "full", "auto"] | float, _RECOMPUTE | SHARE
    ] = "none"
    """What the backward pass recomputes. A number is the share of blocks recomputed in full."""
    compile: Flag = True
    """Compile each block."""
    device: Annotated[Literal["auto", "cuda", "cpu"], choice("auto", "cuda", "cpu")] = "auto"
    """`auto` takes GPUs if there are any, and refuses if they were granted but torch cannot use them."""
    deterministic: Flag = False
    """Bit-identical reruns on a GPU, at some cost. A CPU always gives them."""
    loss: Annotated[Literal["fused", "plain"], choice("fused", "plain")] = "fused"
    """`fused` never holds the whole logits; `plain` does."""
    kernels: Annotated[Literal["torch", "triton"], choice("torch", "triton")] = "torch"
    """`triton`: our own kernels for the fused loss, and without `compile` for norms, RoPE and SwiGLU."""
    attention: Annotated[Literal["auto", "flash", "flash3", "cudnn", "efficient"], _ATTENTION] = "auto"
    """The attention kernel on a GPU. `auto` times and checks them at the start, unless `deterministic`."""
    branch_from: OptionalText = None
    """A checkpoint or run to continue in a new `output`, with its optimizer state and position."""


_BETAS = values.sequence(FRACTION, "a list of two numbers of at least 0 and below 1", length=2)


class Optimizer(Section):
    name: Annotated[Literal["adamw", "adam", "sgd"], choice("adamw", "adam", "sgd")] = "adamw"
    """The update rule."""
    lr: Positive = 3e-4
    """Peak learning rate."""
    betas: Annotated[tuple[float, float], _BETAS] = (0.9, 0.95)
    """adamw and adam: decay rates of the two moments."""
    eps: Positive = 1e-8
    """adamw and adam: added to the denominator."""
    momentum: Annotated[float, FRACTION] = 0.0
    """sgd: momentum."""
    weight_decay: Annotated[float, real(at_least=0)] = 0.1
    """Applies to parameters of two or more dimensions."""
    clip: OptionalNonNegative = 1.0
    """Largest global gradient norm. Null or 0: no clipping."""


class Schedule(Section):
    name: Annotated[
        Literal["cosine", "linear", "wsd", "one_cycle", "constant"],
        choice("cosine", "linear", "wsd", "one_cycle", "constant", aliases={"onecycle": "one_cycle"}),
    ] = "cosine"
    """The learning rate's course. `wsd` is warm-up, stable, decay."""
    warmup_steps: Annotated[int | None, whole(0) | values.NULL_ONLY] = None
    """Full batches to reach the peak rate. Null: 1% of the run, at most 2,000; one_cycle: half its cycle."""
    min_lr: Annotated[float | None, real(at_least=0) | values.NULL_ONLY] = None
    """The rate at the end, unless it is `constant`. Null: a tenth of `optimizer.lr`."""
    decay_share: Annotated[float, real(above=0, at_most=1)] = 0.1
    """wsd and one_cycle: the share of the run spent in the last decay."""


class Parallel(Section):
    engine: Annotated[
        Literal["deepspeed", "fsdp"], choice("deepspeed", "fsdp", aliases={"fsdp2": "fsdp"})
    ] = "deepspeed"
    """What shards the model. The loss curve does not depend on it."""
    zero_stage: Annotated[Literal[0, 1, 2, 3, "auto"], choice(0, 1, 2, 3, "auto")] = 3
    """0 replicates; 1 shards the optimizer, 2 also the gradients, 3 also the weights."""
    keep_gathered: Annotated[bool | Literal["auto"], values.FLAG | choice("auto")] = False
    """Stage 3: gather the weights once a step, and hold them whole until its last backward pass."""
    shard_size: OptionalSize = None
    """fsdp: shard within groups of this many ranks, and replicate across the groups."""
    offload: Annotated[
        Literal["none", "optimizer", "all", "nvme"], choice("none", "optimizer", "all", "nvme")
    ] = "none"
    """The optimizer, or the weights too, in host memory. `nvme` (deepspeed): the optimizer on disk."""
    nvme_path: OptionalText = None
    """Folder on a fast local disk, for `offload: nvme`."""
    tensor: Size = 1
    """fsdp: ranks that split each matrix."""
    context: Size = 1
    """fsdp: ranks that split each sequence."""


class Distill(Section):
    teacher: Text
    """Hub id, Hugging Face folder or run of the teacher."""
    revision: Revision = None
    """A hub teacher's branch, tag or commit."""
    alpha: Annotated[float, SHARE] = 0.5
    """Weight of the teacher's term; cross-entropy gets the rest."""
    temperature: Positive = 1.0
    """Softens both distributions in the teacher's term."""
    precision: Annotated[Literal["fp32", "bf16", "fp16"] | None, _TEACHER_PRECISION | values.NULL] = None
    """The teacher's. Null: that of `train.precision`."""
    bos: Flag = True
    """Give the teacher a first token of its own before each sample, if its tokenizer adds one to a text."""
    shard: Annotated[bool | Literal["auto"], values.FLAG | choice("auto")] = "auto"
    """Shard the teacher's weights over the ranks. `auto`: if they take more than 4 GiB."""

    def teacher_precision(self, students: str) -> str:
        return self.precision or ("bf16" if students == "fp8" else students)

    def shards_teacher(self, parameters: int, students_precision: str) -> bool:
        width = 4 if self.teacher_precision(students_precision) == "fp32" else 2
        return parameters * width > 4 << 30 if self.shard == "auto" else self.shard
