"""Accuracy by class, and how two models' classes compare."""

from collections import Counter
from collections.abc import Iterator
from itertools import permutations

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from brittle.analysis.curves import Curve
from brittle.analysis.statistics import bootstrap, wilson
from brittle.analysis.summary import Row, Value, row, share
from brittle.store.manifest import Manifest
from brittle.store.run import RunStore


def class_names(store: RunStore, model: str, outputs: int) -> list[str]:
    """The first name of each output, or its number if classes.json lacks it."""
    names = [name.partition(",")[0] for name in store.class_names().get(model, [])]
    return [*names, *map(str, range(len(names), outputs))]


def image_classes(clean: pd.DataFrame, store: RunStore, manifest: Manifest) -> pd.Series:
    """Name each image's class, using the labels of the model that has seen the most images."""
    model = clean.groupby("model", sort=False).size().idxmax()
    names = pd.Series(_distinct_names(store, model, manifest.models[model].outputs))
    return clean[clean.model == model].set_index("image").label.map(names)


def output_names(
    clean: pd.DataFrame, store: RunStore, manifest: Manifest, classes: pd.Series
) -> dict[str, list[str]]:
    """Each model's name for each output. A class of the data has one name for all the models."""
    names = {name: _distinct_names(store, name, m.outputs) for name, m in manifest.models.items()}
    if manifest.data.labelled:
        for first in clean.dropna(subset="label").drop_duplicates(["model", "label"]).itertuples():
            if first.image in classes:
                names[first.model][int(first.label)] = classes[first.image]
    return names


def _distinct_names(store: RunStore, model: str, outputs: int) -> list[str]:
    names = class_names(store, model, outputs)
    counts = Counter(names)
    return [f"{name} ({n})" if counts[name] > 1 else name for n, name in enumerate(names)]


def class_rows(curve: Curve, classes: pd.Series) -> Iterator[Row]:
    for radius in curve.radii:
        right = pd.DataFrame({m: scores.right[radius] for m, scores in curve.models.items()})
        for model, results in right.items():
            for name, members in results.dropna().groupby(classes):
                yield row(curve.description, model, share("class_accuracy", members), radius, name)
        for a, b in permutations(right, 2):
            ours, theirs = right[[a, b]].dropna().groupby(classes).mean().to_numpy().T
            if len(ours):
                yield row(curve.description, a, _similarity(ours, theirs), radius, b)
                yield row(curve.description, a, _wins(ours, theirs), radius, b)


def _similarity(ours: NDArray[np.float64], theirs: NDArray[np.float64]) -> Value:
    """The cosine of two models' class accuracies, with a bootstrap interval over the classes."""

    def cosine(weights: NDArray[np.float64]) -> NDArray[np.float64]:
        lengths = np.sqrt((weights @ ours**2) * (weights @ theirs**2))
        return np.asarray(weights @ (ours * theirs) / np.where(lengths, lengths, np.nan))

    if not (ours.any() and theirs.any()):
        return Value("cosine_similarity", np.nan, 0.0, 1.0, len(ours))
    return Value("cosine_similarity", *bootstrap(cosine, len(ours)), len(ours))


def _wins(ours: NDArray[np.float64], theirs: NDArray[np.float64]) -> Value:
    wins, count = int((ours > theirs).sum()), len(ours)
    low, high = wilson(wins, count)
    return Value("classes_won", wins, count * low, count * high, count)
