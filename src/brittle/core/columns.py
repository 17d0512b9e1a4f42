"""The names of the columns that results can be sliced by."""

from collections.abc import Sequence

from brittle.core.errors import BrittleError, did_you_mean, some_of

CLASS_COLUMNS = ("class", "label")  # the names that the classes go by, unless a column has them


def column_named(name: str, columns: Sequence[str], hint: str = "") -> str:
    """The column of this name, whatever its capitals."""
    found = [column for column in columns if column.casefold() == name.strip().casefold()]
    if not found:
        known = did_you_mean(name, columns) or f" The columns are: {some_of(columns) or 'none'}."
        raise BrittleError(f"There is no column {name!r} to slice by.{known} {hint}".rstrip())
    return name if name in found else found[0]
