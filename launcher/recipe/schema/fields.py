"""The types that recipe keys share."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict

from launcher.recipe import values
from launcher.recipe.values import NULL, choice, real, whole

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


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)
