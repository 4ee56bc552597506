"""What every layout is compared with: transformers' model in a plain loop, on the whole batch."""

import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM

from launcher.recipe.hf_config import config_from_shape
from launcher.recipe.shape import resolve_shape
from tests.support.layouts import Curve, batch, initial_weights


def reference_model(recipe, weights):
    config = AutoConfig.for_model(**config_from_shape(resolve_shape(recipe.model), recipe.data.seq_len))
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager", dtype=torch.float32)
    parameters = {name.removeprefix("model."): p for name, p in model.named_parameters()}
    assert parameters.keys() == weights.keys()
    for name, parameter in parameters.items():
        parameter.data.copy_(weights[name])
    return model, parameters


def reference_curve(recipe, batches=None, rates=None):
    model, parameters = reference_model(recipe, initial_weights(recipe))
    settings = recipe.optimizer
    groups = [
        {"params": [p for p in parameters.values() if p.ndim > 1], "weight_decay": settings.weight_decay},
        {"params": [p for p in parameters.values() if p.ndim == 1], "weight_decay": 0.0},
    ]
    if settings.name == "sgd":
        optimizer = torch.optim.SGD(groups, settings.lr, momentum=settings.momentum)
    else:
        kind = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW}[settings.name]
        optimizer = kind(groups, settings.lr, settings.betas, settings.eps)

    curve = Curve()
    batches = batches or [batch(step, recipe) for step in range(recipe.train.steps)]
    for (inputs, targets), lr in zip(batches, rates or [settings.lr] * len(batches), strict=True):
        loss = F.cross_entropy(model(inputs).logits.flatten(0, 1), targets.flatten())
        loss.backward()
        curve.losses.append(loss.item())
        curve.norms.append(
            torch.nn.utils.clip_grad_norm_(model.parameters(), settings.clip or torch.inf).item()
        )
        for group in optimizer.param_groups:
            group["lr"] = lr
        optimizer.step()
        optimizer.zero_grad()
    curve.state = {
        (name, kind): value.detach()
        for name, parameter in parameters.items()
        for kind, value in {"weight": parameter, **optimizer.state[parameter]}.items()
        if kind != "step"
    }
    return curve
