"""What tests need from the system. Where it is missing they skip, but in CI they fail."""

import importlib.util
import os
import shutil
import sys
from pathlib import Path

import pytest


def require(condition, reason):
    if not condition:
        (pytest.fail if os.environ.get("PRETRAIN_REQUIRE_SYSTEM_TESTS") == "1" else pytest.skip)(reason)


def tool(name):
    """The path of a program, which may lie outside a user's PATH: a daemon, or a server from .ci/run."""
    found = shutil.which(name, path=f"{sys.prefix}/servers/bin:{os.environ['PATH']}:/usr/sbin:/sbin")
    require(found, f"{name} is not installed")
    return found


def require_module(name):
    require(importlib.util.find_spec(name), f"{name} is not installed")


def require_libaio():
    require(Path("/usr/include/libaio.h").exists(), "NVMe offload needs libaio-dev, which is not installed")
