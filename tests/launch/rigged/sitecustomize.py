"""Python imports this at start-up in every process of a `Job`, on whichever node.

It makes ranks obey the test's orders. With PRETRAIN_TEST_SCRIPTED it also puts `scripted.py` in the
trainer's place, which spares each node most of its imports. Everything in launcher/launch stays real.
"""

# ruff: noqa: E402
import gc
import os
import sys
import threading
import time
import types
from pathlib import Path

# As `pretrain` does before its imports, which the ones below would otherwise precede.
gc.set_threshold(100_000)
os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "true")

from launcher.checkpoint import lease
from launcher.core import heartbeat
from launcher.core.errors import InputError, MissingGpu, OutOfMemory
from launcher.launch import hosts, messages, policy, watch, watchdog

ORDERS = Path(os.environ["PRETRAIN_TEST_ORDERS"])
_begin = watch.RankMonitor.begin


def obey(order, supervision):
    action = order.read_text()
    order.with_suffix(".reached").touch()
    match action:
        case "wait for a stop" | "block":
            while order.exists() and (action == "block" or not supervision.stop_requested):
                time.sleep(0.02)
        case "work":
            while order.exists():
                heartbeat.advance()
                time.sleep(0.02)
        case "raise once":
            order.unlink()
            raise ZeroDivisionError("ordered by the test")
        case "raise":
            raise ZeroDivisionError("ordered by the test")
        case "refuse":
            raise InputError("The test refuses this.")
        case "lose a GPU":
            if os.environ["PRETRAIN_NODE_NAME"] == os.environ.get("PRETRAIN_TEST_SICK", "node2"):
                raise MissingGpu("The test took one away.")
        case "run out of memory once":
            order.unlink()
            raise OutOfMemory("The test took the memory.")
        case "never exit":
            threading.Thread(target=threading.Event().wait).start()


def begin(self, phase, step=None):
    _begin(self, phase, step)
    for name in (f"{phase}-{os.environ['RANK']}-{step}", f"{phase}-{os.environ['RANK']}-any"):
        if (ORDERS / name).exists():
            obey(ORDERS / name, self)


watch.RankMonitor.begin = begin
watchdog.EXIT_LIMIT_S = float(os.environ.get("PRETRAIN_TEST_EXIT_LIMIT_S", watchdog.EXIT_LIMIT_S))
policy.BACK_OFF_S = (0.0, float(os.environ.get("PRETRAIN_TEST_BACK_OFF_S", 0)))
watch._ASK_SLURM_EVERY_S = float(os.environ.get("PRETRAIN_TEST_ASK_EVERY_S", watch._ASK_SLURM_EVERY_S))
hosts.CONNECT_TIMEOUT_S = int(os.environ.get("PRETRAIN_TEST_CONNECT_S", hosts.CONNECT_TIMEOUT_S))
lease.LAPSE_S = float(os.environ.get("PRETRAIN_TEST_LAPSE_S", lease.LAPSE_S))
messages.LINGER_S = float(os.environ.get("PRETRAIN_TEST_LINGER_S", messages.LINGER_S))

if loads := os.environ.get("PRETRAIN_TEST_LOADS"):
    from launcher.recipe import load

    def note_load(self, *arguments, _init=load.LoadedRecipe.__init__, **keywords):
        with Path(loads).open("a") as file:
            print(os.environ.get("RANK", "supervisor"), file=file)
        _init(self, *arguments, **keywords)

    load.LoadedRecipe.__init__ = note_load

if os.environ.get("PRETRAIN_TEST_SCRIPTED"):
    import scripted

    from launcher.train import resume

    resume.open_latest = lambda *_: None  # Its checkpoints hold no tensors.
    sys.modules["launcher.train.trainer"] = scripted
    # The last is a third of `import torch`, and only a model has meta tensors.
    for name in ("launcher.engines.fsdp", "torch._dynamo", "torch._meta_registrations"):
        sys.modules[name] = types.ModuleType(name)
