"""A real Slurm of a few nodes on this machine."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil

from tests.launch.jobs import ROOT, wait_for
from tests.support.system import tool

SCRIPT = ROOT / "slurm/pretrain.sh"
_MINISLURM = Path(__file__).with_name("minislurm.sh")
_CONFIG = """
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
MinJobAge=36000
PartitionName=low Nodes=ALL PriorityTier=0 GraceTime=60 MaxTime=INFINITE State=UP
"""
_PORTS = 100
_ENDS = ("COMPLETED", "CANCELLED", "FAILED", "TIMEOUT", "NODE_FAIL", "PREEMPTED")


class Cluster:
    def __init__(self, folder):
        self._folder = Path(folder)
        self.env = {"SLURM_CONF": f"{folder}/slurm.conf", "PRETRAIN_PYTHON": sys.executable}

    def call(self, *command):
        done = subprocess.run(
            list(map(str, command)), env=os.environ | self.env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def sbatch(self, job, flags, arguments, script=SCRIPT):
        job.env |= self.env
        command = ["sbatch", "--parsable", f"--output={job.slurm_log}", *flags, script, *arguments]
        return job.start(*command).wait(0).out.strip()

    def field(self, number, name):
        words = self.call("scontrol", "--oneliner", "show", "job", number).split()
        return next(word.partition("=")[2] for word in words if word.startswith(f"{name}="))

    @contextmanager
    def slow_to_answer(self, node):
        slurmd = psutil.Process(int((self._folder / f"pid/slurmd-{node}.pid").read_text()))
        slurmd.suspend()
        try:
            yield
        finally:
            slurmd.resume()

    def wait_until_idle(self):
        """Also mends the nodes that an earlier test left down, so that one failure stays one."""
        if broken := self.call("sinfo", "--noheader", "--Node", "--states=down,drain", "--format=%N").split():
            self.call("scontrol", "update", f"NodeName={','.join(set(broken))}", "State=RESUME")
        states = partial(self.call, "sinfo", "--noheader", "--Node", "--format=%t")
        wait_for(lambda: set(states().split()) == {"idle"}, "idle nodes", states)

    def wait_until_over(self, number, job):
        """The job's final state, and the exit status of its script."""

        def is_over():
            time.sleep(0.25)  # Each question starts a program.
            return self.field(number, "JobState") in _ENDS

        wait_for(is_over, f"job {number} to end", job.output)
        return self.field(number, "JobState"), int(self.field(number, "ExitCode").partition(":")[0])


def _free_ports():
    """Below those that the kernel hands out, and apart from another cluster's on this machine."""
    for first in range(17000 + os.getpid() % 15 * _PORTS, 20000, _PORTS):
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", first))
            return first
    raise AssertionError("no free ports")


@contextmanager
def slurm_cluster(nodes=2, cpus=64, config=_CONFIG):
    for name in ("slurmctld", "slurmd", "sbatch", "munged"):
        tool(name)
    folder, first = tempfile.mkdtemp(prefix="slurm-", dir="/tmp"), _free_ports()  # short, for its sockets
    env = os.environ | {
        "MINISLURM_NODES": str(nodes),
        "MINISLURM_PORT": str(first),
        "MINISLURM_SRUN_PORTS": f"{first + 10}-{first + _PORTS - 1}",
        "MINISLURM_KILL_WAIT": "30",
        "MINISLURM_CPUS": str(cpus),
        "MINISLURM_EXTRA_CONF": config,
    }
    try:
        subprocess.run([_MINISLURM, "up", folder], env=env, check=True, stdout=subprocess.DEVNULL)
        yield Cluster(folder)
    finally:
        subprocess.run([_MINISLURM, "down", folder], env=env, check=False)
        shutil.rmtree(folder, ignore_errors=True)
