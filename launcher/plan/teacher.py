"""What a teacher adds to a step's memory."""

from launcher.plan.activations import FP32
from launcher.plan.stand_in import StandIn
from launcher.plan.workload import Workload
from pretrain_kernels.chunks import distillation_rows, padded_vocab

_FUSED_TEMPORARIES = 6
_PLAIN_TEMPORARIES = 4


def resident_bytes(work: Workload) -> float:
    """Its weights, and its last hidden states, which last as long as the student's micro-batch."""
    if (teacher := work.teacher) is None:
        return 0
    shape, head = teacher.shape, teacher.shape.vocab * teacher.shape.hidden
    # Sharded, the head is held gathered beside its shard.
    weights = shape.parameters / work.teacher_shards + head * (work.teacher_shards > 1)
    has_logits = isinstance(shape, StandIn) and not shape.fused
    return (weights + work.rank_tokens * (shape.vocab if has_logits else shape.hidden)) * teacher.width


def forward_bytes(work: Workload) -> float:
    """At the crest of one of its blocks, which keeps nothing for later."""
    if (teacher := work.teacher) is None:
        return 0
    shape = teacher.shape
    gathered = max(3 * shape.block_parameters, 2 * shape.vocab * shape.hidden * (not shape.tie_embeddings))
    live = work.rank_tokens * (2 * shape.hidden + 3 * shape.ffn) * teacher.width
    if isinstance(shape, StandIn):
        live = work.rank_tokens * max(
            3 * shape.largest_bytes, 2 * shape.vocab * teacher.width * (not shape.fused)
        )
    return gathered * teacher.width * (work.teacher_shards > 1) + live


def loss_bytes(work: Workload, chunk_rows: float) -> float:
    """Beyond those of the cross-entropy."""
    if (teacher := work.teacher) is None:
        return 0
    vocab = padded_vocab(work.shape.vocab)
    # Its head is copied to pad it, unless it has that padding of its own.
    head = vocab * teacher.shape.hidden * teacher.width * (min(vocab, teacher.shape.vocab) % 8 > 0)
    if not work.fused_loss:
        return head + work.rank_tokens * vocab * (_PLAIN_TEMPORARIES * FP32 + teacher.width)
    rows = min(chunk_rows, distillation_rows(vocab, work.device)) * work.has_eager_loss
    # Where no column is padding, inductor writes the gradient beside the logits and then copies it.
    copied = not work.has_eager_loss and not work.triton and vocab == work.shape.vocab <= teacher.shape.vocab
    chunks = chunk_rows * vocab * (teacher.width + work.width * copied)
    return head + chunks + rows * vocab * FP32 * _FUSED_TEMPORARIES


def gather_pool_bytes(work: Workload) -> float:
    """FSDP2's two latest messages, on a stream of the teacher's own."""
    if (teacher := work.teacher) is None or work.teacher_shards == 1:
        return 0
    return 2 * max(teacher.shape.block_parameters, teacher.shape.vocab * teacher.shape.hidden) * teacher.width
