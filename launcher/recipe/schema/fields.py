"""The types that recipe keys share."""

import re
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict

from launcher.recipe import values
from launcher.recipe.values import NULL, Kind, choice, real, whole

Flag = Annotated[bool, values.FLAG]
Text = Annotated[str, values.TEXT]
Count = Annotated[int, whole(1)]
Positive = Annotated[float, real(above=0)]
OptionalFlag = Annotated[bool | None, values.FLAG | NULL]
OptionalText = Annotated[str | None, values.TEXT_OR_NULL]
OptionalCount = Annotated[int | None, whole(1) | NULL]
OptionalPositive = Annotated[float | None, real(above=0) | NULL]
OptionalNonNegative = Annotated[float | None, real(at_least=0) | NULL]
Interval = Annotated[int | Literal["epoch"] | None, whole(1) | choice("epoch") | NULL]

SIZE = whole(1, 2**24, suffixes=False)
Size = Annotated[int, SIZE]
OptionalSize = Annotated[int | None, SIZE | NULL]
FRACTION = real(at_least=0, below=1)
SHARE = real(at_least=0, at_most=1)


def _parse_revision(value: object) -> object:
    revision = values.TEXT.parse(value)
    # Git's rules, as far as they matter: the hub's cache uses a revision as a file's path.
    if re.search(r"\s|\.\.|^/|/$", str(revision)):
        raise values.MismatchError
    return revision


Revision = Annotated[
    str | None,
    Kind(
        "a branch, tag or commit, or null",
        lambda each: None if values.is_null(each) else _parse_revision(each),
    ),
]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)
