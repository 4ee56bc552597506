"""What every layout is compared with: transformers' model in a plain loop, on the whole batch."""

from fnmatch import fnmatchcase

import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM

from launcher.recipe.hf_config import config_from_shape
from launcher.recipe.shape import resolve_shape
from tests.support.layouts import Curve, batch, initial_weights


def reference_model(recipe, weights):
    config = AutoConfig.for_model(**config_from_shape(resolve_shape(recipe.model), recipe.data.seq_len))
    model = AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", experts_implementation="eager", dtype=torch.float32
    )
    parameters = {name.removeprefix("model."): p for name, p in model.named_parameters()}
    parameters = {name: p for name, p in parameters.items() if p.numel()}
    ours = dict(with_our_names({name: p.data for name, p in parameters.items()} | biases_of(model)))
    assert ours.keys() == weights.keys()
    for name, view in ours.items():
        view.copy_(weights[name].view_as(view))
    return model, parameters


def biases_of(model):
    return {name.removeprefix("model."): b for name, b in model.named_buffers() if "e_score" in name}


def with_our_names(tensors):
    """transformers keeps the experts in two stacks, one of them with both gates and up projections."""
    for name, value in tensors.items():
        if name.endswith("gate_up_proj"):
            for part, half in zip(("gate", "up"), value.chunk(2, dim=1), strict=True):
                yield name.replace("gate_up_proj", f"{part}_proj.weight"), half
        else:
            yield name + ".weight" * name.endswith("experts.down_proj"), value


class PlainBalance:
    """DeepSeek-V3's two rules (arXiv 2412.19437, equations 16 to 20), on transformers' routers."""

    def __init__(self, model, moe):
        self.moe, self.routed = moe, []
        for name, module in model.named_modules():
            if name.endswith("mlp.gate"):
                module.register_forward_hook(lambda router, _, out: self.routed.append((router, *out)))

    def loss(self, sequences):
        total = torch.zeros(())
        for _, logits, _, chosen in self.routed:
            scores = logits.softmax(1) if self.moe.router == "softmax" else logits.sigmoid()
            for own, picks in zip(scores.chunk(sequences), chosen.chunk(sequences), strict=True):
                f = picks.flatten().bincount(minlength=self.moe.experts) * self.moe.experts / picks.numel()
                p = (own / own.sum(1, keepdim=True)).mean(0)
                total = total + self.moe.balance_loss * (f * p).sum() / sequences
        return total

    def step(self):
        loads = []
        for router, *_, chosen in self.routed:
            loads.append(counts := chosen.flatten().bincount(minlength=self.moe.experts).double())
            if self.moe.bias_rate:
                router.e_score_correction_bias += self.moe.bias_rate * (counts.mean() - counts).sign().float()
        self.routed.clear()
        return [load.tolist() for load in loads]


class PlainMuon(torch.optim.Optimizer):
    """`torch.optim.Muon` with `match_rms_adamw`, in fp32. It also takes stacks of matrices."""

    def __init__(self, groups, momentum):
        super().__init__(groups, {"lr": 0, "momentum": momentum})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                buffer = self.state[weight].setdefault("momentum_buffer", torch.zeros_like(weight))
                x = weight.grad.lerp(buffer.lerp_(weight.grad, 1 - group["momentum"]), group["momentum"])
                x = x.unflatten(1, (2, -1)) if group.get("is_two") else x
                x = x / x.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-7)
                for _ in range(5):
                    gram = x @ x.mT
                    x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(group["lr"] * 0.2 * max(x.shape[-2:]) ** 0.5 * x.view_as(weight))


def reference_optimizers(settings, parameters, is_matrix, width_ratio=1, splits_gate_and_up=False):
    """Each parameter is a group, whose `scale` multiplies the rate."""
    muon, others = [], []
    for name, parameter in parameters.items():
        decay, scale = settings.weight_decay * (parameter.ndim > 1), 1
        for own in [each for each in settings.groups if fnmatchcase(name, each.match)][:1]:
            decay, scale = decay if own.weight_decay is None else own.weight_decay, own.lr_scale
        slower = width_ratio ** (0.5 if settings.name == "muon" else 1) if is_matrix(name) else 1
        slower = width_ratio if name.endswith("mlp.gate.weight") else slower
        group = {"params": [parameter], "weight_decay": decay * slower, "scale": scale / slower}
        group["is_two"] = splits_gate_and_up and name.endswith("gate_up_proj")
        (muon if settings.name == "muon" and is_matrix(name) else others).append(group)
    if settings.name == "sgd":
        return [torch.optim.SGD(others, settings.lr, momentum=settings.momentum or 0)]
    kind = torch.optim.Adam if settings.name == "adam" else torch.optim.AdamW
    adam = kind(others, settings.lr, settings.betas, settings.eps)
    return [adam, PlainMuon(muon, settings.momentum or 0.95)] if muon else [adam]


def reference_curve(recipe, batches=None, rates=None):
    model, parameters = reference_model(recipe, initial_weights(recipe))
    settings, ratio = (
        recipe.optimizer,
        recipe.model.hidden / (recipe.model.mup_base_hidden or recipe.model.hidden),
    )
    optimizers = reference_optimizers(
        settings, parameters, lambda name: "proj" in name and "bias" not in name, ratio, True
    )
    balance = PlainBalance(model, resolve_shape(recipe.model).moe)

    curve = Curve()
    batches = batches or [batch(step, recipe) for step in range(recipe.train.steps)]
    for (inputs, targets), lr in zip(batches, rates or [settings.lr] * len(batches), strict=True):
        logits = model(inputs).logits / ratio
        loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten())
        z_loss = recipe.train.z_loss * logits[targets != -100].logsumexp(1).square().mean()
        (loss + z_loss + (balance_loss := balance.loss(len(inputs)))).backward()
        curve.balance_losses.append(balance_loss.item())
        curve.loads.append(balance.step())
        curve.z_losses.append(z_loss.item())
        curve.losses.append(loss.item())
        curve.norms.append(
            torch.nn.utils.clip_grad_norm_(model.parameters(), settings.clip or torch.inf).item()
        )
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr * group["scale"]
            optimizer.step()
        model.zero_grad()
    curve.state = {
        (own, kind): part.flatten(0, 1) if part.ndim == 3 else part
        for name, parameter in (parameters | biases_of(model)).items()
        for optimizer in optimizers
        for kind, value in {"weight": parameter, **optimizer.state.get(parameter, {})}.items()
        if kind != "step"
        for own, part in with_our_names({name: value.detach()})
    }
    return curve
