"""comparisons.csv: paired tests between models, on the images that they share."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from brittle.analysis.curves import WORST_CASE, Curve, Scores
from brittle.analysis.grids import OVERALL, Cell, Grid
from brittle.analysis.score_intervals import p_within
from brittle.analysis.statistics import (
    ALPHA,
    Difference,
    holm,
    median_interval,
    over_looks,
    paired_interval,
    sign_flip_p,
)
from brittle.core.records import Description

UNDECIDED, ALIKE = "cannot tell", "alike"
LEVELS = 32
WHITE_BOX = "the examples were made on one of the two, so the gap does not rank them"
KEYS = ["study", "source", "condition", "norm", "eps", "metric", "model_a", "model_b"]
COLUMNS = [*KEYS, "n", "difference", "low", "high", "p", "p_adjusted", "better", "warning"]


class PairedTest(NamedTuple):
    description: Description
    cell: Cell
    metric: str
    a: str
    b: str
    result: Difference


class Doubts(NamedTuple):
    """What keeps a significant gap from naming a winner."""

    can_rank: bool
    alone: Mapping[str, str] = {}  # what to say of each group of one


class Outcome(NamedTuple):
    better: str
    warning: str = ""
    alike: bool = False
    is_open: bool = False


def compare_models(
    curves: Sequence[Curve], grids: Sequence[Grid], doubts: Doubts, margin: float
) -> pd.DataFrame:
    """Test every pair of models. With a margin, also test whether they are within it."""
    tests = [
        PairedTest(curve.description, cell, metric, a, b, result)
        for curve in curves
        for a, b in like_pairs(curve)
        for cell, metric, result in _curve_tests(curve, curve.models[a], curve.models[b], margin)
        if result
    ]
    tests += [
        PairedTest(grid.description, cell, metric, a, b, result)
        for grid in grids
        for a, b in combinations(grid.models, 2)
        for cell, metric, cells in tested_cells(grid, a, b)
        if (result := paired_test(grid.array(a, cells), grid.array(b, cells), margin))
    ]
    return with_winners(corrected(tabulated(tests)), doubts)


def corrected(table: pd.DataFrame) -> pd.DataFrame:
    """Holm's correction within each study, norm and metric."""
    keys = ["study", "norm", "metric", table.condition == ""]  # overall means stand apart
    families = table.groupby(keys)["p"]
    return table.assign(p_adjusted=families.transform(holm), tests=families.transform("size"))


def like_pairs(curve: Curve) -> list[tuple[str, str]]:
    """The pairs that met the same attacks. One that met fewer would look better for it."""
    pairs = combinations(curve.models.items(), 2)
    return [(a, b) for (a, ours), (b, theirs) in pairs if ours.studies == theirs.studies]


def tested_radii(curve: Curve, a: Scores, b: Scores) -> Iterator[tuple[Cell, str, list[float]]]:
    """Yield what each test of a pair's accuracy is about, and the radii that it averages."""
    for radius in (radius for radius in a.right if radius in b.right):
        yield Cell(eps=radius if curve.description.norm else None), "accuracy", [radius]
    if curve.description.study == WORST_CASE and a.right.columns.equals(b.right.columns):
        yield OVERALL, "mean_accuracy", list(a.right)


def tested_cells(grid: Grid, a: str, b: str) -> Iterator[tuple[Cell, str, list[Cell]]]:
    """Yield what each test of a pair is about, and the cells that it averages."""
    if grid.type.tests_each_cell:
        yield from ((cell, "accuracy", [cell]) for cell in grid.shared_cells(a, b))
    yield from ((mean, "mean_accuracy", cells) for mean, cells in grid.means(a, b).items())


def _curve_tests(
    curve: Curve, a: Scores, b: Scores, margin: float
) -> Iterator[tuple[Cell, str, Difference | None]]:
    for cell, metric, radii in tested_radii(curve, a, b):
        ours, theirs = (np.column_stack([s.right[radius] for radius in radii]) for s in (a, b))
        yield cell, metric, paired_test(ours, theirs, margin)
    if a.distance is not None and b.distance is not None:
        yield OVERALL, "median_distance", _sign_test(a.distance, b.distance)


def paired_test(
    ours: NDArray[np.float64], theirs: NDArray[np.float64], margin: float
) -> Difference | None:
    """Test the mean gap between two images × conditions arrays. Each image counts once."""
    shared = min(len(ours), len(theirs))  # both start at the run's first image
    sums = (ours[:shared] - theirs[:shared]).sum(axis=1)
    if not len(sums := sums[~np.isnan(sums)]):
        return None
    totals, means = whole_numbers(sums, ours.shape[1]), sums / ours.shape[1]
    (low, high), p = paired_interval(means), sign_flip_p(totals)
    is_same = np.array_equal(ours[:shared], theirs[:shared], equal_nan=True)
    found = Difference(len(means), means.mean(), low, high, p, totals.sum(), is_same=is_same)
    return found._replace(p_alike=p_within(means, margin))


def whole_numbers(sums: NDArray[np.float64], terms: int = 1) -> NDArray[np.int64]:
    """Scale and round a random model's shares, since the sign-flip test takes whole numbers."""
    scale = 1 if (sums == sums.round()).all() else max(1, LEVELS // terms)
    return (scale * sums).round().astype(np.int64)


def _sign_test(ours: pd.Series, theirs: pd.Series) -> Difference | None:
    """Compare least distances on the images that both models get right."""
    both = pd.DataFrame({"a": ours, "b": theirs})
    both = both[(both > 0).all(axis=1)]
    gaps = (both.a - both.b).mask(np.isclose(both.a, both.b, rtol=1e-5, atol=0), 0.0).to_numpy()
    if not len(gaps):
        return None
    signs = np.sign(gaps).astype(np.int64)
    with np.errstate(invalid="ignore"):
        median = np.nan_to_num(np.median(gaps), nan=0, posinf=np.inf, neginf=-np.inf)
    (low, high), p = median_interval(gaps), sign_flip_p(signs)
    return Difference(len(gaps), median, low, high, p, signs.sum())


def tabulated(tests: Iterable[PairedTest]) -> pd.DataFrame:
    rows = [
        (
            description.study,
            cell.source,
            cell.condition,
            description.norm,
            cell.eps,
            metric,
            a,
            b,
            *result,
        )
        for description, cell, metric, a, b, result in tests
    ]
    return pd.DataFrame(rows, columns=[*KEYS, *Difference._fields]).astype({"eps": float})


def difference_in(row: Any) -> Difference:
    """The result in a row of a table of tests."""
    return Difference(*(getattr(row, field) for field in Difference._fields))


def with_winners(table: pd.DataFrame, doubts: Doubts) -> pd.DataFrame:
    """Correct the tests for the run's looks as well, and add the outcome of each.

    A test `is_open` if more images could give it a winner, or show that the two are `alike`.
    """
    table = table.assign(
        p_adjusted=over_looks(table.p_adjusted), p_alike=over_looks(table.p_alike * table.tests)
    )
    # Left empty if a model has this very name, so that it isn't read as the winner.
    names = {*table.model_a, *table.model_b}
    undecided, alike = ("" if word in names else word for word in (UNDECIDED, ALIKE))

    def outcome(test: Any) -> Outcome:
        if alone := doubts.alone.get(test.model_a) or doubts.alone.get(test.model_b):
            return Outcome(undecided, alone)
        if Cell(test.source).made_on(test.model_a, test.model_b):
            return Outcome(undecided, WHITE_BOX)
        if not doubts.can_rank:
            return Outcome(undecided)
        if test.p_adjusted < ALPHA and not difference_in(test).may_be_zero:
            return Outcome(test.model_a if test.direction > 0 else test.model_b)
        if test.p_alike < ALPHA:
            return Outcome(alike, alike=True)
        return Outcome(undecided, is_open=True)

    return table.join(pd.DataFrame(map(outcome, table.itertuples()), columns=Outcome._fields))
