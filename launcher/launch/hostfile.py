"""Nodes from a host file in DeepSpeed's format, reached over ssh."""

import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path

from launcher.errors import InputError
from launcher.launch.nodes import Host, keeper_command

CONNECT_TIMEOUT_S = 20

_LINE = re.compile(r"(?P<name>\w[\w.:@-]*)(\s+slots=(?P<slots>[1-9]\d{0,3}))?", re.ASCII)
_FORWARDED = re.compile(
    r"(NCCL|GLOO|TORCH\w*|PYTORCH|TRITON|CUDA|CUBLAS|CUDNN|UCX|FI|OMP|MKL|DS|HF|TOKENIZERS|WANDB|PRETRAIN)_\w+"
    r"|PATH|LD_LIBRARY_PATH|PYTHON\w+|XDG_CACHE_HOME|SSL_CERT_FILE|REQUESTS_CA_BUNDLE|(?i:(https?|no)_proxy)"
)
_OWN_TO_A_NODE = ("CUDA_VISIBLE_DEVICES",)


def read_hostfile(path: Path) -> dict[str, int | None]:
    """Each host's slots, in the file's order."""
    try:
        lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    except OSError as error:
        raise InputError(f"The host file {path} cannot be read: {error.strerror}.") from None
    hosts: dict[str, int | None] = {}
    for number, line in enumerate(lines, start=1):
        if not (text := line.partition("#")[0].strip()):
            continue
        if not (match := _LINE.fullmatch(text)):
            raise InputError(f"{path}:{number}: {text!r} is not a host. Write `node1` or `node1 slots=8`.")
        if match["name"] in hosts:
            raise InputError(
                f"{path}:{number}: {match['name']} is listed twice. Give it one line, with slots=N."
            )
        hosts[match["name"]] = int(match["slots"]) if match["slots"] else None
    if not hosts:
        raise InputError(f"{path} names no host. Write a line such as `node1 slots=8` for each.")
    return hosts


def forwarded(env: Mapping[str, str]) -> dict[str, str]:
    """The variables that steer the libraries, and those that PRETRAIN_FORWARD names."""
    asked = env.get("PRETRAIN_FORWARD", "").replace(",", " ").split()
    return {
        name: value
        for name, value in env.items()
        if name in asked or (_FORWARDED.fullmatch(name) and name not in _OWN_TO_A_NODE)
    }


def ssh_hosts(path: Path, default_slots: int, task: str) -> list[Host]:
    ssh = [*shlex.split(os.environ.get("PRETRAIN_SSH") or "ssh"), "-T", "-o", "BatchMode=yes"]
    ssh += ["-o", f"ConnectTimeout={CONNECT_TIMEOUT_S}"]
    env = forwarded(os.environ)
    # These are read before Python runs any of our code, and hold no secret.
    early = [f"{name}={env[name]}" for name in ("LD_LIBRARY_PATH", "PYTHONPATH") if name in env]
    remote = f"cd {shlex.quote(str(Path.cwd()))} && exec {shlex.join(['env', *early, *keeper_command(task)])}"
    return [
        Host(
            name,
            slots or default_slots,
            command=[*ssh, name, remote],
            env=env,
            advice=f"Check that `ssh {name}` needs no password, and that the node has {Path.cwd()} "
            f"and {keeper_command(task)[0]}.",
        )
        for name, slots in read_hostfile(path).items()
    ]
