"""The loss that keeps the experts of a transformers model in balance."""

import re
import sys
from typing import Any

import torch
from torch import Tensor, nn

WEIGHT_KEYS = ("router_aux_loss_coef", "aux_loss_coef", "aux_loss_alpha")
DEFAULT_WEIGHT = 0.001
"""That of Mixtral and of Qwen's models, for a config that has none."""


def has_experts(model: nn.Module) -> bool:
    """Some architectures, such as Jamba, have experts only if the config asks for them."""
    return any(re.search("expert|router", name) for name, _ in model.named_parameters())


def computes_balance(model: nn.Module) -> bool:
    """Whether the model returns an `aux_loss` when it is called with `output_router_logits`."""
    return hasattr(sys.modules[type(model).__module__], "load_balancing_loss_func")


def balance_weight(model: Any) -> float:
    owners = (model, model.config.get_text_config(decoder=True))
    weights = (getattr(owner, name, None) for owner in owners for name in WEIGHT_KEYS)
    return next((float(each) for each in weights if each is not None), DEFAULT_WEIGHT)


def routers_of(model: nn.Module) -> dict[nn.Module, int]:
    """Each router that transformers can record, and the place of the logits in its output."""
    tables = (getattr(each, "can_record_outputs", {}) for each in model.modules())
    recorders = (table["router_logits"] for table in tables if "router_logits" in table)
    places = {each.target_class: each.index for each in recorders if hasattr(each, "target_class")}
    return {each: places[type(each)] for each in model.modules() if type(each) in places}


class RouterBalance:
    """The Switch Transformer's loss, for models that transformers gives none, such as DeepSeek's.

    It is computed for each sequence, so it does not depend on the layout. With k experts for each token, it
    is k when they are in balance, as transformers' is.
    """

    def __init__(self, model: nn.Module) -> None:
        self._routers = routers_of(model)
        self._outputs: list[tuple[Any, Any]] | None = None
        for router in self._routers:
            router.register_forward_hook(self._record)

    def begin(self) -> None:
        self._outputs = []

    def end(self, rows: int) -> Tensor | None:
        """The mean over the layers and the rows. Recomputed blocks are not recorded after this."""
        outputs, self._outputs = self._outputs, None
        losses = [self._loss(router, output, rows) for router, output in outputs or ()]
        return torch.stack(losses).mean() if losses else None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _record(self, router: nn.Module, _: object, output: Any) -> None:
        if self._outputs is not None:
            self._outputs.append((router, output))

    def _loss(self, router: Any, output: Any, rows: int) -> Tensor:
        output = output if isinstance(output, tuple) else (output,)
        logits = output[self._routers[router]].float()
        experts = logits.shape[-1]
        # The router's own choice, which may also depend on a bias or on groups of experts.
        chosen = next((each for each in output if not each.is_floating_point()), None)
        chosen = (logits.topk(router.top_k).indices if chosen is None else chosen).reshape(rows, -1)
        probabilities = _probabilities(router, logits).reshape(rows, -1, experts)
        loss: Tensor = experts * probabilities.mean(1).gather(1, chosen).sum(1).mean()
        return loss / probabilities.shape[1]


def _probabilities(router: nn.Module, logits: Tensor) -> Tensor:
    # Gemma 4's router returns probabilities in the place of its logits.
    return logits if hasattr(router, "per_expert_scale") else logits.softmax(-1)
