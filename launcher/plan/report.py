"""Turn a plan into the sentences and table rows that the terminal and the HTML page both show."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from launcher.plan import units
from launcher.plan.advice import advice, shortfall
from launcher.plan.allocation import Allocation
from launcher.plan.calibration import FITTED_FAMILIES, MEMORY_RANGE
from launcher.plan.estimate import DAY_S, Ownership, Plan
from launcher.plan.experts import LOAD_FOR_MEMORY
from launcher.plan.hardware import Catalogue
from launcher.plan.layouts import changed
from launcher.plan.search import AS_CHEAP, DEFAULT_DEADLINE_DAYS, Search
from launcher.recipe.load import dump_recipe
from launcher.recipe.shape import with_shape

Rows = list[tuple[str, str]]
PICK_NAMES = {"fewest": "Fewest GPUs", "cheapest": "Cheapest", "fastest": "Fastest"}


@dataclass(frozen=True)
class Trace:
    """The peak of live tensors in one step, run eagerly with a CPU's kernels."""

    traced_bytes: int
    formula_bytes: int


@dataclass(frozen=True)
class Report:
    plan: Plan
    """The plan that is shown in full."""
    catalogue: Catalogue
    search: Search | None = None
    ownership: Ownership | None = None
    answer: str | None = None
    """The answer to --largest-model, --longest-context or --compute-optimal."""
    trace: Trace | None = None
    allocation: Allocation | None = None

    @property
    def title(self) -> str:
        work, tokens = self.plan.work, self.plan.tokens
        active = f" ({units.count(work.shape.active_parameter_count)} active)" if work.shape.moe else ""
        length = f" on {units.count(tokens)} tokens" if tokens else ""
        return f"{units.count(work.sizes.total)} parameters{active}{length}"

    @property
    def subtitle(self) -> str:
        work, shape = self.plan.work, self.plan.work.shape
        return (
            f"{shape.layers} layers of width {shape.hidden:,}, context {work.seq_len:,}, "
            f"{units.count(work.step_tokens)} tokens a step, {work.precision}"
        )

    @property
    def is_feasible(self) -> bool:
        return self.plan.fits and (self.search is None or bool(self.search.picks))

    @property
    def verdict(self) -> str:
        plan, search = self.plan, self.search
        if search and not search.picks:
            if not plan.fits:
                return f"Nothing fits. The nearest is {plan.hardware}."
            return f"Nothing is {self.limits}. The nearest is {plan.hardware}: {_time_and_cost(plan)}."
        if not plan.fits:
            return f"It does not fit on {plan.hardware}."
        fits = "only just fits" if plan.is_tight else "fits"
        return f"It {fits} on {plan.hardware}" + (f": {_time_and_cost(plan)}." if plan.days else ".")

    @property
    def remedies(self) -> list[str]:
        return (
            [] if self.plan.fits else [*shortfall(self.plan).splitlines(), *advice(self.plan, self.catalogue)]
        )

    @property
    def memory_parts(self) -> dict[str, int]:
        """The parts of the required memory, by name."""
        memory = self.plan.memory
        runtime = "process and saving" if self.plan.hardware.is_cpu else "CUDA and NCCL"
        parts = memory.parts | {"allocator slack": memory.slack_bytes, runtime: memory.runtime_bytes}
        return {name: size for name, size in parts.items() if size}

    @property
    def sections(self) -> dict[str, Rows]:
        sections = {"Forecast": self.allocation.rows} if self.allocation else {}
        sections["Layout"] = _layout(self.plan)
        if self.plan.fits:
            sections |= {"Speed and cost": _speed(self.plan), "Saving and failures": _saving(self.plan)}
        if self.ownership:
            sections["Buy or rent"] = _ownership(self.ownership)
        if self.trace:
            sections["Check on fake tensors"] = _trace(self.trace)
        return sections

    @property
    def alternatives(self) -> list[Plan]:
        """Each card's cheapest plan that fits and meets the deadline, cheapest first."""
        if self.search is None:
            return []
        most_days = self.search.deadline_days or DEFAULT_DEADLINE_DAYS
        best: dict[str, Plan] = {}
        for plan in sorted(self.search.plans, key=lambda p: (max(p.days or 0, most_days), p.gpu_hours or 0)):
            best.setdefault(plan.hardware.gpu.name, plan)
        timely = [plan for plan in best.values() if (plan.days or 0) <= most_days]
        return sorted(timely, key=lambda p: (not p.hardware.gpu.price_is_firm, p.cost_usd or float("inf")))

    @property
    def limits(self) -> str:
        """The deadline and the budget that were asked for, if any."""
        if (search := self.search) is None:
            return ""
        deadline = search.deadline_days and f"done in {units.duration(search.deadline_days)}"
        budget = search.budget_usd and f"within {units.dollars(search.budget_usd)}"
        return " and ".join(limit for limit in (deadline, budget) if limit)

    def notes(self, alternatives: Sequence[Plan]) -> list[str]:
        """Return the footnotes for this plan and for the `alternatives` that are shown with it."""
        plan, gpu = self.plan, self.plan.hardware.gpu
        if plan.hardware.is_cpu:
            return ["A CPU's speed is a rough guess from its number of cores."]
        low, high = MEMORY_RANGE
        notes = [
            "These are estimates: this trainer has yet to run on a GPU. Four in five published runs fell "
            f"within the ranges, and used {low:.0%} to {high:.0%} of the predicted memory."
        ]
        if plan.work.dims.ep > 1:
            notes.append(
                f"The slack has room for a rank whose experts get {LOAD_FOR_MEMORY} times an even load."
            )
        picks = self.search.picks if self.search else {}
        shown = [plan, *alternatives, *picks.values()]
        if gpu.family == "unknown":
            notes.append(f"{gpu.name} is not in the catalogue, so its speed is unknown. --catalogue adds it.")
        elif any(each.hardware.gpu.family not in FITTED_FAMILIES for each in shown):
            notes.append(
                "* The speed model is fitted to A100 and H100 runs only. On other cards, some published runs "
                "reached just 60% of the prediction."
            )
        if any(each.cost_usd and not each.hardware.gpu.price_is_firm for each in shown):
            notes.append("† The price is one marketplace quote, so the card is not ranked by it.")
        if cheapest := picks.get("cheapest"):
            usd = cheapest.cost_usd or 0
            if any(usd / AS_CHEAP <= (each.cost_usd or 0) < usd for each in shown):
                notes.append(
                    f"Within {AS_CHEAP - 1:.0%} of the lowest cost, the soonest counts as the cheapest."
                )
        if self.search and "cheapest" in picks and self.search.deadline_days is None:
            notes.append(
                f"With no --deadline, the cheapest is one that ends within {DEFAULT_DEADLINE_DAYS} days, "
                "if any does."
            )
        return notes

    def as_json(self) -> dict[str, Any]:
        document = self.plan.as_json()
        if not self.plan.fits:
            document["advice"] = self.remedies
        if self.search:
            document["picks"] = {name: plan.as_json() for name, plan in self.search.picks.items()}
        if self.ownership:
            document["buy_or_rent"] = asdict(self.ownership)
        if self.trace:
            document["trace"] = asdict(self.trace)
        if self.allocation:
            document["forecast"] = self.allocation.as_json()
        return document

    def as_recipe(self, name: str) -> str:
        """Return the plan as a recipe file for `pretrain run` and `pretrain submit`."""
        plan, hardware = self.plan, self.plan.hardware
        recipe = with_shape(plan.recipe, plan.work.shape).model_copy(update={"output": f"runs/{name}"})
        if not hardware.is_cpu:
            recipe = changed(
                recipe, {"slurm.nodes": hardware.nodes, "slurm.gpus_per_node": hardware.ranks_per_node}
            )
        return (
            f"# {self.title}, from `pretrain plan`. Check the data and the learning rate before you run it.\n"
            f"# Hardware: {hardware}.\n{dump_recipe(recipe)}"
        )


def summary(plan: Plan) -> dict[str, str]:
    """Return the plan's row in a comparison table."""
    gpu, work, shard_size = plan.hardware.gpu, plan.work, plan.recipe.parallel.shard_size
    stage = f"{work.zero_stage}" + (f" in {shard_size}s" if shard_size else "")
    stage += "".join(
        f", {name} {n}"
        for name, n in zip(("TP", "CP", "EP"), work.dims.degrees.values(), strict=True)
        if n > 1
    )
    return {
        "GPUs": str(plan.hardware) + ("" if gpu.family in (*FITTED_FAMILIES, "cpu") else " *"),
        "Time": units.duration(plan.days),
        "Cost": units.dollars(plan.cost_usd) + (" †" if plan.cost_usd and not gpu.price_is_firm else ""),
        "Memory": f"{plan.memory.required_bytes / gpu.memory_bytes:.0%}",
        "Stage": stage,
        "Micro": str(work.micro_batch),
        "Recompute": str(work.activation_checkpointing),
    }


def _time_and_cost(plan: Plan) -> str:
    return f"about {units.duration(plan.days)}" + (
        f" and {units.dollars(plan.cost_usd)}" if plan.cost_usd else ""
    )


def _layout(plan: Plan) -> Rows:
    work, hardware = plan.work, plan.hardware
    engine = [f"{work.engine}, stage {work.zero_stage}"]
    if work.keep_gathered and work.zero_stage == 3:
        engine.append("weights kept gathered")
    if shard_size := plan.recipe.parallel.shard_size:
        engine.append(f"sharded in groups of {shard_size}")
    engine += [f"{name} {size}" for name, size in work.dims.degrees.items() if size > 1]
    if work.offload != "none":
        engine.append(f"offload {work.offload}")
    rows = [
        ("Engine", ", ".join(engine)),
        ("Micro-batch", f"{work.micro_batch}, accumulation {work.accumulation}"),
        ("Recomputation", str(work.activation_checkpointing)),
    ]
    if hardware.nodes > 1:
        network = f"{units.rounded(hardware.network_gbit_s)} Gbit/s for each GPU"
        rows.append(("Nodes", f"{hardware.nodes} of {hardware.gpus_per_node} GPUs, {network}"))
    return [*rows, ("RAM for each node", units.size(plan.memory.host_bytes * hardware.ranks_per_node))]


def _speed(plan: Plan) -> Rows:
    gpu, speed = plan.hardware.gpu, plan.speed
    if plan.tokens_per_s_per_gpu is None:
        return [("Speed", "unknown")]
    largest = sorted(speed.parts_s.items(), key=lambda part: -part[1])[:3]
    shares = ", ".join(f"{name.replace('_', ' ')} {s / speed.step_s:.0%}" for name, s in largest)
    each = "rank" if plan.hardware.is_cpu else "GPU"
    rate = f"{units.rounded(plan.tokens_per_s_per_gpu)} tokens/s for each {each}"
    rows = [
        ("Speed", rate + (f", MFU {plan.mfu:.0%}" if plan.mfu else "")),
        ("Step", f"{units.rounded(speed.step_s, 2)} s: {shares}"),
    ]
    if plan.days is None or plan.gpu_hours is None:
        return [*rows, ("Time", "unknown for a length in epochs: give --tokens")]
    if plan.hardware.is_cpu:
        return [*rows, ("Time", f"roughly {units.duration(plan.days)}")]
    rows.append(
        (
            "Time",
            "{} (likely {} to {})".format(*map(units.duration, (plan.days, *plan.likely_range(plan.days)))),
        )
    )
    rows.append(("GPU-hours", units.rounded(plan.gpu_hours)))
    if plan.cost_usd is None:
        rows.append(("Cost", "no price is known: give one with --price"))
    else:
        costs = map(units.dollars, (plan.cost_usd, *plan.likely_range(plan.cost_usd)))
        quotes = "one quote" if len(gpu.quotes) == 1 else f"median of {len(gpu.quotes)} quotes"
        source = ("your price" if gpu.usd_per_hour else quotes) + (
            f" on {gpu.price_date}" if gpu.price_date else ""
        )
        rows.append(("Cost", "{} (likely {} to {})".format(*costs)))
        rows.append(("Price", f"{units.dollars(gpu.price_usd_per_hour)} a GPU-hour, {source}"))
    if plan.energy_kwh is not None:
        rows.append(("Energy", f"{units.rounded(plan.energy_kwh)} kWh, with hosts and cooling"))
    return rows


def _saving(plan: Plan) -> Rows:
    sizes = f"{units.size(plan.checkpoint_bytes)}; the run needs {units.size(plan.disk_bytes)} of disk"
    rows = [("Checkpoint", sizes)]
    if plan.tokens:
        cache_bytes = plan.tokens * (2 if plan.work.shape.vocab <= 2**16 else 4)
        rows.append(("Tokenised data", f"{units.size(cache_bytes)} more, if no token repeats"))
    if plan.hardware.is_cpu:
        return rows
    interval = units.duration(plan.best_checkpoint_interval_s / DAY_S)
    return [
        *rows,
        ("Failures", f"about one in {units.duration(plan.failure_interval_s / DAY_S)}"),
        ("Best saving interval", f"{interval}; saving and failures then add {plan.lost_share:.1%}"),
    ]


def _trace(trace: Trace) -> Rows:
    error = trace.formula_bytes / trace.traced_bytes - 1
    return [
        ("Traced peak", f"{units.size(trace.traced_bytes)}, run eagerly with a CPU's kernels"),
        ("Formula", f"{units.size(trace.formula_bytes)} for that same step ({error:+.1%})"),
    ]


def _ownership(own: Ownership) -> Rows:
    pays = "never: power alone costs more than renting"
    if own.break_even_runs is not None:
        runs = units.rounded(own.break_even_runs, 2)
        pays = f"after {runs} such runs, or {units.duration(own.break_even_days)} of use"
    return [
        ("Renting", f"{units.dollars(own.rent_usd)} a run"),
        ("Buying", f"{units.dollars(own.purchase_usd)}, then {units.dollars(own.power_usd)} of power a run"),
        ("Buying pays", pays),
        ("Left out", "staff, space, repairs and resale value"),
    ]
