"""Count the bytes that a micro-batch holds on one rank: activations, the loss and a teacher.

tests/cuda/test_loss.py holds the fused loss's terms to the counts of the CUDA stand-in.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from launcher.plan.workload import StandIn, Workload
from pretrain_kernels.chunks import chunk_tokens, distillation_rows, padded_vocab

_FP32 = 4
FP32 = 4
_TRACED_SHARE_KEPT: dict[str | float, float] = {"elementwise": 0.7, "selective": 0.5}
"""Of what another model's block keeps when nothing is recomputed. About as for the decoder."""
_FUSED_TEMPORARIES = 6
_PLAIN_TEMPORARIES = 4


def held_bytes(work: Workload, chunk_rows: float) -> float:
    """At its peak."""
    shape, width, rows = work.shape, work.width, work.rank_tokens * work.tensor
    vocab, copies = _columns(work)
    head, hidden = vocab * shape.hidden, rows * shape.hidden * width
    if not work.fused_loss:
        logits = rows * vocab
        # The logits and their gradient; op by op, the log-probabilities and two gradients in fp32.
        softmax = logits * (2 * width if work.traits.compiled_loss else 3 * _FP32)
        return max(softmax, logits * width + hidden + head * width) + copies * head * width

    # The head's gradient is summed over the chunks in fp32, and rounded once they are freed.
    chunk, is_summed = chunk_rows * vocab, rows > chunk_rows and width < _FP32
    gradients = hidden + head * (_FP32 if is_summed else width)
    # Op by op: an fp32 copy of the chunk, and for a split vocabulary the logsumexp's exponentials.
    softmax = chunk * _FP32 * ((width < _FP32) + (work.tensor > 1)) * work.has_eager_loss
    # Only cuBLAS adds a product to that sum as it is made, and other trainers do not ask it to.
    # A CPU also makes an fp32 copy of what it adds.
    product = head * is_summed * (width + _FP32 if work.device == "cpu" else width * work.traits.stock_engine)
    sweep = (chunk + copies * head) * width + max(softmax, product)
    return gradients + max(sweep, head * width * is_summed)


def moved_bytes(work: Workload) -> float:
    """Beyond what its three products would move if each were done whole."""
    width, rows = work.width, work.rank_tokens * work.tensor
    vocab, copies = _columns(work)
    head = vocab * work.shape.hidden
    padding = copies * head * 2 * width
    # Compiled, the softmax reads the logits twice and writes them once.
    if not work.fused_loss:
        # Op by op: cast, log-softmax, a zeroed gradient, log-softmax's backward and the cast back.
        return padding + rows * vocab * (3 * width if work.traits.compiled_loss else 2 * width + 9 * _FP32)

    # Op by op: maximum, subtraction, exponential, sum and scaling, between two casts. A split vocabulary
    # casts, subtracts and exponentiates again once it has the other ranks' sums.
    passes, casts = (12, 3) if work.tensor > 1 else (8, 2)
    softmax = 3 * width if work.compile else passes * _FP32 + casts * (width + _FP32) * (width < _FP32)
    chunks = math.ceil(rows / chunk_tokens(round(rows), work.device))
    # Each later chunk's product reads and writes the fp32 sum, which is rounded at the end.
    summing = (chunks - 1) * 2 * _FP32 + 2 * _FP32 * (chunks > 1 and width < _FP32)
    scaling = (head + rows * work.shape.hidden) * 2 * width  # The backward pass scales both gradients.
    return padding + rows * vocab * softmax + head * summing + scaling


def _columns(work: Workload) -> tuple[int, bool]:
    """The width of a rank's logits, and whether the head is copied to pad it to that."""
    vocab = math.ceil(work.shape.vocab / work.tensor)
    is_tiled = work.fused_loss and (work.device, work.width, work.tensor) == ("cpu", _FP32, 1)
    if work.traits.stock_engine or (is_tiled and not work.teacher):  # Neither pads.
        return vocab, False
    shares = (vocab, work.shape.vocab // work.tensor)  # The ranks' may differ by one.
    return padded_vocab(vocab), any(padded_vocab(each) > each for each in shares)


class Crest(NamedTuple):
    """A point in a block's backward pass at which its memory stops rising."""

    live_bytes: float
    gradients: float
    """How many of the block's parameters have their gradient by then."""


@dataclass(frozen=True)
class Activations:
    layers: int
    recomputed: int
    """How many of the blocks, from the first on, are recomputed in any way."""
    stream_bytes: float
    """The residual stream, or its gradient."""
    block_bytes: float
    """What a block keeps when nothing in it is recomputed."""
    kept_bytes: float
    """What a recomputed block keeps."""
    shared_bytes: float
    """RoPE's tables and a CPU's document mask, which all blocks use."""
    crests: tuple[Crest, ...]
    recomputed_crests: tuple[Crest, ...]
    at_gradient: dict[str, float]
    """What is left of an eager block's when the named layer's weight gets its gradient."""
    readout_bytes: float
    """The last block's output and its norm."""
    readout_backward_bytes: float
    loss_bytes: float
    full_chunk_loss_bytes: float
    """The fused loss evens out its chunks, so a few more tokens can make them smaller. This never shrinks."""

    @property
    def saved_bytes(self) -> float:
        """What all blocks keep for the backward pass."""
        return self.below(self.layers)

    @property
    def at_loss(self) -> float:
        return self.saved_bytes + self.readout_bytes

    @property
    def at_last_norm(self) -> float:
        """In its backward pass."""
        return self.saved_bytes + self.readout_backward_bytes

    def below(self, block: int) -> float:
        """What the blocks before this one keep."""
        recomputed = min(block, self.recomputed)
        return self.shared_bytes + recomputed * self.kept_bytes + (block - recomputed) * self.block_bytes

    def crests_of(self, block: int) -> tuple[Crest, ...]:
        return self.recomputed_crests if block < self.recomputed else self.crests

    @property
    def turning_blocks(self) -> set[int]:
        """Between these, memory changes by the same amount from block to block, so none peaks there."""
        ends = (0, 1, self.recomputed - 1, self.layers - 2, self.layers - 1)
        return {block for block in ends if 0 <= block < self.layers}


def activations(work: Workload) -> Activations:
    held = _of_decoder(work)
    return _as_traced(work, work.shape, held) if isinstance(work.shape, StandIn) else held


def _as_traced(work: Workload, shape: StandIn, held: Activations) -> Activations:
    """What was traced op by op also bounds what a compiled block keeps."""
    tokens, stream = work.rank_tokens, held.stream_bytes
    block, largest = shape.block_bytes * tokens, shape.largest_bytes * tokens
    # The backward pass begins with the gradients of the largest tensor and of what made it.
    crests = (Crest(block + stream + 2 * largest, work.sizes.block / 3), Crest(3 * stream, work.sizes.block))
    # Scaling or capping the logits keeps a copy of them, which is counted with the rest.
    others = shape.other_bytes * tokens
    return replace(
        held,
        block_bytes=block,
        kept_bytes=max(stream, block * _TRACED_SHARE_KEPT.get(work.recompute, 0)),
        shared_bytes=0,
        crests=crests,
        recomputed_crests=crests,
        at_gradient=dict.fromkeys(held.at_gradient, block / 2),
        readout_bytes=others,
        readout_backward_bytes=max(others, held.readout_backward_bytes),
    )


def _of_decoder(work: Workload) -> Activations:
    shape, width, tokens = work.shape, work.width, work.rank_tokens
    # One tensor of each width: the residual stream, the queries, the keys and the MLP.
    stream, ffn = shape.hidden * width * tokens, shape.ffn * width * tokens
    q, kv = (heads * shape.head_dim * width * tokens for heads in (shape.heads, shape.kv_heads))
    logsumexp = shape.heads * FP32 * tokens
    # Context ranks may share a key head, and keep attention's output on both sides of the trade.
    copies = shared = work.context // math.gcd(shape.kv_heads // work.tensor, work.context)
    if work.device == "cuda" and work.precision in ("fp32", "fp16"):
        copies = shape.heads // shape.kv_heads
    traded = q * (work.context > 1)

    # A norm keeps its input, and the projections keep its output. Under tensor parallelism that is
    # gathered along the sequence, as is its gradient.
    norm, gathered = _norm_copies(work, work.compile), stream * work.tensor
    normed = norm * stream + gathered
    core, core_backward = _attention(work, q, kv * copies, logsumexp)
    attention = normed + core + traded + (q + kv) * norm * shape.qk_norm
    # The gate, up and their product; eager mode also keeps silu(gate). A GELU has an input and an output.
    mlp = ffn * ((3 if work.compile or work.triton else 4) if work.traits.gated_mlp else 2)
    block = attention + normed + mlp

    # The gradients of the product's two factors. A compiled block writes one over the product's own.
    factors = ffn * (1 if work.compile or not work.traits.gated_mlp else 2)
    norm_backward = _norm_backward(work, work.compile) * stream
    down = shape.hidden * shape.ffn / work.tensor
    mlp_weights = down * (3 if work.traits.gated_mlp else 2)
    o_weight = shape.hidden * shape.heads * shape.head_dim / work.tensor
    crests: tuple[Crest, ...] = (
        Crest(block + gathered + factors, down),
        Crest(attention + max(normed + ffn + stream + 2 * gathered, norm_backward), mlp_weights),
        Crest(attention - traded + stream + core_backward, mlp_weights + o_weight),
        Crest(max(normed + q + stream + 2 * gathered, norm_backward), work.sizes.block / work.tensor),
    )

    selective, elementwise = work.recompute == "selective", work.recompute == "elementwise"
    in_part, is_split = selective or elementwise, work.tensor * work.context > 1
    down_output = stream * (in_part and not work.compile and not is_split)
    kept = stream
    if in_part:
        # A fused kernel's output, and what context ranks have received: q, k, v and that output.
        received = (2 * q + 2 * kv * shared) * (work.context > 1)
        kept += (0 if _has_scores(work) else q + logsumexp) + received + down_output
    if selective:
        # The gate, q and v. Tensor ranks keep o's scattered sum in q's place.
        kept += ffn + stream * (work.tensor > 1) + q * (not is_split) + kv * (work.context == 1)
    if elementwise:
        # The gate, up and o; and q, k and v, unless the compiler has found that the received ones do.
        kept += 2 * ffn + stream + (q + 2 * kv) * (work.context == 1 or not work.compile)
    if work.compile:
        # One kernel recomputes the product and gives both gradients, so none is written over another.
        # The first norm and k are recomputed only later, and where up is kept, so is the second norm.
        more = 2 * ffn - (gathered + kv * (work.context == 1)) * selective - 2 * gathered * elementwise
        recomputed_crests = (Crest(crests[0].live_bytes + more, 0), *crests[1:])
    else:
        # The input, if the norm has made an fp32 copy of it, and down's output, which is never asked for.
        more = stream * (width < FP32 and norm > 1) + down_output
        recomputed_crests = tuple(Crest(live + more, gradients) for live, gradients in crests)

    masks = work.seq_len**2 * work.micro_batch * (work.mask_documents and work.device == "cpu")
    return Activations(
        layers=shape.layers,
        recomputed=work.rerun_blocks,
        stream_bytes=stream,
        block_bytes=block,
        kept_bytes=kept,
        shared_bytes=work.seq_len * shape.head_dim * FP32 + masks,
        crests=crests,
        recomputed_crests=recomputed_crests,
        at_gradient={
            "down_proj": block + stream,
            "up_proj": attention + normed + 2 * ffn + 2 * stream,
            "gate_proj": attention + normed + 2 * stream,
            "post_attention_layernorm": attention + 4 * stream,
            "o_proj": attention + stream + q,
            **dict.fromkeys(("v_proj", "k_norm", "k_proj", "q_norm"), normed + q + kv + 3 * stream),
            **dict.fromkeys(("q_proj", "input_layernorm"), normed + 2 * stream),
        },
        readout_bytes=stream * _readout_copies(work) + gathered * (work.tensor > 1),
        readout_backward_bytes=_norm_backward(work, compiled=False, residual=False) * stream,
        loss_bytes=held_bytes(work, chunk_tokens(round(tokens * work.tensor), work.device)),
        full_chunk_loss_bytes=held_bytes(work, min(tokens * work.tensor, chunk_tokens(2**40, work.device))),
    )


def _is_op_by_op(work: Workload, compiled: bool) -> bool:
    """A CPU has no fused kernel for the norm."""
    return not compiled and (work.device == "cpu" or not work.traits.fused_norm)


def _norm_copies(work: Workload, compiled: bool) -> float:
    """In sizes of its input. A fused norm keeps that; op by op, it keeps it in fp32, and the scaled copy."""
    if not _is_op_by_op(work, compiled):
        return 1
    return (FP32 + (FP32 if work.device == "cpu" else work.width)) / work.width


def _norm_backward(work: Workload, compiled: bool, residual: bool = True) -> float:
    """All that a norm's backward pass holds, in sizes of its input."""
    if not _is_op_by_op(work, compiled):
        return 3 + residual
    # In fp32: the input, its gradient so far, the mean's gradient and three steps of the square's.
    # In 16 bits that gradient cannot be added into the residual stream's.
    return 6 * FP32 / work.width + (residual and work.width < FP32)


def _readout_copies(work: Workload) -> float:
    """What the last norm keeps, its output, and its input where that is not among them."""
    return _norm_copies(work, compiled=False) + 1 + (_is_op_by_op(work, False) and work.width < FP32)


def _has_scores(work: Workload) -> bool:
    """A CPU's fused attention has no dropout."""
    return not work.traits.flash_attention or (work.dropout and work.device == "cpu")


def _attention(work: Workload, q: float, kv: float, logsumexp: float) -> tuple[float, float]:
    """What attention keeps, and what its backward pass adds to that."""
    rows = work.seq_len * work.rank_tokens
    scores = work.shape.heads * rows
    if _has_scores(work) and work.device == "cpu":
        # In fp32: q, k and v for every head, and the softmax before, of and after dropout. And the output.
        q_fp32 = q * FP32 / work.width
        return 3 * q_fp32 + 3 * FP32 * scores + q, 2 * q_fp32 + FP32 * scores - q
    # Rotated q and k, v and the output; then a gradient for each.
    kept, backward = 2 * q + 2 * kv + logsumexp, 2 * q + 2 * kv
    if _has_scores(work):
        kept += scores * (FP32 + 1 + work.width)  # The softmax, dropout's mask, and what it leaves.
    if work.mask_documents and work.device == "cpu":
        kept += work.seq_len**2 * work.micro_batch * work.width  # The mask, as numbers to add.
    return kept, backward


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


def resident_bytes(work: Workload) -> float:
    """Its weights, and its last hidden states, which last as long as the student's micro-batch."""
    if (teacher := work.teacher) is None:
        return 0
    shape, head = teacher.shape, teacher.shape.vocab * teacher.shape.hidden
    # Sharded, the head is held gathered beside its shard.
    weights = shape.parameter_count / work.teacher_shards + head * (work.teacher_shards > 1)
    has_logits = isinstance(shape, StandIn) and not shape.fused
    return (weights + work.rank_tokens * (shape.vocab if has_logits else shape.hidden)) * teacher.width


def forward_bytes(work: Workload) -> float:
    """At the crest of one of its blocks, which keeps nothing for later."""
    if (teacher := work.teacher) is None:
        return 0
    shape = teacher.shape
    gathered = max(
        3 * shape.block_parameter_count, 2 * shape.vocab * shape.hidden * (not shape.tie_embeddings)
    )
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
    return (
        2
        * max(teacher.shape.block_parameter_count, teacher.shape.vocab * teacher.shape.hidden)
        * teacher.width
    )
