"""Reduce a training job and its model to what decides its memory and its speed.

The copies in `configs/` hold only the sizes of the models that shipped recipes name. docs/planner.md gives
their sources. Training never reads them.
"""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Literal

from launcher.core import hub
from launcher.core.errors import InputError
from launcher.engines.deepspeed_config import Buckets, kept_blocks
from launcher.model.spec import ModelSpec
from launcher.plan.hardware import Hardware
from launcher.recipe.schema import Recipe
from launcher.recipe.sections import Distill
from launcher.recipe.shape import ModelShape, ParameterSpec

_CONFIGS = Path(__file__).with_name("configs")


def commits_of(output: str, branch_from: str | None) -> hub.Commits:
    from launcher.checkpoint.store import open_latest
    from launcher.pretrained.source import run_commits

    saved = None
    with suppress(InputError):  # A plan needs no checkpoint.
        saved = open_latest(output, branch_from)
    return run_commits(output, saved, configs_only=True)


def config_source(source: str, revision: str | None, commits: hub.Commits) -> str:
    """The shipped copy's path, for a model that has one and of which no commit is chosen or cached yet."""
    copy = _CONFIGS / f"{source.replace('/', '--')}.json"
    if revision or not hub.is_model_id(source) or not copy.is_file():
        return source
    is_known = commits.find(hub.ref_name("model", source, None)) or hub.cached_commit(source, None)
    return source if is_known else str(copy)


def with_shipped_configs(recipe: Recipe, commits: hub.Commits) -> Recipe:
    model, distill = recipe.model, recipe.distill
    if model.init_from:
        model = model.model_copy(
            update={"init_from": config_source(model.init_from, model.revision, commits)}
        )
    if distill:
        distill = distill.model_copy(
            update={"teacher": config_source(distill.teacher, distill.revision, commits)}
        )
    return recipe.model_copy(update={"model": model, "distill": distill})


@dataclass(frozen=True, kw_only=True)
class StandIn(ModelShape):
    total: int
    flops: float
    """For each token, as all of the following."""
    block_bytes: float
    other_bytes: float
    largest_bytes: float
    fused: bool

    @property
    def parameter_count(self) -> int:
        return self.total

    def flops_per_token(self, seq_len: int, attention_share: float = 1.0) -> float:
        return self.flops


def plannable(model: ModelSpec, seq_len: int, precision: str) -> ModelShape:
    """Raises InputError for a model that cannot be traced."""
    if model.shape:
        return model.shape
    from launcher.model.external.spec import ExternalModelSpec, trace_model

    assert isinstance(model, ExternalModelSpec)
    traced = trace_model(model, seq_len, precision)
    layers, hidden, vocab = max(traced.blocks, 1), traced.hidden, traced.logits
    tied = model.parameter_count - traced.in_blocks < 1.5 * vocab * hidden
    # What is neither embedding nor head is spread over the blocks, a third to attention as is usual.
    block = max(model.parameter_count - vocab * hidden * (1 if tied else 2), 0) / layers
    head_dim = max(2, min(hidden, round(block / (12 * hidden))))
    ffn = max(1, round((block - (4 * head_dim + 2) * hidden) / (3 * hidden)))
    return StandIn(
        layers=layers,
        hidden=hidden,
        heads=1,
        kv_heads=1,
        head_dim=head_dim,
        ffn=ffn,
        vocab=vocab,
        tie_embeddings=tied,
        total=model.parameter_count,
        flops=traced.flops / seq_len,
        block_bytes=traced.block_bytes / seq_len,
        other_bytes=traced.other_bytes / seq_len,
        largest_bytes=traced.largest_bytes / seq_len,
        fused=traced.fused,
    )


@dataclass(frozen=True)
class Traits:
    """How a trainer works where no recipe key says. The defaults are ours; published runs differ."""

    gated_mlp: bool = True
    master_weights: bool = True
    """Without fp32 masters, the weights and the optimizer's state are all in the compute type."""
    gradient_bytes: int = 4
    """Per element, as accumulated and reduced."""
    flash_attention: bool = True
    fused_norm: bool = True
    compiled_loss: bool = False
    """Whole logits, but no fp32 copies of them."""
    stock_engine: bool = False
    """DeepSpeed or FSDP2 as they come, without our changes to what they send and to what they hold."""


@dataclass(frozen=True)
class Sizes:
    """Parameter counts."""

    block: int
    embedding: int
    total: int
    deepspeed_bucket: int


@dataclass(frozen=True)
class Teacher:
    shape: ModelShape
    width: int
    is_sharded: bool


@dataclass(frozen=True)
class Workload:
    shape: ModelShape
    seq_len: int
    micro_batch: int
    accumulation: int
    ranks: int
    engine: Literal["deepspeed", "fsdp"]
    stage: int
    keep_gathered: bool = False
    shard_size: int | None = None
    tensor: int = 1
    context: int = 1
    offload: str = "none"
    precision: str = "bf16"
    recompute: str | float = "none"
    compile: bool = True
    fused_loss: bool = True
    triton: bool = False
    moments: int = 2
    """The optimizer's tensors per parameter."""
    dropout: bool = False
    mask_documents: bool = False
    device: str = "cuda"
    workspace_bytes: int = 0
    """cuBLAS's, which torch allocates once for the forward pass's thread and once for autograd's."""
    traits: Traits = Traits()
    teacher: Teacher | None = None

    @property
    def width(self) -> int:
        """Bytes per element of activations and working weights. fp8 casts bf16 tensors as it goes."""
        return 4 if self.precision == "fp32" else 2

    @property
    def data_ranks(self) -> int:
        """The ranks that average gradients: context-parallel ranks do, tensor-parallel ranks do not."""
        return self.ranks // self.tensor

    @cached_property
    def shards(self) -> int:
        return 1 if self.stage == 0 else min(self.shard_size or self.data_ranks, self.data_ranks)

    @property
    def has_bf16_optimizer(self) -> bool:
        """DeepSpeed's own for stage 1. It keeps whole fp32 gradients for good, and all-reduces them."""
        wide = self.precision in ("bf16", "fp8") and self.traits.gradient_bytes == 4
        return (self.engine, self.stage) == ("deepspeed", 1) and wide and self.offload == "none"

    @property
    def has_eager_loss(self) -> bool:
        """Whether the fused loss's softmax runs op by op. A split vocabulary has no Triton kernel."""
        return self.device == "cpu" or not (self.compile or (self.triton and self.tensor == 1))

    @property
    def teacher_shards(self) -> int:
        return (self.shard_size or self.ranks) if self.teacher and self.teacher.is_sharded else 1

    @property
    def rank_tokens(self) -> float:
        """A rank's share of one micro-batch. Tensor parallelism splits every activation one way or other."""
        return self.micro_batch * self.seq_len / (self.context * self.tensor)

    @property
    def step_tokens(self) -> int:
        return round(self.rank_tokens * self.accumulation * self.ranks)

    @property
    def recomputed_blocks(self) -> int:
        """Those recomputed in full."""
        if isinstance(self.recompute, str):
            return self.shape.layers if self.recompute == "full" else 0
        return round(self.recompute * self.shape.layers)

    @property
    def rerun_blocks(self) -> int:
        """Those recomputed in any way."""
        return self.shape.layers if self.recompute in ("elementwise", "selective") else self.recomputed_blocks

    @property
    def frees_blocks(self) -> bool:
        """Whether a block's whole weights are freed between its forward pass and its backward pass."""
        return self.stage == 3 and not self.keep_gathered

    @cached_property
    def kept_blocks(self) -> int:
        """Those that stay gathered from one micro-batch to the next, as the embedding does."""
        if self.traits.stock_engine or self.accumulation == 1:
            return 0
        if not self.frees_blocks:
            return self.shape.layers
        if isinstance(self.shape, StandIn):
            return 0
        return kept_blocks(self.shape, self.rank_tokens, self.tensor, self.recompute)

    @cached_property
    def sizes(self) -> Sizes:
        return _sizes(self.shape, self.traits.gated_mlp)


def workload_of(recipe: Recipe, shape: ModelShape, hardware: Hardware) -> Workload:
    """The recipe has no `auto` left, and its batch splits over the hardware."""
    train, parallel, optimizer = recipe.train, recipe.parallel, recipe.optimizer
    assert train.micro_batch != "auto" and parallel.zero_stage != "auto", "choose_auto comes first"
    assert train.activation_checkpointing != "auto", "choose_auto comes first"
    batch_ranks = hardware.count // (parallel.tensor * parallel.context)
    return Workload(
        shape=shape,
        seq_len=recipe.data.seq_len,
        micro_batch=train.micro_batch,
        accumulation=train.global_batch // (train.micro_batch * batch_ranks),
        ranks=hardware.count,
        engine=parallel.engine,
        stage=parallel.zero_stage,
        keep_gathered=parallel.keep_gathered is True,
        shard_size=parallel.shard_size,
        tensor=parallel.tensor,
        context=parallel.context,
        offload=parallel.offload,
        precision=train.precision,
        recompute=train.activation_checkpointing,
        compile=train.compile,
        fused_loss=train.loss == "fused" and (not isinstance(shape, StandIn) or shape.fused),
        triton=train.kernels == "triton",
        moments=len(optimizer.state_kinds),
        dropout=recipe.model.dropout > 0,
        mask_documents=recipe.data.mask_documents,
        device="cpu" if hardware.is_cpu else "cuda",
        workspace_bytes=0 if hardware.is_cpu else 2 * _cublas_workspace_bytes(hardware.gpu.family),
        teacher=_teacher(
            recipe.distill,
            recipe.trust_code,
            recipe.data.seq_len,
            train.precision,
            recipe.output,
            train.branch_from,
        )
        if recipe.distill
        else None,
    )


def _cublas_workspace_bytes(family: str | None) -> int:
    is_older = family in ("volta", "turing", "ampere", "ampere-pcie", "ada", "geforce")
    return 8320 * 2**10 if is_older else 32 * 2**20


@lru_cache(maxsize=16)
def _teacher(
    distill: Distill,
    trusted: tuple[str, ...],
    seq_len: int,
    students_precision: str,
    output: str,
    branch_from: str | None,
) -> Teacher:
    """At the commit that the run in `output` has, if it has one."""
    from launcher.pretrained.source import ModelSource, teacher_commit

    commits = commits_of(output, branch_from)
    distill = distill.model_copy(
        update={"teacher": config_source(distill.teacher, distill.revision, commits)}
    )
    precision = distill.teacher_precision(students_precision)
    model = ModelSource.open(
        "distill.teacher", distill.teacher, teacher_commit(distill, commits)
    ).architecture(trusted)
    shape = plannable(model, seq_len, precision)
    is_sharded = distill.shards_teacher(shape.parameter_count, students_precision)
    return Teacher(shape, 4 if precision == "fp32" else 2, is_sharded)


def block_of(shape: ModelShape, gated_mlp: bool) -> dict[str, ParameterSpec]:
    return {name: each for name, each in shape.block.items() if gated_mlp or "gate" not in name}


@lru_cache(maxsize=256)
def _sizes(shape: ModelShape, gated_mlp: bool) -> Sizes:
    gate = 0 if gated_mlp else shape.block["mlp.gate_proj.weight"].numel
    return Sizes(
        block=shape.block_parameter_count - gate,
        embedding=shape.vocab * shape.hidden,
        total=shape.parameter_count - shape.layers * gate,
        deepspeed_bucket=Buckets.for_model(shape).reduce,
    )
