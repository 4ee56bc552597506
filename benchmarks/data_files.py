"""Time the commands of a run whose source has very many small files, and follow their memory.

python benchmarks/data_files.py [--files 200 20000 200000]

Each file holds one line of JSON. The model is tiny and has one rank, so what grows with the files is the
data's bookkeeping. A command's time also depends on how many of the files are still in the page cache.
"""

import argparse
import contextlib
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from launcher.core.errors import EXIT_STOPPED

FILES_IN_A_FOLDER = 1000
RECIPE = """
output: run
model: {layers: 1, hidden: 32, heads: 2, ffn: 64}
data: {tokenizer: bytes, seq_len: 64, cache: cache, sources: {web: web}}
train: {steps: 10, global_batch: 4, precision: fp32, compile: false, device: cpu}
parallel: {engine: fsdp}
log: {tensorboard: false, report: false}
"""


class Usage(NamedTuple):
    started: float
    took_s: float
    cpu_s: float
    peak_bytes: int
    """Of the command's largest process."""


def write_source(folder: Path, count: int) -> None:
    for number in range(count):
        path = folder / f"web/{number // FILES_IN_A_FOLDER:04d}/page-{number:07d}.jsonl"
        if number % FILES_IN_A_FOLDER == 0:
            path.parent.mkdir(parents=True)
        path.write_text(json.dumps({"text": f"Page {number} of {count}. " * 10}) + "\n")
    time.sleep(2)  # The hash of a file that is younger than this is not remembered.


def pretrain(folder: Path, *arguments: str) -> Usage:
    before, started, peak_bytes = resource.getrusage(resource.RUSAGE_CHILDREN), time.time(), 0
    command = [sys.executable, "-m", "launcher", *arguments]
    with (
        tempfile.TemporaryFile("w+") as output,
        psutil.Popen(command, cwd=folder, stdout=output, stderr=output) as process,
    ):
        while process.poll() is None:
            with contextlib.suppress(psutil.Error, subprocess.TimeoutExpired):
                peak_bytes = max(peak_bytes, *map(peak_of, [process, *process.children(recursive=True)]))
                process.wait(0.05)
        if process.returncode not in (0, EXIT_STOPPED):
            output.seek(0)
            sys.exit(output.read())
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu_s = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return Usage(started, time.time() - started, cpu_s, peak_bytes)


def peak_of(process: psutil.Process) -> int:
    with contextlib.suppress(OSError, IndexError):  # It may have ended.
        return 1024 * int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0])
    return 0


def records(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def measure(folder: Path, count: int) -> dict[str, str]:
    write_source(folder, count)
    (folder / "recipe.yaml").write_text(RECIPE)
    run, figures = folder / "run", {}

    def note(name: str, seconds: float, usage: Usage) -> None:
        figures[name] = f"{seconds:.1f} s, {usage.peak_bytes / 1e6:,.0f} MB"
        print(f"{count:,} files. {name}: {figures[name]}", file=sys.stderr)

    usage = pretrain(folder, "prepare", "--recipe=recipe.yaml")
    note("`pretrain prepare`", usage.took_s, usage)
    figures["Its CPU time"] = f"{usage.cpu_s:.1f} s"
    for step, name in enumerate(
        ("First start, to the end of step 1", "Resume, to the end of its first step"), 1
    ):
        usage = pretrain(folder, "run", "--recipe=recipe.yaml", "--nproc=1", f"--stop-after={step}")
        ended = next(each["time"] for each in records(run / "metrics.jsonl") if each["step"] == step)
        note(name, ended - usage.started, usage)
    *_, save = (each for each in records(run / "timeline.jsonl") if each["event"] == "save")
    figures["A save's stall"] = f"{save['stall_s']:.3f} s"
    for command in ("status", "report"):
        usage = pretrain(folder, command, "run")
        note(f"`pretrain {command}`", usage.took_s, usage)

    sizes = {path: path.stat().st_size for path in run.rglob("*") if path.is_file()}
    listing = max(size for path, size in sizes.items() if path.name.startswith("source-files-"))
    others = sum(size for path, size in sizes.items() if "checkpoints" not in path.relative_to(run).parts)
    figures["The list of files in each checkpoint"] = f"{listing / 1e3:,.0f} kB"
    figures["The run's folder, without checkpoints"] = f"{others / 1e3:,.0f} kB"
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, nargs="+", default=[200, 20_000, 200_000])
    columns = {}
    for count in parser.parse_args().files:
        with tempfile.TemporaryDirectory() as folder:
            columns[f"{count:,} files"] = measure(Path(folder), count)
    print("| |", " | ".join(columns), "|")
    print("|---" * (len(columns) + 1) + "|")
    for name in next(iter(columns.values())):
        print("|", " | ".join([name, *(figures[name] for figures in columns.values())]), "|")


if __name__ == "__main__":
    main()
