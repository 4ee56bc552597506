"""Describe a run's data for people: the share of each source, and the text of past samples."""

import copy
import itertools
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from launcher.core.errors import SettingError
from launcher.core.position import Change, Position, Skip
from launcher.data.corpus import Corpus
from launcher.data.loader import RunOrder
from launcher.data.stream import TokenStream, ids_of
from launcher.data.tokenizer import Tokenizer
from launcher.recipe.schema import Recipe

_SEARCHED_TOKENS, _PIECE_TOKENS = 1 << 20, 1 << 15
_NOTED_EPOCHS = 4
_MAX_EPOCHS = 1000
# Scraped text can hold escape sequences, which a terminal would obey.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def check_epochs(order: RunOrder, position: Position, last_step: int) -> None:
    """Refuse to train from `position` on if that would repeat a source more than `_MAX_EPOCHS` times."""
    end = order.after(position, max(last_step - position.step, 0))
    for name, samples in order.corpus.samples.items():
        epochs = (end.samples.get(name, 0) - position.samples.get(name, 0)) / max(samples, 1)
        if epochs > _MAX_EPOCHS:
            raise SettingError(
                f"data.sources.{name}",
                f"The run would train for {epochs:,.1f} epochs on data.sources.{name}, which has only "
                f"{order.corpus.tokens[name]:,} tokens. Check that its path names all of your data, lower "
                "its weight, or shorten the run. To repeat it on purpose, give the length as train.epochs, "
                "or add --force (in Python, force=True).",
            )


def check_document_ends(corpus: Corpus, eos_id: int | None) -> None:
    """Refuse `mask_documents` if no source seems to contain `eos_id`."""
    if not any(_holds(split.stream, eos_id) for split in corpus.splits.values()):
        raise SettingError(
            "data.mask_documents",
            f"data.mask_documents stops attention at id {eos_id}, but no source has that id among its first "
            f"or last {_SEARCHED_TOKENS:,} tokens. Set data.eos_id to the id that ends their documents, or "
            "turn masking off.",
        )


def _holds(stream: TokenStream, token: int | None) -> bool:
    count = min(len(stream), _SEARCHED_TOKENS)
    # In pieces, since the first nearly always has it, and the stream may lie in a bucket.
    return any(
        token in ids_of(stream.read(start + done, start + min(done + _PIECE_TOKENS, count)))
        for start in (0, len(stream) - count)
        for done in range(0, count, _PIECE_TOKENS)
    )


def describe_data(order: RunOrder, position: Position, last_step: int, eos_id: int | None) -> str:
    """Tabulate each source's tokens, share and epochs. With `eos_id`, warn of sources that lack that id.

    A branch with its own schedule is counted from its start.
    """
    corpus, end = order.corpus, order.after(position, max(last_step - position.step, 0))
    earlier = position.branch.samples if position.branch and order.start_tokens else {}
    drawn = max(sum(end.samples.values()) - sum(earlier.values()), 1)
    repeated = []
    rows = [("Source", "Tokens", "Held out", "Share", "Epochs")]
    for name, split in corpus.splits.items():
        taken, samples = end.samples.get(name, 0) - earlier.get(name, 0), max(corpus.samples[name], 1)
        held_out = split.validation_tokens(corpus.seq_len)
        epochs, all_epochs = taken / samples, end.samples.get(name, 0) / samples
        shown = f"{epochs:,.2f}" if epochs >= 0.1 else f"{epochs:.2g}"
        rows.append((name, f"{corpus.tokens[name]:,}", f"{held_out:,}", f"{taken / drawn:.1%}", shown))
        if taken and all_epochs > _NOTED_EPOCHS:
            repeated.append(
                f"warning: the run trains for {all_epochs:,.2f} epochs on {name}. Beyond about "
                f"{_NOTED_EPOCHS}, repeated text teaches less than new text, and the model begins to "
                "memorise it."
            )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, figures, widths[1:])]) for name, *figures in rows
    ]
    length = end.tokens - order.start_tokens
    for number, start in enumerate(order.stage_tokens, start=1):
        if start >= end.tokens:
            lines.append(f"Stage {number} never begins: the run ends after {length:,} tokens.")
        else:
            lines.append(f"Stage {number} begins after {start - order.start_tokens:,} of {length:,} tokens.")
    for name, split in corpus.splits.items() if eos_id is not None else ():
        if len(split.stream) and not _holds(split.stream, eos_id):
            lines.append(
                f"warning: id {eos_id} is not among the first or last {_SEARCHED_TOKENS:,} tokens of {name}, "
                "so data.mask_documents finds no documents there. Check data.eos_id."
            )
    return "\n".join([*lines, *repeated])


def decoded(stored: NDArray[np.int64], tokenizer: Tokenizer) -> str:
    """Decode a sample. An id beyond the tokenizer is shown as a number, where the library would drop it."""
    runs = itertools.groupby(ids_of(stored).tolist(), key=lambda token: token < tokenizer.vocab_size)
    return "".join(
        tokenizer.decode(ids) if known else "".join(f"<id {token}>" for token in ids) for known, ids in runs
    )


def for_terminal(stored: NDArray[np.int64], tokenizer: Tokenizer | None) -> str:
    if tokenizer is None:
        return " ".join(map(str, stored.tolist()))
    stretches = np.split(stored, np.flatnonzero(np.diff(stored < 0)) + 1)
    text = "".join(
        f"<no loss>{decoded(each, tokenizer)}</no loss>" if each[0] < 0 else decoded(each, tokenizer)
        for each in stretches
    )
    return _CONTROL.sub(lambda control: f"\\x{ord(control[0]):02x}", text)


def as_before_step(
    recipe: Recipe, position: Position, step: int, rollbacks: int | None = None
) -> tuple[Recipe, Position]:
    """Return the recipe in force at `step`, and a position from which the run reached it without a rollback.

    With `rollbacks`, take the step as it was trained when only that many rollbacks had happened.
    """
    known = position
    if rollbacks is not None:
        known = _until(position, _drawn(position.skips[rollbacks]) - 1)
        known = known.model_copy(update={"skips": position.skips[:rollbacks]})
    anchor = known.anchor(step - 1)
    anchor = _until(anchor, anchor.drawn)
    settings = recipe.model_dump(mode="json")
    for change in reversed(position.changes[len(anchor.changes) :]):
        for key, value in change.before.items():
            if key.partition(".")[0] in settings:  # Some changes, such as a teacher's weights, are not keys.
                _put(settings, key, value)
    sources = settings["data"]["sources"]
    settings["data"]["sources"] = {name: source for name, source in sources.items() if source is not None}
    return Recipe.model_validate(settings), anchor


def _drawn(mark: Change | Skip) -> int:
    return sum(mark.samples.values())


def _until(position: Position, drawn: int) -> Position:
    changes = tuple(change for change in position.changes if _drawn(change) <= drawn)
    skips = tuple(skip for skip in position.skips if _drawn(skip) <= drawn)
    return position.model_copy(update={"changes": changes, "skips": skips})


def _put(section: dict[str, Any], key: str, value: object) -> None:
    # Not `key.split`, since a source's name may have dots in it.
    within = [name for name in section if key.startswith(f"{name}.") and isinstance(section[name], dict)]
    if key in section or not within:
        section[key] = copy.deepcopy(value)
    else:
        name = max(within, key=len)
        _put(section[name], key.removeprefix(f"{name}."), value)
