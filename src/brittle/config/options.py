"""The base of every group of settings: typed, frozen, and strict about unknown keys."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from brittle.core import limits
from brittle.core.errors import BrittleError, did_you_mean


def split_commas(value: Any) -> Any:
    if isinstance(value, str):
        return [part.strip() for part in value.split(",") if part.strip()]
    return [value] if isinstance(value, int) else value


Commas = BeforeValidator(split_commas)  # lets a list be written as a,b,c
INTERNAL = ("file_eps", "threats")  # fields that no user writes


def written(value: Any) -> str:
    """Format a value as it would be given to --set."""
    if isinstance(value, tuple | list):
        return ",".join(map(written, value))
    return str(value).lower() if isinstance(value, bool) else str(value)


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def read(cls, values: Mapping[str, Any], prefix: str = "", also: tuple[str, ...] = ()) -> Self:
        """Validate what a user wrote. `also` names keys that the caller has already taken."""
        known = [key for key in (*also, *cls.model_fields) if key not in INTERNAL]
        for key in values:
            if key not in cls.model_fields:
                hint = did_you_mean(str(key), known) or f" Known: {', '.join(known) or 'none'}."
                raise BrittleError(f"Unknown setting '{prefix}{key}'.{hint}")
        try:
            options = cls(**values)
        except ValidationError as error:
            first = error.errors()[0]
            raise BrittleError(
                f"The setting '{prefix}{first['loc'][0]}' can't be {first['input']!r}. "
                f"{first['msg']}."
            ) from None
        for key, value in options:
            if isinstance(value, int) and value > limits.COUNT and key not in ("seed", "limit"):
                raise BrittleError(f"The setting '{prefix}{key}' can be {limits.COUNT:,} at most.")
        return options
