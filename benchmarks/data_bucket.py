"""How fast one rank reads from a bucket that answers each request 50 ms late.

Run it as `python -m benchmarks.data_bucket`. It starts the tests' MinIO server and proxy on loopback.
The rank is one of eight, and starts with an empty disk.
"""

import itertools
import json
import multiprocessing
import os
import tempfile
import time
from contextlib import closing
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import psutil

from launcher.core import bucket
from launcher.core.position import Position
from launcher.data.corpus import open_corpus
from launcher.data.loader import RunOrder, batches, read_batch
from launcher.data.tokenizer import load_tokenizer
from launcher.recipe.layout import BatchSchedule
from launcher.recipe.sections import Data
from tests.support.bucket import BUCKET, Proxy, environment, minio

LATENCY_S, TIMED_S = 0.05, 10.0
VOCAB, RANKS, RANK_TOKENS = 50_257, 8, 1 << 16
FILES, FILE_TOKENS = 8, 1 << 25
URL = f"s3://{BUCKET}"


def serve(port: int, parent: Connection) -> None:
    """Run the proxy in a process of its own, so that it does not compete for the loader's GIL."""
    with Proxy(port) as proxy:
        proxy.fault = lambda request: time.sleep(LATENCY_S)
        parent.send(proxy.endpoint)
        parent.poll(None)  # Until the parent ends.


def write_sources(folder: Path) -> None:
    """Write each source both to the folder and to the bucket."""
    rng = np.random.default_rng(0)
    for name in ("ids", "text"):
        (folder / name).mkdir()
    for number in range(FILES):
        np.save(folder / f"ids/{number}.npy", rng.integers(0, VOCAB, FILE_TOKENS, np.uint16))
        documents = (json.dumps({"text": rng.bytes(2048).hex()}) for _ in range(FILE_TOKENS >> 13))
        (folder / f"text/{number}.jsonl").write_text("\n".join(documents))
    for path in folder.glob("*/*"):
        bucket.upload(path, f"{URL}/{path.relative_to(folder)}")


def order_of(top: str, source: str, seq_len: int) -> RunOrder:
    data = Data(sources={source: f"{top}/{source}"}, cache=f"{top}/cache", seq_len=seq_len)
    corpus = open_corpus(data, load_tokenizer("bytes"), VOCAB)
    schedule = BatchSchedule(seq_len, RANKS * RANK_TOKENS // seq_len)
    return RunOrder(corpus, data, seed=0, batch_schedule=schedule, position=Position(), run_tokens=10**12)


def measure(folder: Path, source: str, seq_len: int) -> None:
    on_disk, started = order_of(str(folder), source, seq_len), time.perf_counter()
    order = order_of(URL, source, seq_len)
    open_s, before_bytes = time.perf_counter() - started, psutil.Process().memory_info().rss
    # The clock starts before the first request, so nothing that was fetched ahead is free.
    started, steps = time.perf_counter(), 0
    with closing(batches(order, Position(), 3, RANKS)) as loader:
        for steps, batch in enumerate(loader, 1):  # noqa: B007 (the last ones are used below)
            if (took_s := time.perf_counter() - started) > TIMED_S:
                break
        grown_bytes = psutil.Process().memory_info().rss - before_bytes
    expected = read_batch(on_disk, on_disk.after(Position(), steps - 1), 3, RANKS)
    assert np.array_equal(batch.inputs, expected.inputs)
    print(
        f"{source}, {order.corpus.tokens[source]:,} tokens, seq_len {seq_len}: "
        f"{steps * RANK_TOKENS / took_s:,.0f} tokens/s. Opened in {open_s:.1f} s, "
        f"memory grew by {grown_bytes / 1e6:.0f} MB."
    )


def main() -> None:
    spawning = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as top, minio(Path(top, "minio")) as port:
        own, other = spawning.Pipe()
        spawning.Process(target=serve, args=(port, other), daemon=True).start()
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            del os.environ[name]
        os.environ.update(environment(own.recv()))
        (folder := Path(top, "disk")).mkdir()
        write_sources(folder)
        os.environ["XDG_CACHE_HOME"] = f"{top}/preparing"
        for source in ("ids", "text"):
            started = time.perf_counter()
            order_of(URL, source, 2048)
            print(f"{source}: prepared in {time.perf_counter() - started:.1f} s.")
        cases = [*itertools.product(["ids"], (4096, 2048, 512)), ("text", 2048)]
        for number, (source, seq_len) in enumerate(cases):
            os.environ["XDG_CACHE_HOME"] = f"{top}/node-{number}"
            measure(folder, source, seq_len)


if __name__ == "__main__":
    main()
