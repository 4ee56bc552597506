"""A checkpoint with its manifest and its recipe read. Imports no torch."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pydantic import ValidationError

from launcher.checkpoint import store
from launcher.checkpoint.files import DamagedCheckpoint
from launcher.checkpoint.manifest import Manifest, check_files, read_extra_files, read_manifest
from launcher.errors import InputError, SettingError
from launcher.recipe.schema import Recipe


@dataclass(frozen=True)
class Saved:
    """A checkpoint that a run goes on from: its own, or with `branch` another run's."""

    folder: Path
    manifest: Manifest
    branch: bool = False

    @cached_property
    def recipe(self) -> Recipe:
        try:
            recipe = Recipe.model_validate(self.manifest.recipe)
        except (ValidationError, SettingError) as error:
            raise InputError(
                f"The recipe in {self.folder} needs a later release of pretrain-launcher:\n{error}"
            ) from None
        if self.predates_data_rules and self.manifest.tokenizer:
            # No document got a start token then.
            return recipe.model_copy(update={"data": recipe.data.model_copy(update={"bos": False})})
        return recipe

    @property
    def predates_data_rules(self) -> bool:
        """Whether it was saved under the first version of the rules that turn files into tokens."""
        data = self.manifest.recipe.get("data")
        return isinstance(data, dict) and "bos" not in data


def open_latest(output: str, branch_from: str | None) -> Saved | None:
    """The run's newest checkpoint whose manifest and tokenizer are whole, else the one to branch from.

    Every rank calls this, so it opens no shard. Loading checks those, and may go back to an older one.
    """
    own = store.ever_committed(Path(output))
    damage = []
    for folder in reversed(own):
        try:
            manifest = store.read_own_manifest(folder)
            read_extra_files(folder, manifest)
            return Saved(folder, manifest)
        except DamagedCheckpoint as error:
            damage.append(error)
    if own:
        raise store.none_whole(Path(output), damage)
    if branch_from is None:
        return None
    return open_named("train.branch_from", branch_from, branch=True)


def open_named(key: str, path: str, *, branch: bool = False) -> Saved:
    """The checkpoint that a recipe key names. Of a run, a branch takes the newest, and others the final."""
    try:
        if not branch:
            return open_final(Path(path).expanduser())
        folder = store.find_checkpoint(Path(path).expanduser())
        manifest = read_manifest(folder)
        check_files(folder, manifest)
        return Saved(folder, manifest, branch)
    except InputError as error:
        raise SettingError(key, f"{key}: {error}") from None


def open_final(path: Path) -> Saved:
    """The checkpoint at `path`; for a run, its newest, or its best after an early stop."""
    folder = store.find_checkpoint(path)
    saved = Saved(folder, read_manifest(folder))
    if folder != path and saved.manifest.best:
        folder = store.final_checkpoint(path, saved.manifest, saved.recipe.eval.patience)
        saved = Saved(folder, read_manifest(folder))
    check_files(saved.folder, saved.manifest)
    return saved
