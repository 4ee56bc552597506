"""`pretrain verify` and `pretrain export`."""

import re
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from launcher.cli.options import RunOrCheckpoint
from launcher.errors import InputError

_UNITS = {
    "": 1,
    "k": 10**3,
    "m": 10**6,
    "g": 10**9,
    "t": 10**12,
    "ki": 2**10,
    "mi": 2**20,
    "gi": 2**30,
    "ti": 2**40,
}


class ExportDtype(StrEnum):
    FP32 = "fp32"
    BF16 = "bf16"


def verify(run: RunOrCheckpoint) -> None:
    """Check the checksums and coverage of checkpoints, and show what each holds.

    Example: pretrain verify runs/tiny
    """
    from launcher.checkpoint.verify import verify as verify_checkpoints

    verify_checkpoints(run, typer.echo)


def export(
    run: RunOrCheckpoint,
    out: Annotated[
        Path, typer.Argument(metavar="OUT", help="A new or empty folder, or an earlier export of this run.")
    ],
    dtype: Annotated[
        ExportDtype | None,
        typer.Option(case_sensitive=False, help="Default: fp32 for a run in fp32, and otherwise bf16."),
    ] = None,
    max_shard_size: Annotated[
        str, typer.Option(help="The largest weights file, such as 500MB or 2GiB.")
    ] = "5GB",
    force: Annotated[
        bool, typer.Option("--force", help="Replace another run's export, or that of a later step.")
    ] = False,
) -> None:
    """Write a Hugging Face model folder: the newest weights, or the best after an early stop.

    Example: pretrain export runs/tiny models/tiny --dtype bf16
    """
    from launcher.checkpoint.export_folder import check_supersedes
    from launcher.checkpoint.saved import open_final

    max_shard_bytes = _parse_size(max_shard_size)
    saved = open_final(run)
    if not force:
        check_supersedes(out, saved.folder, saved.manifest)

    # Imports torch, which a mistyped argument should not have to wait for.
    from launcher.checkpoint import export as exporter

    chosen = exporter.default_dtype(saved.manifest)
    if dtype is not None:
        chosen = "fp32" if dtype is ExportDtype.FP32 else "bf16"
    exporter.export(saved.folder, out, chosen, max_shard_bytes)
    typer.echo(f"Exported step {saved.manifest.position.step:,} of {run} to {out}, in {chosen}.")


def _parse_size(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?) *([kmgt]i?|)b?", text.strip().lower())
    size = int(float(match[1]) * _UNITS[match[2]]) if match else 0
    if size < 1:
        raise InputError(f"--max-shard-size is {text!r}, which is not a size. Write it as 500MB or 2GiB.")
    return size
