"""How long training waits for a save with and without a bucket, and what a resume reads from one.

    python -m benchmarks.checkpoint_bucket

Two ranks train a model of 24M parameters. MinIO runs on this machine, behind a proxy that adds 50 ms to
each request. The run saves four times. Four ranks read the checkpoint twice over, because a piece is read
whole to verify it, and each holds two of those ranks' rows.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support.bucket import BUCKET, Proxy, environment, minio

LATENCY_S = 0.05
SETTINGS = [
    *(
        "model.hidden=512",
        "model.layers=8",
        "model.ffn=1408",
        "data.seq_len=16",
        "parallel.engine=fsdp",
        "train.device=cpu",
    ),
    *("train.steps=60", "train.global_batch=4", "checkpoint.every=10", "log.report=false", "eval.samples=0"),
]


def train(run: Path, *flags: str) -> None:
    command = [sys.executable, "-m", "launcher", "run", "--recipe=tiny", *flags]
    command += [f"--set={each}" for each in (*SETTINGS, f"output={run}")]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 75, done.stderr


def column(path: Path, key: str) -> list[float]:
    lines = map(json.loads, path.read_text().splitlines())
    return [line[key] for line in lines if key in line]


def main() -> None:
    with tempfile.TemporaryDirectory() as name, minio(Path(name) / "minio") as port, Proxy(port) as proxy:
        folder, remote = Path(name), f"--set=checkpoint.remote=s3://{BUCKET}/run"
        os.environ.update(environment(proxy.endpoint))
        proxy.fault = lambda request: time.sleep(LATENCY_S)
        for label, flags in (("disk", []), ("bucket", [remote])):
            train(folder / label, "--nproc=2", "--stop-after=40", *flags)
            stalls = column(folder / label / "timeline.jsonl", "stall_s")
            print(f"{label}: a save stalls {statistics.median(stalls):.3f} s, at most {max(stalls):.3f} s")

        size = sum(
            path.stat().st_size for path in folder.glob("bucket/checkpoints/step-000040/*.safetensors")
        )
        for ranks in (2, 4):
            shutil.rmtree(folder / "bucket")
            proxy.seen.clear()
            train(folder / "bucket", f"--nproc={ranks}", "--stop-after=40", remote)
            read = sum(each.sent_bytes for each in proxy.seen if each.key.endswith(".safetensors"))
            print(f"{ranks} ranks with an empty disk read {read / size:.2f} times its {size / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
