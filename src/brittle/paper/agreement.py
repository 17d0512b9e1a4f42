"""Whether the measured values agree with the published ones."""

import numpy as np
import pandas as pd

from brittle.analysis.statistics import ALPHA

UNLISTED_SAMPLE = {2: 100, 3: 100}  # these tables rest on so many images, which the paper omits
RULE = (
    "A value agrees if the paper's lies in its 95% interval, so few images make agreement easy. "
    "Values that share their images tend to miss together."
)
WIDENED = (
    "The paper used 100 images that it doesn't list, so its value has a sampling error too. The "
    "test of agreement widens the interval to allow for that."
)


def agrees(values: pd.DataFrame) -> pd.Series:
    """Test each measured value. One with a note departs from the paper, and gets no answer."""
    widening = np.sqrt(1 + values.n / values.table.map(UNLISTED_SAMPLE)).fillna(1)
    low = values.value - widening * (values.value - values.low)
    high = values.value + widening * (values.high - values.value)
    inside = values.published.between(low - 1e-9, high + 1e-9)
    return inside.astype("boolean").where(values.value.notna() & (values.note == ""))


def headline(values: pd.DataFrame) -> str:
    tested, agreeing = values.agrees.count(), values.agrees.sum()
    if not tested:
        return f"None of the paper's {len(values)} values was measured as the paper did."
    return (
        f"{tested} of the paper's {len(values)} values {'was' if tested == 1 else 'were'} "
        f"measured, and {agreeing} {'agrees' if agreeing == 1 else 'agree'}. If chance were the "
        f"only difference, about {(1 - ALPHA) * tested:.0f} would agree at 95%."
    )


def details(values: pd.DataFrame) -> list[str]:
    """Say how close the values are, and how many are not counted."""
    lines, tested = [], values[values.agrees.notna()]
    if len(tested):
        fewest, most = tested.n.min(), tested.n.max()
        count = f"{fewest:,}" if fewest == most else f"{fewest:,} to {most:,}"
        lines.append(f"Each rests on {count} image{'' if most == 1 else 's'}.")
    if len(shares := tested[tested.metric.str.endswith("%")]):
        lines.append(
            f"The median percentage is {shares.difference.abs().median():.1f} points from the "
            f"paper's, and the median interval is {(shares.high - shares.low).median():.1f} "
            "points wide."
        )
    if starred := values.value.count() - len(tested):
        lines.append(
            f"Not counted: {starred} marked *, which can't be compared with the paper's, as with "
            "other weights, images or settings."
        )
    return lines
