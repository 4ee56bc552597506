"""The table that shows, before training, what a run will take from each source."""

from launcher.data.corpus import Corpus
from launcher.data.rows import ids_of
from launcher.data.run_order import RunOrder
from launcher.data.stream import TokenStream
from launcher.errors import SettingError
from launcher.position import Position

_SEARCHED_TOKENS = 1 << 20
_NOTED_EPOCHS = 4
_MAX_EPOCHS = 1000


def check_epochs(order: RunOrder, position: Position, last_step: int) -> None:
    """Refuse to train from `position` on if that would repeat a source absurdly often."""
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
    """Refuse to mask documents at an id that ends none."""
    if not any(_holds(split.stream, eos_id) for split in corpus.splits.values()):
        raise SettingError(
            "data.mask_documents",
            f"data.mask_documents stops attention at id {eos_id}, but no source has that id among its first "
            f"or last {_SEARCHED_TOKENS:,} tokens. Set data.eos_id to the id that ends their documents, or "
            "turn masking off.",
        )


def _holds(stream: TokenStream, token: int | None) -> bool:
    count = min(len(stream), _SEARCHED_TOKENS)
    return any(token in ids_of(stream.read(start, start + count)) for start in (0, len(stream) - count))


def describe_data(order: RunOrder, position: Position, last_step: int, eos_id: int | None) -> str:
    """With `eos_id`, it also names the sources in which that id seems to end nothing."""
    corpus, end = order.corpus, order.after(position, max(last_step - position.step, 0))
    drawn = max(sum(end.samples.values()), 1)
    repeated = []
    rows = [("Source", "Tokens", "Held out", "Share", "Epochs")]
    for name, split in corpus.splits.items():
        taken = end.samples.get(name, 0)
        held_out = split.validation_tokens(corpus.seq_len)
        epochs = taken / max(corpus.samples[name], 1)
        shown = f"{epochs:,.2f}" if epochs >= 0.1 else f"{epochs:.2g}"
        rows.append((name, f"{corpus.tokens[name]:,}", f"{held_out:,}", f"{taken / drawn:.1%}", shown))
        if epochs > _NOTED_EPOCHS:
            repeated.append(
                f"warning: the run trains for {shown} epochs on {name}. Beyond about {_NOTED_EPOCHS}, "
                "repeated text teaches less than new text, and the model begins to memorise it."
            )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, figures, widths[1:])]) for name, *figures in rows
    ]
    for number, start in enumerate(order.stage_tokens, start=1):
        if start >= end.tokens:
            lines.append(f"Stage {number} never begins: the run ends after {end.tokens:,} tokens.")
        else:
            lines.append(f"Stage {number} begins after {start:,} of {end.tokens:,} tokens.")
    for name, split in corpus.splits.items() if eos_id is not None else ():
        if len(split.stream) and not _holds(split.stream, eos_id):
            lines.append(
                f"warning: id {eos_id} is not among the first or last {_SEARCHED_TOKENS:,} tokens of {name}, "
                "so data.mask_documents finds no documents there. Check data.eos_id."
            )
    return "\n".join([*lines, *repeated])
