"""The weights that DeepSpeed's stage 3 holds gathered, module by module.

It prefetches whole tensors until a budget is met, so a block's weights arrive in batches that straddle
blocks. Between two and more than three blocks' worth are then alive, depending on how the tensors' sizes
happen to add up. No formula gives that, so this walks its queue.
"""

import math
from collections import deque
from dataclasses import dataclass
from functools import lru_cache

from launcher.engines.deepspeed_config import Buckets
from launcher.plan.workload import block_tensors
from launcher.recipe.shape import ModelShape

_Tensor = tuple[int, int]
"""A number for the tensor, and its size."""


@dataclass(frozen=True)
class Gathered:
    """In parameters. Lists go by block, and `fetching` is the crest before a module runs."""

    forward_fetching: list[int]
    head: int
    head_backward: int
    norm_backward: int
    backward_fetching: list[int]
    backward: list[int]
    embedding_backward: int


@lru_cache(maxsize=64)
def gathered(shape: ModelShape, gated_mlp: bool, accumulates: bool) -> Gathered:
    sizes = [math.prod(size) for size in block_tensors(shape, gated_mlp).values()]
    embedding, layers = (-1, shape.vocab * shape.hidden), shape.layers
    blocks = [list(enumerate(sizes, start=index * len(sizes))) for index in range(layers)]
    head = embedding if shape.tie_embeddings else (-2, embedding[1])
    modules = [[embedding], *blocks, [(-3, shape.hidden)], [head]]
    # The root has no weights of its own, but it prefetches as any module does.
    walk = _Walk([[], *modules, [], *reversed(modules)], Buckets.for_model(shape))
    # The run's first micro-batch only records the order. If the second is of the same step, it finds
    # the small tensors ungathered, and its batches fall differently.
    passes = [walk.run(small_gathered=not accumulates), walk.run(small_gathered=True)]
    fetching, running = (
        [max(pair) for pair in zip(*kind, strict=True)] for kind in zip(*passes, strict=True)
    )
    return Gathered(
        forward_fetching=fetching[2 : layers + 2],
        head=running[layers + 3],
        head_backward=running[layers + 5],
        norm_backward=running[layers + 6],
        backward_fetching=fetching[-2 : -layers - 2 : -1],
        backward=running[-2 : -layers - 2 : -1],
        embedding_backward=running[-1],
    )


@dataclass(eq=False)
class _Batch:
    """A flat buffer, which lives until each of its tensors has been needed."""

    waiting: set[_Tensor]
    size: int
    is_unpacked: bool = False


class _Walk:
    def __init__(self, visits: list[list[_Tensor]], buckets: Buckets) -> None:
        self._visits, self._buckets = visits, buckets
        self._released: dict[int, list[_Tensor]] = {}
        """What each visit frees. DeepSpeed decides that once."""

    def run(self, *, small_gathered: bool) -> tuple[list[int], list[int]]:
        """For each visit, the most that is alive while it fetches, and what is while it runs."""
        budget, small = self._buckets.prefetch, self._buckets.persistent
        queue = deque((step, tensor) for step, visit in enumerate(self._visits) for tensor in visit)
        present = {tensor for _, tensor in queue if small_gathered and tensor[1] <= small}
        wanted_at: dict[_Tensor, int] = {}
        batches: list[_Batch] = []
        live = requested = 0
        fetching, running = [], []

        def request(tensors: set[_Tensor]) -> None:
            nonlocal live, requested
            size = sum(size for _, size in tensors)
            present.update(tensors)
            live, requested = live + size, requested + size
            if len(tensors) > 1:  # A single tensor is gathered in place.
                batches.append(_Batch(tensors, size))

        for step, visit in enumerate(self._visits):
            request(set(visit) - present)
            crest = live
            for batch in [batch for batch in batches if not batch.waiting.isdisjoint(visit)]:
                # The first tensor to be needed has all of the batch's copied out.
                live += 0 if batch.is_unpacked else batch.size
                batch.is_unpacked, crest = True, max(crest, live)
                batch.waiting.difference_update(visit)
                if not batch.waiting:
                    live -= batch.size
                    batches.remove(batch)
            while queue and queue[0][0] <= step:
                queue.popleft()
            ahead: set[_Tensor] = set()
            room = min(budget, 2 * budget - requested)  # stage3_max_live_parameters
            while queue and sum(size for _, size in ahead) < room:
                at, tensor = queue.popleft()
                wanted_at[tensor] = at
                ahead |= {tensor} - present
            request(ahead)
            fetching.append(max(crest, live))
            running.append(live)
            spent = [each for each in visit if each[1] > small and wanted_at.get(each, 0) <= step + 1]
            for tensor in self._released.setdefault(step, spent):
                present.remove(tensor)
                live, requested = live - tensor[1], requested - tensor[1]
        return fetching, running
