"""`pretrain verify`, `export`, `eval` and `generate`."""

import json
import math
import re
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from launcher.cli.options import RunOrCheckpoint
from launcher.core.errors import InputError

if TYPE_CHECKING:
    from launcher.evaluate.trained import TrainedModel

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
TrustCode = Annotated[
    list[str] | None,
    typer.Option(
        "--trust-code", metavar="NAME", help="A factory, or a model with its own code, that may run."
    ),
]
Precision = Annotated[
    str | None, typer.Option(help="fp32, bf16 or fp16. Default: the run's on a GPU, and fp32 on a CPU.")
]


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
    from launcher.checkpoint.store import open_final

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


def evaluate(
    run: RunOrCheckpoint,
    data: Annotated[
        str | None, typer.Option(help="A file, folder or glob to score. Default: the run's validation data.")
    ] = None,
    text_field: Annotated[str, typer.Option(help="The field of --data that holds the text.")] = "text",
    tokens: Annotated[
        str | None,
        typer.Option(help="The most to score, such as 1M. Default: eval.tokens, or all of --data."),
    ] = None,
    teacher: Annotated[
        str | None, typer.Option(help="Also measure how closely the model follows this one.")
    ] = None,
    precision: Precision = None,
    trust_code: TrustCode = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Score a checkpoint: loss, perplexity, bits per byte and accuracy.

    Example: pretrain eval runs/tiny --data notes.txt
    """
    from launcher.recipe.values import MismatchError, whole

    try:
        most = None if tokens is None else int(str(whole(1).parse(tokens)))
    except MismatchError:
        raise InputError(f"--tokens is {tokens}, which is not a count. Write it as 50000 or 1M.") from None
    model = _load(run, precision, trust_code)
    scores = model.evaluate(data, text_field=text_field, tokens=most, teacher=teacher)
    if as_json:
        finite = {name: value if math.isfinite(value) else None for name, value in scores.items()}
        typer.echo(json.dumps({"step": model.step, **finite}, indent=2))
        return
    typer.echo(f"{model.checkpoint}, on {data or 'its validation data'}")
    for name, value in scores.items():
        typer.echo(f"  {name:<{max(map(len, scores))}}  {value:.4f}")


def generate(
    run: RunOrCheckpoint,
    prompt: Annotated[str, typer.Option(help="The text to continue. Default: a document's start.")] = "",
    tokens: Annotated[int, typer.Option(min=1, help="The most new tokens to generate.")] = 100,
    temperature: Annotated[float, typer.Option(min=0, help="0 always takes the likeliest token.")] = 0.8,
    top_k: Annotated[int, typer.Option(min=0, help="Sample from the K likeliest tokens; 0 for all.")] = 50,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="The seed for sampling.")] = 0,
    precision: Precision = None,
    trust_code: TrustCode = None,
) -> None:
    """Continue a prompt with a checkpoint's model.

    Example: pretrain generate runs/tiny --prompt "def main("
    """
    from launcher.monitor.metrics import plain

    model = _load(run, precision, trust_code)
    text = model.generate(prompt, tokens=tokens, temperature=temperature, top_k=top_k or None, seed=seed)
    # A model may write anything, and a terminal would obey its control codes.
    typer.echo(plain(prompt + text, keep="\n\t"))


def _load(run: Path, precision: str | None, trust_code: list[str] | None) -> "TrainedModel":
    from launcher.checkpoint.store import find_checkpoint

    find_checkpoint(run)  # A mistyped folder should not have to wait for torch.

    from launcher.evaluate.trained import TrainedModel

    return TrainedModel(run, precision=precision and precision.lower(), trust_code=trust_code or ())
