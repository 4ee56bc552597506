"""Compiled graphs that outlast a node. torch keeps them in /tmp, which a requeued job does not get back.

They are code, so they live in the user's own cache folder, and never in a run's, which may be anyone's.
"""

import logging
import os
from pathlib import Path

import torch

from launcher.data.cache import cache_folder, name_for
from launcher.recipe.schema import Recipe

log = logging.getLogger(__name__)

_KEPT_FILES = 64


class CompileCache:
    """torch checks each graph in a bundle against what it is asked to compile, so a stale one is harmless."""

    def __init__(self, recipe: Recipe, device: torch.device) -> None:
        layout = {"precision", "micro_batch", "activation_checkpointing", "loss", "kernels"}
        about = recipe.model_dump(include={"model": True, "parallel": True, "distill": True, "train": layout})
        card = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
        # A graph is compiled for one of a node's devices.
        name = name_for(
            [about, recipe.data.seq_len, recipe.data.mask_documents, torch.__version__, card, device.index]
        )
        self._path: Path = cache_folder(None).with_name("compiled") / name

    def load(self) -> None:
        """Every rank calls this before the first step."""
        try:
            torch.compiler.load_cache_artifacts(self._path.read_bytes())
        except Exception as error:  # Whatever is wrong with it, compiling anew is right.
            log.debug("No compiled graphs were taken from %s: %r", self._path, error)

    def save(self) -> None:
        """One rank for each of a node's devices calls this, after the first step."""
        try:
            if (bundle := torch.compiler.save_cache_artifacts()) is None:
                return
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            draft = self._path.with_suffix(f".{os.getpid()}")
            draft.write_bytes(bundle[0])
            draft.replace(self._path)
            for stale in sorted(self._path.parent.iterdir(), key=os.path.getmtime)[:-_KEPT_FILES]:
                stale.unlink(missing_ok=True)
        except OSError as error:
            log.warning("Compiled graphs cannot be kept in %s (%s).", self._path.parent, error.strerror)
