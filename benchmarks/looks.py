"""How often `--until-decided` is wrong, and how many images it takes, on simulated models.

Each image has a difficulty. A model follows it with the chance `alike`, and otherwise is right or
wrong by a draw of its own. The tests, their corrections, the looks and the stop are Brittle's.
"""

import argparse
from collections.abc import Sequence
from functools import cache
from itertools import combinations, product

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import stats

from brittle.analysis.comparisons import (
    Doubts,
    PairedTest,
    corrected,
    paired_test,
    tabulated,
    with_winners,
)
from brittle.analysis.grids import OVERALL
from brittle.analysis.looks import MARGIN, at_look, next_look
from brittle.analysis.power import POWER
from brittle.analysis.statistics import ALPHA, Difference, Z
from brittle.core.records import Description

CLEAN = Description(study="clean", kind="clean", title="Clean", method="")
IMAGES = 10_000
OUTSIDE = MARGIN + 1e-4


def outcomes(accuracies: Sequence[float], alike: float) -> tuple[NDArray, NDArray]:
    """Every pattern of right and wrong answers to one image, and the chance of each."""
    patterns = np.array(list(product((0, 1), repeat=len(accuracies))))
    edges = np.unique([0, *accuracies, 1])
    chances = np.zeros(len(patterns))
    for difficulty, width in zip(edges[:-1], np.diff(edges), strict=True):
        right = alike * (difficulty < np.array(accuracies)) + (1 - alike) * np.array(accuracies)
        chances += width * np.where(patterns, right, 1 - right).prod(axis=1)
    return patterns, chances / chances.sum()


@cache
def tested(won: int, lost: int, images: int) -> Difference | None:
    gaps = np.repeat([1.0, -1.0, 0.0], [won, lost, images - won - lost])[:, None]
    return paired_test(gaps, np.zeros_like(gaps), MARGIN)


def simulate(accuracies: Sequence[float], alike: float, runs: int) -> pd.DataFrame:
    """For each run: its images, whether any verdict is wrong, and whether all were reached."""
    rng, (patterns, chances) = np.random.default_rng(0), outcomes(accuracies, alike)
    pairs = list(combinations(range(len(accuracies)), 2))
    gaps = np.array([patterns[:, a] - patterns[:, b] for a, b in pairs]).T
    counts, going, ends = np.zeros((runs, len(patterns)), int), np.arange(runs), []
    images = look = 0
    while len(going):
        before, images, look = images, min(next_look(images), IMAGES), look + 1
        counts += rng.multinomial(images - before, chances, runs)
        won, lost = counts @ (gaps > 0), counts @ (gaps < 0)
        with at_look(look):
            table = tabulated(
                PairedTest(CLEAN, OVERALL, "accuracy", a, b, tested(*its, images))
                for run in going
                for (a, b), *its in zip(pairs, won[run], lost[run], strict=True)
            )
            table["study"] = np.repeat(going, len(pairs))  # each run is corrected by itself
            table = with_winners(corrected(table), Doubts(can_rank=True))
        truth = np.take(accuracies, table.model_a) - np.take(accuracies, table.model_b)
        table["wrong"] = (
            ((table.better == table.model_a) & (truth <= 0))
            | ((table.better == table.model_b) & (truth >= 0))
            | (table.alike & (np.abs(truth) > MARGIN))
        )
        each = table.groupby("study")[["wrong", "is_open"]].any().assign(images=images)
        goes_on = each.is_open & (images < IMAGES)
        ends.append(each[~goes_on])
        going = going[goes_on]
    return pd.concat(ends)


def fixed_designs(accuracies: Sequence[float], alike: float) -> tuple[int, int]:
    """The images for 80% power: of McNemar's exact test, and by Connor's approximation (1987)."""
    patterns, chances = outcomes(accuracies, alike)
    differ, gap = chances @ (patterns[:, 0] != patterns[:, 1]), accuracies[0] - accuracies[1]
    spread = Z * differ**0.5 + stats.norm.ppf(POWER) * (differ - gap**2) ** 0.5
    count = approximate = int(np.ceil((spread / gap) ** 2))
    differing = np.arange(2 * count)
    most_lost = stats.binom.ppf(ALPHA / 2, differing, 0.5) - 1
    power_given = stats.binom.cdf(most_lost, differing, (differ - gap) / 2 / differ)
    while stats.binom.pmf(differing, count, differ) @ power_given < POWER:
        count += 1
    return count, approximate


def errors(runs: int) -> None:
    cases = {
        "2 equal": ([0.6] * 2, runs),
        "2 just outside the margin": ([0.6, 0.6 + OUTSIDE], runs),
        "5 equal": ([0.6] * 5, runs // 4),
        "5, each just outside the next": ([0.6 + step * OUTSIDE for step in range(5)], runs // 4),
        "5, two just outside three": ([0.6] * 3 + [0.6 + OUTSIDE] * 2, runs // 4),
    }
    for (name, (accuracies, count)), alike in product(cases.items(), (0.7, 0.97)):
        ends = simulate(accuracies, alike, count)
        print(
            f"{name}, alike {alike}: wrong in {ends.wrong.mean():.2%} of {count} runs; "
            f"{ends.is_open.mean():.0%} ran out; {ends.images.mean():.0f} images on average",
            flush=True,
        )


def images(runs: int) -> None:
    for alike, gap in product((0, 0.7, 0.97), (0.05, 0.1, 0.2)):
        accuracies = [0.6 + gap / 2, 0.6 - gap / 2]
        ends = simulate(accuracies, alike, runs)
        used, fixed = ends.images.mean(), fixed_designs(accuracies, alike)
        print(
            f"a gap of {100 * gap:g}, alike {alike}: {used:.0f} images against "
            f"{fixed[0]} ({used / fixed[0]:.2f} times), or {fixed[1]} ({used / fixed[1]:.2f}); "
            f"{(~ends.wrong & ~ends.is_open).mean():.1%} of {runs} runs named the winner",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=2000)
    runs = parser.parse_args().runs
    images(runs)
    errors(runs)
