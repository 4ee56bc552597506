"""Nodes from a host file in the format of DeepSpeed or MPI, reached over ssh."""

import os
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from launcher.errors import InputError
from launcher.launch.nodes import Host, keeper_command
from launcher.recipe.document import read_text

CONNECT_TIMEOUT_S = 20

_LINE = re.compile(r"(?P<name>\w[\w.:@%-]*)(?P<rest>(\s.*)?)", re.ASCII)
_MPICH_COUNT = re.compile(r"([^:]+):(\d+)")
_MOST_SLOTS = 9999
# Open MPI's spellings, and the keys that say nothing about ranks.
_KEYS = {"count": "slots", "cpu": "slots", "username": "user", "slots_max": "max_slots"}
_KNOWN_KEYS = ("slots", "max_slots", "user", "port", "binding", "ifhn")
_FORWARDED = re.compile(
    r"(NCCL|GLOO|TORCH\w*|PYTORCH|TRITON|CUDA|CUBLAS|CUDNN|UCX|FI|OMP|MKL|DS|HF|TOKENIZERS|WANDB|PRETRAIN)_\w+"
    r"|PATH|LD_LIBRARY_PATH|PYTHON\w+|XDG_CACHE_HOME|SSL_CERT_FILE|REQUESTS_CA_BUNDLE|(?i:(https?|no)_proxy)"
)
_OWN_TO_A_NODE = ("CUDA_VISIBLE_DEVICES",)


@dataclass(frozen=True)
class HostEntry:
    slots: int | None
    port: int | None = None
    adds_up: bool = False
    """Whether the host may have further lines, whose ranks MPI adds. DeepSpeed refuses them."""


def read_hostfile(path: Path) -> dict[str, HostEntry]:
    """The hosts that get ranks, in the file's order."""
    hosts: dict[str, HostEntry] = {}
    for number, line in enumerate(read_text(path, "host file").split("\n"), start=1):
        if not (text := re.split(r"#|//", line)[0].strip()):
            continue
        if (parsed := _parse_line(text)) is None:
            raise InputError(f"{path}:{number}: {text!r} is not a host. Write `node1` or `node1 slots=8`.")
        name, entry = parsed
        if earlier := hosts.get(name):
            if not (earlier.adds_up and entry.adds_up):
                raise InputError(f"{path}:{number}: {name} is listed twice. Give it one line, with slots=N.")
            counts = (1 if each.slots is None else each.slots for each in (earlier, entry))
            entry = replace(earlier, slots=sum(counts))
        hosts[name] = entry
    if not (used := {name: entry for name, entry in hosts.items() if entry.slots != 0}):
        raise InputError(f"{path} names no host. Write a line such as `node1 slots=8` for each.")
    return used


def _parse_line(text: str) -> tuple[str, HostEntry] | None:
    if not (line := _LINE.fullmatch(text)):
        return None
    name, words = line["name"], re.sub(r"\s*=\s*", "=", line["rest"]).split()
    keys = {key.replace("-", "_"): value for key, _, value in (word.partition("=") for word in words)}
    keys = {_KEYS.get(key, key): value for key, value in keys.items()}
    # DeepSpeed ignores whatever follows the slots. Elsewhere an unknown word may be a mistyped count.
    if "slots" not in keys and not keys.keys() <= set(_KNOWN_KEYS):
        return None
    slots, port = keys.get("slots", keys.get("max_slots")), keys.get("port")
    adds_up = slots is None
    if slots and (digits := re.match(r"[0-9]+", slots)):
        slots = digits[0]
    if mpich := _MPICH_COUNT.fullmatch(name):
        if slots is not None:
            return None  # The number may be a port.
        name, slots = mpich.groups()
    if any(not re.fullmatch(r"[0-9]{1,5}", each) for each in (slots, port) if each is not None):
        return None
    if user := keys.get("user"):
        name = f"{user}@{name}"
    if not _LINE.fullmatch(name) or int(slots or 0) > _MOST_SLOTS:
        return None
    return name, HostEntry(None if slots is None else int(slots), int(port) if port else None, adds_up)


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
            entry.slots or default_slots,
            command=[*ssh, *(["-p", str(entry.port)] if entry.port else []), name, remote],
            env=env,
            advice=f"Check that `ssh {name}` needs no password, and that the node has {Path.cwd()} "
            f"and {keeper_command(task)[0]}.",
        )
        for name, entry in read_hostfile(path).items()
    ]
