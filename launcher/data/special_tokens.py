"""Which of the special tokens that a source spells become those tokens."""

from launcher.data.tokenizer import Tokenizer
from launcher.errors import SettingError
from launcher.recipe.schema import Data, Source
from launcher.recipe.schema.data import template_parts


def encoding_for(key: str, source: Source, tokenizer: Tokenizer, vocab: int) -> tuple[Source, Tokenizer]:
    """The source to read and the tokenizer for it. A template's own special tokens always count."""
    special = tokenizer.special_ids()
    pattern, parts = tokenizer.special_tokens_pattern(), template_parts(source.template or "")
    in_template = sorted({token for fixed, _ in parts for token in pattern.findall(fixed)})
    highest = max([*tokenizer.start_ids, *(special[token] for token in in_template)], default=0)
    if source.special_tokens:
        highest = tokenizer.vocab_size - 1
    if highest >= vocab:
        raise SettingError(
            key,
            f"{key} can give the special token {tokenizer.decode([highest])}, id {highest}, but the model "
            f"has ids 0 to {vocab - 1}. Raise model.vocab, or check data.bos, template and special_tokens.",
        )
    if source.special_tokens:
        return source, tokenizer.matching_special_tokens()
    if not in_template:
        return source, tokenizer
    tokenizer, placeholders = tokenizer.with_placeholders(in_template)
    template = ""
    for fixed, field in parts:
        text = pattern.sub(lambda token: placeholders[token[0]], fixed).replace("{", "{{").replace("}", "}}")
        template += text if field is None else f"{text}{{{field}}}"
    return source.model_copy(update={"template": template}), tokenizer


def check_masked_template(key: str, source: Source, data: Data, tokenizer: Tokenizer) -> None:
    """A chat model's end-of-text token often ends each turn, where masking would hide the question."""
    before_fields = (fixed for fixed, field in template_parts(source.template or "")[1:] if field)
    if data.mask_documents and any(tokenizer.eos_token in fixed for fixed in before_fields):
        raise SettingError(
            f"{key}.template",
            f"{key}.template has the end-of-text token {tokenizer.eos_token} between its fields, so "
            "data.mask_documents would hide each from the next. Turn that off, or use another token.",
        )
