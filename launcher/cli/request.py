"""Describe what a command is asked to train, and check it before any rank starts."""

import json
import logging
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from launcher.checkpoint.export_folder import FINAL
from launcher.checkpoint.hf_import import download_weights, missing_weight_bytes, weight_files
from launcher.core import hub
from launcher.core.commits import unpinning_if_refused
from launcher.core.errors import InputError, TransientError, Untraceable
from launcher.core.ranks import Ranks
from launcher.data.opening import unprepared_hub_sources
from launcher.data.prepare_limits import show_bytes
from launcher.data.readers.files import is_unicode
from launcher.engines.deepspeed_config import deepspeed_config
from launcher.launch.snapshot import Snapshot
from launcher.model.external.user_code import check_file_exists, use_modules
from launcher.plan.advice import check_fits
from launcher.plan.estimate import make_plan
from launcher.plan.hardware import Hardware, launch_hardware, load_catalogue, slurm_hardware
from launcher.plan.subject import shape_of
from launcher.pretrained.source import open_init_from
from launcher.recipe.changes import differences
from launcher.recipe.hf_config import CONFIG_FILE
from launcher.recipe.layout import check_layout, check_slots
from launcher.recipe.load import LoadedRecipe, check_has_secrets, dump_recipe, load_recipe, recipe_from_files
from launcher.recipe.schema import Recipe
from launcher.recipe.shape import ModelShape, with_shape
from launcher.train.branch import describe_branch
from launcher.train.output import check_final
from launcher.train.output_check import check_output
from launcher.train.resume import check_data, find_saved
from launcher.train.spec import read_spec

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    recipe: str
    overrides: Sequence[str]
    stop_after: int | None = None
    allow_change: bool = False
    dry_run: bool = False
    force: bool = False
    snapshot: Snapshot | None = None
    """The recipe's files as they were first read. If set, they are not read again."""

    def load(self) -> LoadedRecipe:
        if self.snapshot is None:
            return load_recipe(self.recipe, self.overrides)
        if self.snapshot.modules:
            use_modules(self.snapshot.modules)
        return recipe_from_files(self.snapshot.files, self.overrides)

    @property
    def join_before(self) -> float | None:
        """The time before which added data files join the run. A restart must not take half-written ones."""
        if not self.allow_change:
            return None
        return self.snapshot.taken_at if self.snapshot else math.inf

    def arguments(self) -> list[str]:
        """Return the request as a rank's command line."""
        arguments = [f"--recipe={self.recipe}", *(f"--set={override}" for override in self.overrides)]
        if self.stop_after is not None:
            arguments.append(f"--stop-after={self.stop_after}")
        if self.snapshot:
            arguments.append(f"--snapshot={self.snapshot.to_json()}")
        flags = {"--allow-change": self.allow_change, "--dry-run": self.dry_run, "--force": self.force}
        return arguments + [flag for flag, given in flags.items() if given]


def check(loaded: LoadedRecipe, request: Request, ranks: int) -> None:
    """Refuse whatever can be refused without torch, a download or the data's content.

    This assumes that the ranks run on machines like this one. Otherwise use `check_elsewhere`.
    """
    _check_recipe(loaded, request, ranks)
    _check_memory(loaded, request, launch_hardware(loaded.recipe.train.device, ranks))


def check_elsewhere(loaded: LoadedRecipe, request: Request, ranks: int, gpu: str | None = None) -> None:
    """Check as `check` does, but on a login node, whose memory and GPUs say nothing about the job's.

    Memory is checked only if `gpu`, or the recipe's slurm section, names a card from the catalogue.
    """
    _check_recipe(loaded, request, ranks)
    _check_memory(loaded, request, slurm_hardware(loaded.recipe, ranks, gpu))


def check_nodes(
    checker: Callable[[LoadedRecipe, Request, int], None],
    loaded: LoadedRecipe,
    request: Request,
    slots: Sequence[int],
) -> None:
    """Run `check` or `check_elsewhere` for nodes with these numbers of ranks."""
    with loaded.locating():
        check_slots(loaded.recipe, slots)
    checker(loaded, request, sum(slots))


def describe(recipe: Recipe, ranks: int) -> str:
    """Return --dry-run's output: the plan on this machine, the resolved recipe and DeepSpeed's config."""
    from launcher.plan.render import render_report
    from launcher.plan.report import Report

    hardware = launch_hardware(recipe.train.device, ranks) or _ask_torch(recipe, ranks)
    shape = _shape(recipe, read_tokenizer=True)
    plan = make_plan(with_shape(recipe, shape), shape, hardware)
    sections = [render_report(Report(plan, load_catalogue()))]
    if recipe.train.branch_from and (branch := describe_branch(plan.recipe, find_saved(recipe))):
        sections.append(f"# The branch\n{branch}")
    sections.append(f"# The recipe, as resolved\n{dump_recipe(plan.recipe).rstrip()}")
    if recipe.parallel.engine == "deepspeed":
        layout, precision = plan.layout, recipe.train.precision
        config = deepspeed_config(
            layout, shape, precision, recipe.parallel.nvme_path, gpu=not hardware.is_cpu
        )
        sections.append(f"# DeepSpeed's config\n{json.dumps(config, indent=2)}")
    return "\n\n".join(sections)


def _check_recipe(loaded: LoadedRecipe, request: Request, ranks: int) -> None:
    if request.stop_after is not None and request.stop_after < 1:
        raise InputError(f"--stop-after is {request.stop_after}, but the first step is 1.")
    if not is_unicode(loaded.recipe.output):  # Its default is the file's name.
        raise InputError(
            f"{loaded.path}: the run would be named after this file, whose name has bytes that are not "
            "UTF-8, which a checkpoint could not hold. Rename the file, or set output."
        )
    with loaded.locating():
        check_has_secrets(loaded.recipe)
        check_layout(loaded.recipe, ranks)
        check_output(loaded)
        check_final(loaded.recipe, force=request.force)
        check_data(loaded.recipe)
        for name in loaded.recipe.train.callbacks:
            check_file_exists("train.callbacks", name)
        if request.dry_run:  # A real start does this once it holds the run's lock.
            check_start(loaded.recipe, allow_change=request.allow_change)


def check_start(recipe: Recipe, *, allow_change: bool) -> None:
    """Check ahead of a start that the recipe can resume the folder's run, and that local weights exist."""
    try:
        spec, source = read_spec(recipe, allow_change=allow_change), recipe.model.init_from
    except TransientError as error:
        log.warning("The recipe cannot be checked in full from here. %s", error)
        return
    if source and not spec.saved and not recipe.model.is_external:
        folder = Path(source).expanduser()
        if (folder / CONFIG_FILE).is_file():
            weight_files(folder, source)


def _check_memory(loaded: LoadedRecipe, request: Request, hardware: Hardware | None) -> None:
    if hardware is None or request.force or request.dry_run:
        return
    try:
        shape = _shape(loaded.recipe, read_tokenizer=False)
    except InputError:
        return  # The model cannot be sized here. If it is at fault, building it says so.
    with loaded.locating(), suppress(Untraceable):
        check_fits(loaded.recipe, shape, hardware)


def _shape(recipe: Recipe, *, read_tokenizer: bool) -> ModelShape:
    names_a_model = recipe.model.init_from or recipe.model.hf or recipe.distill
    saved = find_saved(recipe) if names_a_model else None
    return shape_of(recipe, saved, read_tokenizer=read_tokenizer)


def _ask_torch(recipe: Recipe, ranks: int) -> Hardware:
    from launcher.train.device import choose_device
    from launcher.train.setup import device_hardware

    return device_hardware(choose_device(recipe.train, Ranks()), ranks)


def finished_message(recipe: Recipe) -> str | None:
    """Return None unless the run is finished, as far as that can be told without reading the data.

    With `checkpoint.remote`, it must be so in the bucket.
    """
    url = recipe.checkpoint.remote
    if _is_finished_at(recipe, url) if url else _is_finished_here(recipe):
        run = url or Path(recipe.output)
        return f"{run} is finished. Its model is in {run}/{FINAL}."
    return None


def _is_finished_here(recipe: Recipe) -> bool:
    from launcher.monitor.results import finished_step

    run = Path(recipe.output)
    if (step := finished_step(run)) is None or not any(run.glob(f"{FINAL}/*.safetensors")):
        return False
    return bool(check_final(recipe, force=True)) or _would_end_at(recipe, step)


def _is_finished_at(recipe: Recipe, url: str) -> bool:
    from launcher.checkpoint.export_folder import record_at
    from launcher.monitor.remote_records import history_at
    from launcher.monitor.timeline import EndEntry

    if (model := record_at(f"{url}/{FINAL}")) is None or model.checkpoint is None:
        return False
    end = next(reversed(history_at(url)[0].timeline), None)
    if not (isinstance(end, EndEntry) and end.status == "finished" and end.step):
        return False
    # A run that was made longer has an earlier model there, until the new one is uploaded.
    return (model.step == end.step or end.stopped_early) and _would_end_at(recipe, end.step)


def _would_end_at(recipe: Recipe, step: int) -> bool:
    """Whether the newest checkpoint is of the step at which the run ended, and the recipe is still its."""
    spec = read_spec(recipe, allow_change=True)
    if spec.saved is None or spec.saved.branch or spec.saved.manifest.position.step != step:
        return False
    # Another way to evaluate may undo an early stop.
    return not any(
        change.may_change_training or change.key.startswith(("eval.", "data.validation"))
        for change in differences(spec.saved.recipe, spec.recipe)
    )


def download_models(recipe: Recipe, *, dry_run: bool = False) -> None:
    """Download the initial weights and the teacher, after logging their size. With `dry_run`, only log it.

    The commits are pinned in the run's folder, so that the job takes these very files. If the hub is out of
    reach, the download is left to the job. Hub datasets are too large for a login node, so those that the
    token cache lacks are only named.
    """
    with nullcontext() if dry_run else unpinning_if_refused(recipe.output):
        try:
            spec = read_spec(recipe, allow_change=True, keep_commits=not dry_run)
        except TransientError as error:
            log.warning("The models cannot be downloaded here, so the job will need the hub. %s", error)
            return
        first = None if spec.saved else open_init_from(recipe, spec.commits)
        models = filter(None, [first, spec.teacher.source if spec.teacher else None])
        for name, commit in dict.fromkeys((each.source, each.commit) for each in models if each.commit):
            try:
                if size_bytes := missing_weight_bytes(name, commit):
                    verb, size = "Would download" if dry_run else "Downloading", show_bytes(size_bytes)
                    log.info("%s the weights of %s (commit %s): %s.", verb, name, commit[:8], size)
                    if not dry_run:
                        download_weights(name, commit)
            except (TransientError, hub.Offline) as error:
                problem = f"The weights of {name} cannot be downloaded here, so the job will need the hub."
                log.warning("%s %s", problem, error)

    data, vocab = spec.recipe.data, spec.model.vocab
    if unprepared := unprepared_hub_sources(data, spec.tokenizer, vocab, spec.commits):
        log.warning(
            "Hub datasets are not downloaded here, and the token cache lacks %s. If the compute nodes have "
            "no network, first run `pretrain prepare` with this recipe where there is one.",
            " and ".join(unprepared),
        )
