"""Whether the measured network is the one that the plan assumes."""

from contextlib import suppress

from launcher.doctor.findings import Finding
from launcher.errors import PretrainError
from launcher.plan.bandwidth import FAR_SLOWER, AllReduce, remedy, step_s_at
from launcher.plan.estimate import make_plan
from launcher.plan.hardware import Hardware
from launcher.plan.subject import shape_of
from launcher.recipe.schema import Recipe
from launcher.recipe.shape import with_shape

_SUBJECT = "all-reduce"
_NOTICEABLY_SLOWER = 1.1
_LEAST_SHARE = 0.5
"""Of the assumed rate, where there is no recipe to say what a lower one costs."""
_SOCKETS_GB_S = 5
"""For a card that the planner does not know. Below this, NCCL is most likely on plain Ethernet."""


def judge_network(measured: AllReduce, hardware: Hardware, recipe: Recipe | None) -> Finding:
    over = f"over {measured.ranks} ranks ({'gloo' if hardware.is_cpu else 'NCCL'})"
    if not hardware.gpu.speed_is_known:
        detail = f"{measured.bus_gb_s:.3g} GB/s {over}"
        is_fine = hardware.is_cpu or measured.bus_gb_s >= _SOCKETS_GB_S
        return Finding.ok(_SUBJECT, detail) if is_fine else Finding.warn(_SUBJECT, detail, remedy(hardware))
    detail = f"{over}: {measured.beside_plan(hardware)}"
    if recipe:
        with suppress(PretrainError):  # The batch may not split over these ranks, or the hub be away.
            return _by_its_cost(measured, hardware, recipe, detail)
    if measured.bus_gb_s < _LEAST_SHARE * measured.as_planned(hardware).bus_gb_s:
        return Finding.warn(_SUBJECT, detail, remedy(hardware))
    return Finding.ok(_SUBJECT, detail)


def _by_its_cost(measured: AllReduce, hardware: Hardware, recipe: Recipe, detail: str) -> Finding:
    shape = shape_of(recipe, read_tokenizer=False)
    plan = make_plan(with_shape(recipe, shape), shape, hardware)
    step_s = step_s_at(measured, plan)
    if (slowdown := step_s / plan.speed.step_s) < _NOTICEABLY_SLOWER:
        return Finding.ok(_SUBJECT, f"{detail}, which is enough for this recipe")
    detail += f". A step would take {step_s:.3g} s in place of {plan.speed.step_s:.3g}"
    if plan.days:
        detail += f", and the run {slowdown * plan.days:.3g} days in place of {plan.days:.3g}"
    return (Finding.fail if slowdown > FAR_SLOWER else Finding.warn)(_SUBJECT, detail, remedy(hardware))
