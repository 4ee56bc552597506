"""Other trainers, with their default settings, on a recipe's model and batch. throughput.py starts this.

Each leaves the two files that our trainer would, with only what the benchmark reads.
"""

import argparse
import json
import os
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch

from launcher.monitor.device import PeakMemory
from launcher.recipe.hf_config import config_from_shape
from launcher.recipe.load import load_recipe
from launcher.recipe.schema import Recipe
from launcher.recipe.shape import resolve_shape
from launcher.train.device import prefer_onednn

RANK, RANKS = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))


class Clock:
    """Watches memory from its creation on, and leaves the process after the last step."""

    def __init__(self, recipe: Recipe) -> None:
        self.on_gpu = torch.cuda.is_available() and recipe.train.device != "cpu"
        device = torch.device("cuda" if self.on_gpu else "cpu")
        self._memory = PeakMemory(device, track_on_cpu=recipe.log.track_memory)
        self._run, self._left, self._watch = Path(recipe.output), recipe.train.steps, ExitStack()
        self._run.mkdir(parents=True, exist_ok=True)
        self.watch_anew()

    def watch_anew(self) -> None:
        self._watch.close()
        self._watch.enter_context(self._memory.watching())

    def end_step(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize()
        self.watch_anew()
        self._left -= 1
        if RANK == 0:
            with (self._run / "metrics.jsonl").open("a") as file:
                print(json.dumps({"loss": None, "time": time.time()}), file=file)
            (self._run / "summary.json").write_text(
                json.dumps({"peak_tensor_bytes": self._memory.peak_bytes})
            )
        if not self._left:
            os._exit(0)


def samples(recipe: Recipe, length: int) -> torch.Tensor:
    tokens = torch.from_numpy(np.load(recipe.data.sources["random"].path).astype(np.int64))
    return tokens.unfold(0, length, recipe.data.seq_len)


def trainer(recipe: Recipe, engine: str | None, experts: str = "grouped_mm") -> None:
    from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

    train, shape, sharding = recipe.train, resolve_shape(recipe.model), {}
    if engine == "deepspeed":
        automatic = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
        # The buckets as transformers' manual gives them.
        buckets = ("reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold")
        sharding["deepspeed"] = dict.fromkeys(automatic, "auto") | {
            "zero_optimization": {"stage": recipe.parallel.zero_stage, **dict.fromkeys(buckets, "auto")},
            "bf16": {"enabled": "auto"},
        }
    elif engine == "fsdp":
        sharding = {
            "fsdp": True,
            "fsdp_config": {"version": 2, "reshard_after_forward": recipe.parallel.zero_stage == 3},
        }
    on_gpu = torch.cuda.is_available() and train.device != "cpu"
    arguments = TrainingArguments(
        output_dir=recipe.output,
        max_steps=train.steps,
        per_device_train_batch_size=train.micro_batch,
        gradient_accumulation_steps=train.global_batch // train.micro_batch // RANKS,
        learning_rate=recipe.optimizer.lr,
        weight_decay=recipe.optimizer.weight_decay,
        bf16=train.precision == "bf16",
        fp16=train.precision == "fp16",
        torch_compile=train.compile,
        use_cpu=not on_gpu and engine != "deepspeed",
        save_strategy="no",
        report_to="none",
        **sharding,
    )
    config = AutoConfig.for_model(**config_from_shape(shape, recipe.data.seq_len) | {"use_cache": False})
    clock = Clock(recipe)
    if shape.moe:
        config.output_router_logits = shape.moe.balance_loss > 0
    model = AutoModelForCausalLM.from_config(config, experts_implementation=experts if shape.moe else None)
    clock.watch_anew()
    callback = TrainerCallback()
    callback.on_step_end = lambda *_, **__: clock.end_step()
    rows = [{"input_ids": row, "labels": row} for row in samples(recipe, recipe.data.seq_len)]
    running = Trainer(model, arguments, train_dataset=rows, callbacks=[callback])
    if engine and str(running.accelerator.distributed_type.value).lower() != engine:
        raise SystemExit(f"Trainer does not run {engine} on this device, and would fall back to plain DDP.")
    running.train()


def litgpt(recipe: Recipe) -> None:
    from litgpt import Config, pretrain
    from litgpt.args import TrainArgs
    from litgpt.data import DataModule

    shape, train, seq_len = resolve_shape(recipe.model), recipe.train, recipe.data.seq_len

    class Tokens(DataModule):
        def connect(self, *_: object, **__: object) -> None:
            """The batch and the length are the recipe's already."""

        def train_dataloader(self) -> torch.utils.data.DataLoader:
            return torch.utils.data.DataLoader(samples(recipe, seq_len + 1), batch_size=train.micro_batch)

        def val_dataloader(self) -> torch.utils.data.DataLoader:
            return torch.utils.data.DataLoader([])

    config = Config(
        block_size=seq_len,
        padded_vocab_size=shape.vocab,
        n_layer=shape.layers,
        n_embd=shape.hidden,
        n_head=shape.heads,
        n_query_groups=shape.kv_heads,
        intermediate_size=shape.ffn,
        rotary_percentage=1.0,
        parallel_residual=False,
        bias=False,
        norm_class_name="RMSNorm",
        mlp_class_name="LLaMAMLP",
    )
    arguments = TrainArgs(
        global_batch_size=train.global_batch,
        micro_batch_size=train.micro_batch,
        max_tokens=train.steps * train.global_batch * seq_len,
        max_norm=1.0,
        tie_embeddings=shape.tie_embeddings,
    )
    # Its check of the settings compiles and runs a validation step, which is no part of training.
    pretrain.validate = lambda *_, **__: clock.watch_anew()
    clock = Clock(recipe)
    # Not a hook of the optimizer's step: torch's profiler corrupts the heap if it is restarted in there.
    zero_grad = torch.optim.AdamW.zero_grad
    torch.optim.AdamW.zero_grad = lambda optimizer: (zero_grad(optimizer), clock.end_step())
    precision = {"fp32": "32-true", "bf16": "bf16-mixed"}[train.precision]
    pretrain.setup("own", config, Path(recipe.output), precision, data=Tokens(), train=arguments, devices=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "peer", choices=("trainer", "trainer-loop", "trainer-deepspeed", "trainer-fsdp", "litgpt")
    )
    parser.add_argument("--recipe", required=True)
    parser.add_argument("--set", action="append", default=[])
    flags = parser.parse_args()
    recipe = load_recipe(flags.recipe, flags.set).recipe
    prefer_onednn()  # So that all multiply with the library that our trainer takes on this CPU.
    if flags.peer == "litgpt":
        litgpt(recipe)
    elif flags.peer == "trainer-loop":
        trainer(recipe, None, experts="eager")
    else:
        trainer(recipe, flags.peer.partition("-")[2] or None)


if __name__ == "__main__":
    main()
