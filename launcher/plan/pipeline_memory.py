"""Count the live tensors of a pipeline's rank through its schedule.

One stage runs a pass as a small model would. Beside it lie the other micro-batches in flight, the messages,
and the weights and gradients of the rank's other stages.
"""

from collections.abc import Iterator
from functools import cache, lru_cache
from operator import le
from typing import NamedTuple

from launcher.plan.activations import FP32, Usage, activations, offloads, saves_input
from launcher.plan.fsdp_memory import Progress, between_passes, pass_timeline, update_usage
from launcher.plan.pipeline import stage_works
from launcher.plan.workload import Workload

_BELOW_TOP = ("late backward", "last reduction")


class Pass(NamedTuple):
    """A pass of one of a rank's stages, with the state in which it finds all of them."""

    stage: int
    is_forward: bool
    is_last: bool
    """Whether it is the stage's last backward pass."""
    progress: tuple[Progress, ...]


def pipeline_timeline(work: Workload) -> Iterator[Usage]:
    """Yield the possible peaks of a rank's step."""
    part, dims, stages = work.part, work.dims, stage_works(work)
    assert part
    held = list(map(activations, stages))
    stream = held[0].stream_bytes
    # A micro-batch in flight: what the blocks save, the stage's output, and the input that it received.
    outputs = [0 if stage.has_head else stream for stage in stages]
    inputs = [0 if stage.has_embedding or saves_input(stage) else stream for stage in stages]
    flying = [each.saved_bytes + out + x for each, out, x in zip(held, outputs, inputs, strict=True)]
    # Plain 1F1B holds on to an output that it sent while filling. The interleaved schedule posts receives
    # early: about one waits at the peak, and two on the last rank.
    waiting = 1 + part.has_head if dims.chunks > 1 else 1 - part.has_head

    @cache
    def resting(index: int, progress: Progress) -> Usage:
        return between_passes(stages[index], progress)

    @cache
    def running(index: int, progress: Progress, is_last: bool, is_forward: bool) -> list[Usage]:
        timeline = pass_timeline(stages[index], held[index], progress, is_last)
        own = [each for each in timeline if (each.phase in ("forward", "loss")) == is_forward]
        # Below the top block, the gradient that was received lies beside the stream's.
        own = [
            each._replace(buffers=each.buffers + outputs[index]) if each.phase in _BELOW_TOP else each
            for each in own
        ]
        # The loss is kept apart, because the allocator's slack allows for fuller chunks of it.
        return [max(own, key=lambda each: each.total), *(each for each in own if each.loss)]

    for now, in_flight in fullest_passes(dims.pp, dims.chunks, work.accumulation, part.rank):
        others = [resting(index, each) for index, each in enumerate(now.progress) if index != now.stage]
        weights, gradients = sum(each.weights for each in others), sum(each.gradients for each in others)
        saved = sum(count * size for count, size in zip(in_flight, flying, strict=True))
        saved -= held[now.stage].saved_bytes  # The running pass counts its own.
        # A stage keeps the last gradient that it sent until it sends the next. NCCL's batches let go of it.
        sent = sum(
            each.has_gradients and not stage.has_embedding
            for stage, each in zip(stages, now.progress, strict=True)
        )
        messages = (waiting + (sent if dims.chunks == 1 or work.device == "cpu" else 0)) * stream
        for own in running(now.stage, now.progress[now.stage], now.is_last, now.is_forward):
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
) -> list[tuple[Pass, tuple[int, ...]]]:
    """List the passes that can be the peak, each with the micro-batches in flight in each stage."""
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
    return [(each, counts) for each, own in found.items() for counts in own]


def _round_size(ranks: int, chunks: int, micro_batches: int) -> int:
    """Count the micro-batches that a stage runs before the rank turns to its next."""
    return ranks if chunks == 1 else micro_batches // max(1, micro_batches // ranks)
