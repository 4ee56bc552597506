"""The features and layouts that must work together, and what the product says to a choice of them.

A choice gives each factor one of its values. Left out are what a CPU cannot run (`train.kernels: triton`,
`train.attention`), and `offload: nvme`, which swaps nothing for so small a model.
"""

import math
from functools import cache
from pathlib import Path

from launcher.core.errors import SettingError
from launcher.optim.spec import OptimizerSpec
from launcher.parallel.parallelize import check_fp8_layout
from launcher.recipe.layout import Layout, ParallelDims, allowed_micro_batches, check_layout, check_loss
from launcher.recipe.schema import Recipe
from launcher.recipe.shape import resolve_shape, with_shape

ROOT = Path(__file__).parents[2]
STEPS, STOP_STEP, MOST_RANKS = 6, 3, 4

# The balance losses and the bias's rate are large, so that a fault in them shows.
_EXPERTS = {"model.moe.experts": 4, "model.moe.active": 2, "model.moe.ffn": 32, "model.moe.balance_loss": 0.1}
_SIGMOID = {"router": "sigmoid", "shared": 1, "dense_layers": 1, "bias_rate": 0.02}
_GROUPS = [{"match": "*norm*", "lr_scale": 2, "weight_decay": 0.2}, {"match": "*s.0.*", "lr_scale": 0}]
_MIXTURE = {"data.sources.text.weight": 1, "data.sources.ids": {"path": "tokens.npy", "weight": 2}}
_SUITE = {"eval.samples": 2, "eval.tasks": {"quiz": "quiz.jsonl"}, "eval.sets": {"ids": "held-out.npy"}}


def _switch(name, keys):
    return {f"no {name}": {}, name: keys}


# For each factor, its values and the keys that they set. The first value is the plainest.
TRAINING = {
    "model": {
        "dense": {},
        "softmax experts": _EXPERTS,
        "sigmoid experts": _EXPERTS | {f"model.moe.{key}": value for key, value in _SIGMOID.items()},
        "hf": {"model.hf": "gemma2"},
        "hf experts": {"model.hf": "mixtral", "model.options": {"router_aux_loss_coef": 0.1}},
        "factory": {
            "model.factory": f"{ROOT}/examples/gated_conv.py:GatedConv",
            "model.options": {"width": 16, "layers": 2},
        },
    },
    "tied": _switch("tied embeddings", {"model.tie_embeddings": True}),
    "qk_norm": _switch("qk_norm", {"model.qk_norm": True}),
    "qkv_bias": _switch("qkv_bias", {"model.qkv_bias": True}),
    "window": {
        "no window": {},
        "window": {"model.sliding_window": 5},
        "window in some blocks": {"model.sliding_window": 5, "model.full_attention_every": 2},
    },
    "rope": _switch(
        "RoPE scaling", {"model.rope_scaling": {"type": "yarn", "factor": 2, "original_seq_len": 16}}
    ),
    "dropout": _switch("dropout", {"model.dropout": 0.1}),
    "mup": _switch("muP", {"model.mup_base_hidden": 8}),
    "start": {
        "random weights": {},
        "init_from": {"model.init_from": "parent"},
        "branch_from": {"train.branch_from": "parent"},
    },
    "precision": {name: {"train.precision": name} for name in ("fp32", "bf16", "fp16", "fp8")},
    "z_loss": _switch("z-loss", {"train.z_loss": 0.01}),
    # A larger eps, or Adam would magnify the rounding of gradients that are nearly 0.
    "optimizer": {
        "adamw": {"optimizer.name": "adamw", "optimizer.eps": 1e-5},
        "adam": {"optimizer.name": "adam", "optimizer.eps": 1e-5},
        "sgd": {"optimizer.name": "sgd", "optimizer.momentum": 0.9, "optimizer.lr": 0.1},
        "muon": {"optimizer.name": "muon", "optimizer.eps": 1e-5},
    },
    "groups": _switch("groups", {"optimizer.groups": _GROUPS}),
    "schedule": {
        "cosine": {},
        "wsd": {"schedule.name": "wsd", "schedule.decay_share": 0.4},
        "one_cycle": {"schedule.name": "one_cycle"},
    },
    "ramp": _switch("batch ramp", {"train.batch_ramp": {"start": 4, "tokens": 256}}),
    "teacher": {
        "no teacher": {},
        "hf teacher": {"distill.teacher": "gemma2"},
        "sharded teacher": {"distill.teacher": "llama", "distill.shard": True, "distill.temperature": 2},
    },
    "mask": _switch("mask_documents", {"data.mask_documents": True}),
    "sources": {
        "one source": {},
        "mixture": _MIXTURE,
        "stages": _MIXTURE | {"data.stages": [{"after": 0.6, "weights": {"text": 3, "ids": 1}}]},
    },
    "prompt": _switch("masked prompts", {"data.sources.text.prompt_loss": False}),
    "suite": _switch("samples and tasks", _SUITE),
    "norms": _switch("logged norms", {"log.norms_every": 2}),
    "callback": _switch("callback", {"train.callbacks": [f"{ROOT}/tests/together/callback.py:probe"]}),
    # A killed run resumes from a checkpoint that was written while it went on training.
    "stop": {"stopped": {}, "killed": {"checkpoint.every": STOP_STEP}},
    "remote": _switch("bucket", {"checkpoint.remote": "s3://bucket/run"}),
}
LAYOUT = {
    "engine": {name: {"parallel.engine": name} for name in ("fsdp", "deepspeed")},
    "stage": {f"stage {stage}": {"parallel.zero_stage": stage} for stage in (3, 2, 1, 0)}
    | {"keep_gathered": {"parallel.zero_stage": 3, "parallel.keep_gathered": True}},
    "ranks": {"data-parallel ranks": {}, "fewest ranks": {}},
    "hybrid": _switch("shard_size", {"parallel.shard_size": "half"}),
    "offload": {"no offload": {}} | {f"offload {n}": {"parallel.offload": n} for n in ("optimizer", "all")},
    "tensor": _switch("tensor", {"parallel.tensor": 2}),
    "context": _switch("context", {"parallel.context": 2}),
    "expert": _switch("expert", {"parallel.expert": 2}),
    "pipeline": {
        "no pipeline": {},
        "pipeline": {"parallel.pipeline": 2},
        "interleaved pipeline": {"parallel.pipeline": 2, "parallel.pipeline_chunks": 2},
    },
    "micro_batch": {f"micro_batch {size}": {"train.micro_batch": size} for size in ("auto", 1, 2)},
    "recompute": {
        f"recompute {mode}": {"train.activation_checkpointing": mode}
        for mode in ("none", "elementwise", "selective", "full", 0.5)
    },
    "compile": _switch("compile", {"train.compile": True}),
    "loss": {f"{name} loss": {"train.loss": name} for name in ("fused", "plain")},
}
FACTORS = TRAINING | LAYOUT
PLAIN = {factor: next(iter(values)) for factor, values in FACTORS.items()}
FACTOR_OF = {value: factor for factor, values in FACTORS.items() for value in values}
KEYS_OF = {value: keys for values in FACTORS.values() for value, keys in values.items()}

SEEDED_BY_LAYOUT = {"dropout", "hf experts"}
"""Their curve depends on which rows meet on which rank."""
INEXACT = {"bf16", "fp16", "fp8"} | SEEDED_BY_LAYOUT
"""A row with one of these is no exact comparison with one process."""

_COMMON = {
    "output": "unused",
    "model.vocab": 259,
    "data.tokenizer": "bytes",
    "data.seq_len": 32,
    "data.sources.text": {"path": "text.jsonl", "template": "{question} {answer}"},
    "data.validation": {"path": "held-out.jsonl", "template": "{question} {answer}"},
    "data.cache": "cache",
    "train.steps": STEPS,
    "train.global_batch": 8,
    "train.compile": False,
    "optimizer.lr": 3e-3,
    "optimizer.clip": 0.5,
    "schedule.warmup_steps": 2,
    "eval": {"every": STOP_STEP, "samples": 0, "sample_tokens": 2},
    "log": {"tensorboard": False, "report": False, "system_every_s": None},
}
_DECODER = {"hidden": 32, "heads": 4, "kv_heads": 2, "head_dim": 16, "init_std": 0.1}


def choice_of(*values, base=PLAIN):
    return base | {FACTOR_OF[value]: value for value in values}


def keys_of(choice):
    return {key: setting for value in choice.values() for key, setting in KEYS_OF[value].items()}


def ranks_of(choice):
    """At least 2. Unless it has the fewest, data-parallel ranks fill up to `MOST_RANKS`."""
    keys = keys_of(choice)
    degrees = math.prod(keys.get(f"parallel.{name}", 1) for name in ("tensor", "context", "pipeline"))
    is_split = degrees > 1 or "parallel.shard_size" in keys
    return max(degrees, MOST_RANKS if is_split and choice["ranks"] != "fewest ranks" else 2)


def settings_of(choice, changes=(), layers=4):
    """The recipe, as its file has it."""
    keys = _COMMON | keys_of(choice)
    if "model.hf" in keys:
        del keys["model.vocab"]
    elif "model.factory" not in keys:
        # Nothing halves 51, but fp8 needs multiples of 16.
        keys = {
            "model": _DECODER | {"layers": layers, "ffn": 64 if choice["precision"] == "fp8" else 51}
        } | keys
    if "parallel.shard_size" in keys:
        groups = ranks_of(choice) // (keys.get("parallel.tensor", 1) * keys.get("parallel.pipeline", 1))
        keys["parallel.shard_size"] = max(groups // 2, 1)
    settings = {}
    for key, setting in (keys | dict(changes)).items():
        *path, name = key.split(".")
        section = settings
        for part in path:
            section = section.setdefault(part, {})
        section[name] = dict(setting) if isinstance(setting, dict) else setting
    return settings


def check(choice):
    """Return the product's refusal, or else how it groups the ranks."""
    return _check(tuple(choice[factor] for factor in FACTORS))


@cache
def _check(values):
    choice = choice_of(*values)
    ranks = ranks_of(choice)
    try:
        recipe = Recipe.model_validate(settings_of(choice))
        check_loss(recipe)
        check_layout(recipe, ranks)
        if not recipe.model.is_external:
            with_shape(recipe, shape := resolve_shape(recipe.model))
            OptimizerSpec(recipe.optimizer, shape.width_ratio).check(shape.parameters(), is_users_own=False)
        dims = ParallelDims.of(recipe.parallel, ranks)
        if recipe.train.micro_batch == "auto":
            train = recipe.train.model_copy(
                update={"micro_batch": allowed_micro_batches(recipe.train, dims)[-1]}
            )
            check_layout(recipe := recipe.model_copy(update={"train": train}), ranks)
        if recipe.train.precision == "fp8":
            check_fp8_layout(Layout.of(recipe, ranks))
    except SettingError as error:
        return error
    return dims
