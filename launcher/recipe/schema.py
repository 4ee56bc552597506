"""The Recipe class, and the checks that span several of its keys. Each error names the key to change."""

from __future__ import annotations

from typing import Annotated, Self

from pydantic import model_validator

from launcher.core.bucket import is_url
from launcher.core.errors import RuledOut, SettingError
from launcher.recipe import values
from launcher.recipe.degrees import check_degrees, check_expert_degree, divisors
from launcher.recipe.experts import check_moe, resolve_moe
from launcher.recipe.sections import (
    Checkpoint,
    Data,
    Distill,
    Eval,
    Log,
    Model,
    Optimizer,
    Parallel,
    Recovery,
    RopeScaling,
    Schedule,
    Section,
    Slurm,
    Source,
    Text,
    Train,
)
from launcher.recipe.values import NULL, whole

LENGTH_KEYS = ("tokens", "steps", "epochs", "branch_tokens")
_REQUIRED_SHAPE_KEYS = ("layers", "hidden", "heads", "ffn")
_ANY_MODELS_KEYS = ("vocab", "init_from", "hf", "revision", "factory", "options")
DECODER_KEYS = tuple(name for name in Model.model_fields if name not in _ANY_MODELS_KEYS)
"""The model keys that apply only to the built-in decoder."""


class Recipe(Section):
    output: Text
    """The run writes to this folder, by default `runs/` plus the recipe file's name."""
    seed: Annotated[int, whole(0, suffixes=False)] = 0
    """This seeds the initial weights, the order of samples and dropout."""
    trust_code: Annotated[tuple[str, ...], values.sequence(values.TEXT, "a list of text")] = ()
    """These hub ids and folders may run their own code, and a teacher's run may call these factories."""
    model: Model
    data: Data
    train: Train
    optimizer: Optimizer = Optimizer()
    schedule: Schedule = Schedule()
    parallel: Parallel = Parallel()
    checkpoint: Checkpoint = Checkpoint()
    eval: Eval = Eval()
    log: Log = Log()
    recovery: Recovery = Recovery()
    distill: Annotated[Distill | None, values.MAPPING | NULL] = None
    """With this section, the model learns from a teacher's predictions."""
    slurm: Slurm = Slurm()

    @property
    def keeping_rules(self) -> Checkpoint:
        """The `checkpoint` section. An early stop exports the best checkpoint, and so keeps it."""
        return (
            self.checkpoint.model_copy(update={"keep_best": True}) if self.eval.patience else self.checkpoint
        )

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        _check_recipe(self)
        return self


def _check_recipe(recipe: Recipe) -> None:
    if is_url(recipe.output):
        raise SettingError("output", "output must be a folder on a disk. Give the URL as checkpoint.remote.")
    check_model(recipe.model)
    _check_revisions(recipe.model, recipe.data)
    _check_sources(recipe.data)
    _check_stages(recipe.data)
    _check_length(recipe.train)
    _check_ramp(recipe.train)
    _check_optimizer(recipe.optimizer)
    _check_schedule(recipe.schedule, recipe.optimizer.lr)
    _check_parallel(recipe.parallel)
    if recipe.model.is_external:
        _check_external(recipe)
    _check_eval(recipe.eval)
    if recipe.log.profile_steps and recipe.log.track_memory:
        raise SettingError(
            "log.profile_steps",
            "log.profile_steps and log.track_memory both need torch's one profiler. Keep one.",
        )
    model = recipe.model
    kv_heads = model.kv_heads or (None if model.init_from else model.heads)
    check_degrees(recipe.parallel, recipe.data.seq_len, model.heads, kv_heads, model.layers)
    if not model.init_from or model.is_external:
        check_expert_degree(recipe.parallel, resolve_moe(model.moe) if model.moe else None)


def _check_eval(settings: Eval) -> None:
    if settings.patience and not settings.every:
        raise RuledOut(
            "eval.patience",
            "eval.patience is set, but the run is never evaluated before its end. Set eval.every.",
            "eval.every",
        )
    for key in (*settings.keyed_sets(), *(f"eval.tasks.{name}" for name in settings.tasks)):
        if "/" in key:
            raise SettingError(
                key, f"{key} has a /, which separates the parts of a metric's name. Rename it."
            )
    for key, source in settings.keyed_sets().items():
        _check_template(key, source)
        if source.weight is not None:
            raise SettingError(f"{key}.weight", f"{key} is not mixed with anything. Remove its weight.")


def _check_external(recipe: Recipe) -> None:
    if recipe.train.attention == "flash3":
        raise SettingError(
            "train.attention",
            "train.attention is flash3, which needs the built-in decoder: it would fail on another model's "
            "dropout. Use auto or flash.",
        )
    if recipe.data.mask_documents:
        raise SettingError(
            "data.mask_documents",
            f"data.mask_documents needs the built-in decoder, and this recipe uses {_kind(recipe.model)}. "
            "Turn it off, or give a shape.",
        )
    for name in ("tensor", "context", "pipeline"):
        if getattr(recipe.parallel, name) > 1:
            raise SettingError(
                f"parallel.{name}",
                f"parallel.{name} works for the built-in decoder alone, and not with {_kind(recipe.model)}. "
                "Set it to 1.",
            )


def _kind(model: Model) -> str:
    return "model.hf" if model.hf else "model.factory"


def check_model(model: Model) -> None:
    if model.hf and model.factory:
        raise SettingError("model.factory", "model.hf and model.factory each name a model. Keep one.")
    if model.is_external:
        for name in DECODER_KEYS:
            if getattr(model, name) != Model.model_fields[name].default:
                raise SettingError(
                    f"model.{name}",
                    f"model.{name} describes the built-in decoder, and this recipe uses {_kind(model)}. "
                    "Remove it, and put that model's own settings under model.options.",
                )
    elif model.options:
        raise RuledOut(
            "model.options",
            "model.options is for model.hf or model.factory. Set one, or remove it.",
            "model.hf",
            "model.factory",
        )
    if model.rope_scaling:
        _check_rope_scaling(model.rope_scaling)
    if model.qk_norm and model.qkv_bias:
        raise SettingError(
            "model.qkv_bias",
            "model.qk_norm with model.qkv_bias has no counterpart in transformers, so the trained model "
            "could not be exported. Keep one of the two.",
        )
    _check_windows(model)
    if not (model.init_from or model.hf or model.factory):
        check_whole_shape(model)
    _check_heads(model)


def check_whole_shape(model: Model) -> None:
    """Refuse an incomplete shape, in a model that has no other model to take missing keys from."""
    moe = model.moe and resolve_moe(model.moe)
    has_dense_layers = moe is None or moe.dense_layers
    required = [name for name in _REQUIRED_SHAPE_KEYS if name != "ffn" or has_dense_layers]
    missing = [f"model.{name}" for name in required if getattr(model, name) is None]
    if missing:
        raise SettingError(
            missing[0],
            f"The model's shape lacks {', '.join(missing)}. "
            "Give the whole shape, or set model.init_from to start from an existing model.",
        )
    hidden, heads = model.hidden, model.heads
    if hidden and heads and model.head_dim is None and hidden % (2 * heads):
        raise SettingError(
            "model.heads",
            f"model.hidden, {hidden}, does not split into {heads} heads of an even width. "
            f"Make model.hidden a multiple of {2 * heads}, change model.heads, or set model.head_dim.",
        )
    if moe:
        check_moe(model, moe)


def _check_windows(model: Model) -> None:
    every, listed = "model.full_attention_every", "model.full_attention_layers"
    if model.full_attention_every and model.full_attention_layers:
        raise RuledOut(
            listed, f"{every} and {listed} each choose the blocks without a window. Keep one.", every
        )
    if model.layers and (highest := max(model.full_attention_layers or [0])) >= model.layers:
        raise SettingError(listed, f"{listed} has {highest}, but the blocks are 0 to {model.layers - 1}.")
    key = every if model.full_attention_every else listed if model.full_attention_layers else None
    if key and not (model.sliding_window or model.init_from):
        raise RuledOut(
            key, f"{key} is set, but no block has a window. Set model.sliding_window.", "model.sliding_window"
        )


def masked_end(data: Data) -> int | None:
    """Return the token id at which attention stops, or None if documents are not masked."""
    return document_end(data) if data.mask_documents else None


def document_end(data: Data) -> int:
    """Return the id that ends documents. Call it after the tokenizer's id has been filled in."""
    if data.eos_id is None:
        raise SettingError(
            "data.mask_documents",
            "data.mask_documents needs the id that ends each document, and no tokenizer supplies it. "
            "Set data.eos_id, or data.tokenizer.",
        )
    return data.eos_id


def _check_heads(model: Model) -> None:
    heads = model.heads
    if heads and model.kv_heads and heads % model.kv_heads:
        choices = [str(n) for n in divisors(heads) if n <= 256]
        raise SettingError(
            "model.kv_heads",
            f"model.kv_heads is {model.kv_heads}, which does not divide model.heads, {heads}. "
            f"Use one of {', '.join(choices)}.",
        )
    if model.head_dim is not None and model.head_dim % 2:
        raise SettingError(
            "model.head_dim",
            f"model.head_dim is {model.head_dim}, but RoPE rotates pairs. Use an even number.",
        )


def _check_rope_scaling(scaling: RopeScaling) -> None:
    section = "model.rope_scaling"
    if scaling.type != "linear" and scaling.original_seq_len is None:
        raise SettingError(
            f"{section}.type",
            f"{scaling.type} scaling needs {section}.original_seq_len, the context before stretching.",
        )
    if scaling.type != "llama3":
        _refuse_unused(scaling, f"{section}.type", ("low_freq_factor", "high_freq_factor"), "llama3")
    if scaling.type != "yarn":
        _refuse_unused(scaling, f"{section}.type", ("beta_fast", "beta_slow", "attention_factor"), "yarn")
    for low, high in (("low_freq_factor", "high_freq_factor"), ("beta_slow", "beta_fast")):
        if getattr(scaling, low) >= getattr(scaling, high):
            raise SettingError(
                f"{section}.{low}",
                f"{section}.{low} is {getattr(scaling, low):g}, but must be below {high}, "
                f"{getattr(scaling, high):g}.",
            )


def _check_revisions(model: Model, data: Data) -> None:
    """Refuse a revision without a hub id. One given for a local path is refused when that is opened."""
    if model.revision and not (model.init_from or model.hf):
        raise SettingError(
            "model.revision",
            "model.revision is for a hub id in model.init_from or model.hf. Set one, or remove it.",
        )
    if data.tokenizer_revision and data.tokenizer in (None, "bytes"):
        raise SettingError(
            "data.tokenizer_revision",
            f"data.tokenizer_revision is for a hub id, but data.tokenizer is {data.tokenizer or 'null'}. "
            "Remove it. A tokenizer that comes with a model follows model.revision or distill.revision.",
        )


def _check_sources(data: Data) -> None:
    if not data.sources:
        raise SettingError("data.sources", "data.sources is empty. Add one, such as `web: corpus/*.jsonl`.")
    unweighted = [name for name, source in data.sources.items() if source.weight is None]
    if unweighted and len(unweighted) < len(data.sources):
        key = f"data.sources.{unweighted[0]}"
        raise SettingError(
            key,
            f"{key} has no weight, but other sources do. Give every source a weight, "
            "or none to mix them in proportion to their sizes.",
        )
    if all(source.weight == 0 for source in data.sources.values()):
        raise SettingError("data.sources", "Every weight in data.sources is 0. Raise at least one.")
    if not isinstance(data.validation, float) and data.validation.weight is not None:
        raise SettingError(
            "data.validation.weight", "data.validation is not mixed with anything. Remove its weight."
        )
    for key, source in data.keyed_sources().items():
        _check_template(key, source)


def _check_template(key: str, source: Source) -> None:
    if source.template is None and not source.prompt_loss:
        raise RuledOut(
            f"{key}.prompt_loss",
            f"{key}.prompt_loss is false, but only a template says where a prompt ends. "
            'Add one, such as template: "{question}\\n{answer}".',
            f"{key}.template",
            f"{key}.text_field",
        )
    if source.template is not None and source.text_field != "text":
        raise RuledOut(
            f"{key}.text_field",
            f"{key}.text_field and {key}.template each say what the text is. Keep one.",
            f"{key}.template",
        )


def _check_stages(data: Data) -> None:
    for number, stage in enumerate(data.stages, start=1):
        if unknown := [name for name in stage.weights if name not in data.sources]:
            raise RuledOut(
                "data.stages",
                f"Stage {number} of data.stages gives a weight to {unknown[0]}, which is not in "
                f"data.sources. The sources are {', '.join(data.sources)}.",
                "data.sources",
            )
        if not any(stage.weights.values()):
            raise SettingError(
                "data.stages", f"Stage {number} of data.stages has no weight above 0. Raise at least one."
            )
        # Tokens and shares can be compared only once the run's length in tokens is known.
        comparable = [
            each.after for each in data.stages[: number - 1] if type(each.after) is type(stage.after)
        ]
        if comparable and stage.after <= comparable[-1]:
            raise SettingError(
                "data.stages",
                f"Stage {number} of data.stages does not begin later than those before it. "
                "List the stages in the order in which they begin.",
            )


def _check_ramp(train: Train) -> None:
    if train.batch_ramp and train.batch_ramp.start >= train.global_batch:
        raise SettingError(
            "train.batch_ramp.start",
            f"train.batch_ramp.start is {train.batch_ramp.start}, but the ramp ends at train.global_batch, "
            f"{train.global_batch}. Start lower, or set train.batch_ramp to null.",
        )


def _check_length(train: Train) -> None:
    given = [f"train.{name}" for name in LENGTH_KEYS if getattr(train, name) is not None]
    if not given:
        raise SettingError("train", "The run has no length. Set train.tokens, train.steps or train.epochs.")
    if len(given) > 1:
        raise SettingError(given[-1], f"{' and '.join(given)} each set the run's length. Keep one.")
    if train.branch_tokens and not train.branch_from:
        raise SettingError(
            "train.branch_tokens",
            "train.branch_tokens is the length of a branch, but train.branch_from is not set. Name the "
            "checkpoint to branch from, or use train.tokens.",
        )


def _check_optimizer(optimizer: Optimizer) -> None:
    name = optimizer.name
    if name == "sgd":
        _refuse_unused(
            optimizer, "optimizer.name", ("betas", "eps"), "adamw and adam, and to muon's AdamW part"
        )
    # The first release's resolved recipes spell out a momentum of 0.
    if name in ("adamw", "adam") and optimizer.momentum:
        _refuse_unused(optimizer, "optimizer.name", ("momentum",), "muon and sgd")
    if name == "muon" and optimizer.momentum == 0:
        raise RuledOut(
            "optimizer.momentum",
            "optimizer.momentum is 0, but muon needs momentum. Remove the key to get 0.95.",
            "optimizer.name",
        )


def _check_schedule(schedule: Schedule, lr: float) -> None:
    if schedule.min_lr is not None and schedule.min_lr > lr:
        raise SettingError(
            "schedule.min_lr",
            f"schedule.min_lr is {schedule.min_lr:g}, above optimizer.lr, {lr:g}. "
            "Lower it, or set it to null for a tenth of the rate.",
        )
    if schedule.name not in ("wsd", "one_cycle"):
        _refuse_unused(schedule, "schedule.name", ("decay_share",), "wsd and one_cycle")
    if schedule.name != "wsd":
        _refuse_unused(schedule, "schedule.name", ("decay_shape",), "wsd")


def _check_parallel(parallel: Parallel) -> None:
    if parallel.engine == "deepspeed":
        fsdp_keys = ("shard_size", "tensor", "context", "expert", "pipeline", "pipeline_chunks")
        _refuse_unused(parallel, "parallel.engine", fsdp_keys, "fsdp")
        lowest_stage = {"none": 0, "optimizer": 1, "all": 3, "nvme": 3}[parallel.offload]
        if parallel.zero_stage != "auto" and parallel.zero_stage < lowest_stage:
            raise RuledOut(
                "parallel.offload",
                f"parallel.offload is {parallel.offload}, which deepspeed cannot do at zero_stage "
                f"{parallel.zero_stage}. Set parallel.zero_stage to {lowest_stage}.",
                "parallel.zero_stage",
                "parallel.engine",
            )
    elif parallel.offload == "nvme":
        raise RuledOut(
            "parallel.offload",
            "parallel.offload is nvme, which fsdp cannot do. Use engine: deepspeed, or offload: all.",
            "parallel.engine",
        )
    if parallel.offload == "nvme" and parallel.nvme_path is None:
        raise SettingError(
            "parallel.offload",
            "parallel.offload is nvme, which needs parallel.nvme_path. Set it to a folder on a local disk.",
        )
    if parallel.pipeline_chunks > 1 and parallel.pipeline == 1:
        raise RuledOut(
            "parallel.pipeline_chunks",
            "parallel.pipeline_chunks is set, but parallel.pipeline is 1. Remove it, or raise that.",
            "parallel.pipeline",
        )
    if parallel.shard_size is not None and parallel.zero_stage == 0:
        raise RuledOut(
            "parallel.shard_size",
            "parallel.shard_size is set, but zero_stage 0 shards nothing. Remove it, or raise the stage.",
            "parallel.zero_stage",
        )


def _refuse_unused(
    section: RopeScaling | Optimizer | Schedule | Parallel, choice: str, names: tuple[str, ...], owner: str
) -> None:
    """Refuse keys that only `owner` uses. Defaults pass, because a resolved recipe spells out every key."""
    prefix, _, field = choice.rpartition(".")
    chosen = getattr(section, field)
    for name in names:
        if getattr(section, name) != type(section).model_fields[name].default:
            raise RuledOut(
                f"{prefix}.{name}",
                f"{prefix}.{name} applies only to {owner}, and this recipe uses {chosen}. "
                f"Remove it, or switch to {owner.split()[0]}.",
                choice,
            )
