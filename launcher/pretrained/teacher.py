"""Open a teacher and check that it suits its student, before launch. Imports no torch."""

from dataclasses import dataclass, replace

from launcher.core.commits import Commits
from launcher.core.errors import InputError, SettingError
from launcher.data.tokenizer import Tokenizer
from launcher.pretrained.revisions import teacher_commit
from launcher.pretrained.source import ModelSource
from launcher.recipe.schema import Recipe

_KEY = "distill.teacher"
_USUAL_PADDING = 1024


@dataclass(frozen=True)
class Teacher:
    source: ModelSource
    shared_vocab: int


def open_teacher(recipe: Recipe, commits: Commits) -> ModelSource | None:
    if recipe.distill is None:
        return None
    try:
        teacher = ModelSource.open(_KEY, recipe.distill.teacher, teacher_commit(recipe.distill, commits))
        _ = teacher.context
    except SettingError:
        raise
    except InputError as error:
        raise SettingError(_KEY, f"{_KEY}: {error}") from None
    return replace(teacher, gets_bos=recipe.distill.bos)


def shared_vocab(teacher: ModelSource, tokenizer: Tokenizer | None, vocab: int, seq_len: int) -> int:
    """Count the ids that mean the same to both models. Either may pad its embedding beyond them."""
    _check_context(teacher, seq_len)
    if tokenizer is None or teacher.tokenizer is None:
        # The student is padded to the teacher's size, so compare with the tokenizer's size too.
        unused = (teacher.vocab or 0) - tokenizer.vocab_size if tokenizer else 0
        if tokenizer and unused > max(_USUAL_PADDING, tokenizer.vocab_size // 20):
            raise SettingError(
                "data.tokenizer",
                f"The teacher, {teacher.source}, has {teacher.vocab} ids and no tokenizer.json. The "
                f"student's tokenizer has {tokenizer.vocab_size}, so it is another one. Set data.tokenizer "
                "to the teacher's.",
            )
        if teacher.vocab != vocab:
            raise SettingError(
                _KEY,
                f"The teacher has {teacher.vocab} ids and the student {vocab}. One has no tokenizer, so "
                "the difference cannot be shown to be padding. Make model.vocab the same.",
            )
        return min(tokenizer.vocab_size, vocab) if tokenizer else vocab
    if not teacher.tokenizer.has_same_vocabulary(tokenizer):
        raise SettingError(
            "data.tokenizer",
            f"The teacher, {teacher.source}, has another tokenizer than the student, so its predictions "
            "would be for other tokens. Set data.tokenizer to null to take the teacher's.",
        )
    return min(tokenizer.vocab_size, teacher.vocab or vocab, vocab)


def check_no_new_tokens(teacher: ModelSource, tokenizer: Tokenizer | None) -> None:
    if tokenizer and teacher.tokenizer and tokenizer.vocab_size > (known := teacher.tokenizer.vocab_size):
        raise SettingError(
            "data.tokenizer",
            f"The student's tokenizer has tokens that the teacher, {teacher.source}, can neither read nor "
            f"predict. The first is {tokenizer.decode([known])!r}. Set data.tokenizer to the teacher's.",
        )


def _check_context(teacher: ModelSource, seq_len: int) -> None:
    if seq_len > teacher.context:
        raise SettingError(
            "data.seq_len",
            f"data.seq_len is {seq_len}, but the teacher, {teacher.source}, has a context of "
            f"{teacher.context}, beyond which its predictions are useless. Lower it, or use another teacher.",
        )
    if seq_len < teacher.context or teacher.bos_id() is None:
        return
    # The BOS token takes one more position. RoPE extends to it, but learned positions do not.
    config = teacher.config()
    if not any("rope" in key for key in config.get("text_config") or config):
        raise SettingError(
            "data.seq_len",
            f"data.seq_len is {seq_len}, which leaves the teacher, {teacher.source}, no position for "
            f"its BOS token. Use {seq_len - 1}, or set distill.bos: false.",
        )
