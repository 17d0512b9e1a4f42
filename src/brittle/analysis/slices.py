"""slices.csv: each headline figure for each slice, and the slices that are surely worse."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import stats

from brittle.analysis import summary
from brittle.analysis.analyse import Analysis
from brittle.analysis.calibration import calibration
from brittle.analysis.curves import Curve
from brittle.analysis.exports import agreement
from brittle.analysis.looks import at_its_look
from brittle.analysis.proofs import PROVED
from brittle.analysis.statistics import ALPHA, critical_z, over_looks, wilson
from brittle.analysis.summary import Value, share_of
from brittle.core.records import Description

COLUMNS = ["by", "slice", *summary.COLUMNS]
SMALLEST = 5  # images in a slice that the scorecard may call the weakest
Measure = Callable[[NDArray[np.float64]], Value | None]


class Figure(NamedTuple):
    """One headline figure of one model, and what it is measured from."""

    description: Description
    model: str
    values: pd.Series | pd.DataFrame  # by image
    measure: Measure
    eps: float | None = None


class Slice(NamedTuple):
    """One model's accuracy in one slice."""

    model: str
    by: str
    name: str
    right: float
    images: int
    others: float  # the accuracy on all the other images
    p: float  # that the slice is worse than those, corrected for all that were looked at


@at_its_look
def slice_table(analysis: Analysis) -> pd.DataFrame:
    """Each model's figures, on all the images that it has finished in each study."""
    rows, figures = [], list(_figures(analysis))
    for by, slices in analysis.slicing.columns.items():
        for description, model, values, measure, eps in figures:
            array = values.to_numpy(float)
            own = slices.reindex(values.index)
            for name, places in own.groupby(own, observed=True).indices.items():
                if value := measure(array[places]):
                    row = summary.row(description, model, value, eps, description.condition)
                    rows.append((by, name, *row))
    return pd.DataFrame(rows, columns=COLUMNS)


def _figures(view: Analysis) -> Iterator[Figure]:
    """The figures that are not withheld."""
    for figure in (*_of_curves(view), *_of_grids(view)):
        if not view.trust.causes(figure.description, view.members[figure.model]):
            yield figure


def _of_curves(view: Analysis) -> Iterator[Figure]:
    clean, records = view.clean.description, view.records.clean
    for model, scores in view.clean.models.items() if view.has_clean else ():
        if view.manifest.data.labelled:
            yield Figure(clean, model, scores.right[0.0], partial(_share, "accuracy"))
            confidence = records[records.model == model].set_index("image").confidence
            both = scores.right.assign(confidence=confidence)
            yield Figure(clean, model, both, _calibration_error)
        if model in view.exports:
            same = agreement(view.exports[model]).reindex(scores.right.index).dropna()
            yield Figure(clean, model, same, partial(_share, "agreement"))
    for curve in (*view.worst_cases, *view.unions):
        yield from _under_attack(curve)
    for curve in view.proofs:
        for model, scores in curve.models.items():
            for radius, proved in scores.right.items():
                yield Figure(curve.description, model, proved, partial(_share, PROVED), radius)


def _under_attack(curve: Curve) -> Iterator[Figure]:
    description = curve.description
    for model, scores in curve.models.items():
        for radius, right in scores.right.items():
            eps = radius if description.norm else None
            yield Figure(description, model, right, partial(_share, "accuracy"), eps)
        for radius, hit in () if scores.hit is None else scores.hit.items():
            yield Figure(description, model, hit.dropna(), partial(_share, "hit_rate"), radius)
        if description.norm:
            mean = scores.right.mean(axis=1, skipna=False)
            yield Figure(description, model, mean, partial(_share, "mean_accuracy"))
        if (distance := scores.distance) is not None:
            if scores.hit is not None:
                distance = distance[scores.hit.notna().any(axis=1)]
            yield Figure(description, model, distance, _median_distance)


def _of_grids(view: Analysis) -> Iterator[Figure]:
    for grid in (grid for grid in view.grids if not grid.is_shifted):
        for model in grid.models:
            if cells := grid.groups(model).get(grid.overall):
                mean = grid.mean(model, cells)
                yield Figure(grid.description, model, mean, partial(_share, grid.metric))


def _share(metric: str, outcomes: NDArray[np.float64]) -> Value:
    known = outcomes[~np.isnan(outcomes)]
    return share_of(metric, float(known.sum()), len(known), len(outcomes))


def _calibration_error(answers: NDArray[np.float64]) -> Value | None:
    found = calibration(*answers.T)
    return found.error() if found else None


def _median_distance(distances: NDArray[np.float64]) -> Value:
    return summary.median_distance("median_distance", pd.Series(distances))


@at_its_look
def clean_slices(view: Analysis) -> list[Slice]:
    """Test each slice's clean accuracy against the rest, by Fisher's exact test.

    The level is shared equally among the models, then among the columns, and then among a column's
    slices, so that a thousand classes don't hide a gap between two cameras.
    """
    if not (view.has_clean and view.manifest.data.labelled):
        return []
    found, columns = [], view.slicing.columns
    for model, scores in view.clean.models.items():
        right = scores.right[0.0].dropna()
        for by, slices in columns.items():
            sums = right.groupby(slices.reindex(right.index), observed=True).agg(["sum", "size"])
            if len(sums) < 2:
                continue
            others = right.sum() - sums["sum"]
            # A random model's or a group's shares are rounded against finding a gap.
            inside, outside = np.ceil(sums["sum"] - 1e-9), np.floor(others + 1e-9)
            p = stats.hypergeom.cdf(inside, len(right), inside + outside, sums["size"])
            p = over_looks(p * len(view.clean.models) * len(columns) * len(sums))
            rest = others / (len(right) - sums["size"])
            each = zip(sums.index, sums["sum"], sums["size"], rest, p, strict=True)
            found += [Slice(model, by, *figures) for figures in each]
    return found


def surely_worse(view: Analysis) -> list[Slice]:
    """For each model and column, the slice that is most surely worse than the rest, if any is."""
    found: dict[tuple[str, str], Slice] = {}
    if view.manifest.data.kind != "sample":
        whole = view.whole.by_group if view.of_groups else view.whole  # with every clean image
        for each in sorted(clean_slices(whole), key=lambda each: each.p):
            if each.p < ALPHA:
                found.setdefault((each.model, each.by), each)
    return list(found.values())


def weakest(slices: list[Slice]) -> tuple[Slice, float, float] | None:
    """The least accurate of these, with its interval widened for being the pick of many."""
    if len(slices := [each for each in slices if each.images >= SMALLEST]) < 2:
        return None
    least = min(slices, key=lambda each: each.right / each.images)
    return least, *wilson(least.right, least.images, critical_z(len(slices)))
