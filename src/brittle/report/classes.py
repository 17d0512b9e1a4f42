"""Accuracy by class, and how two models' classes compare."""

from collections.abc import Iterator
from itertools import permutations

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from brittle.report.curves import Curve
from brittle.report.statistics import ALPHA, wilson
from brittle.report.summary import Row, Value, row, share

RESAMPLES = 1000


def image_classes(records: pd.DataFrame, names: dict[str, list[str]]) -> pd.Series:
    """Each image's class, named by the model that has seen most: outputs differ between models."""
    clean = records[records.study == "clean"]
    model = clean.groupby("model", sort=False).size().idxmax()
    short = pd.Series(names[model]).str.partition(",")[0]
    short = short.mask(short.duplicated(keep=False), short + " (" + short.index.astype(str) + ")")
    return clean[clean.model == model].set_index("image").label.map(short)


def class_rows(curve: Curve, classes: pd.Series) -> Iterator[Row]:
    for radius in curve.radii:
        right = pd.DataFrame(
            {model: scores.right[radius] for model, scores in curve.models.items()}
        )
        for model, verdicts in right.items():
            for name, members in verdicts.dropna().groupby(classes):
                yield row(curve, model, share("class_accuracy", members), radius, name)
        for a, b in permutations(right, 2):
            ours, theirs = right[[a, b]].dropna().groupby(classes).mean().to_numpy().T
            if len(ours):
                yield row(curve, a, _similarity(ours, theirs), radius, b)
                yield row(curve, a, _wins(ours, theirs), radius, b)


def _cosine(ours: NDArray[np.float64], theirs: NDArray[np.float64]) -> NDArray[np.float64]:
    lengths = np.linalg.norm(ours, axis=-1) * np.linalg.norm(theirs, axis=-1)
    return np.asarray((ours * theirs).sum(-1) / np.where(lengths > 0, lengths, np.nan))


def _similarity(ours: NDArray[np.float64], theirs: NDArray[np.float64]) -> Value:
    """Undefined if a model has no image right. The interval is a bootstrap over the classes."""
    value, count = float(_cosine(ours, theirs)), len(ours)
    if np.isnan(value):
        return Value("cosine_similarity", value, 0.0, 1.0, count)
    picks = np.random.default_rng(0).integers(count, size=(RESAMPLES, count))
    low, high = np.nanquantile(_cosine(ours[picks], theirs[picks]), [ALPHA / 2, 1 - ALPHA / 2])
    return Value("cosine_similarity", value, min(low, value), max(high, value), count)


def _wins(ours: NDArray[np.float64], theirs: NDArray[np.float64]) -> Value:
    wins, count = int((ours > theirs).sum()), len(ours)
    low, high = wilson(wins, count)
    return Value("classes_won", wins, count * low, count * high, count)
