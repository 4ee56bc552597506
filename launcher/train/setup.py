"""Set a `Trainer` up: checks across ranks, the layout, first weights, the loss and the attention kernel."""

import logging
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from launcher.checkpoint import store
from launcher.checkpoint.export_folder import FINAL, check_replaceable
from launcher.checkpoint.load import Reader, load_latest
from launcher.checkpoint.manifest import RunState
from launcher.checkpoint.save import Checkpointer
from launcher.checkpoint.saved import SavedCheckpoint, names_a_run
from launcher.checkpoint.uploader import Uploader
from launcher.core import heartbeat
from launcher.core.collectives import all_gather_json, on_all_ranks, on_rank_zero
from launcher.core.errors import InputError, OutOfMemory, TransientError, Untraceable
from launcher.core.files import checksum
from launcher.core.lock import RunLock
from launcher.core.slices import WEIGHT, Slice, WeightSource
from launcher.data.prepare_limits import UNLIMITED, PrepareLimits
from launcher.data.run_files import describe_added
from launcher.data.summary import describe_data
from launcher.engines.base import DTYPES, Engine
from launcher.engines.fsdp import FrozenModel
from launcher.evaluate.suite import Suite
from launcher.model.attention import (
    AttentionShapeProbe,
    Trial,
    check_flash3,
    choose,
    preferring,
    prepare_to_prefer,
)
from launcher.model.loss import Distillation, Objective, kernel_backend, next_token, with_first_token
from launcher.model.spec import ModelSpec
from launcher.optim.schedule import warn_of_long_warmup
from launcher.parallel.mesh import DistributedContext, Meshes, frozen_mesh
from launcher.parallel.parallelize import can_compile, compile_blocks
from launcher.plan import units
from launcher.plan.advice import check_fits, out_of_memory_advice, shortfall
from launcher.plan.estimate import Plan, make_plan
from launcher.plan.hardware import Hardware, cluster, cpu_hardware, device_gpu, host_ram_bytes, node_ranks
from launcher.plan.layouts import ALL_AUTO, Changes, changed, layout_changes, with_layout
from launcher.plan.workload import plannable
from launcher.pretrained.source import open_init_from
from launcher.pretrained.teacher import Teacher
from launcher.recipe.changes import Difference, Effect
from launcher.recipe.degrees import check_within_node
from launcher.recipe.layout import Layout, ParallelDims, teacher_shards
from launcher.recipe.load import LoadedRecipe
from launcher.recipe.schema import Recipe, masked_end
from launcher.recipe.sections import Distill
from launcher.recipe.shape import ModelShape
from launcher.train import output
from launcher.train.branch import describe_rates, warn_of_unused_lr
from launcher.train.guards import log_new_rules
from launcher.train.run_data import RunData
from launcher.train.spec import RunSpec
from pretrain_kernels.distillation import Blend

log = logging.getLogger(__name__)

# Only the GPU's caching allocator has an exception of its own. CUDA, NCCL, cuBLAS and the CPU's do not.
_OUT_OF_MEMORY = re.compile(r"out of memory|_ALLOC_FAILED|DefaultCPUAllocator|std::bad_alloc")


def choose_layout(
    recipe: Recipe, model: ModelSpec, world: DistributedContext, *, must_fit: bool = False
) -> Layout:
    """Decide each `auto` of the recipe. Collective: every rank gets the same layout.

    Warn if the run does not fit, or with `must_fit` refuse it. The earlier check, without torch, misses
    the cases where NVML sees no GPU, nodes differ, or the vocabulary comes from a tokenizer.
    """
    if recipe.train.compile:
        works = all(all_gather_json(can_compile(world.device), world.host_group))
        recipe = changed(recipe, {"train.compile": works})
    all_readings = all_gather_json(_readings(world.device, world.size), world.host_group)
    for readings in all_readings:  # A host file may give nodes different numbers of ranks.
        check_within_node(recipe.parallel.tensor, readings["node_ranks"])

    def choose() -> Changes:
        planner = check_fits if must_fit else make_plan
        try:
            shape = _sized(recipe, model)
            plan = planner(recipe, shape, _tightest(all_readings, world.device))
        except Untraceable as error:
            log.warning("%s So memory is not checked, and each `auto` takes its smallest choice.", error)
            return _smallest_choices(recipe)
        if not plan.fits:
            log.warning("%s", shortfall(plan))
        return layout_changes(plan.work)

    # One rank chooses, because nodes may also differ in their cores and their GPU catalogues.
    return Layout.of(changed(recipe, on_rank_zero(choose, world.host_group)), world.size)


@contextmanager
def explaining_out_of_memory(
    recipe: Recipe, layout: Layout, model: ModelSpec, world: DistributedContext
) -> Iterator[None]:
    """Turn an out-of-memory error into one with advice. Not collective, since one rank may fail alone."""
    hardware = device_hardware(world.device, world.size)  # Now, while the device still answers.
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not isinstance(error, torch.OutOfMemoryError | MemoryError) and not _OUT_OF_MEMORY.search(
            str(error)
        ):
            raise
        message = str(error).strip().partition("\n")[0] or type(error).__name__
        advice = "Lower train.micro_batch, or set train.activation_checkpointing: full."
        with suppress(Untraceable):
            advice = out_of_memory_advice(
                recipe, with_layout(recipe, layout), _sized(recipe, model), hardware
            )
        raise OutOfMemory(f"Rank {world.rank}: {message}\n{advice}") from error


def plan_of(recipe: Recipe, layout: Layout, model: ModelSpec, world: DistributedContext) -> Plan | None:
    """Plan this layout on this rank's device, or return None if the model cannot be sized. Not collective."""
    try:
        hardware = device_hardware(world.device, world.size)
        return make_plan(with_layout(recipe, layout), _sized(recipe, model), hardware)
    except Untraceable:
        return None


def log_peak(plan: Plan | None, measured: dict[str, int]) -> None:
    """Log the planned memory beside the highest of the ranks' `PeakMemory.readings`."""
    if plan and (peak_bytes := measured.get("peak_tensor_bytes")):
        log.info(
            "Tensors peaked at %s on the fullest rank. The plan said %s (%+.1f%%).",
            units.size(peak_bytes),
            units.size(plan.memory.peak_bytes),
            100 * (plan.memory.peak_bytes / peak_bytes - 1),
        )
    if reserved_bytes := measured.get("peak_reserved_bytes"):
        log.info(
            "The allocator reserved %s, with %d retries.%s",
            units.size(reserved_bytes),
            measured["allocator_retries"],
            f" The plan said {units.size(plan.memory.reserved_bytes)}." if plan else "",
        )


def device_hardware(device: torch.device, ranks: int) -> Hardware:
    """Describe the hardware as torch sees it, assuming that all ranks are like this one."""
    return _tightest([_readings(device, ranks)], device)


def _sized(recipe: Recipe, model: ModelSpec) -> ModelShape:
    return plannable(model, recipe.data.seq_len, recipe.train.precision)


def _smallest_choices(recipe: Recipe) -> Changes:
    train = recipe.train
    given = (train.micro_batch, train.activation_checkpointing, recipe.parallel.zero_stage)
    return {
        key: lean for key, own, lean in zip(ALL_AUTO, given, (1, "full", 3), strict=True) if own == "auto"
    } | {"parallel.keep_gathered": recipe.parallel.keep_gathered is True}


def _readings(device: torch.device, ranks: int) -> dict[str, Any]:
    readings: dict[str, Any] = {"ranks": ranks, "node_ranks": node_ranks(ranks), "ram": host_ram_bytes()}
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        readings |= {"name": card.name, "memory": card.total_memory, "capability": (card.major, card.minor)}
        readings["unified"] = bool(card.is_integrated)
    return readings


def _tightest(readings: list[dict[str, Any]], device: torch.device) -> Hardware:
    """Describe a cluster of the smallest GPU, in the node with the least RAM per rank."""
    node = min(readings, key=lambda each: each["ram"] / each["node_ranks"])
    if device.type == "cpu":
        return cpu_hardware(node["ranks"], node["node_ranks"], node["ram"])
    card = min(readings, key=lambda each: each["memory"])
    gpu = device_gpu(card["name"], card["memory"], tuple(card["capability"]), unified_memory=card["unified"])
    return cluster(gpu, node["ranks"], node["node_ranks"], host_bytes=node["ram"])


def prepare_limits(loaded: LoadedRecipe, device: torch.device) -> PrepareLimits:
    if device.type != "cuda":
        return UNLIMITED
    return PrepareLimits(loaded.recipe.data.prepare_limit_bytes, f"pretrain prepare {loaded.arguments()}")


def check_ranks_agree(data: RunData, suite: Suite, world: DistributedContext) -> None:
    """Raise if ranks differ in recipe, tokenizer or data. Each node reads its own copy of them."""
    own = {
        "recipe": checksum(data.recipe.model_dump_json(exclude={"data": {"cache"}}).encode()),
        "commits of hub repositories": data.spec.commits.known,
        "tokenizer": data.spec.tokenizer_id,
        "data": [
            data.corpus.fingerprints,
            [each.fingerprint for groups in data.corpus.files.values() for each in groups[1:]],
        ],
        "evaluation sets or tasks": suite.fingerprint,
        "validation data": data.scored_on,
        "model code, teacher, optimizer or schedule": data.spec.fingerprints,
    }
    first, *others = all_gather_json(own, world.host_group)
    for rank, theirs in enumerate(others, start=1):
        for what in own:
            if theirs[what] != first[what]:
                raise InputError(
                    f"Rank {rank} does not have the same {what} as rank 0. Give every node the same files."
                )


def is_finished_and_exported(data: RunData, saved: SavedCheckpoint, world: DistributedContext) -> bool:
    """Whether nothing is left to do, so that the model need not be built."""
    run, state = Path(data.recipe.output), data.first_state(saved)[0]
    if not data.is_finished(state) or saved.branch or data.moves_final_step(saved, state):
        return False
    return bool(
        on_rank_zero(lambda: output.is_complete(run, final_checkpoint_of(data, state)), world.host_group)
    )


def claim_final(run: Path, spec: RunSpec, world: DistributedContext) -> None:
    """Check now, not weeks later, that the run may write final/. Keep the records of any earlier run."""
    check_replaceable(run / FINAL, spec.files)
    on_rank_zero(partial(output.keep_earlier_records, run), world.host_group)


def final_checkpoint_of(data: RunData, state: RunState) -> Path:
    final = store.final_checkpoint(Path(data.recipe.output), state, data.recipe.eval.patience)
    if state.best and state.has_stopped_early(data.recipe.eval.patience):
        log.info(
            "Stopped early: %d evaluations in a row have not beaten the validation loss of %.4f, at step %d. "
            "The final weights are those of %s.",
            state.best.evaluations_since,
            state.best.loss,
            state.best.step,
            final,
        )
    return final


def fill_engine(
    engine: Engine, spec: RunSpec, world: DistributedContext, uploader: Uploader | None = None
) -> SavedCheckpoint | None:
    """Load the run's checkpoint, else its parent's, else `init_from`, else the model's initial weights.

    Return the checkpoint from whose position the run continues, if any.
    """
    recipe, run = spec.recipe, uploader.home if uploader else Path(spec.recipe.output)

    def load_state(reader: Reader) -> None:
        reader.require_tensors(spec.model.tensors())
        engine.fill(reader.fill, reader.manifest.optimizer_steps)

    def load_weights(weights: WeightSource) -> None:
        def weight_or_zero(piece: Slice) -> None:
            if piece.kind == WEIGHT:
                weights.fill(piece)
            else:
                piece.data.zero_()
            heartbeat.advance()

        engine.fill(weight_or_zero, optimizer_steps=0)

    if manifest := load_latest(run, load_state, world.host_group, uploader):
        return SavedCheckpoint(store.step_folder(run, manifest.position.step), manifest)
    if spec.saved:
        _check_same_parent(spec.saved, world)
        with Reader(spec.saved.folder) as reader:
            load_state(reader)
    elif first := open_init_from(recipe, spec.commits):
        _check_same_parent(first.run, world)
        with spec.extension.weights(first) if spec.extension else first.weights(spec.model) as weights:
            load_weights(weights)
    else:
        load_weights(spec.model.initial_weights(recipe.seed, recipe.model.init_std, world.size))
    return spec.saved


def _check_same_parent(saved: SavedCheckpoint | None, world: DistributedContext) -> None:
    """Each rank has looked for a run's newest checkpoint by itself, and that run may be saving."""
    if len(set(all_gather_json(saved.manifest.checksum if saved else None, world.host_group))) > 1:
        raise TransientError(
            "The ranks found different checkpoints to start from, because that run has just saved. "
            "Start again, or name one of its checkpoints."
        )


def build_objective(
    spec: RunSpec, layout: Layout, engine: Engine, world: DistributedContext
) -> tuple[Objective, str]:
    """Return the loss and the name of the attention kernel. The engine must be filled."""
    recipe = spec.recipe
    for note in spec.model.notes():
        log.info("%s", note)
    # Until a kernel is chosen, use only those built into torch.
    with preferring("flash"):
        with engine.evaluating() as model, (probe := AttentionShapeProbe()):
            engine.model.inspect(
                lambda tokens, head_fn: model(world.put(tokens), head_fn), recipe.train.loss == "fused"
            )
        if recipe.distill and spec.teacher:
            objective: Objective = _distillation(
                recipe, recipe.distill, spec.teacher, layout, engine.meshes, world.device
            )
        else:
            objective = next_token(recipe.train, engine.meshes.vocabulary, compiled=layout.compile)
    attention = _choose_attention(recipe, spec.model.shape, layout, world, probe)
    prepare_to_prefer(attention, world.device)
    return objective, attention


def _distillation(
    recipe: Recipe, distill: Distill, teacher: Teacher, layout: Layout, meshes: Meshes, device: torch.device
) -> Distillation:
    train, spec = recipe.train, teacher.source.model_spec(recipe.trust_code)
    precision = distill.teacher_precision(train.precision)
    is_sharded = distill.shards_teacher(spec.parameter_count, train.precision)
    shards = teacher_shards(recipe.parallel, layout.dims) if is_sharded else 1
    sharded = f", sharded over {shards} ranks" if shards > 1 else ""
    log.info("The teacher has %s parameters, in %s%s.", f"{spec.parameter_count:,}", precision, sharded)
    if recipe.data.mask_documents and not spec.shape:
        log.info("It is not the built-in decoder, so data.mask_documents masks only the student's attention.")
    # On all ranks, so that they all refuse a teacher that cannot run. It takes no memory yet.
    model = spec.build(device, precision, eos_id=masked_end(recipe.data) if spec.shape else None)
    prompted = None
    if meshes.has_head:
        if layout.compile:
            compile_blocks(model.blocks, whole=model.is_decoder)
        with teacher.source.weights(spec) as weights:
            frozen = FrozenModel(model, weights, DTYPES[precision], device, shards)
        prompted = with_first_token(frozen, teacher.source.bos_id() if distill.bos else None)
    elif shards > 1:
        frozen_mesh(shards, device)  # Every rank must take part in making a process group.
    return Distillation(
        prompted if prompted and meshes.ranks == layout.dims.pp == 1 else meshes.like_split_model(prompted),
        Blend(distill.alpha, distill.temperature, teacher.shared_vocab),
        train.loss == "fused",
        kernel_backend(train, compiled=layout.compile),
        train.z_loss,
        meshes.vocabulary,
        teaches_late=meshes.pipeline is not None,
    )


def _choose_attention(
    recipe: Recipe,
    shape: ModelShape | None,
    layout: Layout,
    world: DistributedContext,
    probe: AttentionShapeProbe,
) -> str:
    """Choose the attention kernel. Rank 0 times them and chooses for all, so that all ranks round alike."""
    train, masks = recipe.train, recipe.data.mask_documents
    if train.attention not in ("auto", "flash3"):
        return train.attention
    heads = _own_heads(shape, layout.dims) if shape else probe.heads
    if world.device.type != "cuda" or heads is None or (train.attention == "auto" and train.deterministic):
        return "flash"
    size = (layout.micro_batch, recipe.data.seq_len, *heads)
    windows = tuple(dict.fromkeys(shape.windows_within(recipe.data.seq_len))) if shape else (None,)
    trial = Trial(*size, DTYPES[train.precision], world.device, recipe.model.dropout, masks, windows)
    chosen: str = train.attention
    if chosen == "auto":
        names = ["flash", "flash3"] if shape else ["flash"]
        if not masks and None in windows:
            names += ["cudnn", "efficient"]  # Not `math`, which materialises all scores.
        chosen = on_rank_zero(lambda: choose(trial, names), world.host_group)
        log.info("The attention kernel is %s.", chosen)
    if chosen == "flash3":
        on_all_ranks(lambda: check_flash3(trial), world.host_group)
    return chosen


def _own_heads(shape: ModelShape, dims: ParallelDims) -> tuple[int, int, int]:
    """Return one rank's query heads, key heads and head dimension."""
    heads = shape.heads // (dims.tp * dims.cp)
    return heads, math.gcd(max(shape.kv_heads // (dims.tp * dims.cp), 1), heads), shape.head_dim


def build_checkpointer(
    data: RunData, engine: Engine, world: DistributedContext, lock: RunLock | None, uploader: Uploader | None
) -> Checkpointer:
    spec = data.spec
    biases = spec.model.shape.biases() if spec.model.shape else {}
    checkpointer = Checkpointer(
        uploader.home if uploader else Path(spec.recipe.output),
        spec.recipe.keeping_rules,
        spec.model.tensors(),
        group=world.checkpoint_group,
        tensor_kinds=engine.optimizer.tensor_kinds | dict.fromkeys(biases, (WEIGHT,)),
        replicas=engine.replicas,
        stream=engine.slices_are_transient,
        extra_files=spec.files | data.source_files,
        lock=lock,
        uploader=uploader,
    )
    checkpointer.reserve(engine.slices)
    return checkpointer


def log_start(
    data: RunData,
    layout: Layout,
    world: DistributedContext,
    state: RunState,
    saved: SavedCheckpoint | None,
    changes: list[Difference],
) -> None:
    recipe, position = data.recipe, state.position
    log.info(
        "Training %s parameters on %d x %s: %s, %s, micro-batch %s, activation checkpointing %s.",
        f"{data.spec.model.parameter_count:,}",
        world.size,
        world.device.type,
        layout,
        recipe.train.precision,
        layout.micro_batch,
        layout.activation_checkpointing,
    )
    if world.device.type == "cpu" and recipe.train.precision != "fp32":
        log.info("Most CPUs are many times faster with train.precision: fp32.")
    if saved:
        log.info("%s from %s.", "Branching" if saved.branch else "Resuming", saved.folder)
        log_new_rules(saved.manifest)
    elif (source := recipe.model.init_from) and names_a_run(source):
        log.info(
            "Only the weights come from %s, so the data starts again, and may repeat what that run saw. To "
            "go on where it stopped, use train.branch_from and train.branch_tokens.",
            source,
        )
    if (extension := data.spec.extension) and not saved:
        log.info(
            "The tokenizer has new tokens. Rows %d to %d start from the mean of the old ones.",
            extension.old_ids,
            extension.vocab - 1,
        )
    for change in changes:
        log.info("Changed %s%s", change, "" if change.effect > Effect.HARMLESS else " (harmless)")
    for line in describe_added(recipe.data.keyed_sources(), data.corpus.joining):
        log.warning("%s", line)
    last_step = data.last_step(position)
    if data.spec.user.schedule is None:
        warn_of_long_warmup(recipe, position, last_step)
        warn_of_unused_lr(recipe, saved)
        if position.branch:
            log.info("%s", describe_rates(recipe, position, last_step))
    if world.rank == 0:
        log.info("%s", describe_data(data.order(position), position, last_step, recipe.data.eos_id))
