"""summary.csv: every value with its interval."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from brittle.report.curves import WORST_CASE, Curve
from brittle.report.statistics import wilson


class Value(NamedTuple):
    metric: str
    value: float
    low: float
    high: float
    n: int


KEYS = ["study", "model", "source", "condition", "norm", "eps"]


def share(metric: str, outcomes: pd.Series) -> Value:
    """The mean of per-image values from 0 to 1, without those that are NaN."""
    known = outcomes.dropna()
    if known.empty:
        return Value(metric, np.nan, 0.0, 1.0, 0)
    return Value(metric, known.mean(), *wilson(known.sum(), len(known)), len(known))


def count(metric: str, flags: pd.Series) -> Iterator[Value]:
    if total := int(flags.sum()):
        yield Value(metric, total, total, total, len(flags))


def curve_rows(curve: Curve, clean: Curve) -> Iterator[tuple[object, ...]]:
    for model, right in curve.right.items():
        keys = (curve.study, model, "", "", curve.norm)
        for radius, verdicts in right.items():
            values = [share("accuracy", verdicts), share("error", 1 - verdicts)]
            if curve is not clean:
                was_right = clean.right[model][0.0].reindex(right.index) == 1
                values.append(share("fooled", 1 - verdicts[was_right]))
            values += count("failures", verdicts.isna())
            yield from ((*keys, np.nan if curve is clean else radius, *v) for v in values)
        if curve.study == WORST_CASE:
            yield (*keys, np.nan, *share("mean_accuracy", right.mean(axis=1, skipna=False)))


def summarise(curves: Sequence[Curve], clean: Curve) -> pd.DataFrame:
    rows = [row for curve in curves for row in curve_rows(curve, clean)]
    return pd.DataFrame(rows, columns=[*KEYS, *Value._fields])
