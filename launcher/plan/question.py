"""Answer what `pretrain plan` is asked, including the largest model or context that fits."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from launcher.core.errors import InputError, SettingError
from launcher.plan import units
from launcher.plan.advice import shortfall
from launcher.plan.allocation import allocate, of_length, scaled_recipe
from launcher.plan.calibrate import OwnConstants, calibrate, hardware_of
from launcher.plan.estimate import Plan, buy_or_rent, make_plan
from launcher.plan.hardware import Catalogue, Hardware, cluster, cpu_hardware, find_gpu, local_hardware
from launcher.plan.ladder import read_ladder
from launcher.plan.law import Forecaster
from launcher.plan.layouts import ALL_AUTO, changed
from launcher.plan.measured import read_run
from launcher.plan.report import Report
from launcher.plan.search import DEFAULT_DEADLINE_DAYS, Search, best_grouping, search
from launcher.plan.subject import (
    LARGEST,
    SMALLEST,
    TOKENS_PER_PARAMETER,
    batch_remark,
    recipe_for_model,
    recipe_for_shape,
    shape_of,
    shape_of_size,
)
from launcher.recipe.changes import differences
from launcher.recipe.load import RESOLVED_FILE, load_recipe
from launcher.recipe.schema import Recipe
from launcher.recipe.shape import ModelShape, with_shape

CONTEXT_STEP = 256
LONGEST_CONTEXT = 2**24
SIZE_STEP = 1.02
_SIZES = [SMALLEST * SIZE_STEP**step for step in range(int(math.log(LARGEST / SMALLEST, SIZE_STEP)))]

RecipeFor = Callable[[ModelShape], Recipe]
USUAL_GPU = "H100-SXM"
Reverse = Literal["largest-model", "longest-context", "compute-optimal", "ladder"]
_CHOOSE_A_MODEL = ("largest-model", "compute-optimal", "ladder")
_DECIDE_THE_LOSS = ("data.", "optimizer.", "distill", "model.mup_base_hidden", "model.moe", "model.vocab")


@dataclass(frozen=True)
class Question:
    recipe: str | None = None
    model: str | None = None
    overrides: tuple[str, ...] = ()
    gpu: str | None = None
    gpus: int | None = None
    gpus_per_node: int | None = None
    network_gbit_s: float | None = None
    usd_per_hour: float | None = None
    gpu_mtbf_hours: float | None = None
    search: bool = False
    deadline_days: float | None = None
    budget_usd: float | None = None
    pick: str | None = None
    reverse: Reverse | None = None
    purchase_usd: float | None = None
    usd_per_kwh: float | None = None
    trace: bool = False
    ladder: Path | None = None
    ladder_recipe: str | None = None
    """The recipe that the ladder was made from, if its folder has it."""
    calibrate: tuple[Path, ...] = ()
    """The folders of the user's own runs."""


def answer(question: Question, catalogue: Catalogue) -> Report:
    question, own = _calibrated(question, catalogue)
    _check(question)
    kinds, count = _hardware(question, catalogue)
    if question.recipe is not None:
        loaded = load_recipe(question.recipe, question.overrides)
    else:
        loaded = recipe_for_model(question.model or "7b", question.overrides, count)
    if loaded.recipe.train.device == "cpu" and not (question.gpu or question.search or question.budget_usd):
        kinds, count = _hardware(replace(question, gpu="cpu"), catalogue)
    if own:
        kinds = [own.applied(kind) for kind in kinds]
        kinds = [
            replace(kind, network_gbit_s=question.network_gbit_s or kind.network_gbit_s) for kind in kinds
        ]
    with loaded.locating():
        shape = shape_of(loaded.recipe, rough=True)
        if question.trace:
            _check_traceable(loaded.recipe)
        if question.reverse:
            report = _reverse(question, loaded.recipe, shape, kinds, count, catalogue)
        elif count and len(kinds) == 1 and not (question.deadline_days or question.budget_usd):
            planner = best_grouping if question.recipe is None else make_plan
            report = Report(planner(loaded.recipe, shape, replace(kinds[0], count=count)), catalogue)
        else:
            found = search(loaded.recipe, shape, kinds, count, question.deadline_days, question.budget_usd)
            report = Report(_picked(found, question.pick), catalogue, found)
    warnings = [_other_than_ladder(question, loaded.recipe), _part_of_a_node(report.plan.hardware)]
    if question.recipe is None:
        if question.reverse in _CHOOSE_A_MODEL:
            loaded = recipe_for_shape(report.plan.work.shape, question.overrides, count)
        warnings.insert(0, batch_remark(loaded, question.overrides, count))
    report = replace(report, own_constants=own, warnings=tuple(filter(None, warnings)))
    if question.gpu_mtbf_hours is not None:
        report = replace(report, plan=replace(report.plan, gpu_mtbf_hours=question.gpu_mtbf_hours))
    if question.purchase_usd is not None and question.usd_per_kwh is not None and report.plan.fits:
        report = replace(
            report, ownership=buy_or_rent(report.plan, question.purchase_usd, question.usd_per_kwh)
        )
    if question.trace:
        from launcher.plan.trace import trace

        _check_traceable(report.plan.recipe)  # The planner may have split the experts or the blocks.
        report = replace(report, trace=trace(report.plan))
    return report


def _other_than_ladder(question: Question, recipe: Recipe) -> str | None:
    if question.ladder_recipe is None:
        return None
    keys = [
        each.key
        for each in differences(load_recipe(question.ladder_recipe).recipe, recipe)
        if each.may_change_training and each.key.startswith(_DECIDE_THE_LOSS)
    ]
    if not keys:
        return None
    return (
        f"This recipe differs from the ladder's in {', '.join(keys)}. The forecast is for the ladder's "
        f"recipe, {question.ladder_recipe}, and may not hold for this one."
    )


def _part_of_a_node(hardware: Hardware) -> str | None:
    count, node = hardware.count, hardware.ranks_per_node
    if hardware.is_cpu or count % node == 0:
        return None
    whole = hardware.nodes * node
    return (
        f"{count} GPUs do not fill nodes of {node}, and the cost leaves out the {whole - count} idle ones. "
        f"Use {whole - node} or {whole} GPUs, or give --gpus-per-node. --write asks Slurm for "
        f"{math.gcd(count, node)} on each node."
    )


def _calibrated(question: Question, catalogue: Catalogue) -> tuple[Question, OwnConstants | None]:
    """Calibrate by the question's runs. They supply its card, and with no model its recipe and GPUs."""
    if not question.calibrate:
        return question, None
    runs = [
        (run, hardware_of(run, catalogue, question.gpus_per_node, question.network_gbit_s))
        for run in map(read_run, question.calibrate)
    ]
    run, hardware = runs[0]
    card, asked = hardware.gpu.name, question.gpu or hardware.gpu.name
    if (asked := "cpu" if asked.lower() == "cpu" else find_gpu(asked, catalogue).name) != card:
        raise InputError(
            f"{run.folder} ran on {card}, so it says nothing about {asked}. Plan with --gpu {card}, or "
            f"calibrate by a run on {asked}."
        )
    question = replace(question, gpu=card)
    if not (question.recipe or question.model or question.reverse in _CHOOSE_A_MODEL):
        is_search = question.search or question.deadline_days or question.budget_usd or question.pick
        question = replace(question, recipe=str(run.folder / RESOLVED_FILE))
        if not (is_search or question.gpus):
            question = replace(
                question,
                gpus=hardware.count,
                gpus_per_node=hardware.gpus_per_node,
                overrides=question.overrides or run.loaded.overrides,
            )
    return question, calibrate(runs)


def other_counts(plan: Plan) -> list[Plan]:
    """Plan the same recipe on other numbers of the same card, for a chart."""
    if plan.cost_usd is None:
        return []
    try:
        return search(
            changed(plan.recipe, {"train.micro_batch": "auto"}), plan.work.shape, [plan.hardware]
        ).plans
    except InputError:
        return []  # Only part of a node splits this batch.


def largest_model(recipe_for: RecipeFor, hardware: Hardware, vocab: int) -> Plan:
    def plan(index: int) -> Plan:
        shape = shape_of_size(_SIZES[index], vocab)
        return best_grouping(recipe_for(shape), shape, hardware)

    if not (smallest := plan(0)).fits:
        raise InputError(f"Not even the smallest model fits. {shortfall(smallest)}")
    return plan(_last_true(len(_SIZES), lambda index: plan(index).fits))


def longest_context(recipe: Recipe, shape: ModelShape, hardware: Hardware) -> Plan:
    """Find the longest context that fits with any micro-batch, stage and recomputation.

    The global batch keeps its number of sequences.
    """
    # Any degrees that divide the heads and the ranks divide each length.
    step = math.lcm(CONTEXT_STEP, math.gcd(shape.heads, hardware.count))

    def plan(index: int) -> Plan:
        return best_grouping(
            changed(recipe, ALL_AUTO | {"data.seq_len": (index + 1) * step}), shape, hardware
        )

    if not (shortest := plan(0)).fits:
        raise InputError(f"Not even a context of {step} tokens fits. {shortfall(shortest)}")
    steps = max(1, LONGEST_CONTEXT // step)
    return plan(_last_true(steps, lambda index: plan(index).fits))


def compute_optimal(
    recipe_for: RecipeFor,
    kind: Hardware,
    vocab: int,
    budget_usd: float,
    count: int | None = None,
    deadline_days: float | None = None,
) -> Plan:
    """Find the largest model that the budget trains on 20 tokens for each parameter."""
    if kind.gpu.price_usd_per_hour is None:
        raise InputError(f"The catalogue has no price for {kind.gpu.name}. Give one with --price.")

    def cheapest(index: int) -> Plan | None:
        shape = shape_of_size(_SIZES[index], vocab)
        recipe = changed(recipe_for(shape), of_length(TOKENS_PER_PARAMETER * shape.parameter_count))
        return search(recipe, shape, [kind], count, deadline_days, budget_usd).picks.get("cheapest")

    plan = cheapest(_last_true(len(_SIZES), lambda index: cheapest(index) is not None))
    if plan is None:
        raise InputError(
            f"Not even {units.count(SMALLEST)} parameters can be trained on {kind.gpu.name} within these "
            "limits. Raise --budget or --deadline, and check that the card has the recipe's precision."
        )
    return plan


def _check(question: Question) -> None:
    makes_a_model = question.reverse in _CHOOSE_A_MODEL
    if question.recipe is not None and question.model is not None:
        raise InputError("Give --recipe or --model, not both. --set changes a recipe's model.")
    if question.recipe is None and question.model is None and not makes_a_model:
        raise InputError(
            "Say what to plan: --recipe FILE, or a model, as in `pretrain plan --model 7b --tokens 1T`."
        )
    if question.model is not None and makes_a_model:
        raise InputError(f"--{question.reverse} chooses the model. Leave out --model.")
    if (question.purchase_usd is None) != (question.usd_per_kwh is None):
        raise InputError(
            "--buy and --power-cost go together: dollars for each GPU, and dollars for each kWh."
        )
    if question.gpu is None and (question.usd_per_hour or question.purchase_usd):
        raise InputError("--price and --buy are for one card. Name it with --gpu.")
    if question.reverse in ("compute-optimal", "ladder") and question.budget_usd is None:
        raise InputError(f"--{question.reverse} needs a --budget in dollars, such as --budget 50k.")
    if question.ladder and any(each.startswith("train.tokens=") for each in question.overrides):
        raise InputError("--ladder chooses the length. For a given one, use `pretrain forecast`.")
    if question.reverse in ("largest-model", "longest-context") and (
        question.budget_usd or question.deadline_days
    ):
        raise InputError(f"--{question.reverse} is about memory alone. For a budget, use --compute-optimal.")


def _check_traceable(recipe: Recipe) -> None:
    if recipe.model.is_external:
        raise InputError(
            "This model is always sized by tracing, so --trace has no formula to check. Drop it."
        )
    untraceable = {
        "distill": (recipe.distill is not None, "null"),
        "parallel.engine": (recipe.parallel.engine != "fsdp", "fsdp"),
        "parallel.expert": (recipe.parallel.expert > 1, "1 --set parallel.zero_stage=3"),
        "parallel.pipeline": (
            recipe.parallel.pipeline > 1,
            "1 --set parallel.pipeline_chunks=1 --set parallel.zero_stage=3",
        ),
        "train.precision": (recipe.train.precision == "fp8", "bf16"),
    }
    for key, (is_used, instead) in untraceable.items():
        if is_used:
            raise SettingError(
                key, f"--trace cannot run a step with this {key}. Add --set {key}={instead}, or drop --trace."
            )


def _hardware(question: Question, catalogue: Catalogue) -> tuple[list[Hardware], int | None]:
    """Return the kinds of cluster to consider, and the number of GPUs if that is known."""
    count, node, network = question.gpus, question.gpus_per_node, question.network_gbit_s
    if question.gpu is not None and question.gpu.lower() == "cpu":
        return [cpu_hardware(count or 1, node)], count or 1
    if question.gpu is not None:
        gpu = find_gpu(question.gpu, catalogue)
        if question.usd_per_hour is not None:
            gpu = gpu.model_copy(update={"usd_per_hour": question.usd_per_hour, "price_date": None})
        return [cluster(gpu, 1, node, network)], count
    if question.reverse in ("compute-optimal", "ladder"):
        return [cluster(catalogue[USUAL_GPU], 1, node, network)], count
    compares_cards = question.search or question.deadline_days or question.budget_usd or question.pick
    if not compares_cards and (local := local_hardware(catalogue)):
        return [cluster(local.gpu, 1, node or local.count, network, local.host_bytes)], count or local.count
    return [cluster(gpu, 1, node, network) for gpu in catalogue.values() if gpu.for_sale], count


def _picked(found: Search, pick: str | None) -> Plan:
    if found.nearest is not None:
        return found.nearest
    if pick is not None and pick not in found.picks:
        raise InputError("No card that fits has a price to rank by. Give one with --gpu and --price.")
    return found.picks.get(pick or "cheapest", found.picks["fewest"])


def _reverse(
    question: Question,
    recipe: Recipe,
    shape: ModelShape,
    kinds: list[Hardware],
    count: int | None,
    catalogue: Catalogue,
) -> Report:
    if question.ladder:
        return _by_ladder(question, recipe, shape, kinds[0], count, catalogue)

    def recipe_for(other: ModelShape) -> Recipe:
        if question.recipe is not None:
            return with_shape(changed(recipe, {"model.init_from": None, "model.revision": None}), other)
        return recipe_for_shape(other, question.overrides, count).recipe

    if shape.moe and question.reverse != "longest-context":
        raise SettingError(
            "model.moe",
            f"--{question.reverse} chooses among dense models, and this recipe has experts. Plan each size "
            "with --set, or start from a dense recipe.",
        )
    for name, divided in {"tensor": "heads", "context": "heads", "pipeline": "blocks"}.items():
        key, degree = f"parallel.{name}", getattr(recipe.parallel, name)
        if degree > 1 and question.reverse != "longest-context":
            raise SettingError(
                key,
                f"{key} is {degree}, but --{question.reverse} chooses the {divided} that it must divide. Add "
                f"--set {key}=1, and --set parallel.zero_stage=auto to have the planner choose the degrees.",
            )
    if question.reverse == "compute-optimal":
        assert question.budget_usd is not None
        plan = compute_optimal(
            recipe_for, kinds[0], shape.vocab, question.budget_usd, count, question.deadline_days
        )
        found = f"The compute-optimal size for {units.dollars(question.budget_usd)} is {_size(plan)}."
        if (plan.cost_usd or 0) < 0.8 * question.budget_usd:
            found = (
                f"Memory or time limits the size to {_size(plan)}, which spends only "
                f"{units.dollars(plan.cost_usd)} of {units.dollars(question.budget_usd)}."
            )
        return Report(plan, catalogue, answer=found)
    if count is None or len(kinds) > 1:
        raise InputError(f"--{question.reverse} needs to know the hardware. Give --gpu and --gpus.")
    hardware = replace(kinds[0], count=count)
    if question.reverse == "largest-model":
        plan = largest_model(recipe_for, hardware, shape.vocab)
        found = f"The largest model on {hardware} has {_size(plan)}."
    else:
        plan = longest_context(recipe, shape, hardware)
        found = f"The longest context on {hardware} is about {plan.work.seq_len:,} tokens."
    return Report(plan, catalogue, answer=found)


def _by_ladder(
    question: Question,
    recipe: Recipe,
    shape: ModelShape,
    kind: Hardware,
    count: int | None,
    catalogue: Catalogue,
) -> Report:
    assert question.ladder and question.budget_usd
    if recipe.model.is_external:
        key = "model.hf" if recipe.model.hf else "model.factory"
        raise SettingError(key, f"{key} is set, but --ladder chooses among sizes of the built-in decoder.")

    def design(size: float) -> tuple[Recipe, ModelShape]:
        if question.recipe:
            return scaled_recipe(recipe, shape, size, count)
        usual = shape_of_size(size, shape.vocab)
        return recipe_for_shape(usual, question.overrides, count).recipe, usual

    forecaster, days = (
        Forecaster(read_ladder(question.ladder)),
        question.deadline_days or DEFAULT_DEADLINE_DAYS,
    )
    plan, allocation = allocate(forecaster, design, kind, count, question.budget_usd, days)
    found = (
        f"For {units.dollars(question.budget_usd)} and {units.duration(days)}, the lowest forecast loss is "
        f"{allocation.forecast}."
    )
    if (plan.cost_usd or 0) < 0.95 * question.budget_usd:
        found += f" In that time, it can spend only {units.dollars(plan.cost_usd)}."
    return Report(plan, catalogue, answer=found, allocation=allocation)


def _size(plan: Plan) -> str:
    count = f"{units.count(plan.work.sizes.total)} parameters"
    largest = shape_of_size(_SIZES[-1], plan.work.shape.vocab)
    if plan.work.shape.parameter_count >= largest.parameter_count:
        return f"at least {count}, where the search ends"
    return f"about {count}"


def _last_true(length: int, holds: Callable[[int], bool]) -> int:
    """Find the last index at which `holds` is true by bisection, or 0 if there is none."""
    low, high = 0, length
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if holds(middle) else (low, middle)
    return low
