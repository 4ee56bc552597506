"""A run's final/, and whether the run has left everything that it should."""

import logging
from pathlib import Path

from launcher.checkpoint.export import default_dtype, export, is_export_of
from launcher.checkpoint.manifest import read_manifest
from launcher.monitor.results import says_finished
from launcher.monitor.timeline import End, read_timeline

log = logging.getLogger(__name__)

FINAL = "final"


def is_complete(run: Path, checkpoint: Path) -> bool:
    """Whether all that follows the last step was done for this checkpoint."""
    last = next(reversed(read_timeline(run)), None)
    ended = isinstance(last, End) and last.status == "finished" and says_finished(run, last)
    return ended and is_export_of(run / FINAL, checkpoint)


def write_final(run: Path, checkpoint: Path) -> None:
    if not is_export_of(run / FINAL, checkpoint):
        log.info("Writing the model to %s.", run / FINAL)
        export(checkpoint, run / FINAL, default_dtype(read_manifest(checkpoint)))
