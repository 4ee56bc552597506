"""Whether a teacher suits its student. Imports no torch, so that a wrong one is refused before launch."""

from dataclasses import dataclass

from launcher.data.tokenizer import Tokenizer, load_tokenizer
from launcher.errors import InputError, SettingError
from launcher.origins.origin import Origin
from launcher.recipe.hf_config import read_config
from launcher.recipe.schema import Recipe

KEY = "distill.teacher"


@dataclass(frozen=True)
class Teacher:
    origin: Origin
    shared_vocab: int


def open_teacher(recipe: Recipe) -> Origin | None:
    if recipe.distill is None:
        return None
    try:
        teacher = Origin.open(KEY, recipe.distill.teacher)
        _ = teacher.context
    except SettingError:
        raise
    except InputError as error:
        raise SettingError(KEY, f"{KEY}: {error}") from None
    return teacher


def shared_vocab(teacher: Origin, tokenizer: Tokenizer | None, vocab: int, seq_len: int) -> int:
    """The ids that mean the same to both. Either model may pad its embedding beyond them."""
    # A table of positions has no room for the teacher's first token, where RoPE just goes on.
    is_full = seq_len == teacher.context and teacher.bos_id() is not None
    if seq_len > teacher.context or (
        is_full and not any("rope" in key for key in read_config(teacher.source))
    ):
        raise SettingError(
            "data.seq_len",
            f"data.seq_len is {seq_len}, but the teacher, {teacher.source}, has a context of "
            f"{teacher.context}, beyond which it would teach nonsense. Lower it, or use another teacher.",
        )
    if tokenizer is None or teacher.tokenizer is None:
        if teacher.vocab != vocab:
            raise SettingError(
                KEY,
                f"The teacher has {teacher.vocab} ids and the student {vocab}, and no two tokenizers "
                "show that the difference is padding. Make model.vocab the same.",
            )
        return min(tokenizer.vocab_size, vocab) if tokenizer else vocab
    if load_tokenizer(teacher.tokenizer).fingerprint != tokenizer.fingerprint:
        raise SettingError(
            "data.tokenizer",
            f"The teacher, {teacher.source}, has another tokenizer than the student, so its predictions "
            "would be for other tokens. Set data.tokenizer to null, to take the teacher's.",
        )
    return min(tokenizer.vocab_size, teacher.vocab or vocab, vocab)
