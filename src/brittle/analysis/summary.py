"""summary.csv: every value with its interval."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from brittle.analysis.curves import WORST_CASE, Curve, Scores
from brittle.analysis.records import Records
from brittle.analysis.statistics import mean_interval, median_interval, wilson
from brittle.core.records import Description


class Value(NamedTuple):
    metric: str
    value: float
    low: float
    high: float
    n: int


COLUMNS = ["study", "model", "source", "condition", "norm", "eps", *Value._fields]
Row = tuple[Any, ...]


def row(
    description: Description,
    model: str,
    value: Value,
    eps: Any = None,
    condition: str = "",
    source: str = "",
) -> Row:
    return (
        description.study,
        model,
        source,
        condition,
        description.norm,
        np.nan if eps is None else eps,
        *value,
    )


def share(metric: str, outcomes: pd.Series) -> Value:
    """The mean of per-image values from 0 to 1, without those that are NaN.

    Those may not be typical, so the interval allows for each having gone either way.
    """
    return share_of(metric, outcomes.sum(), outcomes.count(), len(outcomes))


def share_of(metric: str, total: float, known: float, images: float) -> Value:
    """The same from the sum of the values that are known, their number, and that of all."""
    if not known:
        return Value(metric, np.nan, 0.0, 1.0, 0)
    low, _ = wilson(total, images)
    _, high = wilson(total + (images - known), images)
    return Value(metric, total / known, low, high, math.ceil(round(known, 6)))


def count(metric: str, flags: pd.Series) -> Value:
    """Count the true flags. A count is no estimate, so its interval has no width."""
    total = int(flags.sum())
    return Value(metric, total, total, total, len(flags))


def accuracy_values(right: pd.Series, was_right: pd.Series | None) -> Iterator[Value]:
    """Yield accuracy and error, and the share fooled of the images that `was_right` marks."""
    yield share("accuracy", right)
    yield share("error", 1 - right)
    if was_right is not None:
        yield share("fooled", 1 - right[was_right])
    if right.isna().any():
        yield count("failures", right.isna())


def curve_rows(curve: Curve, clean: Curve) -> Iterator[Row]:
    description = curve.description
    for model, scores in curve.models.items():
        was_right = None if curve is clean else clean.was_right(model, scores.right.index)
        for radius, right in scores.right.items():
            for value in accuracy_values(right, was_right):
                yield row(description, model, value, radius if description.norm else None)
        for radius, hit in () if scores.hit is None else scores.hit.items():
            yield row(description, model, share("hit_rate", hit.dropna()), radius)
        if (distance := scores.distance) is not None:
            if scores.hit is not None:  # an image of the target's own class has no distance to it
                distance = distance[scores.hit.notna().any(axis=1) | (distance == 0)]
            yield from (row(description, model, value) for value in _distances(distance))
        if description.study == WORST_CASE:
            yield row(
                description, model, share("mean_accuracy", scores.right.mean(axis=1, skipna=False))
            )
            yield from _attack_counts(curve, model, scores)


def median_distance(metric: str, distance: pd.Series) -> Value:
    attacked = distance[distance > 0].to_numpy()
    median = np.median(attacked) if len(attacked) else np.nan
    return Value(metric, median, *median_interval(attacked, floor=0), len(attacked))


def _distances(distance: pd.Series) -> Iterator[Value]:
    yield median_distance("median_distance", distance)
    found = distance[distance < np.inf].to_numpy()
    mean = found.mean() if len(found) else np.nan
    yield Value("mean_distance", mean, *mean_interval(found), len(found))
    yield count("not_found", np.isinf(distance))


def _attack_counts(curve: Curve, model: str, scores: Scores) -> Iterator[Row]:
    for radius in scores.right:
        broke = scores.breaks <= radius
        alone = broke.sum(axis=1) == 1
        for attack, its in broke.items():
            yield row(curve.description, model, count("broken", its), radius, attack)
            yield row(curve.description, model, count("broken_alone", its & alone), radius, attack)


def png_rows(curve: Curve, records: Records) -> Iterator[Row]:
    description = curve.description
    if (description.study, description.norm) not in records.exported:
        return
    for model, rows in records.by_model(description):
        for eps, its in rows.dropna(subset="png_fooled").groupby("eps", dropna=False, sort=False):
            yield row(description, model, share("png_survival", its.png_fooled.astype(float)), eps)
