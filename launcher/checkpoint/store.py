"""Find, open and rotate a run's checkpoints.

A file is deleted only if the journal names it and the manifest does not. That one rule cleans up
after a killed save, a killed deletion and a replaced checkpoint, and spares whatever else is there.
It also tells an unfinished checkpoint, which has a journal, from one that has lost its manifest.
"""

import itertools
import logging
import os
import re
import secrets
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, JsonValue, ValidationError

from launcher.checkpoint.manifest import (
    FORMAT_VERSION,
    MANIFEST,
    MAX_MANIFEST_BYTES,
    REMOTE,
    SHARD_PATTERN,
    TOKENIZER,
    ExtraFile,
    Manifest,
    RunIdentity,
    RunState,
    ShardName,
    check_files,
    read_manifest,
)
from launcher.core.errors import InputError, PretrainError
from launcher.core.files import (
    DamagedCheckpoint,
    FileName,
    compact_json,
    make_folder,
    read_small,
    reading,
    remove_file,
    remove_if_empty,
    sync_folder,
    write_new,
    writing,
)
from launcher.recipe.sections import Checkpoint

log = logging.getLogger(__name__)

CHECKPOINTS = "checkpoints"
STEP_PATTERN = r"step-([0-9]{6}|[1-9][0-9]{6,})"
NODE_PREFIX = ".node-"
"""Of the folder, in a run's, in which a node that does not see rank 0's keeps its shards."""
JOURNAL = "unfinished.json"
UPLOAD_JOURNALS = "unfinished"
"""The folder, beside the checkpoints, in which a bucket has their journals."""
MANIFEST_DRAFT = "manifest.json.draft"
MILESTONE = "milestone"
"""An empty file in each checkpoint that `keep_every` has kept. No later recipe deletes such a checkpoint."""


class _Journal(BaseModel):
    """The files to delete. A renamed manifest is a valid journal, so deleting needs no free space."""

    files: dict[ShardName, JsonValue] = {}
    extra_files: dict[FileName, JsonValue] = {}


def begin(folder: Path, shards: list[str], extra_files: list[str]) -> None:
    """Write the journal, before any of the files that it names is created."""
    names = {"files": dict.fromkeys(shards), "extra_files": dict.fromkeys(extra_files)}
    write_new(folder / JOURNAL, compact_json(names))
    sync_folder(folder)


def uncommit(folder: Path) -> None:
    """Atomically invalidate a checkpoint and mark its files for `sweep`."""
    (folder / MANIFEST).replace(folder / JOURNAL)


def sweep(folder: Path) -> None:
    """Delete what the journal names and the manifest does not, then the journal."""
    if folder.is_symlink() or not (folder / JOURNAL).is_file():
        return
    # A power cut must not bring back a manifest whose files are gone.
    sync_folder(folder)
    try:
        journal = _Journal.model_validate_json(read_small(folder / JOURNAL, MAX_MANIFEST_BYTES))
    except ValidationError:
        journal = _Journal()  # The journal itself is truncated, so no file was written after it.
    kept = read_manifest(folder) if os.path.lexists(folder / MANIFEST) else _Journal()
    for name in sorted(journal.files.keys() - kept.files.keys()):
        remove_file(folder / name)
    if not (folder / TOKENIZER).is_symlink():
        for name in sorted(journal.extra_files.keys() - kept.extra_files.keys()):
            remove_file(folder / TOKENIZER / name)
        remove_if_empty(folder / TOKENIZER)
    remove_file(folder / MANIFEST_DRAFT)
    if not kept.files:
        remove_file(folder / REMOTE)
    sync_folder(folder)
    remove_file(folder / JOURNAL)
    remove_if_empty(folder)


def amend(folder: Path, changes: Mapping[str, object], extra_files: Mapping[str, bytes]) -> None:
    """Change a checkpoint's state, but not its tensors. A kill leaves the old manifest or the new one."""
    if folder.is_symlink():
        raise InputError(f"{folder} links to a checkpoint elsewhere. Replace the link with a copy.")
    with writing(folder):
        sweep(folder)
        manifest = read_whole(folder)
        lacking = {name: content for name, content in extra_files.items() if name not in manifest.extra_files}
        begin(folder, [], list(lacking))
        for name, content in lacking.items():
            make_folder(folder / TOKENIZER)
            write_new(folder / TOKENIZER / name, content)
            sync_folder(folder / TOKENIZER)
        listed = manifest.extra_files | {name: ExtraFile.of(content) for name, content in lacking.items()}
        changes = {
            **changes,
            "format_version": FORMAT_VERSION,
            "extra_files": listed,
            "first_checksum": manifest.first_checksum or manifest.checksum,
        }
        write_new(folder / MANIFEST_DRAFT, manifest.model_copy(update=changes).encode())
        (folder / MANIFEST_DRAFT).replace(folder / MANIFEST)
        sweep(folder)


def step_folder(run: Path, step: int) -> Path:
    return run / CHECKPOINTS / f"step-{step:06d}"


def step_of(folder: Path) -> int:
    return int(folder.name.removeprefix("step-"))


def _names_in(folder: Path) -> list[str]:
    """List a folder. A missing one is empty, but an unreadable one raises, or its run would look new."""
    try:
        with reading(folder):
            return [path.name for path in folder.iterdir()]
    except DamagedCheckpoint:
        return []


def step_folders(run: Path) -> list[Path]:
    root = run / CHECKPOINTS
    if root.is_symlink() and not root.exists():
        raise InputError(
            f"{root} links to {root.readlink()}, which is not there. Mount it, or remove the link."
        )
    names = (name for name in _names_in(root) if re.fullmatch(STEP_PATTERN, name))
    return sorted((root / name for name in names), key=step_of)


def committed(run: Path) -> list[Path]:
    """List the checkpoints that have a manifest, in order of step."""
    return [folder for folder in step_folders(run) if MANIFEST in _names_in(folder)]


def ever_committed(run: Path) -> list[Path]:
    """List the committed checkpoints, including those whose manifest or link target has since been lost."""
    return [folder for folder in step_folders(run) if was_committed(folder)]


def was_committed(folder: Path) -> bool:
    names = _names_in(folder)
    if MANIFEST in names or (folder.is_symlink() and not folder.exists()):
        return True
    if JOURNAL in names or not any(re.match(SHARD_PATTERN, name) for name in names):
        return False
    # The copy of a bucket has the shards of uploads that were under way, and of manifests that are set aside.
    journals = folder.parent.glob(f"{UPLOAD_JOURNALS}/{folder.name}.*.json")
    return not any(journals) and not any(folder.glob("*-manifest.*.json"))


def is_run(path: Path) -> bool:
    """Whether a model's path is one of our runs or checkpoints, and not a Hugging Face folder."""
    is_ours = path.is_dir() and not (path / "config.json").exists()
    return is_ours and (was_committed(path) or bool(ever_committed(path)))


def find_checkpoints(path: Path) -> list[Path]:
    """Return the checkpoint at `path`, or all checkpoints of the run there. Some may be damaged."""
    if not path.is_dir():
        raise InputError(f"{path} is not a folder. Give a run's folder, or one of its checkpoints.")
    found = [path] if was_committed(path) else ever_committed(path)
    if not found:
        raise InputError(
            f"{path} holds no checkpoint. Give the folder of a run that has saved one, "
            f"or a checkpoint such as {step_folder(Path('RUN'), 100)}."
        )
    return found


def find_checkpoint(path: Path) -> Path:
    """Return the checkpoint at `path`, or the newest of the run there."""
    return find_checkpoints(path)[-1]


def final_checkpoint(run: Path, state: RunState, patience: int | None) -> Path:
    """Choose the checkpoint to export: that of `state`, or the best after an early stop."""
    if state.best and state.has_stopped_early(patience):
        if (best := step_folder(run, state.best.step)) in committed(run):
            return best
        log.warning("%s is gone, so the last weights take its place.", best)
    return step_folder(run, state.position.step)


def read_own_manifest(folder: Path) -> Manifest:
    manifest = read_manifest(folder)
    if manifest.position.step != step_of(folder):
        raise DamagedCheckpoint(folder / MANIFEST, f"it belongs to step {manifest.position.step}")
    return manifest


def read_whole(folder: Path) -> Manifest:
    """Read a run's checkpoint's manifest, and check its step, the shards' sizes and the tokenizer."""
    manifest = read_own_manifest(folder)
    check_files(folder, manifest)
    return manifest


def all_damaged_error(run: Path, damage: Iterable[DamagedCheckpoint]) -> InputError:
    problems = "".join(f"\n  {error}" for error in damage)
    return InputError(
        f"No checkpoint of {run} can be loaded:{problems}\n"
        f"Restore one from a copy. To start from zero, move {run / CHECKPOINTS} away or use another output."
    )


def set_aside(folder: Path, why: str = "damaged") -> Path:
    """Rename a checkpoint, so that it is out of the way but can still be examined."""
    names = (f"{why}-{folder.name}" + (f".{n}" if n else "") for n in itertools.count())
    target = next(folder.with_name(name) for name in names if not os.path.lexists(folder.with_name(name)))
    folder.rename(target)
    sync_folder(folder.parent)
    log.warning("Moved %s to %s. Delete it when you no longer need it.", folder, target.name)
    return target


def sweep_leftovers(run: Path) -> None:
    """Clean up after killed saves and deletions. Only the holder of the run's lock may call this."""
    for folder in step_folders(run):
        try:
            sweep(folder)
            remove_if_empty(folder)
        except (OSError, PretrainError) as error:
            log.warning("Could not clean up %s: %s", folder, error)


def identity_of(checkpoint: Path, manifest: Manifest) -> RunIdentity:
    """Return the identity of a checkpoint's run, or a new one if the run predates run ids."""
    if manifest.run:
        return manifest.run
    older = [manifest.checksum]
    if (root := checkpoint.absolute().parent).name == CHECKPOINTS:
        # Include checkpoints that were set aside: a rollback may have returned to a step from before the id.
        for folder in sorted(root.glob("*step-*")):
            with suppress(PretrainError):
                other = read_manifest(folder)
                if other.run and manifest.checksum in other.run.older_checkpoints:
                    return other.run
                if other.run is None and folder.name.startswith("step-"):
                    older.append(other.checksum)
    return new_identity(older)


def new_identity(older_checkpoints: Iterable[str] = ()) -> RunIdentity:
    return RunIdentity(id=secrets.token_hex(16), older_checkpoints=tuple(dict.fromkeys(older_checkpoints)))


def _keep_every(state: RunState) -> int | None:
    section = state.recipe.get("checkpoint")
    every = section.get("keep_every") if isinstance(section, dict) else None
    return every if isinstance(every, int) else None


def milestones_by_recipes(states: Mapping[int, RunState], keep_every: int | None) -> set[int]:
    """Return the steps that `keep_every` keeps. Each save applied its own to the steps so far."""
    intervals, milestones = {keep_every}, set()
    for step in sorted(states, reverse=True):
        intervals.add(_keep_every(states[step]))
        if any(every and step % every == 0 for every in intervals):
            milestones.add(step)
    return milestones


def mark_milestones(run: Path, states: Mapping[int, RunState], keep_every: int | None = None) -> set[int]:
    """Return the steps that `keep_every` keeps now or has ever kept, and mark their folders."""
    marked = {step for step in states if os.path.lexists(step_folder(run, step) / MILESTONE)}
    unmarked = milestones_by_recipes(states, keep_every) - marked
    for folder in (step_folder(run, step) for step in unmarked):
        try:
            (folder / MILESTONE).touch()
            sync_folder(folder)
        except OSError as error:
            log.warning("Could not mark %s as a milestone: %s", folder, error)
    return marked | unmarked


def whole_checkpoints(run: Path, steps: Iterable[int] | None = None) -> dict[int, Manifest]:
    """Read the manifests of these steps, or of all. Skip linked, damaged and newer-format checkpoints."""
    folders = step_folders(run) if steps is None else [step_folder(run, step) for step in sorted(steps)]
    manifests = {}
    for folder in folders:
        if not folder.is_symlink() and MANIFEST in _names_in(folder):
            try:
                manifests[step_of(folder)] = read_whole(folder)
            except PretrainError as error:
                log.warning("Leaving %s alone. %s", folder.name, error)
    return manifests


def steps_to_keep(states: Mapping[int, RunState], policy: Checkpoint) -> set[int]:
    """Return the steps that `keep_last` and `keep_best` keep, and the last one before a wsd decay."""
    steps = sorted(states)
    # Checkpoints of skipped or diverged steps must not displace those that a rollback could return to.
    good, last = [step for step in steps if not states[step].is_troubled], max(policy.keep_last, 1)
    latest = {*steps[-last:], *good[-last:]}
    keep = set(latest)
    if (decay_start := states[steps[-1]].decay_start_tokens) is not None:
        keep.update([step for step in good if states[step].position.tokens <= decay_start][-1:])
    if policy.keep_best and states[steps[-1]].best:
        # Use the best that each one recorded: older losses may have been measured on other tokens.
        keep.update(best.step for step in latest if (best := states[step].best))
    elif policy.keep_best:
        scored = [(loss, step) for step in steps if (loss := states[step].eval_loss) is not None]
        tokens = [states[step].fingerprints.get("validation") for _, step in scored]
        alike = [each for each, own in zip(scored, tokens, strict=True) if own == tokens[-1]]
        keep.update(step for _, step in sorted(alike)[:1])
    return keep


def rotate(run: Path, policy: Checkpoint, saved_step: int, in_use: Iterable[int] = ()) -> None:
    """Delete what the policy does not keep, now that `saved_step` is committed.

    Checkpoints that are linked, damaged, of a newer format, or of a later step
    are not deleted, and do not take the place of one that is kept.
    """
    for step in sorted(_steps_to_delete(run, policy, saved_step).difference(in_use)):
        folder = step_folder(run, step)
        try:
            uncommit(folder)
            sweep(folder)
        except (OSError, PretrainError) as error:
            log.warning("Could not delete %s: %s", folder, error)


def _steps_to_delete(run: Path, policy: Checkpoint, saved_step: int) -> set[int]:
    """Apply the policy while opening few milestones: a long run has hundreds, with a shard for each rank.

    Only checkpoints that passed the quick check count, so a damaged one never displaces a whole one.
    Ignoring an earlier checkpoint can only keep a step longer, but a later one may be the reason to
    keep it. So a step is returned only after every later checkpoint has been checked.
    """
    steps = [step_of(folder) for folder in step_folders(run)]
    unchecked = set(steps)
    whole: dict[int, Manifest] = {}

    def check(wanted: Iterable[int]) -> None:
        new = unchecked.intersection(wanted)
        unchecked.difference_update(new)
        whole.update(whole_checkpoints(run, new))

    def expired() -> set[int]:
        milestones = mark_milestones(run, whole, policy.keep_every)
        if saved_step not in whole:
            return set()
        states = {step: state for step, state in whole.items() if step <= saved_step}
        keep = steps_to_keep(states, policy)
        check(keep)  # The best may be a milestone. Warn if it is damaged.
        return states.keys() - milestones - keep

    check(step for step in steps if not os.path.lexists(step_folder(run, step) / MILESTONE))
    # One of those may be the last before a wsd decay. The checkpoint that follows it shows whether it is.
    check([following for step, following in itertools.pairwise(steps) if step in whole])
    # Milestones count towards keep_last too.
    still_needed = max(policy.keep_last, 1)
    for step in reversed(steps):
        if still_needed and step <= saved_step:
            check([step])
            if step in whole and not whole[step].is_troubled:
                still_needed -= 1

    if not (candidates := expired()):
        return set()
    oldest = min(candidates)
    check(step for step in steps if step > oldest)
    return candidates & expired()
