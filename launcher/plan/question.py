"""Check what `pretrain plan` is asked, and answer it."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from launcher.core.errors import InputError, SettingError
from launcher.plan import sizing, units
from launcher.plan.calibrate import OwnConstants, calibrate, read_run, shape_of_run, with_figures
from launcher.plan.estimate import Plan, buy_or_rent, make_plan
from launcher.plan.grouping import best_grouping
from launcher.plan.hardware import Catalogue, Hardware, cluster, cpu_hardware, find_gpu, local_hardware
from launcher.plan.ladder import Forecaster, read_ladder
from launcher.plan.layouts import changed
from launcher.plan.report import Report
from launcher.plan.search import DEFAULT_DEADLINE_DAYS, Search, search
from launcher.plan.subject import batch_remark, recipe_for_model, recipe_for_shape, shape_of, shape_of_size
from launcher.recipe.changes import differences
from launcher.recipe.load import RESOLVED_FILE, load_recipe
from launcher.recipe.schema import Recipe
from launcher.recipe.shape import ModelShape, with_shape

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

    @property
    def has_limits(self) -> bool:
        return bool(self.deadline_days or self.budget_usd)

    @property
    def compares_cards(self) -> bool:
        return bool(self.search or self.has_limits or self.pick)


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
        kind = with_figures(kinds[0], own.figures)  # The question names the run's card.
        kinds = [replace(kind, network_gbit_s=question.network_gbit_s or kind.network_gbit_s)]
    with loaded.locating():
        is_a_runs = question.recipe in [str(run / RESOLVED_FILE) for run in question.calibrate]
        shape = shape_of_run(loaded.recipe) if is_a_runs else shape_of(loaded.recipe, rough=True)
        if question.trace:
            _check_traceable(loaded.recipe)
        if question.ladder:
            report = _by_ladder(question, loaded.recipe, shape, kinds[0], count, catalogue)
        elif question.reverse:
            report = _reverse(question, loaded.recipe, shape, kinds, count, catalogue)
        elif count and len(kinds) == 1 and not question.has_limits:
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
    plan, ownership, traced = report.plan, None, None
    if question.gpu_mtbf_hours is not None:
        plan = replace(plan, gpu_mtbf_hours=question.gpu_mtbf_hours)
    if question.purchase_usd and question.usd_per_kwh and plan.fits:
        ownership = buy_or_rent(plan, question.purchase_usd, question.usd_per_kwh)
    if question.trace:
        from launcher.plan.trace import trace

        _check_traceable(plan.recipe)  # The planner may have split the experts or the blocks.
        traced = trace(plan)
    said = tuple(filter(None, warnings))
    return replace(report, plan=plan, ownership=ownership, trace=traced, own_constants=own, warnings=said)


def _other_than_ladder(question: Question, recipe: Recipe) -> str | None:
    if question.ladder_recipe is None:
        return None
    found = differences(load_recipe(question.ladder_recipe).recipe, recipe)
    keys = [each.key for each in found if each.may_change_training and each.key.startswith(_DECIDE_THE_LOSS)]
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
        read_run(each, catalogue, question.gpus_per_node, question.network_gbit_s)
        for each in question.calibrate
    ]
    run, hardware = runs[0], runs[0].hardware
    card, asked = hardware.gpu.name, question.gpu or hardware.gpu.name
    if (asked := "cpu" if asked.lower() == "cpu" else find_gpu(asked, catalogue).name) != card:
        raise InputError(
            f"{run.folder} ran on {card}, so it says nothing about {asked}. Plan with --gpu {card}, or "
            f"calibrate by a run on {asked}."
        )
    question = replace(question, gpu=card)
    if not (question.recipe or question.model or question.reverse in _CHOOSE_A_MODEL):
        question = replace(question, recipe=str(run.folder / RESOLVED_FILE))
        if not (question.compares_cards or question.gpus):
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
        recipe = changed(plan.recipe, {"train.micro_batch": "auto"})
        return search(recipe, plan.work.shape, [plan.hardware]).plans
    except InputError:
        return []  # Only part of a node splits this batch.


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
    if question.reverse in ("largest-model", "longest-context") and question.has_limits:
        raise InputError(f"--{question.reverse} is about memory alone. For a budget, use --compute-optimal.")


def _check_traceable(recipe: Recipe) -> None:
    if recipe.model.is_external:
        raise InputError(
            "This model is always sized by tracing, so --trace has no formula to check. Drop it."
        )
    stage_3 = "--set parallel.zero_stage=3"  # Or the planner would choose that degree again.
    for key, is_used, instead in (
        ("distill", recipe.distill, "null"),
        ("parallel.engine", recipe.parallel.engine != "fsdp", "fsdp"),
        ("parallel.expert", recipe.parallel.expert > 1, f"1 {stage_3}"),
        ("parallel.pipeline", recipe.parallel.pipeline > 1, f"1 --set parallel.pipeline_chunks=1 {stage_3}"),
        ("train.precision", recipe.train.precision == "fp8", "bf16"),
    ):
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
    if not question.compares_cards and (local := local_hardware(catalogue)):
        return [cluster(local.gpu, 1, node or local.count, network, local.host_bytes)], count or local.count
    return [cluster(gpu, 1, node, network) for gpu in catalogue.values() if gpu.for_sale], count


def _picked(found: Search, pick: str | None) -> Plan:
    if not found.picks:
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
    def recipe_for(other: ModelShape) -> Recipe:
        if question.recipe is not None:
            return with_shape(changed(recipe, {"model.init_from": None, "model.revision": None}), other)
        return recipe_for_shape(other, question.overrides, count).recipe

    if question.reverse != "longest-context":
        _check_resizable(recipe, shape, f"--{question.reverse}")
    if question.reverse == "compute-optimal":
        assert question.budget_usd is not None
        plan, found = sizing.compute_optimal(
            recipe_for, kinds[0], shape.vocab, question.budget_usd, count, question.deadline_days
        )
    elif count is None or len(kinds) > 1:
        raise InputError(f"--{question.reverse} needs to know the hardware. Give --gpu and --gpus.")
    elif question.reverse == "largest-model":
        plan, found = sizing.largest_model(recipe_for, replace(kinds[0], count=count), shape.vocab)
    else:
        plan, found = sizing.longest_context(recipe, shape, replace(kinds[0], count=count))
    return Report(plan, catalogue, answer=found)


def _check_resizable(recipe: Recipe, shape: ModelShape, flag: str) -> None:
    if shape.moe:
        raise SettingError(
            "model.moe",
            f"{flag} chooses among dense models, and this recipe has experts. Plan each size with --set, or "
            "start from a dense recipe.",
        )
    for name, divided in {"tensor": "heads", "context": "heads", "pipeline": "blocks"}.items():
        key, degree = f"parallel.{name}", getattr(recipe.parallel, name)
        if degree > 1:
            raise SettingError(
                key,
                f"{key} is {degree}, but {flag} chooses the {divided} that it must divide. Add "
                f"--set {key}=1, and --set parallel.zero_stage=auto to have the planner choose the degrees.",
            )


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
            return sizing.scaled_recipe(recipe, shape, size, count)
        usual = shape_of_size(size, shape.vocab)
        return recipe_for_shape(usual, question.overrides, count).recipe, usual

    forecaster = Forecaster(read_ladder(question.ladder))
    days = question.deadline_days or DEFAULT_DEADLINE_DAYS
    plan, allocation = sizing.allocate(forecaster, design, kind, count, question.budget_usd, days)
    found = (
        f"For {units.dollars(question.budget_usd)} and {units.duration(days)}, the lowest forecast loss is "
        f"{allocation.forecast}."
    )
    if (plan.cost_usd or 0) < 0.95 * question.budget_usd:
        found += f" In that time, it can spend only {units.dollars(plan.cost_usd)}."
    return Report(plan, catalogue, answer=found, allocation=allocation)
