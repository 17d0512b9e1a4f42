"""Accuracy by class, against the closed form."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cosine
from toys import exact_distances, labelled, linear, pixels, run, value

from brittle import BrittleError

NAMES = ["ant", "bee", "cow"]


def by_class(results, model):
    rows = results.summary.query("metric == 'class_accuracy' and model == @model")
    return rows.set_index("condition").value


def test_classes_their_ranking_and_the_models_similarity():
    a, b = linear(3), linear(3)
    b[1].bias.data[0] += 0.03  # favours the ants
    images, labels = labelled(a, 150)
    labels = [NAMES[label] for label in labels]
    b[1].weight.data, b[1].bias.data = b[1].weight.data.flip(0), b[1].bias.data.flip(0)
    models = {"a": {"model": a, "classes": NAMES}, "b": {"model": b, "classes": NAMES[::-1]}}
    results = run(models, (images, labels), "classwise", eps=0.004, out="run")

    records = results.records.query("study == 'classwise'")
    truth = records.image.astype(int).map(labels.__getitem__)
    ours, theirs = records.correct.groupby([records.model, truth]).mean().unstack().to_numpy()
    assert list(by_class(results, "a")[NAMES]) == list(ours)
    assert list(by_class(results, "b")[NAMES]) == list(theirs)
    assert value(results, "classwise", "cosine_similarity") == pytest.approx(
        [1 - cosine(ours, theirs)] * 2
    )
    assert value(results, "classwise", "classes_won") == [2, 1]
    table = Path("run/tables/classwise-linf-classes.md").read_text(encoding="utf-8")
    assert sorted(NAMES, key=table.index) == [NAMES[i] for i in np.argsort(-(ours + theirs))]
    assert not results.notes


def test_two_classes_have_their_exact_accuracy_and_small_ones_a_caution():
    model = linear()
    images, labels = labelled(model, 30)
    results = run({"m": model}, (images, labels), "classwise", eps=0.005)
    exact = (
        pd.Series(exact_distances(model, images, labels, "linf") > 0.005)
        .groupby(labels.numpy())
        .mean()
    )
    assert list(by_class(results, "m")) == list(exact)
    assert any("fewer than 20 images" in note for note in results.notes)


def test_it_needs_labels():
    with pytest.raises(BrittleError, match="needs labelled images"):
        run(linear(), pixels(4), "classwise")
