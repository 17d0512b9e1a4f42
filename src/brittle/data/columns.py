"""A table's further columns, such as each image's camera, by which results can be sliced."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

from brittle.core.columns import has_few_values, numbers_in
from brittle.core.paths import below_shared_folder
from brittle.data.sheet_text import plain_cell
from brittle.data.spelling import one_spelling

if TYPE_CHECKING:
    from pandas import DataFrame, Series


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


def storable(columns: "DataFrame", asked: Collection[str]) -> "DataFrame":
    """The columns as text. Free text, such as people's names, is left out unless asked for."""
    import pandas as pd

    texts = {name: _as_text(column) for name, column in columns.items()}
    return pd.DataFrame(
        {
            name: text
            for name, text in texts.items()
            if name in asked or has_few_values(text) or numbers_in(text) is not None
        }
    )


def _as_text(column: "Series") -> "Series":
    cells = column.astype(object).map(str, na_action="ignore").fillna("")
    written = list(cells.unique())
    plain = one_spelling(below_shared_folder([plain_cell(cell.strip()) for cell in written]))
    return cells.map(dict(zip(written, plain, strict=True)))
