"""Constrained types shared by the config classes."""

from typing import Annotated

from pydantic import Field

Count = Annotated[int, Field(ge=1)]
# Limits far above any real run, so that a mistyped count is refused before it fills the memory.
Few = Annotated[int, Field(ge=1, le=65_536)]
Many = Annotated[int, Field(ge=1, le=1_000_000)]
Tokens = Annotated[int, Field(ge=1, le=100_000_000)]
Text = Annotated[str, Field(min_length=1)]
Name = Annotated[str, Field(pattern=r"^[\w.-]+$", max_length=100)]
TopP = Annotated[float, Field(gt=0, le=1)]
Share = Annotated[float, Field(ge=0, le=1)]
NotNegative = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Scalar = bool | int | float | str
