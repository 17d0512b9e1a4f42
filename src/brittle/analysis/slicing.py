"""Which slices a run's images are cut into: by their classes, and by the data's own columns."""

import numpy as np
import pandas as pd

from brittle.core.columns import CLASS_COLUMNS, column_named
from brittle.store.manifest import Manifest

EMPTY = "(empty)"
NOT_STORED = (
    "A column of free text, or about people, is stored only if brittle compare has it in --by."
)


class Slicing:
    """`columns` gives each image's slice, for the classes and each column that is looked at."""

    def __init__(self, stored: pd.DataFrame, classes: pd.Series, manifest: Manifest) -> None:
        free = [name for name in CLASS_COLUMNS if name not in stored and manifest.data.labelled]
        self._stored, self._classes, self._names = (
            stored,
            classes.reindex(stored.index),
            list(dict.fromkeys([*stored, *free, *filter(None, [manifest.data.label_column])])),
        )
        self.of_classes = next(iter(free), "")  # the name that the classes go by
        asked = manifest.by or self._distinct(manifest.data.few_valued)
        self.columns = dict(map(self.cut, [*asked, *free[:1]]))

    def cut(self, name: str) -> tuple[str, pd.Series]:
        """A column's own name, and each image's slice in it."""
        name = column_named(name, self._names, NOT_STORED)
        if name in self._stored:
            return name, _in_order(self._stored[name].replace("", EMPTY))
        return self.of_classes, _in_order(self._classes.fillna(EMPTY))

    def _distinct(self, names: list[str]) -> list[str]:
        """Those of these columns that vary, and don't repeat the classes or an earlier one."""
        seen, found = [self._classes.factorize()[0]], []
        for name in (name for name in names if name in self._stored):
            codes = self._stored[name].factorize()[0]
            if codes.any() and not any(np.array_equal(codes, other) for other in seen):
                seen.append(codes)
                found.append(name)
        return found


def _in_order(cells: pd.Series) -> pd.Series:
    """The cells as categories: numbers by their size, then text, and then the empty one."""
    names = pd.Series(cells.unique())
    starts = pd.to_numeric(names.str.partition(" to ")[0], errors="coerce")
    keys = pd.DataFrame({"empty": names == EMPTY, "number": starts, "name": names})
    return cells.astype(pd.CategoricalDtype(keys.sort_values(list(keys)).name))
