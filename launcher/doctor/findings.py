"""What ranks report, and what only shows when their reports are compared."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal, Self

from pydantic import BaseModel

_SLOW_SHARE = 0.8
"""Healthy GPUs of one kind differ by less than a tenth."""


class Finding(BaseModel, frozen=True):
    level: Literal["ok", "warn", "FAIL"]
    subject: str
    detail: str
    remedy: str = ""

    @classmethod
    def ok(cls, subject: str, detail: str) -> Self:
        return cls(level="ok", subject=subject, detail=detail)

    @classmethod
    def warn(cls, subject: str, detail: str, remedy: str) -> Self:
        return cls(level="warn", subject=subject, detail=detail, remedy=remedy)

    @classmethod
    def fail(cls, subject: str, detail: str, remedy: str) -> Self:
        return cls(level="FAIL", subject=subject, detail=detail, remedy=remedy)


class RankReport(BaseModel):
    rank: int
    host: str
    device: str
    on_gpu: bool
    matmul_flops: float
    findings: list[Finding] = []
    alike: dict[str, str] = {}
    """What must be the same on every node."""


def examine(reports: Sequence[RankReport]) -> list[Finding]:
    """One line for what several nodes found alike, so that a thousand ranks fit on a screen."""
    hosts: dict[Finding, list[str]] = defaultdict(list)
    for report in reports:
        for finding in report.findings:
            hosts[finding].append(report.host)
    several = len({report.host for report in reports}) > 1
    merged = [
        finding.model_copy(update={"detail": f"{finding.detail} ({_some(names)})"}) if several else finding
        for finding, names in hosts.items()
    ]
    return [*merged, *_differences(reports), *_speeds(reports)]


def _some(hosts: Sequence[str]) -> str:
    names = list(dict.fromkeys(hosts))
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def _differences(reports: Sequence[RankReport]) -> Iterator[Finding]:
    seen: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for report in reports:
        for subject, value in report.alike.items():
            seen[subject][value].append(report.host)
    for subject, values in seen.items():
        if len(values) > 1:
            detail = "; ".join(f"{value} on {_some(hosts)}" for value, hosts in values.items())
            yield Finding.fail(subject, f"differs: {detail}", "Give every node the same, on a shared disk.")


def _speeds(reports: Sequence[RankReport]) -> Iterator[Finding]:
    median = statistics.median(report.matmul_flops for report in reports)
    for report in reports:
        rate = f"{report.matmul_flops / 1e12:.3g} TFLOP/s"
        detail = f"rank {report.rank} on {report.host}, {report.device}: {rate}"
        if report.matmul_flops < _SLOW_SHARE * median:
            # A CPU shares its cores with whatever else runs, so one short reading proves little.
            yield (Finding.fail if report.on_gpu else Finding.warn)(
                "matmul",
                f"{detail}, {report.matmul_flops / median:.0%} of the median",
                f"All wait for the slowest. Look for other jobs or throttling, or exclude {report.host}.",
            )
        elif len(reports) <= 16:
            yield Finding.ok("matmul", detail)
    if len(reports) > 16:
        yield Finding.ok("matmul", f"the median of {len(reports)} ranks is {median / 1e12:.3g} TFLOP/s")


def render(findings: Sequence[Finding]) -> str:
    width = max(len(finding.subject) for finding in findings)
    lines = []
    for finding in findings:
        lines.append(f"{finding.level:<4}  {finding.subject:<{width}}  {finding.detail}")
        lines += [f"{'':<{width + 8}}{finding.remedy}"] * bool(finding.remedy)
    failures = sum(finding.level == "FAIL" for finding in findings)
    verdict = f"{failures} of these must be mended." if failures else "Nothing stands in the way of a run."
    return "\n".join([*lines, verdict])
