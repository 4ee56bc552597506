"""Real launches, and the processes that they start. Each carries a mark by which it is found and ended."""

import json
import os
import secrets
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(sys.executable).parent
RUN_PY = ROOT / "launcher/run.py"
PRETRAIN = [sys.executable, "-m", "launcher"]
ENDLESS = "train.epochs=18000"
LATIN_1 = os.fsdecode(b"caf\xe9")
_RIGGED = Path(__file__).with_name("rigged")
PATIENCE_S = 480
"""For anything that should happen. No test measures time, so a loaded machine only makes them slower."""


def wait_for(condition, what, explain=str):
    deadline = time.monotonic() + PATIENCE_S
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}\n{explain()}"
        time.sleep(0.05)
    return result


def lines_of(path):
    """The whole lines of a JSON-lines file that is being written."""
    with suppress(FileNotFoundError, json.JSONDecodeError):
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]]
    return []


class Job:
    """All processes that descend from one command, on whichever node."""

    def __init__(self, run, env=None):
        self.run, self._mark = Path(run), secrets.token_hex(8)
        # The prefix takes the mark over ssh.
        self.env = os.environ | {"PRETRAIN_TEST_MARK": self._mark, "OMP_NUM_THREADS": "1"} | (env or {})
        self.env.pop("PYTHONDONTWRITEBYTECODE", None)  # Each of its processes would compile the launcher.
        self.process = None
        self._orders = self.run.with_name(f"{self._mark}.orders")
        self._logs = self.run.with_name(f"{self._mark}.out"), self.run.with_name(f"{self._mark}.err")

    def rig(self, *, scripted):
        """Have the ranks obey `order`, and if `scripted` train no model. See rigged/sitecustomize.py."""
        self._orders.mkdir()
        path = os.pathsep.join(filter(None, [str(_RIGGED), self.env.get("PYTHONPATH")]))
        self.env |= {"PYTHONPATH": path, "PRETRAIN_TEST_ORDERS": str(self._orders)}
        self.env["PRETRAIN_TEST_SCRIPTED"] = "1" * scripted
        return self

    def obeying(self, other):
        """Be another node of that job, whose ranks take the same orders."""
        self._orders = other._orders
        self.env["PRETRAIN_TEST_ORDERS"] = str(other._orders)
        return self

    def order(self, action, phase, *, rank, step="any"):
        draft = self._orders / "draft"
        draft.write_text(action)
        return draft.rename(self._orders / f"{phase}-{rank}-{step}")

    def reach(self, order):
        self.until(order.with_suffix(".reached").exists, f"a rank to reach {order.name}")

    def finish(self):
        """Make the next step of a scripted run its last."""
        (self._orders / "finish").touch()
        return self

    def team(self):
        """What each rank of a scripted run's latest attempt said about itself."""
        first = json.loads((self._orders / "rank-0.json").read_text())
        return [json.loads((self._orders / f"rank-{n}.json").read_text()) for n in range(first["size"])]

    def saved(self):
        """The steps of the checkpoints, which must all be whole."""
        folders = sorted(self.run.glob("checkpoints/step-*"))
        assert all((folder / "manifest.json").exists() for folder in folders), folders
        return [int(folder.name.removeprefix("step-")) for folder in folders]

    def says(self, text):
        self.until(lambda: text in self.output(), repr(text))

    def until(self, condition, what):
        """`wait_for`, but it fails as soon as the job has."""

        def checked():
            failed = self.process.poll() or self.story()[-1:] == ["give_up"]
            result = condition()
            assert result or not failed, f"ended before {what}\n{self.output()}"
            return result

        return wait_for(checked, what, self.output)

    def start(self, *command, cwd=None):
        with self._logs[0].open("w") as out, self._logs[1].open("w") as err:
            self.process = subprocess.Popen(
                list(map(str, command)),
                env=self.env,
                cwd=cwd or self.run.parent,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
                # A shell's background jobs, as in CI, inherit an ignored SIGINT.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
        return self

    @property
    def out(self):
        return self._logs[0].read_text()

    @property
    def err(self):
        return self._logs[1].read_text()

    @property
    def slurm_log(self):
        return self.run.with_name(f"{self._mark}.slurm")

    def output(self):
        logs = [*self._logs, self.slurm_log, *self.run.glob("logs/*.out")]
        return "".join(log.read_text() for log in logs if log.exists())

    def wait(self, status):
        wait_for(lambda: self.process.poll() is not None, "the command to end", self.output)
        assert self.process.returncode == status, self.output()
        return self

    def events(self, name=None):
        return [each for each in lines_of(self.run / "events.jsonl") if name in (None, each["event"])]

    def story(self):
        return [each["event"] for each in self.events()]

    def next_step(self, after=None, at_least=1):
        """Wait for a step that ends after the given time, by default now."""
        after = after or time.time()

        def found():
            records = [each for each in lines_of(self.run / "metrics.jsonl") if "loss" in each]
            return next((r for r in records if r["time"] > after and r["step"] >= at_least), None)

        return self.until(found, "a step")

    def recovered(self, count, name="restart"):
        """Wait for the first step after that many restarts."""
        self.until(lambda: len(self.events(name)) >= count, f"{name} {count}")
        return self.next_step(after=self.events(name)[count - 1]["time"])

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("PRETRAIN_TEST_MARK") == self._mark:
                    found.append(process)
        return found

    def daemon(self, node=None):
        """On the node of that name, or the only one."""
        for process in self.processes():
            with suppress(psutil.Error):
                is_daemon = _is_node_process(process) and not _is_node_process(process.parent())
                env = process.environ()
                if is_daemon and node in (None, env.get("SLURMD_NODENAME"), env.get("TEST_NODE")):
                    return process
        raise AssertionError(f"no daemon on {node}\n{self.output()}")

    def torchrun(self, node=None):
        return self.daemon(node).children()[0]

    def ranks(self, node=None):
        return sorted(
            self.torchrun(node).children(), key=lambda process: (process.create_time(), process.pid)
        )

    def assert_none_left(self):
        wait_for(lambda: not self.processes(), "all processes to end", lambda: str(self.processes()))

    def end(self):
        for process in self.processes():
            with suppress(psutil.Error):
                process.kill()
        if self.process:
            self.process.kill()
            self.process.wait()


def _is_node_process(process):
    return process.cmdline()[1:4] == ["-P", "-m", "launcher.cli.node"]
