"""Count the live tensors of a pipeline's rank through its schedule.

One stage runs a pass as a small model would. Beside it lie the other micro-batches in flight, the messages,
and the weights and gradients of the rank's other stages.
"""

from collections.abc import Iterator
from functools import cache, lru_cache, partial
from operator import le, mul
from typing import NamedTuple

from launcher.plan.activations import FP32, Usage, activations, offloads, saves_input
from launcher.plan.fsdp_memory import Progress, between_passes, pass_timeline, update_usage
from launcher.plan.pipeline import stage_works
from launcher.plan.workload import Workload


class Pass(NamedTuple):
    """A pass of one of a rank's stages, with the state in which it finds all of them."""

    stage: int
    is_forward: bool
    is_last: bool
    """Whether it is the stage's last backward pass."""
    progress: tuple[Progress, ...]


class _StageMemory:
    """One stage's bytes. A search meets the same stage in many ranks and states, so they are remembered."""

    def __init__(self, work: Workload) -> None:
        self.work, self.held = work, activations(work)
        self.output = 0 if work.has_head else self.held.stream_bytes
        received = 0 if work.has_embedding or saves_input(work) else self.held.stream_bytes
        self.in_flight = self.held.saved_bytes + self.output + received + _joined_weight_bytes(work)
        """What a micro-batch holds between its two passes."""
        self.resting = cache(partial(between_passes, work))
        self.peaks = cache(self._peaks)

    def _peaks(self, progress: Progress, is_last: bool) -> dict[bool, list[Usage]]:
        """Return a pass's peak, by whether it is a forward pass."""
        forward, backward = [], []
        for each in pass_timeline(self.work, self.held, progress, is_last):
            if each.phase in ("forward", "loss"):
                forward.append(each)
            elif each.phase == "early backward":
                backward.append(each)
            else:  # Below the top block, the gradient that was received lies beside the stream's.
                backward.append(each._replace(buffers=each.buffers + self.output))
        # Both forward ones, because the allocator's slack allows for fuller chunks of the loss.
        return {True: forward, False: [max(backward, key=lambda each: each.total)]}


_stage_memory = lru_cache(maxsize=1024)(_StageMemory)


def _joined_weight_bytes(work: Workload) -> float:
    """Count the joined weights of q, k and v, and of gate and up, which tensor parallelism's backward needs.

    The compiler makes them in the forward pass of a block that is not recomputed, so for each micro-batch.
    """
    if work.dims.tp == 1 or not work.compile:
        return 0
    saving = work.shape.blocks[work.rerun_blocks :]
    inward = sum(each.numel for block in saving for each in block.values() if each.tp_dim == 0)
    return inward / work.dims.tp * work.width


def pipeline_timeline(work: Workload) -> Iterator[Usage]:
    """Yield the possible peaks of a rank's step."""
    part, dims, stages = work.part, work.dims, list(map(_stage_memory, stage_works(work)))
    assert part
    stream = stages[0].held.stream_bytes
    # Plain 1F1B holds on to an output that it sent while filling. The interleaved schedule posts receives
    # early: about one waits at the peak, and two on the last rank.
    waiting = (1 + part.has_head if dims.chunks > 1 else 1 - part.has_head) * stream
    # A stage keeps the last gradient that it sent until it sends the next. NCCL's batches let go of it.
    sent = stream if dims.chunks == 1 or work.device == "cpu" else 0

    for now, counts in fullest_passes(dims.pp, dims.chunks, work.accumulation, part.rank).items():
        running, progress = stages[now.stage], now.progress[now.stage]
        weights, gradients, messages = 0.0, 0.0, waiting
        for index, (stage, each) in enumerate(zip(stages, now.progress, strict=True)):
            messages += sent if each.has_gradients and (index or not part.has_embedding) else 0
            if index != now.stage:
                resting = stage.resting(each)
                weights, gradients = weights + resting.weights, gradients + resting.gradients
        saved = max(sum(map(mul, own, (stage.in_flight for stage in stages))) for own in counts)
        saved -= running.held.saved_bytes  # The running pass counts its own.
        for own in running.peaks(progress, now.is_last)[now.is_forward]:
            yield Usage(
                own.phase,
                own.weights + weights,
                own.gradients + gradients,
                own.buffers + messages,
                own.activations + saved,
                own.loss,
            )
    # The other copy's gradient arrives beside this one's, which an offloading rank brings back first.
    tied = work.sizes.embedding / dims.tp / dims.dp_shard * FP32 * (2 if offloads(work) else 1)
    yield (update := update_usage(work))
    if part.is_tied:
        yield update._replace(phase="last reduction", buffers=tied)


def schedule(ranks: int, chunks: int, micro_batches: int, rank: int) -> list[tuple[int, bool]]:
    """List a rank's passes as (its stage, is forward), in the order of torch's 1F1B, plain or interleaved."""
    total, each_round = chunks * micro_batches, _round_size(ranks, chunks, micro_batches)
    warm_up = warm_up_passes(ranks, chunks, micro_batches, rank)
    forward = [(number // each_round % chunks, True) for number in range(total)]
    backward = [(chunks - 1 - stage, False) for stage, _ in forward]
    steady = [each for pair in zip(forward[warm_up:], backward, strict=False) for each in pair]
    return [*forward[:warm_up], *steady, *backward[total - warm_up :]]


def warm_up_passes(ranks: int, chunks: int, micro_batches: int, rank: int) -> int:
    """Count the forward passes that a rank runs before it begins to alternate. One more is then in flight."""
    later = ranks - 1 - rank
    passes = later if chunks == 1 else (chunks - 1) * _round_size(ranks, chunks, micro_batches) + 2 * later
    return min(passes, chunks * micro_batches)


@lru_cache(maxsize=4096)
def fullest_passes(
    ranks: int, chunks: int, micro_batches: int, rank: int
) -> dict[Pass, list[tuple[int, ...]]]:
    """Map each kind of pass to its stages' micro-batches in flight, wherever those can be the most."""
    # Further rounds only repeat the third.
    if micro_batches > (enough := 4 * _round_size(ranks, chunks, micro_batches)):
        return fullest_passes(ranks, chunks, enough, rank)
    in_flight, ended, progress = [0] * chunks, [0] * chunks, [Progress()] * chunks
    found: dict[Pass, list[tuple[int, ...]]] = {}
    for stage, is_forward in schedule(ranks, chunks, micro_batches, rank):
        in_flight[stage] += is_forward
        ended[stage] += not is_forward
        is_last = ended[stage] == micro_batches
        counts = found.setdefault(Pass(stage, is_forward, is_last, tuple(progress)), [])
        if not any(all(map(le, in_flight, other)) for other in counts):
            counts[:] = [*(other for other in counts if not all(map(le, other, in_flight))), tuple(in_flight)]
        in_flight[stage] -= not is_forward
        progress[stage] = Progress(not is_last, is_forward, ended[stage] > 0)
    return found


def _round_size(ranks: int, chunks: int, micro_batches: int) -> int:
    """Count the micro-batches that a stage runs before the rank turns to its next."""
    return ranks if chunks == 1 else micro_batches // max(1, micro_batches // ranks)
