"""Cuts a run's images into slices, by their classes and by the data's further columns."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from brittle.core.columns import CLASS_COLUMNS, column_named, has_few_values, numbers_in

EMPTY = "(empty)"
QUANTILES = 4
NOT_STORED = "A column of free text is stored only if brittle compare has it in --by."


class Slicing:
    """`columns` gives each image's slice, for the classes and each column that is looked at."""

    def __init__(self, stored: pd.DataFrame, classes: pd.Series | None, by: Sequence[str]) -> None:
        self._stored, self._classes = stored, classes
        free = [name for name in CLASS_COLUMNS if name not in stored and classes is not None]
        self._names = [*stored, *free]
        self.of_classes = next(iter(free), "")  # the name that the classes go by
        self.columns = dict(map(self.cut, by)) if by else self._unasked()
        if self.of_classes:
            self.columns |= [self.cut(self.of_classes)]

    def cut(self, name: str) -> tuple[str, pd.Series]:
        """A column's own name, and each image's slice in it."""
        name = column_named(name, self._names, NOT_STORED)
        if name not in self._stored and self._classes is not None:
            return self.of_classes, _in_order(
                self._classes.reindex(self._stored.index).fillna(EMPTY)
            )
        cells = self._stored[name]
        if has_few_values(cells) or (numbers := numbers_in(cells)) is None:
            return name, _in_order(cells.replace("", EMPTY))
        return name, _quantiles(cells, numbers)

    def _unasked(self) -> dict[str, pd.Series]:
        """The columns with few values, less those that repeat the classes or an earlier column."""
        seen = [] if self._classes is None else [self._classes.reindex(self._stored.index)]
        found = {}
        for name, cells in self._stored.items():
            repeats = (np.array_equal(cells.factorize()[0], s.factorize()[0]) for s in seen)
            if has_few_values(cells) and cells.nunique() > 1 and not any(repeats):
                found[name] = self.cut(name)[1]
                seen.append(cells)
        return found


def _in_order(cells: pd.Series) -> pd.Series:
    """The cells as categories: numbers by their size, then text, and then the empty one."""
    names = pd.Series(cells.unique())
    keys = pd.DataFrame({"empty": names == EMPTY, "number": pd.to_numeric(names, errors="coerce")})
    order = keys.assign(name=names).sort_values(["empty", "number", "name"]).name
    return cells.astype(pd.CategoricalDtype(order))


def _quantiles(cells: pd.Series, numbers: pd.Series) -> pd.Series:
    """Cut at the quartiles, and name each slice by the least and the greatest cell in it."""
    known = numbers.dropna().sort_values(kind="stable")
    edges = np.quantile(known, np.arange(1, QUANTILES) / QUANTILES, method="lower")
    slices, names = pd.Series(EMPTY, cells.index), []
    for _, members in known.groupby(np.searchsorted(edges, known)):
        ends = dict.fromkeys(cells[members.index[[0, -1]]])
        names.append(" to ".join(ends))
        slices[members.index] = names[-1]
    return slices.astype(pd.CategoricalDtype([*names, EMPTY])).cat.remove_unused_categories()
