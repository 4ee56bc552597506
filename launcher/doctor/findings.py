"""Start the doctor's ranks on every node, check storage, and merge what they report."""

import os
import shutil
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel

from launcher.core.bucket import is_url
from launcher.core.errors import InputError, PretrainError
from launcher.data.cache import cache_folder
from launcher.data.encoders import USUAL_BYTES_PER_TOKEN
from launcher.data.readers.bucket_paths import BucketPath
from launcher.data.readers.files import first_bytes, is_hub_dataset, list_files
from launcher.data.readers.selection import select_files
from launcher.data.sources import estimate_text_bytes, needs_tokenizer
from launcher.launch.events import Message
from launcher.launch.nodes import Host, Nodes
from launcher.launch.policy import Kind, first_cause
from launcher.launch.processes import raise_file_limit
from launcher.launch.stalls import abridged
from launcher.launch.supervisor import run_attempt
from launcher.plan.subject import shape_of
from launcher.recipe.layout import BatchSchedule
from launcher.recipe.schema import Recipe
from launcher.recipe.sections import Recovery
from launcher.train.resume import with_own_tokens

_SLOW_SHARE = 0.8
"""Healthy GPUs of one kind differ by less than a tenth."""
_CHECKPOINT_BYTES = 12
"""For each parameter: the fp32 master and Adam's two moments."""
_EXPORT_BYTES = 4


class Finding(BaseModel, frozen=True):
    level: Literal["ok", "warn", "FAIL"]
    subject: Message
    detail: Message
    remedy: Message = ""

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
    must_match: dict[Message, Message] = {}
    """Values that must be the same on every node."""


def run_checks(hosts: Sequence[Host], recipe: Recipe | None) -> list[Finding]:
    raise_file_limit()
    with ExitStack() as stack:
        marker = ""
        if recipe:
            with suppress(OSError):  # The ranks will find that the folder cannot be written.
                folder = nearest_folder(Path(recipe.output))
                marker = stack.enter_context(tempfile.NamedTemporaryFile(dir=folder, prefix=".doctor-")).name
        nodes = stack.enter_context(closing(Nodes(hosts, Recovery())))
        lost = nodes.start_daemons()
        findings = [Finding.fail("node", each.message, "Fix it, or leave it out.") for each in lost]
        if nodes.connected and not nodes.stop_requests.reason:
            arguments = [recipe.model_dump_json() if recipe else "", marker]
            outcomes = run_attempt(nodes, nodes.connected, arguments)
            if done := sorted((o for o in outcomes if o.kind == Kind.FINISHED), key=lambda o: o.rank or 0):
                findings += merge_reports([RankReport.model_validate_json(each.message) for each in done])
            if (cause := first_cause(outcomes)).kind != Kind.FINISHED:
                remedy = "Run the doctor on fewer nodes to find the one at fault. NCCL_DEBUG=INFO says more."
                findings.append(Finding.fail("ranks", cause.message, remedy))
    if nodes.stop_requests.reason:
        raise PretrainError(f"The doctor was stopped by {nodes.stop_requests.reason}.")
    return findings


def merge_reports(reports: Sequence[RankReport]) -> list[Finding]:
    """Merge findings that several nodes share, so that a thousand ranks fit on a screen."""
    hosts: dict[Finding, list[str]] = defaultdict(list)
    for report in reports:
        for finding in report.findings:
            hosts[finding].append(report.host)
    several = len({report.host for report in reports}) > 1
    merged = [
        finding.model_copy(update={"detail": f"{finding.detail} ({abridged(names)})"}) if several else finding
        for finding, names in hosts.items()
    ]
    return [*merged, *_differences(reports), *_speeds(reports)]


def render(findings: Sequence[Finding]) -> str:
    width = max(len(finding.subject) for finding in findings)
    lines = []
    for finding in findings:
        lines.append(f"{finding.level:<4}  {finding.subject:<{width}}  {finding.detail}")
        if finding.remedy:
            lines.append(f"{'':<{width + 8}}{finding.remedy}")
    failures = sum(finding.level == "FAIL" for finding in findings)
    conclusion = f"{failures} of these must be fixed." if failures else "Nothing stands in the way of a run."
    return "\n".join([*lines, conclusion])


def _differences(reports: Sequence[RankReport]) -> Iterator[Finding]:
    seen: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for report in reports:
        for subject, value in report.must_match.items():
            seen[subject][value].append(report.host)
    for subject, values in seen.items():
        if len(values) > 1:
            detail = "; ".join(f"{value} on {abridged(hosts)}" for value, hosts in values.items())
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


def nearest_folder(path: Path) -> Path:
    """Return the nearest existing folder at or above `path`, since the doctor creates none."""
    return next(each for each in (path.absolute(), *path.absolute().parents) if os.path.isdir(each))  # noqa: PTH112


def check_data(recipe: Recipe) -> tuple[list[Finding], dict[str, str]]:
    """Check the sources and the cache. Also return the sources' sizes, which must match across nodes."""
    findings, must_match, recipe = [], {}, with_own_tokens(recipe)
    for key, source in recipe.data.keyed_sources().items():
        if is_hub_dataset(source.path):
            remedy = "Run `pretrain prepare` first, on a machine that reaches the hub."
            findings.append(Finding.warn(key, f"{source.path} is on the hub, which was not asked", remedy))
            continue
        try:
            # Today's rules do not choose the files of a source that an earlier release read.
            files = list_files(source.path, key) if source.cached_tokens else select_files(key, source).files
            for file in files:
                file.path.open("rb").close()
            for file in files[:1]:
                first_bytes(file.path)  # A bucket may allow listing, but not reading.
        except (PretrainError, OSError) as error:
            remedy = (
                "Give every node the bucket's variables" if is_url(source.path) else "Mount it on every node"
            )
            findings.append(Finding.fail(key, str(error), f"{remedy}, or correct the path."))
        else:
            must_match[key] = f"{sum(file.size_bytes for file in files):,} bytes in {len(files)} file(s)"
            findings.append(Finding.ok(key, must_match[key]))
    with suppress(PretrainError):  # A source that cannot be read is named above.
        if isinstance(cache := cache_folder(recipe.data.cache), BucketPath):
            findings.append(_check_bucket_cache(cache))
        elif needs_tokenizer(recipe.data):
            findings.append(
                _check_folder("data.cache", cache, _cache_bytes_needed(recipe, cache), "set max_tokens")
            )
    return findings, must_match


def _check_bucket_cache(cache: BucketPath) -> Finding:
    try:
        return Finding.ok("data.cache", f"{cache} {'is in use' if cache.is_dir() else 'is empty'}")
    except PretrainError as error:
        return Finding.fail("data.cache", str(error), "Give every node the bucket's variables.")


def check_output(recipe: Recipe, marker: Path | None) -> Iterator[Finding]:
    """Check that the output has room and is shared. `marker` is a file that the supervisor put there."""
    run = Path(recipe.output)
    yield _check_folder("output", run, _bytes_needed(recipe), "lower checkpoint.keep_last, raise keep_every")
    if marker and not recipe.checkpoint.remote and not marker.exists():
        yield Finding.fail(
            "output",
            f"{marker.parent} is not the folder that the other nodes see",
            "Checkpoints need a file system that all nodes share. Set output to a folder on one.",
        )


def _bytes_needed(recipe: Recipe) -> int:
    try:
        parameters = shape_of(recipe, read_tokenizer=False).parameter_count
    except InputError:
        return 0
    # A new checkpoint is committed before an old one is deleted.
    copies = max(recipe.checkpoint.keep_last, 1) + (1 if recipe.checkpoint.keep_best else 0) + 1
    if every := recipe.checkpoint.keep_every:
        copies += _steps(recipe) // every
    held = 0
    with suppress(OSError):
        held = sum(shard.stat().st_size for shard in Path(recipe.output).glob("checkpoints/step-*/*"))
    return max(
        parameters * (copies * _CHECKPOINT_BYTES + _EXPORT_BYTES) - held, parameters * _CHECKPOINT_BYTES
    )


def _steps(recipe: Recipe) -> int:
    """Return the run's steps, or 0 for a length in epochs, which depends on the data."""
    train = recipe.train
    tokens = train.tokens or train.branch_tokens or 0
    return train.steps or BatchSchedule.of(train, recipe.data.seq_len).steps_to_reach(tokens, 0)


def _cache_bytes_needed(recipe: Recipe, cache: Path) -> int:
    """Estimate low: assume two bytes per token, and that all cached tokens are this recipe's."""
    with suppress(PretrainError, OSError):
        held = sum(part.stat().st_size for part in cache.glob("tokens/*/*/part-*.bin"))
        return max(2 * estimate_text_bytes(recipe.data, ask_hub=False) // USUAL_BYTES_PER_TOKEN - held, 0)
    return 0


def _check_folder(key: str, path: Path, needed_bytes: int, to_need_less: str) -> Finding:
    folder = nearest_folder(path)
    try:
        with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
            probe.write(b"0")
    except OSError as error:
        detail = f"{folder} cannot be written: {error.strerror}"
        return Finding.fail(
            key, detail, f"Check its permissions and its disk, or set {key} to another folder."
        )
    free_bytes = shutil.disk_usage(folder).free
    detail = f"{folder} has {free_bytes / 2**30:,.0f} GiB free"
    detail += f", and the run needs {needed_bytes / 2**30:,.2f} GiB" if needed_bytes else ""
    if free_bytes < 1.2 * needed_bytes:
        remedy = f"Free some space, {to_need_less}, or set {key} to a larger disk."
        return (Finding.fail if free_bytes < needed_bytes else Finding.warn)(key, detail, remedy)
    return Finding.ok(key, detail)
