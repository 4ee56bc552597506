"""Which losses can be compared: those of the same validation tokens, or of the same training mixture.

Each function returns ids, and losses with equal ids are comparable.
"""

import json
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from launcher.checkpoint import store
from launcher.checkpoint.manifest import Manifest, read_manifest
from launcher.errors import PretrainError
from launcher.monitor.history import History
from launcher.monitor.timeline import Train

_WEIGHT = re.compile(r"data\.sources\.(.+)\.weight")
_SOURCE = re.compile(r"data\.sources\.(.+)\.path")
_NOT_THE_DATA = ("data.cache", "data.prepare_limit_bytes", "data.stages")


def validation_ids(history: History) -> list[str]:
    """An id for each evaluation. Starts record it in the timeline.

    The first release did not. There it comes from a checkpoint of the same start, or else from the next
    start, unless the losses show that validation changed in between.
    """
    steps, losses = history.evaluations["step"], history.evaluations["eval_loss"]
    ids, end = np.full(len(steps), "", object), math.inf
    loops = [Train(step=-1, last_step=0), *history.entries(Train)]
    current, manifest, sources = "", None, None
    for loop in reversed(loops):
        rows = (steps > loop.step) & (steps <= end)
        scored = _scored_sources(history, rows)
        if loop.validation:
            current, manifest = loop.validation, None
        elif (steps <= end).any():
            if own := _newest_manifest(history.run, loop.step, end):
                current, manifest, sources = own.fingerprints.get("validation", ""), own, None
            if rows.any():
                current = current or json.dumps([_data_keys(history, with_eval_tokens=True), scored])
                if sources not in (None, scored) or _beats_best(manifest, steps[rows], losses[rows]):
                    current, manifest = f"{history.run} after step {loop.step}", None
        if rows.any():
            ids[rows], sources = current, scored
        end = min(end, loop.step)
    return list(ids)


def latest_validation_id(history: History) -> str | None:
    return next(reversed(validation_ids(history)), None)


def mixture_ids(histories: Sequence[History]) -> list[str]:
    """An id for each run's training data. Sources are known by content if every run has a checkpoint."""
    manifests = [_newest_manifest(history.run, -1, math.inf) for history in histories]
    if not all(manifests):
        manifests = [None] * len(histories)
    return [_mixture_id(history, manifest) for history, manifest in zip(histories, manifests, strict=True)]


def current_stage(history: History) -> int:
    """The stage of `data.stages` that the latest step was in, counted from 1. Before the first, it is 0."""
    loops, step, tokens = history.entries(Train), history.steps.last("step"), history.steps.last("tokens")
    if not (loops and step and tokens):
        return 0
    batch_tokens = np.diff(history.steps["tokens"][-2:])[-1] if len(history.steps) > 1 else tokens / step
    total = tokens + (loops[-1].last_step - step) * batch_tokens
    starts = [after if isinstance(after, int) else after * total for after, _ in _stages(history)]
    return sum(1 for start in starts if start < tokens)


def differ_only_in_tokenizer(histories: Sequence[History]) -> bool:
    """Whether the runs validate on the same text, on which bits per byte can still be compared."""
    keys = [_data_keys(history, with_eval_tokens=True) for history in histories]
    tokenizers = {each.pop("data.tokenizer", None) for each in keys}
    sources = {tuple(_scored_sources(history, slice(None))) for history in histories}
    return len(tokenizers) > 1 and len(sources) == 1 and all(each == keys[0] for each in keys)


def _scored_sources(history: History, rows: np.ndarray | slice) -> list[str]:
    table = history.evaluations
    names = (name for name in table.names if name.startswith("eval_loss/"))
    return sorted(name for name in names if not np.isnan(table[name][rows]).all())


def _beats_best(manifest: Manifest | None, steps: np.ndarray, losses: np.ndarray) -> bool:
    """Whether a loss is below the best that a later checkpoint knows, and so was of other tokens."""
    if manifest is None:
        return False
    best = manifest.best.loss if manifest.best else math.inf
    return bool((losses[steps <= manifest.position.step] < best).any())


def _newest_manifest(run: Path, after: float, until: float) -> Manifest | None:
    with suppress(PretrainError):
        for folder in reversed(store.committed(run)):
            if after < store.step_of(folder) <= until:
                with suppress(PretrainError):
                    return read_manifest(folder)
    return None


def _data_keys(history: History, *, with_eval_tokens: bool) -> dict[str, str]:
    """The recipe's keys that decide the tokens, without the weights."""
    recipe = history.recipe()
    keys = {
        key: value
        for key, value in sorted(recipe.items())
        if (key.startswith("data.") and key not in _NOT_THE_DATA and not _WEIGHT.fullmatch(key))
        or (with_eval_tokens and key == "eval.tokens")
    }
    origins = (
        recipe.get(key) for key in ("data.tokenizer", "model.init_from", "model.hf", "distill.teacher")
    )
    tokenizer, revision = next(filter(None, origins), ""), keys.pop("data.tokenizer_revision", None)
    return keys | {"data.tokenizer": f"{tokenizer}@{revision}" if revision else tokenizer}


def _mixture_id(history: History, manifest: Manifest | None) -> str:
    recipe = history.recipe()
    names = [match[1] for key in recipe if (match := _SOURCE.fullmatch(key))]
    own = {name: _number(recipe.get(f"data.sources.{name}.weight", "1")) for name in names}
    # Sources without weights are mixed by size, which is not the same as equal weights.
    by_size = len(names) > 1 and not any(map(_WEIGHT.fullmatch, recipe))
    stages = _stages(history)
    mixtures = [(after, _shares(weights)) for after, weights in [(0, own), *stages]]
    data: object = _data_keys(history, with_eval_tokens=False)
    if manifest:
        content = manifest.sources
        mixtures = [
            (after, sorted((content.get(name, name), share) for name, share in shares))
            for after, shares in mixtures
        ]
        data = recipe.get("data.seq_len"), recipe.get("data.mask_documents")
    # A stage that is a share of the run begins elsewhere in a run of another length.
    has_share = any(isinstance(after, float) for after, _ in stages)
    length = [recipe.get(f"train.{key}") for key in ("tokens", "steps", "epochs")] if has_share else None
    objective = [recipe.get(f"distill.{key}") for key in ("teacher", "alpha", "temperature")]
    return json.dumps([data, by_size, mixtures, length, objective])


def _stages(history: History) -> list[tuple[float, dict[str, float]]]:
    with suppress(ValueError, TypeError, KeyError, AttributeError):  # Someone may have edited the file.
        return [
            (stage["after"] + 0, {name: float(weight) for name, weight in stage["weights"].items()})
            for stage in json.loads(history.recipe().get("data.stages", "[]"))
        ]
    return []


def _shares(weights: dict[str, float]) -> list[tuple[str, float]]:
    total = sum(weights.values())
    return sorted((name, round(weight / total, 12)) for name, weight in weights.items() if weight > 0)


def _number(text: str) -> float:
    with suppress(ValueError):
        return float(text)
    return math.nan
