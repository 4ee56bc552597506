"""Buying GPUs against renting them."""

from dataclasses import dataclass

from launcher.errors import InputError
from launcher.plan.estimate import Plan


@dataclass(frozen=True)
class Ownership:
    purchase_usd: float
    power_usd: float
    """For one run."""
    rent_usd: float
    """For the same run."""
    break_even_runs: float | None
    """None if power alone costs more than renting."""
    break_even_days: float | None
    """Of training without a pause."""


def buy_or_rent(plan: Plan, usd_per_gpu: float, usd_per_kwh: float) -> Ownership:
    """`usd_per_gpu` includes a card's share of its server. Staff, space and resale are left out."""
    name = plan.hardware.gpu.name
    if plan.days is None:
        raise InputError(
            "--buy needs the run's time: a length in tokens or steps, and a card in the catalogue."
        )
    if plan.cost_usd is None:
        raise InputError(f"--buy needs a rent to compare with, and {name} has none. Give one with --price.")
    if plan.energy_kwh is None:
        raise InputError(f"--buy needs the power of {name}. Give its power_w in a --catalogue file.")
    purchase_usd, power_usd = usd_per_gpu * plan.hardware.count, plan.energy_kwh * usd_per_kwh
    saved_usd = plan.cost_usd - power_usd
    runs = purchase_usd / saved_usd if saved_usd > 0 else None
    return Ownership(purchase_usd, power_usd, plan.cost_usd, runs, None if runs is None else runs * plan.days)
