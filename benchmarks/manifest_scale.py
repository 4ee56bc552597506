"""Time a 70B checkpoint's bookkeeping with simulated ranks and no tensor data.

python benchmarks/manifest_scale.py [--ranks 1024] [--load-ranks 768]
"""

import argparse
import math
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

from launcher.checkpoint.load import Locator
from launcher.checkpoint.manifest import (
    ELEMENT_BYTES,
    MANIFEST,
    Part,
    RunState,
    ShardFile,
    number_tensors,
    read_manifest,
    summarise,
)
from launcher.checkpoint.save import build_manifest, shard_name
from launcher.checkpoint.shard import Header, cut_parts, decode_header, encode_header
from launcher.core.position import Position
from launcher.core.slices import Box, Shape, boxes_of_range
from launcher.recipe.shape import ModelShape

LLAMA_70B = ModelShape(layers=80, hidden=8192, heads=64, kv_heads=8, head_dim=128, ffn=28672, vocab=128256)
TENSORS = LLAMA_70B.tensors()
KINDS = ("weight", "exp_avg", "exp_avg_sq")

Layout = Callable[[Shape, int, int], Iterator[Box]]


def fsdp_rows(shape: Shape, rank: int, ranks: int) -> Iterator[Box]:
    rows = math.ceil(shape[0] / ranks)
    if rank * rows < shape[0]:
        yield Box((rank * rows, *(0 for _ in shape[1:])), (min(rows, shape[0] - rank * rows), *shape[1:]))


def zero3_ranges(shape: Shape, rank: int, ranks: int) -> Iterator[Box]:
    size = math.ceil(math.prod(shape) / ranks)
    return boxes_of_range(shape, rank * size, min((rank + 1) * size, math.prod(shape)))


def parts_of(layout: Layout, rank: int, ranks: int) -> list[Part]:
    boxes = cache(lambda shape: list(layout(shape, rank, ranks)))
    return [
        Part(name, kind, box) for name, shape in TENSORS.items() for kind in KINDS for box in boxes(shape)
    ]


def size_of(parts: list[Part]) -> int:
    return ELEMENT_BYTES * sum(part.box.numel for part in parts)


def measure(layout: Layout, ranks: int, load_ranks: int, folder: Path) -> dict[str, str]:
    numbers, gathered, summarising_s = number_tensors(TENSORS), [], 0.0
    for rank in range(ranks):
        parts = parts_of(layout, rank, ranks)
        started = time.perf_counter()
        holds = summarise(parts, numbers)
        summarising_s += time.perf_counter() - started
        gathered.append(ShardFile(size=size_of(parts), header_checksum="0" * 16, holds=holds).model_dump())

    started = time.perf_counter()
    files = {shard_name(rank, 0): ShardFile.model_validate(file) for rank, file in enumerate(gathered)}
    state = RunState(recipe={}, position=Position(), optimizer_steps=0)
    (folder / MANIFEST).write_bytes(build_manifest(state, TENSORS, files, {}).encode())
    building_s = time.perf_counter() - started

    opened, simulating_s = [], 0.0

    def read_header(name: str) -> Header:
        nonlocal simulating_s
        started = time.perf_counter()
        pieces = cut_parts(parts_of(layout, list(files).index(name), ranks))
        header = encode_header(pieces, ["0" * 16] * len(pieces))
        size = len(header) + size_of(pieces)
        simulating_s += time.perf_counter() - started
        opened.append(name)
        return decode_header(folder / name, header, size)

    wanted = parts_of(layout, load_ranks // 2 + 1, load_ranks)
    started = time.perf_counter()
    locator = Locator(folder, read_manifest(folder), read_header)
    reads = [read for part in wanted for read in locator.plan(part)]
    planning_s = time.perf_counter() - started - simulating_s
    read_bytes = ELEMENT_BYTES * sum(read.piece.box.numel for read in reads)
    return {
        "each rank indexes its shard": f"{summarising_s / ranks * 1000:.1f} ms",
        "rank 0 builds and proves the manifest": f"{building_s:.2f} s",
        "manifest": f"{(folder / MANIFEST).stat().st_size / 1e6:.2f} MB",
        f"one of {load_ranks} ranks plans its reads": f"{planning_s:.2f} s",
        "headers opened": str(len(opened)),
        "bytes read per byte wanted": f"{read_bytes / max(size_of(wanted), 1):.2f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=1024, help="the world size that saves")
    parser.add_argument("--load-ranks", type=int, default=768, help="the world size that loads")
    arguments = parser.parse_args()
    print(
        f"{LLAMA_70B.parameter_count / 1e9:.1f}B weights in {len(TENSORS)} tensors, {arguments.ranks} ranks"
    )
    for layout in (fsdp_rows, zero3_ranges):
        print(f"\n{layout.__name__}")
        with tempfile.TemporaryDirectory() as folder:
            for label, value in measure(layout, arguments.ranks, arguments.load_ranks, Path(folder)).items():
                print(f"  {label:<40}{value:>10}")


if __name__ == "__main__":
    main()
