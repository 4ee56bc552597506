"""Train a row through its stop and its resume, and compare it with an unbroken run of one process."""

import json
import os
import random
import re
import secrets
import shutil
from contextlib import chdir
from functools import partial

import torch
import yaml
from tokenizers import Tokenizer, processors

from launcher.data.tokenizer import load_tokenizer
from launcher.train.trainer import Trainer
from tests.support.bucket import BUCKET
from tests.support.runs import Runs
from tests.together.covering import kept_factors
from tests.together.features import LAYOUT, PLAIN, STOP_STEP, choice_of, ranks_of, settings_of

BOUNDS = {"fp32": (2e-5, 2e-4), "bf16": (1e-2, 0.15), "fp16": (5e-3, 0.1), "fp8": (5e-2, 0.3)}
"""The largest relative error in a metric, and in the last checkpoint's tensors."""
_MACHINES_OWN = re.compile(r"time|.*_s|mfu|.*_bytes|.*tokens_per_s.*")
_IN_16_BITS = ("step", "tokens", "lr", "loss_scale", "loss", "grad_norm", "eval_loss")
"""Accuracies and loads jump where rounding changes a choice."""
_KILLED = 9


def prepare(folder):
    """Write the data and the models that the rows name."""
    from tests.support.external import save_model  # Not at the top, where each rank would import it.

    runs, draw = Runs(folder), random.Random(0)

    def words():
        return " ".join(draw.choices(["a", "to", "the", "loss", "rank", "token"], k=draw.randint(1, 3)))

    def write(name, records):
        (folder / name).write_text("".join(f"{json.dumps(record)}\n" for record in records))

    for name, count in (("text.jsonl", 150), ("held-out.jsonl", 10)):
        write(name, ({"question": words(), "answer": words()} for _ in range(count)))
    write(
        "quiz.jsonl", ({"context": words(), "choices": [" a", " token"], "answer": n % 2} for n in range(3))
    )
    # One teacher has more ids than its students and a start token, and the other has fewer ids.
    for kind, changes in (("gemma2", {}), ("mixtral", {}), ("llama", {"vocab_size": 272})):
        save_model(folder / kind, kind, **changes)
        for name, content in load_tokenizer("bytes").files().items():
            (folder / kind / name).write_bytes(content)
    tokenizer = Tokenizer.from_file(path := str(folder / "llama/tokenizer.json"))
    start = "<|endoftext|>"
    tokenizer.post_processor = processors.TemplateProcessing(f"{start} $A", special_tokens=[(start, 256)])
    tokenizer.save(path)
    return runs


def train_row(runs, row, before=None):
    """Return the largest error in a metric and in a tensor, each with its name.

    `before` runs first in each rank of the row, but not in those of its reference.
    """
    first, name = row.first, secrets.token_hex(4)
    alone = first | {factor: PLAIN[factor] for factor in (*LAYOUT, "stop", "remote")}
    changes = {"checkpoint.remote": f"s3://{BUCKET}/{name}"} if first["remote"] == "bucket" else {}
    layers = 4 if "interleaved pipeline" in (first["pipeline"], row.second["pipeline"]) else 2

    def start(run, choice, changes, *words, ranks=None, **options):
        runs.recipe.write_text(yaml.safe_dump(settings_of(choice, changes, layers)))
        with chdir(runs.folder):
            runs.start(run, *words, ranks=ranks or ranks_of(choice), **options)

    origin, parent = {}, f"{name}-parent"
    from_random = choice_of("random weights", base=alone)
    if first["start"] == "branch_from":
        start(parent, from_random, {}, "--stop-after=1", ranks=1, status=75)
        origin = {"train.branch_from": parent}
    elif first["start"] == "init_from":
        precision = "fp8" if first["precision"] == "fp8" else "fp32"  # fp8 has a model of its own width.
        plainer = choice_of(precision, "no teacher", "one source", "no samples and tasks", base=from_random)
        start(parent, plainer, {"train.steps": 1, "seed": 1}, ranks=1)
        origin = {"model.init_from": parent if first["model"] == "factory" else f"{parent}/final"}

    if first["stop"] == "killed":
        start(name, first, origin | changes, status=_KILLED, before=partial(_die_after_a_save, before))
    else:
        start(name, first, origin | changes, f"--stop-after={STOP_STEP}", status=75, before=before)
        if changes:
            shutil.rmtree(runs.folder / name)
    start(name, row.second, origin | changes, before=before)

    reference = alone | {factor: first[factor] for factor in kept_factors(first)}
    is_alone = not kept_factors(first)
    reference_options = (
        {"ranks": 1} if is_alone else {"before": before if "compile" in first.values() else None}
    )
    start(f"{name}-reference", reference, origin, **reference_options)
    return _errors(runs, name, f"{name}-reference", is_exact=first["precision"] == "fp32")


def is_within_bounds(row, errors):
    return all(
        error <= bound for (error, _), bound in zip(errors, BOUNDS[row.first["precision"]], strict=True)
    )


def _die_after_a_save(before):
    if before:
        before()
    train_step = Trainer.train_step

    def step_or_die(self, loader):
        if self.state.position.step > STOP_STEP:
            self.checkpointer.wait()
            torch.distributed.barrier()
            os._exit(_KILLED)
        return train_step(self, loader)

    Trainer.train_step = step_or_die


def _errors(runs, name, reference, *, is_exact):
    metrics = []
    for ours, theirs in zip(runs.metrics(name), runs.metrics(reference), strict=True):
        keys = {key for key in ours.keys() | theirs.keys() if not _MACHINES_OWN.fullmatch(key)}
        keys -= {"probe"} - (ours.keys() & theirs.keys())
        for key in keys if is_exact else keys.intersection(_IN_16_BITS):
            metrics.append((_relative(ours[key], theirs[key]), f"{key} at step {ours['step']}"))
    if is_exact:
        assert _samples(runs, name) == _samples(runs, reference)

    ours, theirs = runs.saved(name)[1], runs.saved(reference)[1]
    assert ours.keys() == theirs.keys()
    tensors = []
    for kind in {kind for _, kind in theirs}:
        keys = [key for key in theirs if key[1] == kind]
        errors, sizes = (
            torch.stack([each.double().norm() for each in parts])
            for parts in ([ours[key] - theirs[key] for key in keys], [theirs[key] for key in keys])
        )
        if is_exact:  # A tensor that is nearly zero, such as a key bias's gradient, is all rounding.
            relative = (errors / sizes.clamp(min=1e-4 * sizes.norm())).tolist()
            tensors += [(error, " ".join(key)) for error, key in zip(relative, keys, strict=True)]
        else:
            tensors.append(((errors.norm() / sizes.norm()).item(), kind))
    return tuple(max(each, key=lambda found: _nan_last(found[0])) for each in (metrics, tensors))


def _relative(ours, theirs):
    return 0.0 if ours == theirs else abs(ours - theirs) / max(abs(ours), abs(theirs))


def _nan_last(error):
    return torch.inf if error != error else error


def _samples(runs, name):
    path = runs.folder / name / "samples.jsonl"
    return [json.loads(line)["samples"] for line in path.read_text().splitlines()] if path.exists() else []
