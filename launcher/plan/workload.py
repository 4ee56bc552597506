"""Reduce a recipe, its model and its layout to the values that decide memory and speed."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

from launcher.core import hub
from launcher.core.commits import Commits
from launcher.core.errors import InputError, Untraceable
from launcher.engines.deepspeed_config import Buckets, kept_blocks
from launcher.model.spec import ModelSpec
from launcher.plan.hardware import Hardware
from launcher.recipe.layout import Layout, ParallelDims, teacher_shards
from launcher.recipe.schema import Recipe
from launcher.recipe.sections import Distill
from launcher.recipe.shape import ModelShape, ParameterSpec

if TYPE_CHECKING:
    from launcher.checkpoint.saved import SavedCheckpoint

FP32 = 4
_CONFIGS = Path(__file__).with_name("configs")
"""The sizes of the hub models that shipped recipes name, to plan offline. Training never reads them."""
_GATE = "mlp.gate_proj.weight"


@dataclass(frozen=True, kw_only=True)
class TracedShape(ModelShape):
    """A decoder shape that approximates an external model, with what tracing that model measured.

    The FLOPs and the bytes are per token.
    """

    total: int
    active: int
    flops: float
    block_bytes: float
    other_bytes: float
    largest_bytes: float
    fused: bool
    """Whether the model can use the fused loss."""
    untraced: str | None = None
    """Why tracing failed, if the sizes are only guessed from the weights."""

    @property
    def active_parameter_count(self) -> int:
        return self.active

    @property
    def parameter_count(self) -> int:
        return self.total

    def flops_per_token(self, seq_len: int, attention_share: float = 1.0) -> float:
        return self.flops


@dataclass(frozen=True)
class Traits:
    """Trainer behaviour that no recipe key sets. The defaults describe ours; published runs differ."""

    gated_mlp: bool = True
    master_weights: bool = True
    """Without fp32 masters, the weights and the optimizer's state are all in the compute type."""
    gradient_bytes: int = 4
    """Bytes per element in which gradients are accumulated and reduced."""
    bucket_bytes: int | None = None
    """The size of the messages with gradients and weights, where it is not a block's."""
    flash_attention: bool = True
    early_flash: bool = False
    """Whether that kernel is older than FlashAttention-2."""
    fused_norm: bool = True
    compiled_loss: bool = False
    """Whether the plain loss is compiled, so that it makes no fp32 copies of the logits."""
    stock_engine: bool = False
    """Whether DeepSpeed or FSDP2 runs without our changes to its collectives and buffers."""
    even_load: bool = False
    """Whether routing is replaced by one that gives all experts equally many tokens, as benchmarks do."""


@dataclass(frozen=True)
class Sizes:
    """Parameter counts."""

    block: int
    """Of the last block. Only the first `dense_layers` differ from it."""
    embedding: int
    total: int
    deepspeed_bucket: int
    matrix: int
    """Of a block's largest MLP weight, or stack of them."""
    dense_layers: int = 0
    dense_block: int = 0
    block_experts: int = 0
    experts: int = 0

    def blocks(self, start: int, stop: int) -> int:
        """Count the parameters of the blocks in this range."""
        dense = len(range(start, min(stop, self.dense_layers)))
        return dense * self.dense_block + (len(range(start, stop)) - dense) * self.block

    def experts_of(self, start: int, stop: int) -> int:
        return len(range(max(start, self.dense_layers), stop)) * self.block_experts


@dataclass(frozen=True)
class Teacher:
    shape: ModelShape
    width: int
    """Bytes per element."""
    shards: int = 1


class Part(NamedTuple):
    """What a pipeline's rank, or one of its stages, has of the model."""

    rank: int
    stage_blocks: tuple[int, ...]
    """The number of blocks in each of its stages."""
    has_embedding: bool
    has_head: bool
    is_tied: bool
    """Whether it has one of the two copies of tied embeddings."""


@dataclass(frozen=True)
class Workload:
    """The input of every formula: a model, the fields of its `Layout`, and the kernels that it runs."""

    shape: ModelShape
    seq_len: int
    micro_batch: int
    accumulation: int
    dims: ParallelDims
    engine: Literal["deepspeed", "fsdp"]
    zero_stage: int
    keep_gathered: bool = False
    offload: str = "none"
    precision: str = "bf16"
    activation_checkpointing: str | float = "none"
    compile: bool = True
    fused_loss: bool = True
    triton: bool = False
    attention: str = "auto"
    moments: float = 2
    """The optimizer's tensors per parameter, on average."""
    muon: bool = False
    z_loss: bool = False
    dropout: bool = False
    mask_documents: bool = False
    device: str = "cuda"
    workspace_bytes: int = 0
    """cuBLAS's workspaces: one for the forward pass's thread and one for autograd's."""
    activation_scale: float = 1.0
    slack_scale: float = 1.0
    """These two are the card's, from `--calibrate`."""
    traits: Traits = Traits()
    teacher: Teacher | None = None
    load: float = 1.0
    """The rows that this rank's experts get under expert parallelism, over the mean."""
    part: Part | None = None
    """Set by plan/pipeline.py, where `shape` has only some of the model's blocks."""

    @property
    def has_embedding(self) -> bool:
        return self.part is None or self.part.has_embedding

    @property
    def has_head(self) -> bool:
        return self.part is None or self.part.has_head

    @property
    def ends(self) -> int:
        """How many of the embedding and the head it runs."""
        return [self.has_embedding, self.has_head].count(True)

    @property
    def tables(self) -> int:
        """The number of tensors of the embedding's size."""
        return 1 if self.shape.tie_embeddings else self.ends

    @property
    def table_parameters(self) -> float:
        """The parameters that tensor parallelism leaves a rank of the embedding, or of the head."""
        return self.sizes.embedding / self.dims.tp

    @property
    def offloads(self) -> bool:
        """Whether offloading frees device memory. On a CPU it moves tensors to where they already are."""
        return self.offload != "none" and self.device != "cpu"

    @cached_property
    def width(self) -> int:
        """Bytes per element of activations and working weights. fp8 casts bf16 tensors as it goes."""
        return FP32 if self.precision == "fp32" else 2

    @cached_property
    def traced(self) -> TracedShape | None:
        """The shape if the model is external, and None for our decoder."""
        return self.shape if isinstance(self.shape, TracedShape) else None

    @property
    def has_bf16_optimizer(self) -> bool:
        """Whether DeepSpeed uses its BF16_Optimizer, which keeps and all-reduces whole fp32 gradients."""
        wide = self.precision in ("bf16", "fp8") and self.traits.gradient_bytes == 4
        return (self.engine, self.zero_stage) == ("deepspeed", 1) and wide and self.offload == "none"

    @property
    def has_eager_loss(self) -> bool:
        """Whether the fused loss's softmax runs op by op. A split vocabulary has no Triton kernel."""
        return self.device == "cpu" or not (self.compile or (self.triton and self.dims.tp == 1))

    @cached_property
    def banded_share(self) -> float:
        """The share of the blocks that have a window, and attend band by band for lack of FlashAttention."""
        has_kernel = self.device == "cuda" and self.width == 2 and not self.dropout
        windows = () if has_kernel else self.shape.windows_within(self.seq_len)
        return sum(1 for window in windows if window) / self.shape.layers

    @cached_property
    def rank_tokens(self) -> float:
        """A rank's share of a micro-batch's tokens. Tensor parallelism divides the activations too."""
        return self.micro_batch * self.seq_len / (self.dims.cp * self.dims.tp)

    @property
    def stream_bytes(self) -> float:
        """A micro-batch's residual stream, or its gradient."""
        return self.rank_tokens * self.shape.hidden * self.width

    @property
    def rank_parameters(self) -> float:
        """The parameters that tensor and expert parallelism leave a rank, before sharding."""
        return (self.sizes.total - self.sizes.experts) / self.dims.tp + self.sizes.experts / self.dims.ep

    @property
    def shard_parameters(self) -> float:
        dims, experts = self.dims, self.sizes.experts
        return (self.sizes.total - experts) / dims.tp / dims.dp_shard + experts / dims.ep / dims.expert_shards

    @property
    def state_bytes(self) -> tuple[float, float]:
        """The rank's master weights, and its optimizer's moments."""
        masters = self.shard_parameters * (FP32 if self.traits.master_weights else self.width)
        return masters, masters * self.moments

    def with_load(self, load: float) -> "Workload":
        """Return the work of a rank whose experts are this much busier than the mean, if they can be."""
        if not self.shape.moe or self.dims.ep == 1 or self.traits.even_load:
            return self
        return replace(self, load=min(load, self.dims.ep, self.shape.moe.experts / self.shape.moe.active))

    @property
    def step_tokens(self) -> int:
        return round(self.rank_tokens * self.accumulation * self.dims.stage_size)

    @property
    def recomputed_blocks(self) -> int:
        """The number of blocks that are recomputed in full."""
        if isinstance(self.activation_checkpointing, str):
            return self.shape.layers if self.activation_checkpointing == "full" else 0
        return round(self.activation_checkpointing * self.shape.layers)

    @property
    def recomputes_in_part(self) -> bool:
        return self.activation_checkpointing in ("elementwise", "selective")

    @property
    def rerun_blocks(self) -> int:
        """The number of blocks, from the first on, that are recomputed in full or in part."""
        return self.shape.layers if self.recomputes_in_part else self.recomputed_blocks

    @property
    def rerun_sparse_blocks(self) -> int:
        """The number of those that have experts."""
        return len(range(self.shape.sparse_layers.start, self.rerun_blocks))

    @property
    def frees_blocks(self) -> bool:
        """Whether a block's whole weights are freed between its forward pass and its backward pass."""
        return self.zero_stage == 3 and not self.keep_gathered

    @cached_property
    def kept_blocks(self) -> int:
        """The number of blocks that stay gathered between micro-batches, as the embedding does."""
        if self.traits.stock_engine or self.accumulation == 1:
            return 0
        if not self.frees_blocks:
            return self.shape.layers
        if self.traced or self.dims.pp > 1:
            return 0
        return kept_blocks(self.shape, self.rank_tokens, self.dims.tp, self.activation_checkpointing)

    @cached_property
    def sizes(self) -> Sizes:
        return _sizes(self.shape, self.traits.gated_mlp, 2 - self.tables if self.part else 0)


def workload_of(recipe: Recipe, layout: Layout, shape: ModelShape, hardware: Hardware) -> Workload:
    """Combine a layout with the recipe's other settings. No key that can be `auto` is read."""
    train, seq_len, is_muon = recipe.train, recipe.data.seq_len, recipe.optimizer.name == "muon"
    teacher = None
    if recipe.distill:
        shards = teacher_shards(recipe.parallel, layout.dims)
        teacher = _load_teacher(
            recipe.distill,
            recipe.trust_code,
            seq_len,
            train.precision,
            shards,
            recipe.output,
            train.branch_from,
        )
    moments = muon_moments(shape, shape.parameter_count) if is_muon else len(recipe.optimizer.state_kinds)
    return Workload(
        **vars(layout),
        shape=shape,
        seq_len=seq_len,
        precision=train.precision,
        fused_loss=train.loss == "fused" and can_fuse_loss(shape),
        triton=train.kernels == "triton",
        attention=train.attention,
        moments=moments,
        muon=is_muon,
        z_loss=train.z_loss > 0,
        dropout=recipe.model.dropout > 0,
        mask_documents=recipe.data.mask_documents,
        device="cpu" if hardware.is_cpu else "cuda",
        workspace_bytes=0 if hardware.is_cpu else 2 * _cublas_workspace_bytes(hardware.gpu.family),
        activation_scale=hardware.gpu.activation_scale,
        slack_scale=hardware.gpu.slack_scale,
        teacher=teacher,
    )


def plannable(model: ModelSpec, seq_len: int, precision: str, *, rough: bool = False) -> ModelShape:
    """Return the decoder's shape, or trace an external model. If that fails, guess or raise Untraceable."""
    if model.shape:
        return model.shape
    from launcher.model.external.spec import ExternalModelSpec, guess_model, trace_model

    assert isinstance(model, ExternalModelSpec)
    try:
        traced, untraced = trace_model(model, seq_len, precision), None
    except Untraceable as error:
        if not rough:
            raise
        traced, untraced = guess_model(model, seq_len, precision), str(error).partition(", because ")[2]
    layers, hidden, vocab = max(traced.blocks, 1), traced.hidden, traced.logits
    tied = model.parameter_count - traced.in_blocks < 1.5 * vocab * hidden
    # What is neither embedding nor head is spread over the blocks, a third to attention as is usual.
    block = max(model.parameter_count - vocab * hidden * (1 if tied else 2), 0) / layers
    head_dim = max(2, min(hidden, round(block / (12 * hidden))))
    ffn = max(1, round((block - (4 * head_dim + 2) * hidden) / (3 * hidden)))
    return TracedShape(
        layers=layers,
        hidden=hidden,
        heads=1,
        kv_heads=1,
        head_dim=head_dim,
        ffn=ffn,
        vocab=vocab,
        tie_embeddings=tied,
        total=model.parameter_count,
        active=model.active_parameter_count,
        flops=traced.flops / seq_len,
        block_bytes=traced.block_bytes / seq_len,
        other_bytes=traced.other_bytes / seq_len,
        largest_bytes=traced.largest_bytes / seq_len,
        fused=traced.fused,
        untraced=untraced,
    )


def matrix_count(shape: ModelShape) -> int:
    """Count the parameters that are in the blocks' projections."""
    count = shape.over_blocks(lambda each: each.numel if each.role == "hidden" else 0)
    return min(count, shape.parameter_count)


def muon_moments(shape: ModelShape, parameters: int) -> float:
    """Average the moments of a parameter: Muon keeps one for a projection, and Adam two for the rest."""
    return 2 - matrix_count(shape) / parameters


def can_fuse_loss(shape: ModelShape) -> bool:
    return not isinstance(shape, TracedShape) or shape.fused


def block_parameters(shape: ModelShape, gated_mlp: bool, *, dense: bool = False) -> dict[str, ParameterSpec]:
    block = shape.dense_block if dense else shape.block
    return {name: each for name, each in block.items() if gated_mlp or name != _GATE}


def latest_checkpoint(output: str, branch_from: str | None) -> "SavedCheckpoint | None":
    from launcher.checkpoint.saved import open_latest

    with suppress(InputError):  # A plan needs no checkpoint.
        return open_latest(output, branch_from)
    return None


def commits_of(output: str, branch_from: str | None) -> Commits:
    """Return the hub commits that the run in `output` has pinned, if it has started."""
    from launcher.pretrained.revisions import run_commits

    return run_commits(output, latest_checkpoint(output, branch_from), configs_only=True)


def config_source(source: str, revision: str | None, commits: Commits) -> str:
    """Return the path of the model's shipped config, unless a commit of it is chosen or cached."""
    copy = _CONFIGS / f"{source.replace('/', '--')}.json"
    if revision or not hub.is_model_id(source) or not copy.is_file():
        return source
    is_known = commits.find(hub.ref_name("model", source, None)) or hub.cached_commit(source, None)
    return source if is_known else str(copy)


def _cublas_workspace_bytes(family: str | None) -> int:
    is_older = family in ("volta", "turing", "ampere", "ampere-pcie", "ada", "geforce")
    return 8320 * 2**10 if is_older else 32 * 2**20


@lru_cache(maxsize=16)
def _load_teacher(
    distill: Distill,
    trusted: tuple[str, ...],
    seq_len: int,
    student_precision: str,
    shards: int,
    output: str,
    branch_from: str | None,
) -> Teacher:
    """Size the teacher at the commit that the run in `output` has pinned, if there is one."""
    from launcher.pretrained.revisions import teacher_commit
    from launcher.pretrained.source import ModelSource

    commits = commits_of(output, branch_from)
    source = config_source(distill.teacher, distill.revision, commits)
    commit = teacher_commit(distill.model_copy(update={"teacher": source}), commits)
    model = ModelSource.open("distill.teacher", source, commit).architecture(trusted)
    precision = distill.teacher_precision(student_precision)
    shape = plannable(model, seq_len, precision)
    is_sharded = distill.shards_teacher(shape.parameter_count, student_precision)
    return Teacher(shape, FP32 if precision == "fp32" else 2, shards if is_sharded else 1)


@lru_cache(maxsize=256)
def _sizes(shape: ModelShape, gated_mlp: bool, absent_tables: int) -> Sizes:
    gate, moe = 0 if gated_mlp else shape.block[_GATE].numel, shape.moe
    block_experts = sum(each.numel for each in shape.block.values() if each.experts)
    return Sizes(
        block=shape.block_parameter_count - gate,
        embedding=shape.embedding.numel,
        total=shape.parameter_count - shape.layers * gate - absent_tables * shape.embedding.numel,
        deepspeed_bucket=Buckets.for_model(shape).reduce,
        matrix=shape.hidden * (moe.experts * moe.ffn if moe else shape.ffn),
        dense_layers=moe.dense_layers if moe else 0,
        dense_block=sum(each.numel for each in shape.dense_block.values()),
        block_experts=block_experts,
        experts=len(shape.sparse_layers) * block_experts,
    )
