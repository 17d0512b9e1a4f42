"""About how much more evidence would decide a test that is undecided."""

import math

from scipy import stats

from brittle.analysis.looks import at_look
from brittle.analysis.statistics import Difference, critical_z

POWER = 0.8
MOST = 50  # times the evidence at hand; a gap that needs more can't be told from none


def to_tell(test: Difference, tests: int, look: int) -> str:
    """What it would take to decide a test of a run that has had so many looks."""
    with at_look(look + 1):
        needed = shortfall(test, tests)
    if "seeds" not in needed:  # to add images by hand and test again would spend the 5% twice
        return f"{needed} to tell, with --until-decided"
    with at_look(look):
        return f"{shortfall(test, tests)} to tell"


def shortfall(test: Difference, tests: int = 1, counts: str = "images") -> str:
    """The images or seeds that would show the gap if it is real, as one of so many tests."""
    needed = critical_z(tests) + stats.norm.ppf(POWER)
    shown = stats.norm.isf(min(test.p, 1) / 2)
    if test.may_be_zero:
        shown = min(shown, critical_z())
    if needed**2 > MOST * shown**2:
        seeds_matter = test.seed_share > 0.5 / MOST
        and_seeds = f" and {MOST * test.seeds} seeds a group" if seeds_matter else ""
        return f"over {_rounded(MOST * test.n)} {counts}{and_seeds}"
    factor = (needed / shown) ** 2  # by which the variance must fall

    def more(count: int, share: float, rest: float) -> str:
        return _rounded(count * (share / (1 / factor - rest) - 1))

    of_seeds, of_images = test.seed_share, 1 - test.seed_share
    if of_seeds < 0.5 / factor:
        return f"about {more(test.n, of_images, of_seeds)} more {counts}"
    if of_images < 0.5 / factor:
        return f"about {more(test.seeds, of_seeds, of_images)} more seeds a group"
    return f"about {more(test.n, 1, 0)} more images and {more(test.seeds, 1, 0)} more seeds a group"


def rounded_up(count: float) -> int:
    """The count as a whole number with two significant figures."""
    step: int = 10 ** max(0, len(str(int(count))) - 2)
    return step * math.ceil(count / step)


def _rounded(count: float) -> str:
    return f"{max(2, rounded_up(count)):,}"
