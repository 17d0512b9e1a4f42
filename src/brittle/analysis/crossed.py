"""The test between groups of models, in which seeds and images are both random, and crossed."""

from collections.abc import Collection, Iterable, Mapping

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import stats

from brittle.analysis.score_intervals import p_within
from brittle.analysis.statistics import Difference, level, paired_interval

# One side of a comparison: values for each image, each keyed by the models that it depends on,
# such as (model,) or (target, source). The side's value is the mean of them all.
Side = Mapping[tuple[str, ...], pd.Series]
ROUNDING = 1e-12


def crossed_test(
    ours: Side, theirs: Side, groups: Iterable[Collection[str]], margin: float = 0
) -> Difference | None:
    """Test our mean minus theirs, on the images that have every value. None if there are none.

    The members of each group count as a random sample of their kind. Other models are fixed.
    With a margin, the values must be shares, and it is also tested whether the gap is within that.
    """
    if not (ours and theirs):
        return None
    values = pd.concat([*ours.values(), *theirs.values()], axis=1).dropna().to_numpy(float).T
    if not values.size:
        return None

    def gaps(weights: Mapping[str, float]) -> NDArray[np.float64]:
        first, second = (_weights(side, weights) for side in (ours, theirs))
        return np.asarray(first @ values[: len(ours)] - second @ values[len(ours) :])

    whole, tables = gaps({}), []
    for members in (group for group in groups if can_vary(group, ours, theirs)):
        # Jackknife pseudo-values. For plain means these are the members' own rows, and they also
        # serve where a model is both a source and a target.
        size = len(members)
        others = dict.fromkeys(members, size / (size - 1))
        left_out = np.array([gaps(others | {member: 0}) for member in members])
        tables.append(size * whole - (size - 1) * left_out)
    return _test(whole, tables, max(1, np.abs(values).max()), margin)


def can_vary(members: Collection[str], *sides: Side) -> bool:
    """Whether the group takes part, and each side still has a value without any one member."""
    takes_part = any(member in key for side in sides for key in side for member in members)
    spared = all(any(m not in key for key in side) for side in sides for m in members)
    return takes_part and spared and len(members) > 1


def _weights(side: Side, by_model: Mapping[str, float]) -> NDArray[np.float64]:
    weights = np.array([np.prod([by_model.get(model, 1.0) for model in key]) for key in side])
    return np.asarray(weights / weights.sum())


def _test(
    gaps: NDArray[np.float64], tables: list[NDArray[np.float64]], scale: float, margin: float
) -> Difference:
    """Student's test of the mean gap, given a members × images table for each group."""
    count, mean = len(gaps), float(gaps.mean())
    seeds = min(map(len, tables), default=0)
    # No test on k images that differ can beat the chance that all of them lean one way.
    least_p = min(1.0, 2.0 ** (1 - int((np.abs(gaps) > ROUNDING).sum())))
    if count < 2:
        return Difference(count, mean, -scale, scale, 1.0, mean, seeds)

    of_seeds = [table.mean(axis=1).var(ddof=1) / len(table) for table in tables]
    interaction = sum(map(_interaction, tables))  # which both the other terms contain
    of_images = max(0.0, gaps.var(ddof=1) / count - interaction)
    variance = sum(of_seeds) + of_images
    p_alike = p_within(gaps, margin)  # allows for rare large gaps, which Student's test doesn't
    if variance < ROUNDING**2:
        low, high = (scale * end for end in paired_interval(gaps / scale))
        p = least_p if abs(mean) > ROUNDING else 1
        return Difference(count, mean, low, high, p, mean, seeds, p_alike=p_alike)

    # Satterthwaite's degrees of freedom.
    shares = [(v / variance) ** 2 / (len(t) - 1) for v, t in zip(of_seeds, tables, strict=True)]
    freedom = 1 / (sum(shares) + (of_images / variance) ** 2 / (count - 1))
    spread = float(stats.t.isf(level() / 2, freedom) * np.sqrt(variance))
    p = max(least_p, float(2 * stats.t.sf(abs(mean) / np.sqrt(variance), freedom)))
    seed_share = max(0.0, sum(of_seeds) - interaction) / variance
    low, high = max(-scale, mean - spread), min(scale, mean + spread)
    of_margin = 2 * stats.t.sf(max(0, margin - abs(mean)) / np.sqrt(variance), freedom)
    p_alike = max(p_alike, float(of_margin))
    return Difference(count, mean, low, high, p, mean, seeds, seed_share, p_alike=p_alike)


def _interaction(table: NDArray[np.float64]) -> float:
    seeds, images = table.shape
    residuals = table - table.mean(axis=0) - table.mean(axis=1, keepdims=True) + table.mean()
    return float((residuals**2).sum() / ((seeds - 1) * (images - 1) * seeds * images))


def capped(*sides: Side) -> list[Side]:
    """Give each failed search the largest value that any search reached, so that means exist."""
    found = [each[np.isfinite(each)].max() for side in sides for each in side.values()]
    most = pd.Series(found, dtype=float).max()
    return [{key: each.replace(np.inf, most) for key, each in side.items()} for side in sides]
