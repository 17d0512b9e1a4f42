"""Figures that stand side by side, or are combined, rest on the same images and draws."""

import numpy as np
import pytest
import torch
from toys import Wrapped, exact_distances, labelled, linear, run_unreported

from brittle.report.publication import results_table

MODEL = linear()
DATA = labelled(MODEL, 60)
RIGHT = exact_distances(MODEL, *DATA, "linf") > 0.006


def first_images(results, count):
    return results.records.query("study == 'clean'").image[:count].astype(int).to_numpy()


def test_a_union_stands_beside_its_threats_on_the_same_images():
    run_unreported({"m": MODEL}, DATA, "fgsm", eps=0.006, out="run")
    results = run_unreported({"m": MODEL}, DATA, "fgsm", eps={"l2": 1e-4}, limit=5, out="run")
    shared, (row,) = RIGHT[first_images(results, 5)].mean(), results.scorecard.to_dict("records")
    assert shared != RIGHT.mean()
    assert row["union"] == row["worst_case_linf_0.006"] == pytest.approx(shared)
    assert results.metrics["m/worst_case/linf/0.006/accuracy"] == pytest.approx(shared)
    assert results.verdict.count(f"{shared:.1%}") >= 2
    assert f"{RIGHT.mean():.1%}" not in results.verdict
    assert "on the 5 images that all the results share" in repr(results)
    assert "rests on only 5 of the run's 60 images" in results.verdict
    assert "on n = 5 images" in results_table(results._analysis)
    whole = results.summary.query("study == 'worst_case' and metric == 'accuracy'").iloc[0]
    assert (whole.value, whole.n) == (pytest.approx(RIGHT.mean()), 60)


def test_a_model_that_joins_on_fewer_images_is_set_beside_the_others_on_those():
    run_unreported({"a": MODEL}, DATA, "fgsm", eps=0.006, out="run")
    results = run_unreported({"b": MODEL}, DATA, "fgsm", eps=0.006, limit=5, out="run")
    shared = RIGHT[first_images(results, 5)].mean()
    assert list(results.scorecard["worst_case_linf_0.006"]) == pytest.approx([shared] * 2)


def test_a_groups_mean_is_over_the_images_that_all_its_members_have():
    def member(name, scale):
        return {name: {"model": Wrapped(MODEL, lambda net, x: scale * net(x)), "group": "g"}}

    run_unreported(member("a", 1), DATA, "fgsm", eps=0.006, out="run")
    results = run_unreported(member("b", 2), DATA, "fgsm", eps=0.006, limit=5, out="run")
    means = results._analysis.by_group.summary.query("study == 'fgsm' and metric == 'accuracy'")
    assert list(means.value) == pytest.approx([RIGHT[first_images(results, 5)].mean()])


@pytest.mark.usefixtures("no_remedies")
def test_a_model_that_was_attacked_with_fewer_draws_is_not_ranked():
    noisy = Wrapped(MODEL, lambda net, x: net(x + 0.001 * torch.randn_like(x)))
    models = {name: {"model": noisy, "draws": n} for name, n in (("a", 1), ("b", 2), ("c", 2))}
    results = run_unreported(models | {"d": MODEL}, DATA, "fgsm", eps=0.006, limit=5)
    tests = results.comparisons.query("study == 'worst_case'")
    assert set(np.ravel(tests[["model_a", "model_b"]])) == {"b", "c", "d"}
    marks = results.scorecard.set_index("model")["worst_case_linf_0.006_mark"]
    assert marks[marks != ""].to_dict() == {"a": "distrusted"}
    assert any("Give the random models the same 'draws'" in note for note in results.notes)
