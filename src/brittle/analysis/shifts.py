"""How far a model's accuracy falls on a shifted test set, whose images are not the run's own."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from brittle.analysis.curves import Curve
from brittle.analysis.grids import Grid
from brittle.analysis.summary import Row, Value, row, share


def fall_rows(grid: Grid, clean: Curve, labels: pd.DataFrame) -> Iterator[Row]:
    """Yield each model's clean accuracy on the classes that the set has, and the fall from that.

    `labels` holds the clean records.
    """
    description = grid.description
    for model, cells in grid.models.items():
        right, own = clean.models[model].right[0.0], labels[labels.model == model]
        in_set = own.image[own.label.isin(description.view["classes"][model])]
        before = share("clean_accuracy", right[right.index.isin(in_set)])
        for value in (before, fall(before, share("accuracy", cells[grid.overall]))):
            yield row(description, model, value, condition=description.condition)


def fall(before: Value, after: Value) -> Value:
    """The difference of two shares of different images, with Newcombe's interval (1998)."""
    gap = before.value - after.value
    if np.isnan(gap):
        return Value("fall", gap, -1, 1, 0)
    low = gap - np.hypot(before.value - before.low, after.high - after.value)
    high = gap + np.hypot(before.high - before.value, after.value - after.low)
    return Value("fall", gap, low, high, after.n)
