"""Measure the bookkeeping of a run with thousands of checkpoints or ranks.

    python -m benchmarks.scale [CASE...]    # time and memory, on a disk
    python -m benchmarks.scale --bucket     # requests to MinIO

The manifests, the index, rotation and the commands are real. The ranks are simulated, and their shards are
sparse files of the right size, of which only headers are read.

The runs on 16 ranks have a 7B model. The others have Qwen3-235B-A22B's shape with Adam, on 8 pipeline ranks
of 4 chunks each, with `parallel.expert: 16`. Each checkpoint has a tokenizer of 8 MiB, and the metrics have
100 steps for each checkpoint. With 3,000 checkpoints of 4,096 ranks, only the newest five have shards. The
page cache is warm, and memory is the rise of the process's peak after start-up. A resume finds the newest
checkpoint, reads its manifest and plans one rank's reads.

With --bucket, `keep_every` keeps all but three checkpoints, and a tiny model stands in, so that each shard
takes one request.
"""

import argparse
import json
import math
import multiprocessing
import os
import re
import shutil
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

from benchmarks.monitor_report import write_run
from launcher.checkpoint import store
from launcher.checkpoint.fetch import step_url
from launcher.checkpoint.load import Reader, load_latest
from launcher.checkpoint.manifest import (
    ELEMENT_BYTES,
    MANIFEST,
    TOKENIZER,
    Part,
    RunIdentity,
    RunState,
    ShardFile,
    number_tensors,
    summarise,
)
from launcher.checkpoint.save import Checkpointer, build_manifest, shard_name
from launcher.checkpoint.saved import open_latest
from launcher.checkpoint.shard import cut_parts, encode_header
from launcher.checkpoint.uploads import send_shards
from launcher.cli.status import report, status
from launcher.core import bucket
from launcher.core.files import checksum
from launcher.core.position import Position
from launcher.core.slices import Box
from launcher.recipe.experts import MoeShape
from launcher.recipe.layout import stage_layers
from launcher.recipe.load import load_recipe
from launcher.recipe.sections import Checkpoint
from launcher.recipe.shape import ModelShape
from launcher.train.remote_run import restored
from tests.support.bucket import BUCKET, Proxy, environment, minio

STEPS_APART = 100
KINDS = ("weight", "exp_avg", "exp_avg_sq")
LLAMA_7B = ModelShape(layers=32, hidden=4096, heads=32, kv_heads=32, head_dim=128, ffn=11008, vocab=32000)
QWEN3_235B = ModelShape(
    layers=94,
    hidden=4096,
    heads=64,
    kv_heads=4,
    head_dim=128,
    ffn=12288,
    vocab=151936,
    qk_norm=True,
    moe=MoeShape(experts=128, active=8, ffn=1536, balance_loss=1e-3, bias_rate=None),
)
SMALL = ModelShape(layers=1, hidden=8, heads=1, kv_heads=1, head_dim=8, ffn=8, vocab=4096)
"""For the bucket, where shards take real space. It has a row for each of 4,096 ranks."""


@dataclass
class Case:
    model: ModelShape
    ranks: int
    kept: int
    by_keep_last: bool = False
    """Otherwise `keep_every` keeps all but the newest three."""
    stages: int = 1
    chunks: int = 1
    expert: int = 1
    complete: int | None = None
    """If set, only so many of the newest checkpoints have shards. The others have a stand-in manifest."""
    tokenizer_bytes: int = 8 << 20

    @property
    def policy(self) -> Checkpoint:
        if self.by_keep_last:
            return Checkpoint(keep_last=self.kept)
        return Checkpoint(keep_last=3, keep_every=STEPS_APART)

    @property
    def steps(self) -> list[int]:
        """The newest three are no multiples of `keep_every`, so the next saves each delete one."""
        return [STEPS_APART * n + (1 if n > self.kept - 3 else 0) for n in range(1, self.kept + 1)]

    @cached_property
    def extra_files(self) -> dict[str, bytes]:
        return {"tokenizer.json": bytes(self.tokenizer_bytes)}

    @cached_property
    def recipe(self) -> dict[str, Any]:
        recipe = load_recipe("30b-a3b").recipe.model_dump(mode="json")
        return recipe | {"checkpoint": self.policy.model_dump(mode="json")}

    def state(self, step: int) -> RunState:
        identity = RunIdentity(id="0" * 32)
        return RunState(recipe=self.recipe, position=Position(step=step), optimizer_steps=step, run=identity)

    @cached_property
    def by_stage(self) -> list[dict[str, Any]]:
        """The parameters of each pipeline rank."""
        layers = stage_layers(self.model, 4096, self.stages, self.chunks)
        stage_of = {str(layer): n % self.stages for n, each in enumerate(layers) for layer in each}
        stage_of |= {"embed_tokens": 0, "norm": self.stages - 1, "lm_head": self.stages - 1}
        held: list[dict[str, Any]] = [{} for _ in range(self.stages)]
        for name, parameter in self.model.parameters().items():
            held[stage_of[name.removeprefix("layers.").partition(".")[0]]][name] = parameter
        return held

    def parts(self, rank: int) -> list[Part]:
        """FSDP2's rows: of the whole tensor, or of this rank's experts."""
        size = self.ranks // self.stages
        stage, place = divmod(rank, size)

        @cache
        def box(shape: tuple[int, ...], groups: int) -> Box:
            own = shape[0] // groups
            rows = math.ceil(own / (size // groups))
            start = min(place // groups * rows, own)
            offset = (place % groups * own + start, *(0 for _ in shape[1:]))
            return Box(offset, (min(rows, own - start), *shape[1:]))

        boxes = {
            name: box(each.shape, self.expert if each.experts else 1)
            for name, each in self.by_stage[stage].items()
        }
        return [Part(name, kind, each) for name, each in boxes.items() if each.numel for kind in KINDS]


def moe(ranks: int, kept: int, complete: int | None = None) -> Case:
    return Case(QWEN3_235B, ranks, kept, stages=8, chunks=4, expert=16, complete=complete)


CASES = {
    "300-milestones": Case(LLAMA_7B, 16, 300),
    "3000-milestones": Case(LLAMA_7B, 16, 3000),
    "300-last": Case(LLAMA_7B, 16, 300, by_keep_last=True),
    "3000-last": Case(LLAMA_7B, 16, 3000, by_keep_last=True),
    "384-ranks": moe(384, 5),
    "4096-ranks": moe(4096, 5),
    "both": moe(4096, 3000, complete=5),
}
BUCKET_CASES = [
    Case(SMALL, ranks, kept, complete=5, tokenizer_bytes=100)
    for ranks, kept in ((16, 300), (16, 3000), (384, 5), (4096, 5))
]
LOADING_RANK = 1


def write_shards(case: Case, folder: Path) -> None:
    """Write the shards that every checkpoint links to, and what each rank would tell rank 0 of its own."""
    folder.mkdir()
    numbers, messages = number_tensors(case.model.tensors()), []
    for rank in range(case.ranks):
        parts = case.parts(rank)
        pieces = cut_parts(parts) if rank == LOADING_RANK else []
        header = encode_header(pieces, ["0" * 16] * len(pieces))
        size = len(header) + ELEMENT_BYTES * sum(part.box.numel for part in parts)
        with (folder / shard_name(rank, 0)).open("wb") as file:
            file.write(header)
            file.truncate(size)
        entry = ShardFile(size=size, header_checksum=checksum(header), holds=summarise(parts, numbers))
        messages.append(json.dumps(entry.model_dump()))
    (folder / "messages").write_text("\n".join(messages))
    (folder / "tokenizer.json").write_bytes(case.extra_files["tokenizer.json"])


def link_shards(case: Case, shards: Path, folder: Path) -> None:
    for rank in range(case.ranks):
        os.link(f"{shards}/{shard_name(rank, 0)}", f"{folder}/{shard_name(rank, 0)}")


def write_checkpoints(case: Case, run: Path) -> None:
    write_shards(case, shards := run / "shards")
    messages = (shards / "messages").read_text().splitlines()
    files = {shard_name(rank, 0): ShardFile.model_validate_json(each) for rank, each in enumerate(messages)}
    manifest = build_manifest(case.state(0), case.model.tensors(), files, case.extra_files)
    for age, step in enumerate(reversed(case.steps)):
        (folder := store.step_folder(run, step)).mkdir(parents=True)
        if not case.by_keep_last and step % STEPS_APART == 0:
            (folder / store.MILESTONE).touch()
        if case.complete and age >= case.complete:
            os.link(store.step_folder(run, case.steps[-case.complete]) / MANIFEST, folder / MANIFEST)
            continue
        (folder / MANIFEST).write_bytes(
            manifest.model_copy(update={"position": Position(step=step)}).encode()
        )
        (folder / TOKENIZER).mkdir()
        os.link(shards / "tokenizer.json", folder / TOKENIZER / "tokenizer.json")
        link_shards(case, shards, folder)


class Meter:
    """Measures a process from its creation on: time, peak memory, and the checkpoints that it looks into."""

    def __init__(self) -> None:
        self.seen: set[str] = set()
        self.uncounted_s = 0.0
        sys.addaudithook(self._note)
        Path("/proc/self/clear_refs").write_text("5")  # Resets VmHWM.
        self._before_mb = self._memory_mb("VmRSS")

    def __call__(self, action: Callable[[], object]) -> str:
        self.seen, self.uncounted_s, started = set(), 0.0, time.perf_counter()
        with Path(os.devnull).open("w") as quiet, redirect_stdout(quiet):
            action()
        seconds = time.perf_counter() - started - self.uncounted_s
        grown_mb = self._memory_mb("VmHWM") - self._before_mb
        return f"{seconds:6.2f} s {grown_mb:6.0f} MB {len(self.seen):6} checkpoints opened or listed"

    def _note(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in ("open", "os.listdir", "os.scandir") and (
            step := re.search(r"step-\d+", str(arguments[0]))
        ):
            self.seen.add(step[0])

    @staticmethod
    def _memory_mb(key: str) -> float:
        return int(re.findall(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def resume(case: Case, run: Path, *, is_rank_zero: bool) -> dict[str, str]:
    parts = case.parts(LOADING_RANK)

    def plan(reader: Reader) -> None:
        for part in parts:
            reader._locator.plan(part)

    def start() -> None:
        saved = open_latest(str(run), None)
        assert saved
        if is_rank_zero:
            load_latest(run, plan, None)
            store.sweep_leftovers(run)
        else:
            plan(Reader(saved.folder))

    return {f"resume, {'rank 0' if is_rank_zero else 'another rank'}": Meter()(start)}


def save_as_rank_zero(case: Case, run: Path, shards: Path, step: int, meter: Meter | None = None) -> None:
    """Take rank 0's steps of a save, with the shards' links in place of the ranks' writing."""
    checkpointer = Checkpointer(
        run, case.policy, case.model.tensors(), group=None, extra_files=case.extra_files
    )
    generation, folder = checkpointer._prepare(step, case.ranks), store.step_folder(run, step)
    started = time.perf_counter()
    link_shards(case, shards, folder)
    if meter:
        meter.uncounted_s = time.perf_counter() - started
    checkpointer._commit(folder, case.state(step), generation, gather(shards))
    checkpointer._saved_step = step
    checkpointer.rotate()


def gather(shards: Path) -> list[Any]:
    """Parse the ranks' entries of the index, as each rank does after the collective."""
    return [json.loads(message) for message in (shards / "messages").read_bytes().splitlines()]


def saves(case: Case, run: Path) -> dict[str, str]:
    case.state(0)  # Loads the recipe, which is no part of a save.
    meter, last = Meter(), case.steps[-1]
    results = {
        label: meter(partial(save_as_rank_zero, case, run, run / "shards", last + n, meter))
        for n, label in enumerate(["first save, rank 0", "later save, rank 0"], start=1)
    }
    assert len(store.committed(run)) == case.kept and store.find_checkpoint(run).name.endswith(str(last + 2))
    return results


def measured(label: str, action: Callable[[], object]) -> dict[str, str]:
    return {label: Meter()(action)}


def in_a_fork(action: Callable[..., Any], *arguments: object) -> Any:
    """Run it in a fresh copy of this process, so that no cache or freed memory of another helps it."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(action, *arguments).result()


def measure_on_disk(name: str, root: Path) -> None:
    case, run = CASES[name], root / name
    if not (records := root / f"records-{case.kept}").exists():
        records.mkdir()
        in_a_fork(write_run, records, case.kept * STEPS_APART)
    shutil.copytree(records, run, copy_function=os.link)
    in_a_fork(write_checkpoints, case, run)
    manifest_mb, metrics_mb = (
        path.stat().st_size / 1e6 for path in (store.find_checkpoint(run) / MANIFEST, run / "metrics.jsonl")
    )
    print(f"\n{name}: {case.ranks} ranks, {case.kept} kept, manifest {manifest_mb:.2f} MB, ", end="")
    print(f"metrics {metrics_mb:.1f} MB", flush=True)
    for action in (
        partial(resume, case, run, is_rank_zero=True),
        partial(resume, case, run, is_rank_zero=False),
        partial(saves, case, run),
        partial(measured, "save, another rank", partial(gather, run / "shards")),
        partial(measured, "status", partial(status, str(run))),
        partial(measured, "report", partial(report, [run])),
    ):
        for label, result in in_a_fork(action).items():
            print(f"  {label:<22}{result}", flush=True)
    shutil.rmtree(run)


def count_requests(case: Case, root: Path, proxy: Proxy, direct: str) -> Iterator[tuple[str, Counter[str]]]:
    name = f"{case.ranks}-{case.kept}"
    first, run, url = root / name, root / f"{name}-restored", f"s3://{BUCKET}/{name}"
    first.mkdir(), run.mkdir()
    write_checkpoints(case, first)
    paths = [path for path in (first / store.CHECKPOINTS).rglob("*") if path.is_file()]
    os.environ.update(environment(direct))
    # Nothing here reads a shard from the bucket, and deleting one takes a request whether it is there or not.
    paths = [path for path in paths if path.suffix != ".safetensors"]
    bucket.in_parallel(lambda path: bucket.upload(path, f"{url}/{path.relative_to(first)}"), paths)
    os.environ.update(environment(proxy.endpoint))

    def since_last() -> Counter[str]:
        seen, proxy.seen = proxy.seen, []
        return Counter("LIST" if "list-type" in each.query else each.method for each in seen)

    settings = [f"output={run}", f"checkpoint.remote={url}", f"checkpoint.keep_every={STEPS_APART}"]
    since_last()
    with restored(load_recipe("tiny", [*settings, "checkpoint.keep_last=3"]).recipe) as remote:
        remote.uploads.choose()
        yield "start on an empty disk", since_last()
        save_as_rank_zero(case, run, first / "shards", case.steps[-1] + 1)
        while step := remote.uploads.choose():
            send = partial(send_shards, store.step_folder(run, step), step_url(url, step))
            bucket.in_parallel(send, [[shard] for shard in remote.uploads.begin(step)])
            assert remote.uploads.commit(step, [])
        yield "save and rotation", since_last()
    since_last()
    with Path(os.devnull).open("w") as quiet, redirect_stdout(quiet):
        status(url)
    yield "status", since_last()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--bucket", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if not arguments.bucket:
            for name in arguments.cases:
                measure_on_disk(name, Path(folder))
            return
        with minio(Path(folder) / "minio") as port, Proxy(port) as proxy:
            for case in BUCKET_CASES:
                print(f"\n{case.ranks} ranks, {case.kept} kept")
                for label, counts in count_requests(case, Path(folder), proxy, f"http://127.0.0.1:{port}"):
                    print(f"  {label:<24}{counts.total():6} requests: {dict(counts)}", flush=True)


if __name__ == "__main__":
    main()
