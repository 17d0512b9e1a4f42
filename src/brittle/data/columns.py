"""A table's further columns, such as each image's camera, by which results can be sliced."""

import re
from collections.abc import Collection, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from brittle.core.paths import below_shared_folder
from brittle.data.sheet_text import plain_cell
from brittle.data.spelling import one_spelling
from brittle.data.splits import words

if TYPE_CHECKING:
    from pandas import DataFrame, Series

FEW_VALUES, FEWEST_IMAGES, RARE = 20, 5, "(rare)"
PERSONAL = re.compile(
    r"\b(patient|person|subject|participant|user|customer|client|doctor|author|owner|operator|email"
    r"|address|birth|dob|mrn|ssn|note|remark|comment|surname)s?( (id|name|number|no))?$"
    r"|^((first|last|full) )?name$|^id$"
)
MOSTLY, NOT_A_NUMBER = 0.8, "(not a number)"
GROUPED = r"-?[1-9]\d{0,2}(,\d{3})+(\.\d+)?"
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

    Numbers become their quartiles. What may name a person is left out unless it is asked for: free
    text, a column about people, and a value that hardly any images share.
    """
    import pandas as pd

    columns = pd.DataFrame(columns)
    slices, few = columns[[]].copy(), []
    for name, column in columns.items():
        if name not in asked and PERSONAL.search(" ".join(words(name))):
            continue
        counts = (cells := _as_text(column)).value_counts().drop("", errors="ignore")
        if len(counts) <= min(FEW_VALUES, len(cells) / 2):
            rare = [] if name in asked else counts.index[counts < FEWEST_IMAGES]
            slices[name] = cells.mask(cells.isin(rare), RARE)
            few.append(name)
        elif (numbers := _numbers_in(cells)) is not None:
            quartiles = _quartiles(numbers).reindex(cells.index, fill_value=NOT_A_NUMBER)
            slices[name] = quartiles.mask(cells.str.casefold().isin(NO_NUMBER), "")
        elif name in asked:
            slices[name] = cells
    return slices, few


def _as_text(column: "Series") -> "Series":
    cells = column.astype(object).map(str, na_action="ignore").fillna("")
    written = list(cells.unique())
    plain = one_spelling(below_shared_folder([plain_cell(cell.strip()) for cell in written]))
    return cells.map(dict(zip(written, plain, strict=True)))


def _numbers_in(cells: "Series") -> "Series | None":
    """The numbers of the cells that have one. None unless most of the filled cells do."""
    import pandas as pd

    cells = cells[~cells.str.casefold().isin(NO_NUMBER)].str.normalize("NFKC").str.replace(" ", "")
    # A comma groups digits unless it is plainly the decimal mark in some number.
    with_comma = cells[cells.str.fullmatch(r"-?[\d.]+,[\d.,]+")]
    if with_comma.str.fullmatch(GROUPED).all():
        plain = cells.str.replace(",", "")
    else:
        plain = cells.str.replace(r"\.(?=\d{3})", "", regex=True).str.replace(",", ".")
    numbers = pd.to_numeric(plain, errors="coerce").dropna().astype(float)
    return numbers if len(numbers) > MOSTLY * len(cells) else None


def _quartiles(numbers: "Series") -> "Series":
    """Name each number's quarter by its ends, in as few digits as tell them apart."""
    quarters = np.ceil(4 * numbers.rank() / len(numbers))  # equal numbers share their middle rank
    ends = numbers.groupby(quarters).agg(["min", "max"])
    for digits in range(4, 18):
        texts = ends.map(partial(_written, digits=digits))
        if len({*texts.to_numpy().flat}) == len({*ends.to_numpy().flat}):
            break
    return quarters.map(texts.apply(lambda pair: " to ".join(dict.fromkeys(pair)), axis=1))


def _written(number: float, digits: int) -> str:
    return np.format_float_positional(number, digits, fractional=False, trim="-")
