"""Score intervals and tests for a paired change in accuracy, and the sample size that they need.

A score interval takes its variance at the value that it tests, not from the sample. So it allows
for losses that a small sample has missed, which Wald's interval and its variants don't.
"""

import math

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, special, stats

from brittle.analysis.power import POWER, rounded_up
from brittle.analysis.statistics import critical_z

Values = NDArray[np.float64]
INSIDE = 1e-10  # keeps a root's bracket off the poles at its ends


def lower_end(changes: Values) -> float:
    """The lower end of a 95% interval for the mean of paired differences from -1 to 1.

    With differences of -1, 0 and 1 this is Tango's interval (1998). Negate them for the upper end.
    """
    mean = float(changes.mean())
    if mean <= -1 + 2 * INSIDE:
        return -1.0

    def excess(tested: float) -> float:
        return _squared_score(changes, tested) - critical_z() ** 2

    return float(optimize.brentq(excess, -1 + INSIDE, mean - INSIDE))


def p_within(changes: Values, margin: float) -> float:
    """Two one-sided tests that the mean lies within ± margin, as a two-sided p-value."""
    if abs(changes.mean()) >= margin - INSIDE:
        return 1.0
    weaker = min(_squared_score(each, -margin) for each in (changes, -changes))
    return float(2 * special.ndtr(-math.sqrt(weaker)))


def _squared_score(changes: Values, tested: float) -> float:
    return len(changes) * (float(changes.mean()) - tested) * _multiplier(changes, tested)


def null_variance(changes: Values, tested: float) -> float:
    """The variance of the likeliest distribution on -1 to 1 that has the lower mean `tested`."""
    return (float(changes.mean()) - tested) / _multiplier(changes, tested)


def _multiplier(changes: Values, tested: float) -> float:
    """The Lagrange multiplier of the likelihood's maximum, given that the mean is `tested`."""
    centred, most = changes - tested, (1 - INSIDE) / (1 + tested)

    def slope(multiplier: float) -> float:
        return float((centred / (1 + multiplier * centred)).sum())

    # At `most`, the distribution puts the rest of its weight on -1, which no image need have shown.
    return most if slope(most) >= 0 else float(optimize.brentq(slope, 0, most))


def sample_size(gap: float, null_variance: float, variance: float) -> int:
    """How many images let a score test show this gap four times in five, rounded up."""
    spread = critical_z() * math.sqrt(null_variance) + stats.norm.ppf(POWER) * math.sqrt(variance)
    return rounded_up((spread / gap) ** 2)
