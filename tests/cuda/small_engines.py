"""Prints the races and the counts of a small model in each layout, as JSON. It runs on the stand-in."""

import json
import os
import sys

import torch
import torch.distributed as dist

from tests.cuda.standin import books
from tests.cuda.standin.races import Races
from tests.cuda.step import as_one_rank_of
from tests.support.layouts import batch, own_world, recipe_for, take_step, trainer_for

ACCUMULATION = 3


def examine(world, races, engine, stage, offload, precision, chunks=0):
    """With `chunks`, it is a pipeline of two ranks, which has twice the micro-batches."""
    train = {"global_batch": 2 * ACCUMULATION * world.size, "micro_batch": 2, "precision": precision}
    model = {"layers": 3, "tie_embeddings": False}
    parallel = {"offload": offload}
    if chunks:
        model = {"layers": 4, "tie_embeddings": True}
        parallel |= {"pipeline": 2, "pipeline_chunks": chunks}
    recipe = recipe_for(engine, stage, model=model, train=train, parallel=parallel)
    trainer = trainer_for(recipe, world)
    tokens = batch(0, recipe)[0][:1].to(world.device)
    with races:
        for _ in range(2):  # The first pass learns the order in which the later ones gather early.
            take_step(trainer, recipe, 0)
            with trainer.engine.evaluating() as evaluated:
                evaluated(tokens), evaluated(tokens)
    with books.counting() as counts:
        take_step(trainer, recipe, 0)
    trainer.engine.close()
    return counts | {"races": taken(races)}


def known_races(races):
    """Of a missing wait, of a block that is freed too early, and of a host that reads too early."""
    side, found = torch.cuda.Stream(), {}

    def on_side(tensor):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            tensor[2:].add_(1)

    def read(careful):
        on_side(tensor := torch.zeros(8, device="cuda"))
        if careful:
            torch.cuda.current_stream().wait_stream(side)
        tensor.sum()

    def freed(careful):
        on_side(tensor := torch.zeros(8, device="cuda"))
        if careful:
            tensor.record_stream(side)
        del tensor
        torch.zeros(8, device="cuda")

    def offloaded(careful):
        tensor = torch.zeros(8, device="cuda").to("cpu", non_blocking=True)
        if careful:
            torch.cuda.current_stream().synchronize()
        tensor.sum()

    def reduced(careful):
        work = dist.all_reduce(tensor := torch.zeros(8, device="cuda"), async_op=True)
        if careful:
            work.wait()
        tensor.sum()
        work.wait()

    def received(careful):
        tensor, peer = torch.zeros(8, device="cuda"), (dist.get_rank() + 1) % dist.get_world_size()
        (work,) = dist.batch_isend_irecv([dist.P2POp(dist.irecv, tensor, peer)])
        if careful:
            work.wait()
        tensor.sum()
        work.wait()

    for case in (read, freed, offloaded, reduced, received):
        for careful in (False, True):
            with races:
                case(careful)
            torch.cuda.synchronize()
            found.setdefault(case.__name__, []).append(taken(races))
    return found


def reuses_a_sent_block():
    """Whether the allocator hands out a block again while a batch is still sending it."""
    peer = (dist.get_rank() + 1) % dist.get_world_size()
    tensor = torch.empty(2**32, dtype=torch.uint8, device="cuda")
    address, (work,) = tensor.data_ptr(), dist.batch_isend_irecv([dist.P2POp(dist.isend, tensor, peer)])
    del tensor
    is_reused = torch.empty(2**32, dtype=torch.uint8, device="cuda").data_ptr() == address
    work.wait()
    return is_reused


def taken(races):
    found, races.found = sorted(races.found), set()
    return found


def main():
    results, races, found = os.fdopen(os.dup(1), "w"), Races(), {}
    os.dup2(2, 1)
    layouts, rank = json.loads(sys.argv[1]), int(sys.argv[2])
    for size in sorted({ranks for ranks, *_ in layouts}):
        with as_one_rank_of(size, rank), own_world() as world:
            found["known"], found["reuses_a_sent_block"] = known_races(races), reuses_a_sent_block()
            for ranks, *layout in layouts:
                if ranks == size:
                    found[str((ranks, *layout))] = examine(world, races, *layout)
    print(json.dumps(found), file=results, flush=True)
    os._exit(0)


if __name__ == "__main__":
    main()
