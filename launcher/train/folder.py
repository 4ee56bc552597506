"""A run's final/, and whether the run has left everything that it should."""

import logging
from pathlib import Path

from launcher.checkpoint.export import default_dtype, export, is_export_of
from launcher.checkpoint.export_folder import model_in
from launcher.checkpoint.manifest import read_manifest
from launcher.checkpoint.saved import Saved
from launcher.errors import InputError
from launcher.monitor.results import says_finished
from launcher.monitor.timeline import End, read_timeline
from launcher.train.final_model import FINAL, identify

log = logging.getLogger(__name__)


def is_complete(run: Path, checkpoint: Path) -> bool:
    """Whether all that follows the last step was done for this checkpoint."""
    last = next(reversed(read_timeline(run)), None)
    ended = isinstance(last, End) and last.status == "finished" and says_finished(run, last)
    return ended and is_export_of(run / FINAL, checkpoint)


def write_final(run: Path, checkpoint: Path, *, force: bool) -> None:
    if is_export_of(run / FINAL, checkpoint):
        return
    manifest, model = read_manifest(checkpoint), model_in(run / FINAL)
    # The start has checked this too, but that may be weeks ago.
    if model and not force and not model.is_from(identify(run, Saved(checkpoint, manifest))):
        raise InputError(
            f"The run is trained and saved, but {run / FINAL} now holds the model of another run. "
            "Move that away or add --force, and run the same command again."
        )
    log.info("Writing the model to %s.", run / FINAL)
    export(checkpoint, run / FINAL, default_dtype(manifest))
