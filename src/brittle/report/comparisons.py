"""comparisons.csv: paired tests between models, on the images that they share."""

from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
import pandas as pd

from brittle.report.curves import WORST_CASE, Curve
from brittle.report.statistics import ALPHA, holm, paired_interval, sign_flip_p

UNDECIDED = "cannot tell"


class Comparison(NamedTuple):
    study: str
    source: str
    condition: str
    norm: str
    eps: float
    metric: str
    model_a: str
    model_b: str
    n: int
    difference: float  # a's value less b's
    low: float
    high: float
    p: float


def _curve_tests(curve: Curve) -> Iterator[Comparison]:
    for a, b in combinations(curve.right, 2):
        if curve.attacks[a] != curve.attacks[b]:
            continue  # the one that met fewer attacks would look better for it
        gaps = curve.right[a] - curve.right[b]
        tests = [("accuracy", eps if curve.norm else np.nan, gaps[[eps]]) for eps in gaps.columns]
        if curve.study == WORST_CASE:
            tests.append(("mean_accuracy", np.nan, gaps))
        for metric, eps, columns in tests:
            totals = columns.dropna().sum(axis=1).to_numpy(dtype=np.int64)
            if len(totals):
                means = totals / columns.shape[1]
                yield Comparison(
                    curve.study, "", "", curve.norm, eps, metric, a, b,
                    len(totals), means.mean(), *paired_interval(means), sign_flip_p(totals),
                )  # fmt: skip


def compare_models(curves: Sequence[Curve], can_rank: bool) -> pd.DataFrame:
    """Holm's correction spans all the pairs and radii of one study and metric."""
    tests = [test for curve in curves for test in _curve_tests(curve)]
    table = pd.DataFrame(tests, columns=list(Comparison._fields))
    table["p_adjusted"] = table.groupby(["study", "norm", "metric"])["p"].transform(holm)
    table["better"] = [
        (test.model_a if test.difference > 0 else test.model_b)
        if can_rank and test.p_adjusted < ALPHA
        else UNDECIDED
        for test in table.itertuples()
    ]
    return table
