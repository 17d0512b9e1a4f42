"""How often `brittle check --against` passes simulated results whose true change is known."""

from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from brittle.analysis.gate.checks import Check
from brittle.analysis.gate.points import Point
from brittle.analysis.gate.rules import read_rule
from brittle.analysis.gate.thresholds import max_drop
from brittle.core.records import Description

CLEAN = Description(study="clean", kind="clean", title="Clean", method="")
DEFAULT = read_rule({"against": "old"})
SIZES = (20, 200, 1000)
TRIALS = 10_000
JUST = 1e-4
CONDITIONS, ACCURACY = 15, 0.8
FALLS = ("a few lose all", "all lose a little", "most gain and a few lose all", "unrelated")


def point(right: ArrayLike) -> Point:
    return Point("m", CLEAN, pd.Series(right, dtype=float))


def gate(now: ArrayLike, before: ArrayLike, allowed: float) -> Check:
    return max_drop(point(now), point(before), allowed, DEFAULT.confident, Path("old"))


@cache
def counted(lost: int, gained: int, same: int, allowed: float) -> Check:
    counts = (lost, gained, same)
    return gate(np.repeat([0, 1, 1], counts), np.repeat([1, 0, 1], counts), allowed)


def simulated(size: int, lost: float, gained: float, allowed: float, draws: int) -> list[Check]:
    """Check samples in which each image is lost or gained with these chances."""
    tables = np.random.default_rng(0).multinomial(size, [lost, gained, 1 - lost - gained], draws)
    return [counted(*table, allowed) for table in tables]


def corrupted(kind: str, size: int, fall: float, allowed: float, draws: int) -> list[Check]:
    """Check samples in which each image has a share of its conditions right."""
    rng, checks = np.random.default_rng(0), []
    for _ in range(draws):
        before = rng.binomial(CONDITIONS, ACCURACY, size)
        kept, better = 1 - fall / ACCURACY, ACCURACY + 0.05
        if kind == "a few lose all":
            now = before * (rng.random(size) < kept)
        elif kind == "all lose a little":
            now = rng.binomial(before, kept)
        elif kind == "most gain and a few lose all":
            spared = rng.random(size) < (ACCURACY - fall) / better
            now = rng.binomial(CONDITIONS, better, size) * spared
        else:
            now = rng.binomial(CONDITIONS, ACCURACY - fall, size)
        checks.append(gate(now / CONDITIONS, before / CONDITIONS, allowed))
    return checks


def passing(checks: list[Check]) -> float:
    return float(np.mean([check.result == "pass" for check in checks]))


def main() -> None:
    def show(case: str, rates: list[float]) -> None:
        print(f"{case:<62}", *(f"{rate:7.1%}" for rate in rates), flush=True)

    print(f"{'Passes, by the number of images':<62}", *(f"{size:7}" for size in SIZES))
    for allowed, gained in product((DEFAULT.max_drop, 0.02, 0.1), (0, 0.01, 0.1, 0.3)):
        lost = gained + allowed + JUST
        rates = [passing(simulated(size, lost, gained, allowed, TRIALS)) for size in SIZES]
        show(f"a fall just over {allowed}, with {gained:.0%} gained", rates)
    for kind in FALLS:
        rates = [passing(corrupted(kind, size, 0.05 + JUST, 0.05, 1000)) for size in SIZES]
        show(f"corruptions just over 0.05: {kind}", rates)
    for each in (0, 0.005, 0.025):
        rates = [passing(simulated(size, each, each, DEFAULT.max_drop, TRIALS)) for size in SIZES]
        show(f"no fall, with {2 * each:.0%} of the images differing", rates)

    limits = (0.01, 0.02, 0.03, 0.05)
    print(f"\n{'Images asked for, by --max-drop':<62}", *(f"{limit:7}" for limit in limits))
    for each in (0, 1, 2, 4):
        needed = [counted(each, each, 40 - 2 * each, limit).images_needed for limit in limits]
        print(
            f"{f'no fall, with {each / 20:.0%} of the images differing':<62}",
            *(f"{n:7}" for n in needed),
        )


if __name__ == "__main__":
    main()
