"""The bytes that the head's loss holds and moves in one micro-batch, on one rank.

tests/cuda/test_loss.py holds the fused loss's terms to the counts of the CUDA stand-in.
"""

import math

from launcher.plan.workload import Workload
from pretrain_kernels.chunks import chunk_tokens, padded_vocab

_FP32 = 4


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
