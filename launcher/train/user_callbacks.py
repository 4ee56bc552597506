"""Call the user's callbacks: those that the recipe names, and those given to `api.train`."""

import difflib
import inspect
import math
import numbers
import re
import statistics
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from launcher.checkpoint.manifest import RunState
from launcher.checkpoint.store import step_folder
from launcher.core.collectives import all_gather_json
from launcher.core.errors import InputError, PretrainError, SettingError, is_peer_lost
from launcher.core.torch_private import inner_hook_ids
from launcher.engines.base import Engine
from launcher.model.external.user_code import call_user_code, import_named
from launcher.monitor.metrics import STEP_NAMES, Metrics
from launcher.parallel.mesh import DistributedContext
from launcher.recipe.schema import Recipe
from launcher.train.callbacks import Callback, StepResult
from launcher.train.user_parts import Progress
from pretrain_kernels.distillation import STATISTICS

HOOKS = ("on_train_start", "on_step_end", "on_evaluate", "on_save", "on_train_end")
_KEY = "train.callbacks"
_SCORES = ("s", "loss", "accuracy", "perplexity", "bits_per_byte", *STATISTICS)
_OUR_NAMES = STEP_NAMES | {"loss_scale", "max_logit", "z_loss", "samples", "balance_loss", "expert_load_max"}
_OUR_NAMES |= {*STATISTICS, *(f"eval_{name}" for name in _SCORES)}
_OUR_PREFIXES = re.compile(r"(loss|grad_norm|weight_norm|eval_loss|eval_set|eval_task|expert_load_max)/")
_MACHINE_FAULTS = (dist.DistError, torch.AcceleratorError, torch.OutOfMemoryError)


@dataclass(frozen=True)
class UserCallback:
    hooks: Mapping[str, Callable[[Progress], object]]
    name: str | None = None
    """As the recipe gives it. None for a script's, whose exceptions reach the script unchanged."""
    files: tuple[str, ...] = ()


def load_callbacks(names: Sequence[str], given: Sequence[object]) -> list[UserCallback]:
    """Import and build the callbacks that the recipe names, and check those that a script has given."""
    callbacks = []
    for name in names:
        module, named = import_named(_KEY, name)
        build = partial(call_user_code, _KEY, f"{name} could not be built without arguments", named)
        try:
            hooks = _hooks_of(build() if isinstance(named, type) else named, name)
        except InputError as error:
            raise SettingError(_KEY, str(error)) from None
        codes = (getattr(hook, "__code__", None) for hook in hooks.values())
        files = {str(module.__file__), *(code.co_filename for code in codes if code)}
        callbacks.append(UserCallback(hooks, name, tuple(files)))
    for each in given:
        built = each() if isinstance(each, type) else each
        callbacks.append(UserCallback(_hooks_of(built, f"The callback {each!r}")))
    return callbacks


def _hooks_of(callback: object, name: str) -> dict[str, Callable[[Progress], object]]:
    hooks = {hook: getattr(callback, hook) for hook in HOOKS if hasattr(callback, hook)}
    for other in dir(callback):
        if other.startswith("on_") and other not in HOOKS and inspect.isroutine(getattr(callback, other)):
            guess = difflib.get_close_matches(other, HOOKS, n=1, cutoff=0)[0]
            raise InputError(
                f"{name} has a method {other}, which would never be called. Did you mean {guess}?"
            )
    if not hooks and callable(callback):
        hooks = {"on_step_end": callback}
    if not hooks:
        raise InputError(f"{name} is no function, and has none of the methods {', '.join(HOOKS)}.")
    for hook, function in hooks.items():
        if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
            raise InputError(f"{name} would never run {hook}, because of its async or yield. Remove that.")
        try:
            inspect.signature(function).bind("progress")
        except TypeError as error:
            raise InputError(f"{name} must take one argument in {hook}, a Progress: {error}.") from None
        except ValueError:
            continue  # A built-in function may have no signature.
    return hooks


@contextmanager
def blaming_callbacks(callbacks: Sequence[UserCallback]) -> Iterator[None]:
    """Report an exception from a recipe's callback, or from a hook that it has put on the model, by its line.

    The supervisor does not restart after such an error, since it would only come again.
    """
    try:
        yield
    except (Exception, SystemExit) as error:
        if isinstance(error, _MACHINE_FAULTS) or is_peer_lost(error):
            raise
        frames = traceback.extract_tb(error.__traceback__)
        for callback in callbacks:
            if own := [frame for frame in frames if frame.filename in callback.files]:
                trace = "".join(traceback.format_list(frames[frames.index(own[0]) :]))
                raise PretrainError(
                    f"{own[-1].filename}:{own[-1].lineno}: a callback raised {type(error).__name__}: "
                    f"{error}\n{trace}Correct it, or remove it from {_KEY}. The same command then resumes."
                ) from error
        raise


class UserCallbacks(Callback):
    """Calls the user's hooks on every rank. A script may have given the ranks different ones."""

    def __init__(
        self,
        callbacks: Sequence[UserCallback],
        recipe: Recipe,
        engine: Engine,
        world: DistributedContext,
        metrics: Callable[[], Metrics],
        await_save: Callable[[], None],
    ) -> None:
        self._callbacks, self._recipe, self._engine, self._world = callbacks, recipe, engine, world
        self._metrics, self._await_save = metrics, await_save
        own = [hook for callback in callbacks for hook in callback.hooks]
        self.used_hooks = {hook for each in all_gather_json(own, world.host_group) for hook in each}
        """The hooks that any rank has."""
        blocks = set(engine.model.blocks if recipe.train.compile and self.used_hooks else ())
        modules = engine.model.module.named_modules()
        self._blocks = {name: _CompiledBlock(module) for name, module in modules if module in blocks}
        self._result: StepResult | None = None
        self._result_step = -1
        self._logged: dict[str, float] = {}
        self._is_stopping = False

    def on_train_start(self, state: RunState) -> None:
        self._call("on_train_start", state)

    def on_evaluate(self, state: RunState, result: StepResult) -> None:
        self._result, self._result_step = result, state.position.step
        self._call("on_evaluate", state)

    def on_step_end(self, state: RunState, result: StepResult) -> bool:
        self._result, self._result_step = result, state.position.step
        self._call("on_step_end", state)
        return self._is_stopping

    def on_save(self, state: RunState) -> None:
        if "on_save" in self.used_hooks:
            self._await_save()
            checkpoint = step_folder(Path(self._recipe.output), state.position.step)
            self._call("on_save", state, checkpoint.absolute())

    def on_train_end(self, state: RunState) -> None:
        self._call("on_train_end", state)

    def _call(self, hook: str, state: RunState, checkpoint: Path | None = None) -> None:
        # A hook on the model may call `log` in any step, so with any callback each step gathers the values.
        if hook not in self.used_hooks and not (self.used_hooks and hook == "on_step_end"):
            return
        progress = self._progress(state, checkpoint)
        with self._protecting_training():
            answers = [each.hooks[hook](progress) for each in self._callbacks if hook in each.hooks]
        stops = hook in ("on_step_end", "on_evaluate") and any(map(_is_true, answers))
        changed = [name for name, block in self._blocks.items() if block.is_changed()]
        by_rank = all_gather_json([stops, changed, self._logged], self._world.host_group)
        self._is_stopping |= any(stops for stops, _, _ in by_rank)
        # On all ranks alike. Eager gradients come in another order, and DeepSpeed matches them by order.
        eager = {name for _, names, _ in by_rank for name in names}
        for name, block in self._blocks.items():
            block.is_eager = name in eager
        self._logged = {}
        values: dict[str, list[float]] = {}
        for _, _, logged in by_rank:
            for name, value in logged.items():
                values.setdefault(name, []).append(value)
        self._metrics().add({name: statistics.mean(own) for name, own in values.items()})

    @contextmanager
    def _protecting_training(self) -> Iterator[None]:
        """Keep a callback that runs the model from changing the next step, by its mode or its gradients."""
        modules = set(self._engine.model.module.modules())

        def refuse_gradients(module: nn.Module, _: object) -> None:
            if torch.is_grad_enabled() and module in modules:
                raise RuntimeError(
                    "Call the model under torch.no_grad(). A backward pass would add to the next update."
                )

        with (
            self._engine.evaluating(),
            # Each new shape would compile the blocks again, and Dynamo fails at the ninth graph.
            torch.compiler.set_stance("force_eager"),
            torch.enable_grad(),
            register_module_forward_pre_hook(refuse_gradients),
        ):
            yield

    def _progress(self, state: RunState, checkpoint: Path | None) -> Progress:
        step, keep_every = state.position.step, self._recipe.checkpoint.keep_every
        result = self._result if self._result_step == step else None
        return Progress(
            step=step,
            tokens=state.position.tokens,
            loss=result.loss if result else math.nan,
            grad_norm=result.grad_norm if result else math.nan,
            lr=result.lr if result else math.nan,
            eval_loss=state.eval_loss,
            scores=dict(result.scores) if result else {},
            rank=self._world.rank,
            checkpoint=checkpoint,
            is_milestone=bool(keep_every and step and step % keep_every == 0),
            model=self._engine.model.module,
            batch=result.inputs if result else None,
            log=self._log,
        )

    def _log(self, values: Mapping[str, Any]) -> None:
        if not isinstance(values, Mapping):
            raise TypeError(f"log takes a mapping of names to numbers, not {values!r:.60}.")
        for name, value in values.items():
            if not isinstance(name, str) or not name or name in _OUR_NAMES or _OUR_PREFIXES.match(name):
                raise ValueError(
                    f"{name!r} cannot be logged: the name must be text, and not the trainer's own."
                )
            number = value.item() if math.prod(getattr(value, "shape", [0])) == 1 else value
            if not isinstance(number, numbers.Real):
                raise TypeError(f"{name} is {value!r:.60}, but only a single number can be logged.")
            self._logged[name] = float(number)


class _CompiledBlock:
    """Lets a block run eagerly while it differs from how it was before any callback ran."""

    def __init__(self, block: nn.Module) -> None:
        self.is_eager = False
        self._block, self._our_hooks = block, inner_hook_ids(block)
        attributes = ((layer, *item) for layer in block.modules() for item in vars(layer).items())
        self._floats = [(layer, name, value) for layer, name, value in attributes if type(value) is float]
        self._forward, block.forward = block.forward, self._run

    def is_changed(self) -> bool:
        # A graph ignores hooks that are added later, and cannot trace most others.
        if inner_hook_ids(self._block) - self._our_hooks:
            return True
        # Each new value, such as a dropout rate, would need another graph, and Dynamo fails at the ninth.
        return any(getattr(layer, name) != value for layer, name, value in self._floats)

    def _run(self, *inputs: Any, **named: Any) -> Any:
        with torch.compiler.set_stance("force_eager") if self.is_eager else nullcontext():
            return self._forward(*inputs, **named)


def _is_true(answer: Any) -> bool:
    """NumPy's and torch's True count, but not whatever else a logging call may return."""
    return (answer.item() if getattr(answer, "shape", None) in ((), (1,)) else answer) is True
