"""Everything that needs a GPU, within ten minutes, into one JSON file. Run it from a checkout.

    python -m benchmarks.gpu [--out gpu.json] [--minutes 10] [--only tests]

Each part runs in a process of its own and has a share of the time, so one that fails or hangs costs only
itself. What is not installed is skipped by name. `--rehearse` runs the same code on a CPU, at toy sizes.
"""

import argparse
import importlib.metadata
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import psutil

ROOT = Path(__file__).parents[1]
PACKAGES = ("torch", "deepspeed", "transformers", "accelerate", "triton", "torchao", "liger-kernel", "litgpt")
Results = Iterator[tuple[str, Any]]


def tests(rehearsal: bool) -> Results:
    files = [
        "tests/gpu",
        "tests/kernels/test_triton.py",
        "tests/kernels/test_experts.py",
        "tests/model/test_attention.py",
        "tests/engines/test_fp8_and_triton.py",
        "tests/train/test_tuning.py",
    ]
    for file in ["tests/model/test_attention.py"] if rehearsal else files:
        with tempfile.TemporaryDirectory() as folder:
            chosen = ["-k", "dtype0"] if rehearsal else []
            report = Path(folder, "tests.xml")
            subprocess.run(
                [
                    sys.executable,
                    "-m",
                    "pytest",
                    "-q",
                    "--all",
                    "-m",
                    "device",
                    *chosen,
                    f"--junitxml={report}",
                    file,
                ]
            )
            for case in ElementTree.parse(report).iter("testcase"):
                problems = [f"{each.tag}: {each.get('message')}" for each in case if each.get("message")]
                yield case.get("name", ""), problems[0] if problems else "passed"


def memory(rehearsal: bool) -> Results:
    from benchmarks import planner_memory as planner

    lines = [
        "balanced fsdp 3 1 bf16 2 compile",
        "balanced deepspeed 3 1 bf16 2",
        "vocabulary fsdp 3 1 bf16 1 full",
    ]
    for line in ["weights fsdp 0 1 fp32 1"] if rehearsal else lines:
        case = planner.case(line) if rehearsal else planner.case(line).on_gpu()
        yield (
            line,
            {
                "planned_bytes": planner.planned(case)["peak_bytes"],
                "measured_bytes": planner.measured_bytes(case),
            },
        )


def kernels(rehearsal: bool) -> Results:
    import torch

    from benchmarks.kernels import SIZES, compare

    if importlib.util.find_spec("liger_kernel") is None:
        yield "Liger", {"skipped": "liger-kernel is not installed"}
    for name in ("cross-entropy", "distillation", "rms_norm", "rope", "swiglu"):
        if rehearsal:
            yield from compare(torch.device("cpu"), (64, 64, 257), name, "eager|fused").items()
        else:
            yield from compare(torch.device("cuda"), SIZES["cuda"], name).items()


def throughput(rehearsal: bool) -> Results:
    from benchmarks.throughput import compare

    if rehearsal:
        yield "tiny", compare("tiny", ["train.compile=false", "train.steps=6"], only="FSDP2|litgpt")
        return
    for shape in ("1b", "125m"):
        yield shape, compare(shape, [], only="stage 0|compiled")


# Each part's function, its share of the time, and what it cannot do without.
PARTS = {
    "tests": (tests, 0.35, ("pytest", "deepspeed", "transformers")),
    "memory": (memory, 0.15, ("pytest", "deepspeed")),
    "kernels": (kernels, 0.15, ()),
    "throughput": (throughput, 0.35, ("deepspeed",)),
}


def run_part(name: str, seconds: float, rehearsal: bool) -> dict[str, Any]:
    """Results are written as they come, so those before a timeout are kept."""
    if missing := [module for module in PARTS[name][2] if importlib.util.find_spec(module) is None]:
        return {"skipped": f"{', '.join(missing)} not installed"}
    env = os.environ | {"PRETRAIN_TEST_DEVICE": "cpu" if rehearsal else "cuda"}
    with tempfile.NamedTemporaryFile("r") as lines:
        command = [sys.executable, "-m", "benchmarks.gpu", f"--part={name}", f"--out={lines.name}"]
        process = psutil.Popen([*command, *["--rehearse"] * rehearsal], cwd=ROOT, env=env, stdout=sys.stderr)
        try:
            problem = f"exited with status {status}" if (status := process.wait(seconds)) else None
        except psutil.TimeoutExpired:
            for each in [process, *process.children(recursive=True)]:
                with suppress(psutil.Error):
                    each.kill()
            problem = f"ran out of its {seconds:.0f} s"
        return {"results": dict(map(json.loads, lines)), **({"failed": problem} if problem else {})}


def version(package: str) -> str | None:
    with suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(package)
    return None


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, default=Path("gpu.json"))
    parser.add_argument("--minutes", type=float, default=9.5)
    parser.add_argument("--only", action="append", choices=PARTS)
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--part", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.part:
        with flags.out.open("w", buffering=1) as file:
            for pair in PARTS[flags.part][0](flags.rehearse):
                print(json.dumps(pair), file=file)
        return

    import torch

    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    if not gpus and not flags.rehearse:
        parser.error("torch sees no GPU. --rehearse runs on a CPU.")
    report: dict[str, Any] = {"gpus": gpus, "rehearsal": flags.rehearse}
    report["versions"] = {package: version(package) for package in PACKAGES}
    names, deadline = flags.only or list(PARTS), time.monotonic() + 60 * flags.minutes
    for number, name in enumerate(names):
        # What earlier parts have left over is shared among the rest.
        share = PARTS[name][1] / sum(PARTS[later][1] for later in names[number:])
        report[name] = run_part(name, share * (deadline - time.monotonic()), flags.rehearse)
        flags.out.write_text(json.dumps(report, indent=2) + "\n")
    failed = [name for name in names if "failed" in report[name]]
    failed += [
        name
        for name, said in report.get("tests", {}).get("results", {}).items()
        if said.startswith(("fail", "error"))
    ]
    print(f"Wrote {flags.out}." + (f" These failed: {', '.join(failed)}." if failed else ""))
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
