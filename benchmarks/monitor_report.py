"""How long `pretrain report` and `status` take on a long run: python benchmarks/monitor_report.py [FOLDER]

The steps are made up, but the trainer's own code writes them, so their lines have the real size.
That takes a minute, so a FOLDER keeps them for the next time.
"""

import math
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from launcher.core.position import Position
from launcher.monitor.metrics import Gauges, Metrics
from launcher.monitor.sinks import JsonlSink
from launcher.monitor.timeline import EndEntry, StartEntry, Timeline, TrainEntry

STEPS = 1_000_000
BATCH_TOKENS = 4 * 2**20


def write_run(run: Path, steps: int) -> None:
    timeline, noise = Timeline(run), random.Random(0)
    sink = JsonlSink(run, timeline)
    metrics = Metrics([sink], 5e6, Gauges(memory={"rss_bytes": 9 * 10**9, "peak_tensor_bytes": 6 * 10**10}))
    for step in range(1, steps + 1):
        if step % 50_000 == 1:
            timeline.add(StartEntry(host="node", ranks=512, device="GPU", parameters=7 * 10**9))
            timeline.add(TrainEntry(step=step - 1, last_step=steps))
        loss = 1.7 + 9 / step**0.3
        metrics.step(
            Position(step=step, tokens=step * BATCH_TOKENS),
            batch_tokens=BATCH_TOKENS,
            loss=noise.gauss(loss, 0.03),
            grad_norm=noise.lognormvariate(-1, 0.3),
            lr=3e-4 * (0.55 + 0.45 * math.cos(math.pi * step / steps)),
            step_s=noise.gauss(2, 0.02),
            data_wait_s=noise.random() / 1000,
            epoch=4 * step / steps,
            loss_scale=None,
            skipped=False,
            extra={},
        )
        if step % 30 == 0:
            sink.system({"step": step, "cpu_percent": noise.gauss(30, 3), "gpu_power_w": noise.gauss(600, 9)})
        if step % min(500, steps) == 0:
            scores = {"eval_loss": loss, "eval_accuracy": 1 / loss, "eval_bits_per_byte": loss / 3}
            metrics.evaluation(step, scores, eval_s=5)
            metrics.samples(step, [{"prompt": "word " * 16, "text": "word " * 32}] * 2)
            metrics.saved(step, stall_s=1)
    timeline.add(EndEntry(status="finished", step=steps))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        run = Path(sys.argv[1] if len(sys.argv) > 1 else folder)
        if not (run / "metrics.jsonl").exists():
            run.mkdir(exist_ok=True)
            write_run(run, STEPS)
        print(f"{STEPS:,} steps, metrics.jsonl of {(run / 'metrics.jsonl').stat().st_size / 1e6:.1f} MB")
        for command in ("report", "status"):
            started = time.perf_counter()
            subprocess.run([sys.executable, "-m", "launcher", command, run], check=True, capture_output=True)
            print(f"pretrain {command}: {time.perf_counter() - started:.1f} s")
        print(f"report.html: {(run / 'report.html').stat().st_size / 1e6:.2f} MB")


if __name__ == "__main__":
    main()
