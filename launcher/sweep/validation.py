"""Which recipe keys change the tokens that a trial is scored on, and so cannot be searched over."""

from fnmatch import fnmatchcase

from launcher.recipe.schema import Recipe, Source

_ALWAYS = (
    "data.tokenizer*",
    "data.seq_len",
    "data.bos",
    "data.mask_documents",
    "data.validation*",
    "eval.tokens",
)
_OF_A_SOURCE = tuple(f"data.sources.*.{name}" for name in Source.model_fields if name != "weight")


def changes_validation(key: str, recipe: Recipe) -> bool:
    """False for a whole section or source, which may differ in other keys only. Its trials will tell."""
    patterns = _ALWAYS if isinstance(recipe.data.validation, Source) else _ALWAYS + _OF_A_SOURCE
    return any(fnmatchcase(key, pattern) for pattern in patterns)
