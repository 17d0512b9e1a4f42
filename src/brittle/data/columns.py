"""A table's further columns, such as each image's camera, by which results can be sliced."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from brittle.core.paths import below_shared_folder
from brittle.data.sheet_text import plain_cell
from brittle.data.spelling import one_spelling

if TYPE_CHECKING:
    from pandas import DataFrame, Series

FEW_VALUES = 20
NO_NUMBER = ("", "na", "n/a", "nan", "null", "none", "unknown", "-", "?")


def further_columns(table: Any, ids: Sequence[str], rows: Sequence[int] | None) -> "DataFrame":
    """These rows of anything that `pandas.DataFrame` takes, under the ids of their images."""
    import pandas as pd

    table = pd.DataFrame(table)
    if table.empty:
        return pd.DataFrame()
    names = [str(name) for name in table.columns]
    table = table.set_axis(names, axis=1).iloc[slice(None) if rows is None else list(rows)]
    is_named = [bool(name) and not name.casefold().startswith("unnamed: ") for name in names]
    return table.loc[:, is_named & ~table.columns.duplicated()].set_axis(list(ids))


def slices_of(columns: Any, asked: Collection[str]) -> tuple["DataFrame", list[str]]:
    """Each image's slice in each column, and the columns that have only a few values.

    Numbers become their quartiles. Free text, such as people's names, is left out unless asked for.
    """
    import pandas as pd

    columns = pd.DataFrame(columns)
    slices, few = columns[[]].copy(), []
    for name, column in columns.items():
        cells = _as_text(column)
        if cells[cells != ""].nunique() <= min(FEW_VALUES, len(cells) / 2):
            slices[name] = cells
            few.append(name)
        elif (numbers := _numbers_in(cells)) is not None:
            slices[name] = _quartiles(cells, numbers)
        elif name in asked:
            slices[name] = cells
    return slices, few


def _as_text(column: "Series") -> "Series":
    cells = column.astype(object).map(str, na_action="ignore").fillna("")
    written = list(cells.unique())
    plain = one_spelling(below_shared_folder([plain_cell(cell.strip()) for cell in written]))
    return cells.map(dict(zip(written, plain, strict=True)))


def _numbers_in(cells: "Series") -> "Series | None":
    """The numbers of the cells that have one. None if the column holds other text."""
    import pandas as pd

    # Beside a decimal point a comma groups digits, and otherwise it is the decimal mark.
    has_point = cells.str.contains(".", regex=False).any()
    numbers = pd.to_numeric(cells.str.replace(",", "" if has_point else "."), errors="coerce")
    is_missing = cells.str.casefold().isin(NO_NUMBER)
    return (
        numbers.dropna() if (numbers.notna() | is_missing).all() and not is_missing.all() else None
    )


def _quartiles(cells: "Series", numbers: "Series") -> "Series":
    """Name each cell's quarter by the least and the greatest cell in it."""
    numbers, slices = numbers.sort_values(kind="stable"), cells.str[:0]
    edges = np.quantile(numbers, [0.25, 0.5, 0.75], method="lower")
    for _, members in numbers.groupby(np.searchsorted(edges, numbers)):
        slices[members.index] = " to ".join(dict.fromkeys(cells[members.index[[0, -1]]]))
    return slices
