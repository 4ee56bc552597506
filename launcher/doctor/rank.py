"""What each rank of `pretrain doctor` measures. Keepers start these as they would a run's ranks."""

import platform
import shutil
import tempfile
import threading
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

import torch
import torch.distributed as dist

from launcher import __version__
from launcher.checkpoint.agree import all_gather_json
from launcher.doctor.findings import Finding, RankReport
from launcher.doctor.gpus import gpu_health
from launcher.doctor.limits import check_cpus, check_open_files
from launcher.doctor.network import judge_network
from launcher.doctor.storage import check_data, check_output
from launcher.errors import InputError
from launcher.launch.outcomes import Kind, Outcome, outcome_of, report
from launcher.launch.watchdog import DONE, Watchdog
from launcher.monitor.flops import matmul_flops
from launcher.ranks import Ranks, claim_rank, this_host
from launcher.recipe.schema import Recipe, Train
from launcher.train.affinity import near_gpu
from launcher.train.all_reduce import time_all_reduce
from launcher.train.layout import device_hardware
from launcher.train.world import World, choose_device, configure_torch, joined

_LIMIT_S = 300
_CPU = torch.device("cpu")


def main(arguments: Sequence[str]) -> None:
    """The arguments are the recipe as JSON and the marker file. Either may be empty."""
    ranks = claim_rank()
    watchdog = Watchdog(ranks.rank, Path(tempfile.gettempdir(), "pretrain-doctor"), _LIMIT_S)
    watchdog.beat("probe", 0)
    try:
        recipe = Recipe.model_validate_json(arguments[0]) if arguments[0] else None
        found = _examine(ranks, recipe, Path(arguments[1]) if arguments[1] else None)
        report(Outcome(kind=Kind.FINISHED, rank=ranks.rank, message=found.model_dump_json()))
    except Exception as error:
        report(outcome_of(error, ranks.rank))
    watchdog.beat(DONE, 0)
    threading.Event().wait()  # for the keeper, which ends all ranks together


def _examine(ranks: Ranks, recipe: Recipe | None, marker: Path | None) -> RankReport:
    findings, alike = _examine_node(ranks, recipe, marker) if ranks.local_rank == 0 else ([], {})
    try:
        device = choose_device(recipe.train if recipe else Train.model_construct(precision="fp16"), ranks)
    except InputError as error:
        problem, _, remedy = str(error).partition(". ")
        findings.append(Finding.fail("device", problem, remedy))
        device = _CPU
    configure_torch(device, ranks, deterministic=False)
    on_gpu = device.type == "cuda"
    flops = matmul_flops(device, torch.float16 if on_gpu else torch.float32, seconds=2 if on_gpu else 0.5)
    if on_gpu:
        # Straight after the load, under which a badly cooled card throttles.
        findings += gpu_health(f"GPU-{torch.cuda.get_device_properties(device).uuid}", ranks.local_rank)
        findings += [check_cpus(ranks.local_size)] * (ranks.local_rank == 0)
    if ranks.size > 1:
        # gloo first: a rank whose GPU is unusable could not join NCCL, and the others would wait for it.
        with near_gpu(device, ranks), joined(_CPU, ranks, _LIMIT_S) as world:
            findings += _all_reduce(world, device, recipe)
    return RankReport(
        rank=ranks.rank,
        host=this_host(),
        device=torch.cuda.get_device_name(device) if on_gpu else "CPU",
        on_gpu=on_gpu,
        matmul_flops=flops,
        findings=findings,
        alike=alike,
    )


def _examine_node(
    ranks: Ranks, recipe: Recipe | None, marker: Path | None
) -> tuple[list[Finding], dict[str, str]]:
    versions = (
        f"pretrain-launcher {__version__}, Python {platform.python_version()}, torch {torch.__version__}, "
        f"CUDA {torch.version.cuda or 'none'}, deepspeed {metadata.version('deepspeed')}"
    )
    findings, alike = [Finding.ok("versions", versions)], {"versions": versions}
    if (recipe is None or recipe.train.compile) and not any(map(shutil.which, ("g++", "clang++", "c++"))):
        remedy = "Install g++, or runs will go on without torch.compile, and more slowly."
        findings.append(Finding.warn("compiler", "no C++ compiler is on the PATH", remedy))
    if recipe:
        of_data, sizes = check_data(recipe)
        findings += [*of_data, *check_output(recipe, marker)]
        alike |= sizes
    return [*findings, check_open_files(ranks.size)], alike


def _all_reduce(world: World, device: torch.device, recipe: Recipe | None) -> list[Finding]:
    """Only rank 0 has a finding."""
    on_gpus = all(all_gather_json(device.type == "cuda", world.host_group))
    device, group = (device, dist.new_group(backend="nccl")) if on_gpus else (_CPU, world.host_group)
    measured, right = time_all_reduce(device, group)
    wrong = [rank for rank, each in enumerate(all_gather_json(right, world.host_group)) if not each]
    if world.rank > 0:
        return []
    if wrong:
        return [Finding.fail("all-reduce", f"wrong sums on ranks {wrong}", "Do not train here: report it.")]
    return [judge_network(measured, device_hardware(device, world.size), recipe)]
