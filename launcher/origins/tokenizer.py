"""Which tokenizer a run takes: its checkpoint's, the recipe's, or that of a model which the recipe names."""

from pathlib import Path

from launcher.checkpoint.manifest import TOKENIZER
from launcher.checkpoint.saved import Saved
from launcher.data.corpus import needs_tokenizer
from launcher.data.tokenizer import Tokenizer, is_file_of, load_tokenizer, read_tokenizer
from launcher.data.tokenizer_files import has_tokenizer
from launcher.errors import InputError, SettingError
from launcher.hub import Commits, Offline
from launcher.origins.origin import Origin
from launcher.origins.revisions import model_commit, tokenizer_commit, tokenizer_revision
from launcher.recipe.schema import Data, Recipe

KEY = "data.tokenizer"


def choose_tokenizer(
    recipe: Recipe,
    saved: Saved | None,
    first: Origin | None,
    teacher: Origin | None,
    commits: Commits,
    *,
    reads_sources: bool,
) -> tuple[Tokenizer | None, Recipe]:
    """The tokenizer, and the recipe with `data.bos` resolved and without a tokenizer that gave way.

    `first` is the model of `init_from`. Without `reads_sources`, a script passes the samples in.
    """
    data, tokenizer = recipe.data, None
    if saved and saved.manifest.tokenizer:
        spec = None if data.tokenizer_yields_to and saved.recipe.data.tokenizer is None else data.tokenizer
        tokenizer = _on_resume(spec, recipe, saved, commits)
    else:
        has_text = reads_sources and needs_tokenizer(data)
        spec = _unless_it_yields(data, first, only_token_files=reads_sources and not has_text)
        if spec:
            tokenizer = load_tokenizer(spec, tokenizer_commit(recipe, commits))
            if first and not data.replace_tokenizer:
                tokenizer = _fitted_to_weights(tokenizer, spec, first)
        elif has_text or not saved:  # A run that began without one no longer needs the models it names.
            tokenizer = _of_named_models(recipe, first, teacher, commits)
        if tokenizer is None and has_text:
            lacking = f", and {first.source} has none" if first else ""
            raise SettingError(
                KEY,
                f"The data is text, so it needs a tokenizer{lacking}. Set data.tokenizer to a hub id, "
                "a folder or a tokenizer.json, or to bytes for one id for each byte.",
            )
    resolved: dict[str, object] = {"tokenizer": spec, "tokenizer_yields_to": ()}
    if spec is None:
        resolved["tokenizer_revision"] = None
    if tokenizer:
        tokenizer = tokenizer if data.bos == "auto" else tokenizer.with_bos(data.bos)
        resolved["bos"] = bool(tokenizer.start_ids)
    return tokenizer, recipe.model_copy(update={"data": data.model_copy(update=resolved)})


def _on_resume(spec: str | None, recipe: Recipe, saved: Saved, commits: Commits) -> Tokenizer:
    """The checkpoint's copy. If `spec` is another tokenizer it is returned, for the caller to refuse."""
    own = read_tokenizer(saved.folder / TOKENIZER)
    if spec is None:
        return own
    is_same_revision = tokenizer_revision(recipe) in (None, tokenizer_revision(saved.recipe))
    if spec == saved.recipe.data.tokenizer and is_same_revision and not Path(spec).expanduser().exists():
        return own  # The hub may be out of reach or have changed, and a folder may be gone.
    commit = tokenizer_commit(recipe, commits)
    if is_file_of(own, spec, commit):
        return own
    named = load_tokenizer(spec, commit)
    return own if named.fingerprint == own.fingerprint else named


def _unless_it_yields(data: Data, first: Origin | None, *, only_token_files: bool) -> str | None:
    if "init_from" in data.tokenizer_yields_to and first and first.has_tokenizer:
        return None
    if "token_files" in data.tokenizer_yields_to and only_token_files:
        return None
    return data.tokenizer


def _of_named_models(
    recipe: Recipe, first: Origin | None, teacher: Origin | None, commits: Commits
) -> Tokenizer | None:
    if first and first.has_tokenizer:
        return first.tokenizer
    if source := recipe.model.hf:
        commit = model_commit(recipe.model, source, commits)
        if has_tokenizer(source, commit):
            return load_tokenizer(source, commit)
    return teacher.tokenizer if teacher else None


def _fitted_to_weights(tokenizer: Tokenizer, spec: str, first: Origin) -> Tokenizer:
    """Refuses other ids than the model's own, and keeps the model's chat template for the export."""
    try:
        theirs = first.tokenizer
    except Offline:
        raise
    except InputError:
        theirs = None  # The recipe may name a tokenizer because the model's cannot be loaded.
    if theirs and (difference := theirs.first_difference(tokenizer)):
        number, trained, named = difference
        raise SettingError(
            KEY,
            f"data.tokenizer is {spec}, but {first.source} was trained with another tokenizer: id {number} "
            f"is {trained!r} there, and {named!r} here. Set data.tokenizer to null to take the model's own. "
            "To train its weights on new ids, set data.replace_tokenizer: true.",
        )
    return tokenizer.with_settings_of(theirs) if theirs else tokenizer
