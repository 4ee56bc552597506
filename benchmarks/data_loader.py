"""Time the loader on one core from a warm cache, and a seek to the last step of a 15T-token run.

python benchmarks/data_loader.py

The loader reads five weighted sources, as one of eight ranks.
The 15T tokens are five sources in the real cache format, each in the most files that a source is cut into.
The files are sparse, so they take no room and read as zeros.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from launcher.core.position import Position
from launcher.data.cache import FORMAT_VERSION, cache_folder, write_json
from launcher.data.cache_check import CacheCheck, index_shards
from launcher.data.corpus import open_corpus
from launcher.data.encoders import TextEncoder
from launcher.data.loader import RunOrder, batches, read_batch
from launcher.data.prepare import Preparation
from launcher.data.prepare_limits import UNLIMITED
from launcher.data.readers.text import MOST_PARTS, HubText
from launcher.data.tokenizer import load_tokenizer
from launcher.recipe.layout import BatchSchedule
from launcher.recipe.sections import Data

RUN_TOKENS = 15 * 10**12
SHARES = {"web": 0.6, "code": 0.2, "books": 0.1, "maths": 0.07, "chat": 0.03}
LOADER_SECONDS = 2.0
COMMIT = "0" * 40
TOKENIZER = load_tokenizer("bytes")


def order_of(data: Data, batch_schedule: BatchSchedule) -> RunOrder:
    corpus = open_corpus(data, TOKENIZER, TOKENIZER.vocab_size)
    return RunOrder(
        corpus, data, seed=0, batch_schedule=batch_schedule, position=Position(), run_tokens=RUN_TOKENS
    )


def time_loader(folder: Path) -> None:
    sources = {}
    for seed, (name, share) in enumerate(SHARES.items()):
        letters = np.random.default_rng(seed).integers(97, 123, int(200e6 * share), np.uint8)
        letters.tofile(path := folder / f"{name}.txt")
        sources[name] = {"path": str(path), "weight": share}
    for seq_len, rows in ((256, 64), (2048, 16), (4096, 128)):
        data = Data(seq_len=seq_len, sources=sources, cache=str(folder))
        loader = batches(order_of(data, BatchSchedule(seq_len, 8 * rows)), Position(), rank=3, ranks=8)
        started, tokens = time.perf_counter(), 0
        while (seconds := time.perf_counter() - started) < LOADER_SECONDS:
            tokens += next(loader).inputs.size
        loader.close()
        print(f"Loader, {rows} rows of {seq_len} on a rank: {tokens / seconds / 1e6:.1f}M tokens/s")


def huge_data(folder: Path) -> Data:
    # Hub sources, because those are found in the cache without their text.
    sources = {
        name: {"path": f"hf://datasets/simulated/{name}", "revision": COMMIT, "weight": w}
        for name, w in SHARES.items()
    }
    stages = [{"after": 0.9, "weights": dict.fromkeys(SHARES, 1)}]
    return Data(seq_len=4096, sources=sources, stages=stages, cache=str(folder))


def simulate_cache(data: Data) -> None:
    for name, source in data.sources.items():
        encoder = TextEncoder(name, source, TOKENIZER, TOKENIZER.vocab_size)
        own = Preparation(encoder, HubText(name, source, COMMIT), cache_folder(data.cache), UNLIMITED)
        own.folder.mkdir(parents=True)
        tokens = int(RUN_TOKENS * SHARES[name]) // MOST_PARTS
        shards = [{"file": f"part-{n:05d}.bin", "tokens": tokens, "digest": n} for n in range(MOST_PARTS)]
        for shard in shards:
            with (own.folder / str(shard["file"])).open("wb") as file:
                file.truncate(2 * tokens)
        index = {"format_version": FORMAT_VERSION, "dtype": "<u2", "eos_id": 256, "skipped": 0}
        index |= {"source": source.path, "shards": shards, "files": [["all", 0, 0]]}
        write_json(path := own.folder / "index.json", index)
        # As `prepare` leaves it. The digests are made up, so a real check would fail.
        CacheCheck(name, index_shards(path, index), summary=path).summarise()


def time_seek(folder: Path) -> None:
    started = time.perf_counter()
    batch_schedule = BatchSchedule(4096, 4096, range(512, 4096, 512), 10**11)
    order = order_of(huge_data(folder), batch_schedule)
    opened = time.perf_counter()
    position = order.after(Position(), batch_schedule.steps_to_reach(RUN_TOKENS, 0) - 1)
    samples = order.samples(position)
    found = time.perf_counter()
    batch = read_batch(order, position, rank=0, ranks=64)
    read = time.perf_counter()
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    print(
        f"Seek to step {batch.position.step:,}, after {position.tokens:,} tokens: {read - started:.3f} s "
        f"(open {opened - started:.3f}, list {len(samples):,} samples {found - opened:.3f}, "
        f"read {len(batch.inputs)} rows {read - found:.3f}), "
        f"peak memory {int(status['VmHWM'].split()[0]) * 1024 / 1e6:.0f} MB"
    )


def main() -> None:
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    if len(sys.argv) > 1:
        time_seek(Path(sys.argv[1]))
        return
    with tempfile.TemporaryDirectory() as name:
        time_loader(Path(name))
        simulate_cache(huge_data(Path(name)))
        # In a fresh process, whose peak memory is the seek's alone.
        subprocess.run([sys.executable, __file__, name], check=True)


if __name__ == "__main__":
    main()
