"""Notices labels that can't be the model's: accuracy at chance level, or classes mixed up."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.stats import binomtest

from brittle.analysis.statistics import wilson

Classes = NDArray[np.int64]


def chance_diagnosis(labels: Sequence[int], predictions: Sequence[int], outputs: int) -> str:
    """Say what looks wrong and its likely cause, or nothing if the images show no fault."""
    truth, guess = np.asarray(labels), np.asarray(predictions)
    score = f"It gets {(truth == guess).sum()} of {len(truth)} clean images right"
    if at_chance(truth, guess, outputs):
        return f"{score}, no better than chance. {_cause(truth, guess)}"
    # A shuffle that leaves some classes in place scores above chance.
    return f"{score}. {_cause(truth, guess)}" if _permuted(truth, guess) else ""


def at_chance(truth: Classes, guess: Classes, outputs: int) -> bool:
    count, right = len(truth), int((truth == guess).sum())
    # What these predictions would score if they were dealt to the images at random.
    dealt = float((truth[:, None] == guess[None, :]).mean())
    # When one class dominates, that is high for any good model: then guessing evenly is chance.
    chance = min(dealt, 1 / (len(set(truth)) if len(set(truth)) > 1 else outputs))
    if count < 5 or wilson(right, count)[1] >= (1 + chance) / 2:
        return False
    return right / count < chance + 0.05 or binomtest(right, count, chance, "greater").pvalue > 0.01


def _permuted(truth: Classes, guess: Classes) -> bool:
    """Whether each label's images go to one output, which is mostly not the label's own."""
    table = pd.crosstab(truth, guess)
    table = table[table.sum(axis=1) > 2]
    if (count := table.to_numpy().sum()) < 15:
        return False
    consistent = table.max(axis=1).groupby(table.idxmax(axis=1)).max().sum()
    right = (truth == guess)[np.isin(truth, table.index)].sum()
    return bool(consistent >= 0.75 * count and right < 0.7 * consistent)


def _cause(truth: Classes, guess: Classes) -> str:
    if len(set(guess)) == 1 < len(set(truth)):
        return (
            "It gives every image the same class: check its weights, normalisation and size, and "
            "that a single output is a logit, not a probability."
        )
    for shift, change in ((-1, "subtracted from"), (1, "added to")):
        if (share := float((truth + shift == guess).mean())) > 0.55:
            return f"The labels look shifted by one: with 1 {change} each, it gets {share:.0%}."
    if _permuted(truth, guess):
        return "Its classes look permuted: list its 'classes' in their true order."
    return "Check that the labels belong to these images, and its classes and normalisation."
