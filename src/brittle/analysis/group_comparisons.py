"""groups.csv: tests between groups of models, which allow for their seeds as well as the images."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import combinations

import pandas as pd

from brittle.analysis.comparisons import (
    Doubts,
    PairedTest,
    like_pairs,
    tabulated,
    tested_cells,
    tested_radii,
    with_winners,
)
from brittle.analysis.crossed import Side, capped, crossed_test
from brittle.analysis.curves import WORST_CASE, Curve
from brittle.analysis.grids import OVERALL, Cell, Grid
from brittle.analysis.groups import Groups
from brittle.analysis.statistics import holm
from brittle.core.records import SHIFTS, TRANSFORMS


def compare_groups(
    groups: Groups, curves: Sequence[Curve], grids: Sequence[Grid], doubts: Doubts, margin: float
) -> pd.DataFrame:
    """Test every pair of groups. `curves` and `grids` hold the members' own results."""
    tests = [test for curve in curves for test in _curve_tests(groups, curve, margin)]
    tests += [test for grid in grids for test in _grid_tests(groups, grid, margin)]
    return with_winners(_corrected(tabulated(tests)), doubts)


def _corrected(table: pd.DataFrame) -> pd.DataFrame:
    """Holm's correction over all the headline tests, and for the others over their study too."""
    is_whole = (table.condition == "") | table.study.isin([TRANSFORMS, SHIFTS])
    overall = is_whole & (table.source == "") & table.eps.isna()
    headline = overall & ((table.metric != "mean_distance") | (table.study == WORST_CASE))
    table = table.assign(p_adjusted=1.0, tests=0)
    details = table[~headline].groupby(["study", "norm"]).groups.values()
    for rows in (*details, table.index[headline]):
        family = table.p[rows.union(table.index[headline])]
        table.loc[rows, "p_adjusted"] = pd.Series(holm(family), family.index)[rows]
        table.loc[rows, "tests"] = len(family)
    return table


def _curve_tests(groups: Groups, curve: Curve, margin: float) -> Iterator[PairedTest]:
    folded = groups.fold_curve(curve)
    for pair in like_pairs(folded):
        scores = [{(m,): curve.models[m] for m in groups.members[name]} for name in pair]
        compared: dict[tuple[Cell, str], Sequence[Side]] = {
            (cell, metric): [
                {key: its.right[radii].mean(axis=1, skipna=False) for key, its in side.items()}
                for side in scores
            ]
            for cell, metric, radii in tested_radii(curve, *(folded.models[name] for name in pair))
        }
        if set(pair) <= folded.distances.keys():
            each = curve.distances
            distances: list[Side] = [{key: each[key[0]] for key in side} for side in scores]
            compared[OVERALL, "mean_distance"] = capped(*distances)
        for (cell, metric), (ours, theirs) in compared.items():
            within = 0 if metric == "mean_distance" else margin  # which is in points of accuracy
            if result := crossed_test(ours, theirs, groups.members.values(), within):
                yield PairedTest(curve.description, cell, metric, *pair, result)


def _grid_tests(groups: Groups, grid: Grid, margin: float) -> Iterator[PairedTest]:
    folded, behind = groups.fold_grid(grid), cache(lambda model: groups.cells_behind(grid, model))

    @cache
    def side(name: str, cells: tuple[Cell, ...]) -> Side:
        by_source = defaultdict(list)
        for member in groups.members[name]:
            for own in (own for cell in cells for own in behind(member)[cell]):
                by_source[member, own.made_by].append(own)
        return {key: grid.mean(key[0], its) for key, its in by_source.items()}

    for a, b in combinations(folded.models, 2):
        for cell, metric, cells in tested_cells(folded, a, b):
            ours, theirs = (side(name, tuple(cells)) for name in (a, b))
            if result := crossed_test(ours, theirs, groups.members.values(), margin):
                yield PairedTest(grid.description, cell, metric, a, b, result)
