"""`pretrain plan`."""

import json
import math
import re
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from launcher.core.errors import InputError, TransientError

if TYPE_CHECKING:
    from launcher.recipe.schema import Recipe

_MONEY = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9}
_DAYS = {"": 1, "d": 1, "day": 1, "days": 1, "h": 1 / 24, "hours": 1 / 24, "w": 7, "week": 7, "weeks": 7}


class Pick(StrEnum):
    FEWEST = "fewest"
    CHEAPEST = "cheapest"
    FASTEST = "fastest"


def _option(panel: str, text: str, *names: str, metavar: str | None = None, **more: Any) -> Any:
    return typer.Option(*names, help=text, metavar=metavar, rich_help_panel=panel, show_default=False, **more)


_WHAT, _WHERE, _ASK, _OUT = "What to train", "Hardware", "Questions", "Output"


def plan(
    recipe: Annotated[str | None, _option(_WHAT, "A recipe's file or shipped name.", metavar="R")] = None,
    model: Annotated[
        str | None,
        _option(_WHAT, "A size such as 7b, a hub id or a config.json.", "--model", metavar="MODEL"),
    ] = None,
    overrides: Annotated[
        list[str] | None, _option(_WHAT, "Change a key.", "--set", metavar="KEY=VALUE")
    ] = None,
    tokens: Annotated[str | None, _option(_WHAT, "The run's length, such as 1T.", metavar="N")] = None,
    gpu: Annotated[
        str | None,
        _option(_WHERE, "A card, or cpu. Default: this machine's GPUs, or a search.", metavar="NAME"),
    ] = None,
    gpus: Annotated[int | None, _option(_WHERE, "How many in all.", metavar="N", min=1, max=2**20)] = None,
    gpus_per_node: Annotated[int | None, _option(_WHERE, "Usually 8.", metavar="N", min=1)] = None,
    network: Annotated[
        str | None, _option(_WHERE, "Gbit/s between nodes, for each GPU.", metavar="GBIT")
    ] = None,
    price: Annotated[str | None, _option(_WHERE, "Your rent for a GPU-hour.", metavar="USD")] = None,
    mtbf: Annotated[
        str | None, _option(_WHERE, "One GPU's hours between failures. Default: 50k.", metavar="HOURS")
    ] = None,
    catalogue: Annotated[Path | None, _option(_WHERE, "Your own cards and prices.", metavar="FILE")] = None,
    calibrate: Annotated[
        list[Path] | None, _option(_WHERE, "Take the card's constants from your own run.", metavar="RUN")
    ] = None,
    list_gpus: Annotated[bool, _option(_WHERE, "Show the catalogue.", "--list-gpus")] = False,
    search: Annotated[
        bool, _option(_ASK, "Compare all cards, even on a machine with GPUs.", "--search")
    ] = False,
    deadline: Annotated[str | None, _option(_ASK, "Such as 36h, 30d or 6w.", metavar="TIME")] = None,
    budget: Annotated[str | None, _option(_ASK, "Such as 250k.", metavar="USD")] = None,
    pick: Annotated[
        Pick | None, _option(_ASK, "The result to show and write. Default: cheapest.", case_sensitive=False)
    ] = None,
    largest_model: Annotated[bool, _option(_ASK, "The largest that fits.", "--largest-model")] = False,
    longest_context: Annotated[bool, _option(_ASK, "The longest that fits.", "--longest-context")] = False,
    compute_optimal: Annotated[
        bool, _option(_ASK, "The best size for --budget.", "--compute-optimal")
    ] = False,
    ladder: Annotated[
        Path | None,
        _option(_ASK, "The best size and length for --budget, by this ladder.", metavar="DIR|FILE.csv"),
    ] = None,
    buy: Annotated[
        str | None,
        _option(_ASK, "Compare with buying, at this price for a GPU with its host.", metavar="USD"),
    ] = None,
    power_cost: Annotated[str | None, _option(_ASK, "For a kWh, with --buy.", metavar="USD")] = None,
    trace: Annotated[
        bool, _option(_ASK, "Check the memory by running FSDP2's step on fake tensors.", "--trace")
    ] = False,
    as_json: Annotated[bool, _option(_OUT, "Print JSON in place of tables.", "--json")] = False,
    html: Annotated[Path | None, _option(_OUT, "Also write a page.", metavar="FILE")] = None,
    write: Annotated[
        Path | None, _option(_OUT, "Also write the plan as a new recipe.", metavar="FILE")
    ] = None,
) -> None:
    """Will it fit, on what, how long will it take, and what will it cost?

    Example: pretrain plan --model 7b --tokens 1T --html plan.html
    """
    from launcher.plan.hardware import load_catalogue
    from launcher.plan.question import Question, Reverse, answer, other_counts

    cards = load_catalogue(catalogue)
    if list_gpus:
        if as_json:
            typer.echo(json.dumps([card.model_dump() for card in cards.values()], indent=2))
        else:
            from launcher.plan.render import render_catalogue

            print(render_catalogue(cards))
        return
    asked: dict[Reverse, bool] = {
        "largest-model": largest_model,
        "longest-context": longest_context,
        "compute-optimal": compute_optimal and not ladder,
        "ladder": bool(ladder),
    }
    reverse = [name for name, is_asked in asked.items() if is_asked]
    if len(reverse) > 1:
        raise InputError(f"--{reverse[0]} and --{reverse[1]} are different questions. Ask one at a time.")
    ladder_recipe = _recipe_of(ladder) if ladder and not model else None
    question = Question(
        recipe=recipe or ladder_recipe,
        model=model,
        overrides=(*(overrides or ()), *([] if tokens is None else [f"train.tokens={tokens}"])),
        gpu=gpu,
        gpus=gpus,
        gpus_per_node=gpus_per_node,
        network_gbit_s=_amount("--network", network, {"": 1}, "400"),
        usd_per_hour=_amount("--price", price, {"": 1}, "2.50"),
        gpu_mtbf_hours=_amount("--mtbf", mtbf, {"": 1, "k": 1e3}, "50k"),
        search=search,
        deadline_days=_amount("--deadline", deadline, _DAYS, "36h, 30d or 6w"),
        budget_usd=_amount("--budget", budget, _MONEY, "5000, 250k or 1.5M"),
        pick=pick,
        reverse=reverse[0] if reverse else None,
        purchase_usd=_amount("--buy", buy, _MONEY, "30k"),
        usd_per_kwh=_amount("--power-cost", power_cost, {"": 1}, "0.12"),
        trace=trace,
        ladder=ladder,
        ladder_recipe=ladder_recipe,
        calibrate=tuple(calibrate or ()),
    )
    if write is not None and write.exists():  # Check first, so that --html is not written either.
        raise InputError(f"{write} exists, so nothing was written. Choose another name, or remove it.")
    if html is not None and html.is_file():
        from launcher.core import files

        files.check_ours(html, files.PLAN, "Choose another name, or remove it.")
    if trace:
        typer.echo("Tracing a step, which can take minutes for a deep model.", err=True)
    report = answer(question, cards)

    if as_json:
        typer.echo(json.dumps(report.as_json(), indent=2))
    else:
        from launcher.plan.render import render_report

        print(render_report(report))
        if report.plan.recipe.train.branch_from:
            _show_branch(report.plan.recipe)
    if html is not None:
        from launcher.plan.page import render_page

        _save(html, render_page(report, [] if report.search else other_counts(report.plan)), "w")
    if write is not None:
        if not report.is_feasible:
            raise InputError(f"{write} was not written. {report.verdict}")
        _save(write, report.as_recipe(write.stem), "x")


def _recipe_of(ladder: Path) -> str | None:
    from launcher.sweep.store import BASE

    return str(ladder / BASE) if (ladder / BASE).is_file() else None


def _show_branch(recipe: "Recipe") -> None:
    from launcher.train.branch import describe_branch
    from launcher.train.resume import find_saved

    # A branch may be planned before its parent has saved, or while its bucket is out of reach.
    with suppress(InputError, TransientError):
        if branch := describe_branch(recipe, find_saved(recipe)):
            print(f"\n{branch}")


def _amount(flag: str, text: str | None, scales: dict[str, float], example: str) -> float | None:
    if text is None:
        return None
    pattern = r"\$?((?:[1-9]\d{0,2}(?:,\d{3})+|\d*)(?:\.\d+)?(?:e\d\d?)?) ?([a-z]*)"
    match = re.fullmatch(pattern, text.strip().lower())
    if match and match[1][:1] not in ("", "e") and match[2] in scales:
        value = float(match[1].replace(",", "")) * scales[match[2]]
        if 0 < value < math.inf:
            return value
    raise InputError(f"{flag} is {text!r}, but must be a positive amount, such as {example}.")


def _save(path: Path, text: str, mode: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open(mode, encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise InputError(
            f"{path} was not written: {error.strerror}. Choose another name, or remove it."
        ) from None
    typer.echo(f"Wrote {path}", err=True)
