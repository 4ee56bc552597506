"""The DeepSpeed engine: ZeRO stages 0 to 3."""

import copy
import inspect
import io
import itertools
import math
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from torch import Tensor, nn

from launcher.core.errors import SettingError
from launcher.core.slices import WEIGHT, Slice, slices_of_range
from launcher.engines import deepspeed_private as private
from launcher.engines.base import DTYPES, MUON_DTYPES, Observer, bias_slices, keeping_buffers, materialise
from launcher.model.parts import ModelParts
from launcher.optim.build import OptimizerFor, squared_norm
from launcher.optim.exchange import Exchange, Sharding
from launcher.parallel.mesh import Meshes
from launcher.recipe.layout import Layout


class DeepSpeedEngine:
    def __init__(
        self,
        model: ModelParts,
        layout: Layout,
        config: dict[str, Any],
        precision: str,
        optimizer_for: OptimizerFor,
        device: torch.device,
        kept_blocks: int = 0,
    ) -> None:
        if device.type == "cpu":
            private.adapt_to_cpu()
        root, config, dtype, stage = model.module, copy.deepcopy(config), DTYPES[precision], layout.zero_stage
        self._swap_folder = _claim_swap_folder(config["zero_optimization"].get("offload_optimizer", {}))
        self.slices_are_transient = self._swap_folder is not None

        shapes = {name: tuple(parameter.shape) for name, parameter in root.named_parameters()}
        private.forget_destroyed_world()
        private.adapt_linear()
        deepspeed.init_distributed(dist.get_backend(), auto_mpi_discovery=False, verbose=False)
        # ZeRO-3 shards each layer before the next exists.
        shard = partial(deepspeed.zero.Init, config_dict_or_path=config, dtype=dtype) if stage == 3 else None
        with keeping_buffers(root, device):
            materialise(root, dtype, device, then=shard)
        if stage == 3 and model.blocks:
            # Without this each layer inside a block has hooks of its own, which break the compiled graph.
            deepspeed.utils.set_z3_leaf_modules(root, list({type(block) for block in model.blocks}))
        self._tensors = {parameter: (name, shapes[name]) for name, parameter in root.named_parameters()}

        self.optimizer = optimizer_for(dict(root.named_parameters()))
        # It prints pages of memory readings, whatever the log level.
        with redirect_stdout(io.StringIO()), keeping_buffers(root, device):
            self._engine, *_ = deepspeed.initialize(model=root, optimizer=self.optimizer.inner, config=config)
        if stage == 0 and dist.get_world_size() == 1:
            # It would copy the whole gradient twice, with no other rank to send it to.
            self._engine.enable_backward_allreduce = False
        self._gathers = None
        if stage == 3:
            self._gathers = private.Zero3Gathers(
                self._engine, model.blocks, kept_blocks, layout.keep_gathered, device
            )
            private.Zero3Reductions(self._engine)
            for block in model.blocks:
                block.register_forward_pre_hook(_pass_input_positionally, prepend=True, with_kwargs=True)
            private.sum_norms_at_once(self._engine, device)
        private.read_offloaded_norms_at_once(self._engine)
        private.leave_overflow_to_the_norm(self._engine)
        self._accumulation = layout.accumulation
        self.model, self.meshes, self._device = model, Meshes(layout.dims), device
        self._names = {
            master: [self._tensors[each][0] for each in parameters]
            for master, parameters in private.parameters_by_master(self._engine)
        }
        """For each master tensor, the parameters that it holds a part of on any rank."""
        replicas = dist.group.WORLD if layout.dims.dp_replicate > 1 else None
        self.optimizer.place(self._shardings(stage, Exchange(device, MUON_DTYPES[precision], replicas)))

    def replicas(self, name: str) -> tuple[int, int]:
        if name in self.model.biases:
            return dist.get_rank(), dist.get_world_size()
        return self.meshes.dims.replica(dist.get_rank()), self.meshes.dims.dp_replicate

    def forward_backward(self, *inputs: Any, last: bool) -> Tensor:
        self._engine.set_gradient_accumulation_boundary(last)
        with self._micro_batch(training=True, last=last):
            loss: Tensor = self._engine(*inputs)
            # DeepSpeed divides by this count, and one of its optimizers does so even when told not to.
            with private.streams_wait(self._engine):
                self._engine.backward(loss * self._accumulation)
        return loss.detach()

    def optimizer_step(
        self,
        lr: float,
        clip: float | None,
        loss_scale: float,
        skip_above: float = math.inf,
        observe: Observer | None = None,
    ) -> Tensor:
        # Stays infinite if DeepSpeed finds an overflow, because it then never calls the optimizer.
        norm = torch.full((), torch.inf)
        unobserved = dict(private.masters(self._engine, write=False, swap_in=False)) if observe else {}

        def prepare_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
            nonlocal norm
            masters = [master for group in optimizer.param_groups for master in group["params"]]
            for master in masters:
                if observe and master.grad is not None:
                    self._show(master, unobserved.pop(master, []), observe)
            scaled = private.gradient_norm(self._engine)
            if scaled is None:
                scaled = squared_norm(master.grad for master in masters if master.grad is not None).sqrt()
            norm = scaled / loss_scale
            self.optimizer.prepare_step(_moved(norm, masters[0].device), clip, loss_scale, skip_above)

        self.optimizer.set_lr(lr)
        with self.optimizer.inner.register_step_pre_hook(prepare_step):
            self._engine.step()
        return _moved(norm, self._device)

    @contextmanager
    def evaluating(self) -> Iterator[Callable[..., Tensor]]:
        def model(*inputs: Any) -> Any:
            with self._micro_batch(training=False, last=True):
                return self._engine(*inputs)

        self._engine.eval()
        with torch.no_grad():
            yield model
        self._engine.train()

    def slices(self) -> Iterator[Slice]:
        return self._slices(write=False)

    def fill(self, fill: Callable[[Slice], None], optimizer_steps: int) -> None:
        for piece in self._slices(write=True):
            fill(piece)
        self.optimizer.set_steps(optimizer_steps)

    def close(self) -> None:
        self._engine.destroy()
        if self._swap_folder:
            shutil.rmtree(self._swap_folder, ignore_errors=True)

    def _show(self, master: Tensor, ranges: list[private.Range], observe: Observer) -> None:
        assert master.grad is not None
        for part in ranges:
            own = slice(part.at, part.at + part.count)
            observe(
                self._tensors[part.parameter][0], master.detach().view(-1)[own], master.grad.view(-1)[own]
            )

    def _shardings(self, stage: int, exchange: Exchange) -> dict[Tensor, list[Sharding]]:
        """Compute every rank's ranges of the matrices, and check this rank's against DeepSpeed's own."""
        ranks, matrices = self.meshes.dims.dp_shard, self.optimizer.matrices
        found: dict[Tensor, list[Sharding]] = {}
        for master, ranges in private.masters(self._engine, write=False, swap_in=False):
            if self._names[master][0] not in matrices:
                continue
            held = {self._tensors[part.parameter][0]: part for part in ranges}
            start, found[master] = 0, []
            for name in self._names[master]:
                shape, size = matrices[name].stacked_shape, matrices[name].numel
                # Stages 1 and 2 cut a whole group into equal ranges, and stage 3 each parameter.
                first, share = (start, master.numel()) if stage in (1, 2) else (0, -(-size // ranks))
                ends = [min(max(rank * share - first, 0), size) for rank in range(ranks + 1)]
                counts = [stop - begin for begin, stop in itertools.pairwise(ends)]
                own = held.get(name)
                assert counts[dist.get_rank() % ranks] == (own.count if own else 0), (
                    "DeepSpeed cuts otherwise"
                )
                found[master].append(Sharding(exchange, shape, counts, shape[:1], at=own.at if own else 0))
                start += size
        return found

    def _micro_batch(self, *, training: bool, last: bool) -> AbstractContextManager[None]:
        return self._gathers.micro_batch(training=training, last=last) if self._gathers else nullcontext()

    def _slices(self, *, write: bool) -> Iterator[Slice]:
        for master, ranges in private.masters(self._engine, write=write):
            for kind, tensor in {
                WEIGHT: master,
                **self.optimizer.state_of(master, self._names[master][0]),
            }.items():
                flat = tensor.detach().view(-1)
                for part in ranges:
                    name, shape = self._tensors[part.parameter]
                    yield from slices_of_range(
                        name, kind, shape, part.start, flat[part.at : part.at + part.count]
                    )
        yield from bias_slices(self.model)


def _pass_input_positionally(block: nn.Module, inputs: tuple[Any, ...], named: dict[str, Any]) -> Any:
    """Turn a block's first keyword argument into a positional one.

    Stage 3 frees a block once its positional inputs have their gradients, and otherwise only when the
    backward pass ends.
    """
    if inputs:
        return None
    first = next(iter(inspect.signature(partial(type(block).forward, block)).parameters.values()), None)
    if first is None or first.kind != first.POSITIONAL_OR_KEYWORD or first.name not in named:
        return None
    return (named[first.name],), {name: value for name, value in named.items() if name != first.name}


def _moved(number: Tensor, device: torch.device) -> Tensor:
    """Move a scalar. Only a copy to the host blocks."""
    return number.to(device, non_blocking=device.type == "cuda")


def _claim_swap_folder(offload: dict[str, Any]) -> Path | None:
    """Point `offload` at a new folder. DeepSpeed names its files by rank alone, so two runs would collide."""
    if offload.get("device") != "nvme":
        return None
    if not deepspeed.ops.op_builder.AsyncIOBuilder().is_compatible():
        raise SettingError(
            "parallel.offload",
            "parallel.offload is nvme, which needs libaio's headers, a C++ compiler and ninja. "
            "Install them (Debian: libaio-dev, g++), or use offload: all.",
        )
    try:
        Path(offload["nvme_path"]).mkdir(parents=True, exist_ok=True)
        offload["nvme_path"] = tempfile.mkdtemp(prefix="pretrain-swap-", dir=offload["nvme_path"])
    except OSError as error:
        raise SettingError("parallel.nvme_path", f"parallel.nvme_path cannot be written: {error}.") from None
    return Path(offload["nvme_path"])
