"""Intervals and paired tests. Every interval is two-sided, at 95% over all of a run's looks."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special, stats

from brittle.analysis.looks import current_share

ALPHA = 0.05
RESAMPLES, MOST_RESAMPLES, RESAMPLES_AT_ONCE = 1000, 10_000, 100
Z = float(-special.ndtri(ALPHA / 2))


class Difference(NamedTuple):
    """One side's value minus the other's, with its interval and its test."""

    n: int
    difference: float
    low: float
    high: float
    p: float
    direction: float  # positive if the test's evidence is for the first side
    seeds: int = 0  # the members of the smallest group, if the test is about groups
    seed_share: float = 0.0  # of the variance: the part that more images would not shrink
    is_same: bool = False  # the two have the same result on every image
    p_alike: float = 1.0  # tests that the gap is as large as the run's margin, if it has one

    @property
    def may_be_zero(self) -> bool:
        """Whether the interval holds zero. Unlike a sign test, it allows for rare large gaps."""
        return self.low <= 0 <= self.high


def level() -> float:
    """The chance that one interval may miss, or one test err, at the current look."""
    return ALPHA * current_share()


def critical_z(tests: int = 1) -> float:
    """The normal quantile of a two-sided interval, as one of so many at the current look."""
    return float(-special.ndtri(level() / 2 / tests))


def over_looks(p: Any) -> Any:
    """Correct p-values for the run's looks, so that they can be set against ALPHA."""
    return np.minimum(1, p / current_share())


def wilson(successes: float, count: float, z: float | None = None) -> tuple[float, float]:
    """Wilson's interval for a proportion. It is conservative for a sum of values from 0 to 1."""
    z = z or critical_z()
    centre = (successes + z**2 / 2) / (count + z**2)
    spread = z * (successes * max(0, count - successes) / count + z**2 / 4) ** 0.5 / (count + z**2)
    low = 0.0 if successes == 0 else centre - spread
    return low, 1.0 if successes == count else centre + spread


def paired_interval(differences: NDArray[np.float64]) -> tuple[float, float]:
    """An interval for the mean of paired differences that lie between -1 and 1.

    Agresti and Min's interval: half an image is added to each cell of the paired table, so that
    two models which agree on a few images don't get an interval of no width. At a stricter level
    than 5% more is added, in proportion to z², as in Wilson's interval.
    """
    z = critical_z()
    added = (z / Z) ** 2  # to the two cells in which the models differ, and to the other two
    count = len(differences) + 2 * added
    mean = differences.sum() / count
    spread = z * np.sqrt(((differences**2).sum() + added) / count - mean**2) / np.sqrt(count)
    return float(max(-1, mean - spread)), float(min(1, mean + spread))


def sign_flip_p(differences: NDArray[np.int64]) -> float:
    """The exact two-sided paired permutation test for whole numbers.

    If two models are alike, each image's difference could as well have had the other sign. With
    differences of -1, 0 and 1 this is McNemar's exact test.
    """
    chances = np.ones(1)  # of each total of the positive differences
    for size, count in enumerate(np.bincount(np.abs(differences))):
        if size and count:
            spaced = np.zeros(size * count + 1)
            spaced[::size] = _fair_binomial(count)
            chances = np.convolve(chances, spaced)
    smaller = min(differences[differences > 0].sum(), -differences[differences < 0].sum())
    return float(min(1, 2 * chances[: smaller + 1].sum()))


def first_column_p(table: NDArray[np.float64], tie: float) -> float:
    """The exact two-sided rank test of whether each row's first value is one among the others.

    If so, it could as well have been any of the row's values. Those within `tie` count as equal.
    """
    gaps = table[:, :, None] - table[:, None, :]
    columns = table.shape[1]
    ranks = columns + (gaps > tie).sum(2) - (gaps < -tie).sum(2)
    chances = np.ones(1)  # of each total of the ranks
    for row in ranks:
        chances = np.convolve(chances, np.bincount(row) / columns)
    total = ranks[:, 0].sum()
    return float(min(1, 2 * min(chances[: total + 1].sum(), chances[total:].sum())))


@lru_cache(1024)
def _fair_binomial(count: int) -> NDArray[np.float64]:
    return np.asarray(stats.binom.pmf(np.arange(count + 1), count, 0.5))


def holm(p_values: Sequence[float]) -> NDArray[np.float64]:
    """Adjust p-values by Holm's method, which bounds the chance of any false positive."""
    order = np.argsort(p_values)
    scaled = np.asarray(p_values)[order] * np.arange(len(order), 0, -1)
    adjusted = np.empty(len(order))
    adjusted[order] = np.minimum(1, np.maximum.accumulate(scaled))
    return adjusted


def median_interval(values: NDArray[np.float64], floor: float = -np.inf) -> tuple[float, float]:
    """An interval for the median from order statistics, which allows infinite values."""
    ordered = np.concatenate([[floor], np.sort(values), [np.inf]])
    rank = int(stats.binom.ppf(level() / 2, len(values), 0.5))
    return float(ordered[rank]), float(ordered[-1 - rank])


def mean_interval(values: NDArray[np.float64], floor: float = 0.0) -> tuple[float, float]:
    """Student's interval, extended on the skewed side by Hall's cubic transformation (1992).

    Hall's interval alone also shortens the other side, and covers too little on small samples.
    """
    if (count := len(values)) < 2:
        return floor, np.inf
    mean, deviation = values.mean(), values.std(ddof=1)
    ends = stats.t.isf(level() / 2, count - 1) * np.array([1, -1])
    if count > 2 and deviation > 1e-6 * abs(mean):  # else the skewness is only rounding
        a = stats.skew(values, bias=False) / (6 * np.sqrt(count))
        root = np.cbrt(1 + 6 * a * (ends - a))
        ends = np.append(ends, 3 * (ends - a) / (root**2 + root + 1))  # (root - 1) / 2a, safe at 0
    limits = mean - ends * deviation / np.sqrt(count)
    return float(max(floor, limits.min())), float(limits.max())


def bootstrap(
    statistic: Callable[[NDArray[np.float64]], NDArray[np.float64]], count: int
) -> tuple[float, float, float]:
    """A value and its percentile interval.

    `statistic` takes how often each item is drawn, a row for each resample, and gives each a value.
    """
    rng, value, resampled = np.random.default_rng(0), float(statistic(np.ones((1, count)))[0]), []
    resamples = min(round(RESAMPLES / current_share()), MOST_RESAMPLES)  # for its thinner tails
    for _ in range(resamples // RESAMPLES_AT_ONCE):
        drawn = rng.integers(count, size=(RESAMPLES_AT_ONCE, count))
        resampled.append(statistic(np.array([np.bincount(row, minlength=count) for row in drawn])))
    low, high = np.nanquantile(resampled, [level() / 2, 1 - level() / 2])
    return value, float(min(low, value)), float(max(high, value))
