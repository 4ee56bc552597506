"""Find this process's rank and node, under any launcher."""

import os
import socket
from dataclasses import dataclass

from launcher.core.errors import InputError
from launcher.core.slurm import node_addresses, node_names

UPLOAD_GROUP = "uploads"
"""The name of the process group in which ranks wait for one another's uploads, however long those take."""


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1


def this_host() -> str:
    """Return this node's name in the host file or in Slurm, which may differ from its hostname."""
    return os.environ.get("PRETRAIN_NODE_NAME") or os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def claim_rank() -> Ranks:
    """Read the launcher's variables, and set those that torch and DeepSpeed expect and it left out."""
    env = os.environ
    if "RANK" in env:
        size = _number("WORLD_SIZE")
        # DeepSpeed's launcher says LOCAL_SIZE where torchrun says LOCAL_WORLD_SIZE.
        local_size = int(env.get("LOCAL_WORLD_SIZE", env.get("LOCAL_SIZE", "1")))
        ranks = Ranks(_number("RANK"), size, int(env.get("LOCAL_RANK", "0")), local_size)
    elif int(env.get("SLURM_STEP_NUM_TASKS", "1")) > 1:
        ranks = _under_srun()
    else:
        ranks = Ranks()
    if ranks.size > 1 and not (env.get("MASTER_ADDR") and env.get("MASTER_PORT")):
        raise InputError(f"{ranks.size} ranks need MASTER_ADDR and MASTER_PORT to meet. Use a launcher.")
    env.update(
        RANK=str(ranks.rank),
        WORLD_SIZE=str(ranks.size),
        LOCAL_RANK=str(ranks.local_rank),
        LOCAL_WORLD_SIZE=str(ranks.local_size),
    )
    return ranks


def _number(name: str) -> int:
    try:
        return int(os.environ[name])
    except (KeyError, ValueError):
        raise InputError(f"The environment names a rank, but {name} is not a number.") from None


def _under_srun() -> Ranks:
    env = os.environ
    counts: list[int] = []
    for group in env["SLURM_STEP_TASKS_PER_NODE"].split(","):  # such as 8(x3),4
        tasks, _, nodes = group.rstrip(")").partition("(x")
        counts += [int(tasks)] * int(nodes or 1)
    if "MASTER_ADDR" not in env:
        head = node_names(env["SLURM_STEP_NODELIST"])[0]
        env["MASTER_ADDR"] = "127.0.0.1" if len(counts) == 1 else node_addresses(head)[head]
    # Ranks cannot talk before they have a port. This one differs between jobs, and is below those
    # that the kernel hands out.
    env.setdefault(
        "MASTER_PORT", str(20000 + (_number("SLURM_JOB_ID") * 7 + _number("SLURM_STEP_ID")) % 9000)
    )
    size, local_size = _number("SLURM_STEP_NUM_TASKS"), counts[_number("SLURM_NODEID")]
    return Ranks(_number("SLURM_PROCID"), size, _number("SLURM_LOCALID"), local_size)
