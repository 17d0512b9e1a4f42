"""Whether a model's confidence matches its accuracy: the calibration error of Guo et al., 2017."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from brittle.analysis.curves import scored
from brittle.analysis.statistics import critical_z, wilson
from brittle.analysis.summary import Value, share_of

BINS = 15
CONFIDENT = 0.9


@dataclass(frozen=True)
class Calibration:
    """Sums over answers, for each bin of confidence. An image under k conditions weighs 1/k."""

    count: NDArray[np.float64]
    right: NDArray[np.float64]
    confidence: NDArray[np.float64]
    squared_gap: NDArray[np.float64]  # between being right and the confidence
    confident_errors: NDArray[np.float64]

    def values(self) -> Iterator[Value]:
        yield self.error()
        if wrong := (self.count - self.right).sum():
            yield share_of("confident_errors", self.confident_errors.sum(), wrong, wrong)

    def error(self) -> Value:
        """The expected calibration error. Its lower end allows for noise, which inflates it."""
        images = self.count.sum()
        value = np.abs(self.right - self.confidence).sum() / images
        # One more answer that is as wrong as can be, since a small sample may have missed those.
        spread = critical_z() * np.sqrt(self.squared_gap.sum() + 1) / images
        from_noise = np.sqrt(2 / np.pi * self.squared_gap).sum() / images
        low, high = max(0, value - from_noise - spread), min(1, value + spread)
        return Value("ece", value, low, high, round(images))

    def reliability(self) -> pd.DataFrame:
        """For each bin that has answers: the mean confidence as `x`, and the accuracy."""
        bins = zip(self.confidence, self.right, self.count, strict=True)
        rows = [(total / n, right / n, *wilson(right, n), n) for total, right, n in bins if n]
        return pd.DataFrame(rows, columns=["x", "value", "low", "high", "n"])


def calibration(right: NDArray[np.float64], confidence: NDArray[np.float64]) -> Calibration | None:
    """Bin the answers. None unless every one of them has a confidence."""
    answered = ~np.isnan(right)
    if not answered.any() or np.isnan(confidence[answered]).any():
        return None
    return Calibration(*_sums(right[answered], confidence[answered]))


def pooled_calibration(
    parts: Iterable[pd.DataFrame], images: pd.Index, conditions: list[str]
) -> Calibration | None:
    """Bin these images' answers under all these conditions together, from parts of the records."""
    total: dict[int, NDArray[np.float64]] = defaultdict(lambda: np.zeros(BINS))
    for rows in parts:
        rows = scored(rows[(images.get_indexer(rows.image) >= 0) & rows.condition.isin(conditions)])
        rows = rows.dropna(subset="correct")
        if rows.confidence.isna().any():
            return None
        for index, sums in enumerate(_sums(rows.correct.to_numpy(), rows.confidence.to_numpy())):
            total[index] += sums / len(conditions)
    return Calibration(*total.values()) if total and total[0].any() else None


def _sums(right: NDArray[np.float64], confidence: NDArray[np.float64]) -> list[NDArray[np.float64]]:
    bins = (np.ceil(confidence * BINS) - 1).clip(0, BINS - 1).astype(int)
    confident_errors = (1 - right) * (confidence >= CONFIDENT)
    terms = (np.ones(len(bins)), right, confidence, (right - confidence) ** 2, confident_errors)
    return [np.bincount(bins, term, BINS).astype(float) for term in terms]
