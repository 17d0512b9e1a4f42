"""What a column of text holds: a few categories, numbers, or neither."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from brittle.core.errors import BrittleError, did_you_mean, some_of

if TYPE_CHECKING:
    from pandas import Series

CLASS_COLUMNS = ("class", "label")  # the names that the classes go by, unless a column has them
FEW_VALUES = 20
NO_NUMBER = ("", "na", "n/a", "nan", "null", "none", "unknown", "-", "?")


def has_few_values(cells: "Series") -> bool:
    """Whether it has few values, and repeats them."""
    return bool(cells[cells != ""].nunique() <= min(FEW_VALUES, len(cells) / 2))


def numbers_in(cells: "Series") -> "Series | None":
    """Each cell's number, with NaN where it is missing. None if the column holds other text."""
    import pandas as pd

    # Beside a decimal point a comma groups digits, and otherwise it is the decimal mark.
    has_point = cells.str.contains(".", regex=False).any()
    numbers = pd.to_numeric(cells.str.replace(",", "" if has_point else "."), errors="coerce")
    is_missing = cells.str.casefold().isin(NO_NUMBER)
    return numbers if numbers.notna().any() and (numbers.notna() | is_missing).all() else None


def column_named(name: str, columns: Sequence[str], hint: str = "") -> str:
    """The column of this name, whatever its capitals."""
    found = [column for column in columns if column.casefold() == name.strip().casefold()]
    if not found:
        known = did_you_mean(name, columns) or f" The columns are: {some_of(columns) or 'none'}."
        raise BrittleError(f"There is no column {name!r} to slice by.{known} {hint}".rstrip())
    return name if name in found else found[0]
