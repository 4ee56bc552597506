"""A recipe as the trainer reads it, but with no data, no tokenizer and no download."""

import json
from dataclasses import replace
from pathlib import Path

from launcher.plan.estimate import make_plan
from launcher.plan.hardware import cluster, device_gpu
from launcher.plan.layouts import changed
from launcher.plan.memory import estimate_memory
from launcher.plan.pipeline import rank_work
from launcher.recipe.load import load_recipe
from launcher.train.spec import read_spec
from launcher.train.user_parts import UserParts
from tests.support.hub_configs import HUB_CONFIGS

NODE_RANKS = 8
NODE_RAM_BYTES = 2 << 40


def spec_of(name, overrides, folder):
    """A hub model that a shipped recipe names is replaced by its config, in `folder`."""
    recipe = load_recipe(name, [*overrides, f"output={folder / 'run'}"]).recipe
    changes = {"data.tokenizer": None}
    if recipe.data.mask_documents and recipe.data.eos_id is None:
        changes["data.eos_id"] = 0
    if recipe.train.attention == "auto":  # It would choose by the clock.
        changes["train.attention"] = "flash"
    teacher = recipe.distill and recipe.distill.teacher
    for key, source in (("model.init_from", recipe.model.init_from), ("distill.teacher", teacher)):
        if source in HUB_CONFIGS:
            (folder / source).mkdir(parents=True, exist_ok=True)
            Path(folder, source, "config.json").write_text(json.dumps(HUB_CONFIGS[source]))
            changes[key] = str(folder / source)
    return read_spec(changed(recipe, changes), allow_change=False, user=UserParts(dataset=[]))


def plan_of(recipe, shape, ranks, rank=0):
    """On nodes of the stand-in's card, with the work and the memory of this rank."""
    gpu = device_gpu("NVIDIA H100 80GB HBM3", 85_029_158_912, (9, 0))
    plan = make_plan(recipe, shape, cluster(gpu, ranks, min(ranks, NODE_RANKS), host_bytes=NODE_RAM_BYTES))
    work = rank_work(plan.work, rank // plan.work.dims.stage_size)
    return replace(plan, work=work, memory=estimate_memory(work))
