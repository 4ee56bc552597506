"""Finds a recipe by its path, or by the name of one that ships with the package."""

import difflib
import os
from pathlib import Path
from typing import Literal

from launcher.errors import InputError

_PACKAGE = Path(__file__).resolve().parents[1]
_SHARED_BASE = "base"


def shipped_folder(name: Literal["recipes", "slurm", "sweeps"] = "recipes") -> Path:
    """A wheel carries these folders inside the package; a checkout has them at its top."""
    packaged = _PACKAGE / "shipped"
    return (packaged if packaged.is_dir() else _PACKAGE.parent) / name


def shipped_files() -> dict[str, Path]:
    """Recipes and sweeps by their names, and the Slurm script by its file's."""
    found = [*sorted(shipped_folder().glob("*.yaml")), *sorted(shipped_folder("sweeps").glob("*.yaml"))]
    return {path.stem: path for path in found} | {"pretrain.sh": shipped_folder("slurm") / "pretrain.sh"}


def shipped_names() -> list[str]:
    """The shipped recipes that can be trained as they are."""
    return sorted(path.stem for path in shipped_folder().glob("*.yaml") if path.stem != _SHARED_BASE)


def find_recipe(name: str | Path, folder: Path = Path(), child: Path | None = None) -> Path:
    """The file `name` in `folder`, else the shipped recipe of that name.

    `child` is the file that extends it, so that a user's 7b.yaml can say `extends: 7b`.
    """
    path = folder / os.path.expanduser(name)  # noqa: PTH111 - pathlib's raises on an unknown ~user
    candidates = [path, *(Path(f"{path}{suffix}") for suffix in (".yaml", ".yml"))]
    # Only a bare name: a missing base.yaml must not silently become the shipped one.
    if str(name).replace("-", "").isalnum():
        candidates.append(shipped_folder() / f"{str(name).lower()}.yaml")
    try:
        found = [each for each in candidates if each.exists() and not each.is_dir()]
        if found:
            is_file = child is not None and child.exists()  # A script's recipe has none.
            return next(
                (each for each in found if not (child and is_file and each.samefile(child))), found[0]
            )
        if path.is_dir():
            inside = path / "recipe.yaml"
            advice = f"Did you mean {inside}?" if inside.exists() else "Name a YAML file."
            raise InputError(f"{path} is a folder, not a recipe. {advice}")
        neighbours = [str(each) for each in path.parent.glob("*.y*ml") if each != child]
    except OSError as error:
        raise InputError(f"The recipe {path} cannot be read: {error.strerror}.") from None
    names = shipped_names()
    close = difflib.get_close_matches(path.name, [Path(each).name for each in neighbours], n=1, cutoff=0.75)
    guesses = [str(path.parent / each) for each in close] or difflib.get_close_matches(path.stem, names, n=1)
    guess = f" Did you mean {guesses[0]}?" if guesses else ""
    raise InputError(f"There is no recipe {path}.{guess} The shipped recipes are {', '.join(names)}.")
