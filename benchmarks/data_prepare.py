"""Time `pretrain prepare` beside the bare tokenizer and `datasets.map`, and follow its memory.

python benchmarks/data_prepare.py [--megabytes 8] [--tokenizer HuggingFaceTB/SmolLM2-135M] [--rounds 1]

The text is the Python source and documentation of the installed packages, as JSON Lines. The small input
is every tenth document of the large one. Each contender runs in a fresh process, on all cores.

The bare tokenizer runs `encode_batch_fast` on 1,000 documents at a time, already in memory, and fetches no
ids. `pretrain prepare` is the whole command, with its start-up, imports, hashing, parsing and writing.
`datasets.map` is `Dataset.from_json` and a batched `map`, without the imports.
"""

import argparse
import collections
import contextlib
import json
import shutil
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from launcher.data.stream import usable_cores
from launcher.data.tokenizer import load_tokenizer

DOCUMENT_CHARS = 4000

# Only the calls are timed: the documents are in memory, and the ids are never fetched or written.
BARE = """
import json, sys, time, tokenizers
tokenizer = tokenizers.Tokenizer.from_file("tokenizer/tokenizer.json")
texts = [json.loads(line)["text"] for line in open(sys.argv[1])]
started = time.perf_counter()
for at in range(0, len(texts), 1000):
    tokenizer.encode_batch_fast(texts[at : at + 1000], add_special_tokens=False)
print(time.perf_counter() - started)
"""

# Imports are not timed.
DATASETS = """
import sys, time, datasets, tokenizers
tokenizer = tokenizers.Tokenizer.from_file("tokenizer/tokenizer.json")
def encode(rows):
    return {"ids": [each.ids for each in tokenizer.encode_batch_fast(rows["text"], add_special_tokens=False)]}
started = time.perf_counter()
rows = datasets.Dataset.from_json(sys.argv[1], cache_dir="cache")
rows.map(encode, batched=True, remove_columns=["text"], num_proc=int(sys.argv[2]))
print(time.perf_counter() - started)
"""

RECIPE = """
model: {layers: 1, hidden: 8, heads: 2, ffn: 8}
data: {tokenizer: tokenizer, cache: cache}
train: {steps: 1}
"""


def documents() -> Iterator[str]:
    root = Path(sysconfig.get_path("purelib"))
    paths = sorted(
        path for path in root.rglob("*") if path.suffix in (".py", ".md", ".rst") and path.is_file()
    )
    while True:
        for path in paths:
            text = path.read_text(errors="replace")
            yield from (text[at : at + DOCUMENT_CHARS] for at in range(0, len(text), DOCUMENT_CHARS))


def write_inputs(folder: Path, small_bytes: int) -> None:
    with (folder / "small.jsonl").open("w") as small, (folder / "large.jsonl").open("w") as large:
        written = 0
        for number, text in enumerate(documents()):
            written += large.write(line := json.dumps({"text": text}) + "\n")
            if number % 10 == 0:
                small.write(line)
            if written >= 10 * small_bytes:
                return


def measure(folder: Path, *arguments: str) -> tuple[float, int, str]:
    """A Python command's seconds, the peak resident bytes of all its processes together, and its output."""
    shutil.rmtree(folder / "cache", ignore_errors=True)
    started, peak_bytes = time.perf_counter(), 0
    with (
        tempfile.TemporaryFile("w+") as messages,
        psutil.Popen(
            [sys.executable, *arguments], cwd=folder, stdout=subprocess.PIPE, stderr=messages
        ) as process,
    ):
        while process.poll() is None:
            with contextlib.suppress(psutil.Error, subprocess.TimeoutExpired):
                family = [process, *process.children(recursive=True)]
                peak_bytes = max(peak_bytes, sum(each.memory_info().rss for each in family))
                process.wait(0.25)
        seconds = time.perf_counter() - started
        if process.returncode:
            messages.seek(0)
            sys.exit(messages.read())
        return seconds, peak_bytes, process.stdout.read().decode()


def prepare(folder: Path, name: str) -> tuple[float, int, int]:
    """The whole command's seconds and peak bytes, and the tokens that it made."""
    arguments = ["-m", "launcher", "prepare", "--recipe=recipe.yaml", f"--set=data.sources.text={name}"]
    seconds, peak_bytes, _ = measure(folder, *arguments)
    (index,) = folder.glob("cache/*/tokens/*/index.json")
    return seconds, peak_bytes, sum(shard["tokens"] for shard in json.loads(index.read_text())["shards"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=8, help="of the small input")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--rounds", type=int, default=1, help="the median is reported")
    parser.add_argument("--without-datasets", action="store_true", help="leave datasets.map out")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        folder, cores = Path(name), usable_cores()
        (folder / "tokenizer").mkdir()
        for file, content in load_tokenizer(options.tokenizer).files().items():
            (folder / "tokenizer" / file).write_bytes(content)
        (folder / "recipe.yaml").write_text(RECIPE)
        write_inputs(folder, int(options.megabytes * 1e6))

        _, small_bytes, small_tokens = prepare(folder, "small.jsonl")
        times: dict[str, list[float]] = collections.defaultdict(list)
        for _ in range(options.rounds):
            times["bare tokenizer"].append(float(measure(folder, "-c", BARE, "large.jsonl")[2]))
            seconds, large_bytes, tokens = prepare(folder, "large.jsonl")
            times["pretrain prepare"].append(seconds)
            if not options.without_datasets:
                times["datasets.map"].append(
                    float(measure(folder, "-c", DATASETS, "large.jsonl", str(cores))[2])
                )

    print(f"{10 * options.megabytes:g} MB, {tokens:,} tokens, {cores} cores")
    for contender, each in times.items():
        seconds = statistics.median(each)
        share = statistics.median(times["bare tokenizer"]) / seconds
        rounds = ", ".join(f"{one:.1f}" for one in each)
        print(f"{contender:18}{tokens / seconds / 1e6:6.2f}M tokens/s {share:5.0%}   ({rounds} s)")
    print(f"Peak memory of prepare: {small_bytes / 1e6:.0f} MB for {small_tokens:,} tokens, ", end="")
    print(f"{large_bytes / 1e6:.0f} MB for {tokens:,}")


if __name__ == "__main__":
    main()
