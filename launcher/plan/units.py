"""Format counts, sizes, prices and durations, rounded as befits an estimate."""

import math


def rounded(value: float, digits: int = 3) -> str:
    if value == 0:
        return "0"
    value = float(f"{value:.{digits}g}")
    decimals = max(0, digits - 1 - math.floor(math.log10(abs(value))))
    text = f"{value:,.{decimals}f}"
    return text.rstrip("0").rstrip(".") if "." in text else text


def count(value: float) -> str:
    """Format a count as a recipe spells it, such as 6.74B or 2T."""
    value = float(f"{value:.3g}")
    power = sum(value >= 1000**exponent for exponent in range(1, 5))
    return rounded(value / 1000**power) + ("", "K", "M", "B", "T")[power]


def size(bytes_: float) -> str:
    for unit in ("MiB", "GiB", "TiB"):
        bytes_ /= 2**20 if unit == "MiB" else 1024
        if bytes_ < 1024:
            break
    return f"{bytes_:,.1f} {unit}"


def dollars(usd: float | None) -> str:
    if usd is None:
        return "no price"
    if usd < 100:
        return f"${usd:,.2f}"
    return f"${rounded(usd)}" if usd < 999_500 else f"${count(usd)}"


def duration(days: float | None) -> str:
    if days is None:
        return "unknown"
    for unit, per_day, least in (
        ("years", 1 / 365, 2),
        ("days", 1, 2),
        ("hours", 24, 2),
        ("minutes", 1440, 2),
    ):
        if days * per_day >= least:
            return f"{rounded(days * per_day, 3 if days * per_day >= 100 else 2)} {unit}"
    return f"{rounded(days * 86_400, 2)} s"
