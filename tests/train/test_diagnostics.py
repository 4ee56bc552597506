"""Each source's loss, each block's norms and the largest logit, against transformers in one process."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from launcher.train.diagnostics import Diagnostics, Norms, SourceLosses
from tests.support.layouts import STAGES, batch, initial_weights, own_world, recipe_for, trainer_for
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.slow

SOURCES = ["prompts"] * 4 + ["a", "b", "b"] * 4 + ["a"] * 2


def measure(recipes):
    results = []
    with own_world() as world:
        for recipe in recipes:
            trainer, (inputs, targets) = trainer_for(recipe, world), batch(0, recipe)
            dims, scale = trainer.layout.dims, 8.0
            rank, count = dims.batch_rank(world.rank), len(inputs) // dims.batch_ranks
            own = slice(rank * count, (rank + 1) * count)
            rows = SimpleNamespace(sources=SOURCES[own], targets=targets[own])
            diagnostics = Diagnostics(
                SourceLosses(["a", "b", "prompts"], rows, dims, world), Norms(trainer.engine, world, scale)
            )
            results.append(
                trainer.update(inputs[own], targets[own], 1e-3, scale, [True], diagnostics=diagnostics)
            )
            trainer.engine.close()
    return results


def test_they_do_not_depend_on_the_layout(tmp_path, pytestconfig):
    from tests.support.reference import reference_model

    model = {"heads": 4, "kv_heads": 2, "head_dim": 8}
    layouts = [
        (engine, stage, {}, {}) for engine, stage in STAGES if engine == "deepspeed" or stage in (0, 3)
    ]
    layouts += [("fsdp", 3, {name: 2}, {}) for name in ("tensor", "context")]
    layouts += [
        (engine, stage, {"offload": "optimizer"}, {}) for engine, stage in (("fsdp", 3), ("deepspeed", 2))
    ]
    nvme = {"offload": "nvme", "nvme_path": str(tmp_path)} if pytestconfig.getoption("all") else {}
    layouts += [("deepspeed", 3, nvme, {"loss": "plain"})]
    layouts += [("deepspeed", 1, {}, {"precision": "bf16"})]
    recipes = [recipe_for(*each[:2], model=model, parallel=each[2], train=each[3]) for each in layouts]

    reference, _ = reference_model(recipes[0], initial_weights(recipes[0]))
    inputs, targets = batch(0, recipes[0])
    logits = reference(inputs).logits
    F.cross_entropy(logits.flatten(0, 1), targets.flatten()).backward()
    expected = {"max_logit": logits.max().item()}
    for name in "ab":
        rows = torch.tensor([each == name for each in SOURCES])
        expected[f"loss/{name}"] = F.cross_entropy(logits[rows].flatten(0, 1), targets[rows].flatten()).item()
    blocks = {name: getattr(reference.model, name) for name in ("embed_tokens", "norm")}
    blocks |= {f"layers.{n}": block for n, block in enumerate(reference.model.layers)}
    blocks |= {} if recipes[0].model.tie_embeddings else {"lm_head": reference.lm_head}
    for name, block in blocks.items():
        expected[f"grad_norm/{name}"] = (
            torch.cat([p.grad.flatten() for p in block.parameters()]).norm().item()
        )
        expected[f"weight_norm/{name}"] = torch.cat([p.flatten() for p in block.parameters()]).norm().item()

    for on_rank in on_ranks(2, measure, recipes):
        for layout, result in zip(layouts, on_rank, strict=True):
            tolerance = 3e-2 if "precision" in layout[3] else 2e-5
            assert result.extra == pytest.approx(expected, rel=tolerance) and result.votes == (True,), layout


def test_a_run_logs_and_charts_them_and_trains_as_without(runs):
    from tests.support.runs import write_tokens

    words = [f"data.sources.more={write_tokens(runs.folder / 'more.npy', seed=1)}", "train.steps=4"]
    runs.start("plain", *words)
    runs.start("run", *words, "log.norms_every=2", "log.report=true")
    assert runs.curve("run", "grad_norm") == runs.curve("plain", "grad_norm")
    for line in (line for line in runs.metrics("run") if "loss" in line):
        assert line["loss"] == pytest.approx((line["loss/main"] + line["loss/more"]) / 2)
        norms = [value for name, value in line.items() if name.startswith("grad_norm/")]
        assert ("max_logit" in line) == bool(norms) == (line["step"] % 2 == 0)
        assert not norms or sum(each**2 for each in norms) ** 0.5 == pytest.approx(
            line["grad_norm"], rel=1e-5
        )
    charts = {path.stem for path in (runs.folder / "run/curves").iterdir()}
    assert charts >= {"loss_by_source", "grad_norm_by_block", "weight_norm_by_block", "max_logit"}
