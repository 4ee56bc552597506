"""Imported once by the process that test ranks are forked from."""

import atexit
import gc
import os

os.environ["DS_ACCELERATOR"] = "cpu"
os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this as it is imported, which torch does if it can.
# Threads do not survive a fork, and three ranks share the cores anyway.
os.environ["OMP_NUM_THREADS"] = "1"

# The first engine would import these two, for seconds.
import deepspeed.module_inject.auto_ep_layer
import deepspeed.runtime.zero.muon.muon_optimizer  # noqa: F401
import pytest  # noqa: F401
import torch._dynamo  # noqa: F401
import transformers.models.auto.modeling_auto
import transformers.models.llama.modeling_llama  # noqa: F401  # Most of what any of its models imports.

import launcher.checkpoint.export
import launcher.engines.deepspeed
import launcher.engines.fsdp
import launcher.train.trainer  # noqa: F401

# DeepSpeed collects garbage dozens of times as it starts; spare it the imported modules.
gc.freeze()
atexit.register(gc.unfreeze)
