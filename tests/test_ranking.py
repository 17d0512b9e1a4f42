"""A ranking names a winner only from a like-for-like test, and says what it is about."""

import pytest
import torch
from toys import Wrapped, convnet, headlines, labelled, linear, run, value

from brittle.distortions.alexnet import EXTRA, STANDARD

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

MODEL = linear()
DATA = labelled(MODEL, 60)
# The same function, with a gradient that points the wrong way.
TWIN = Wrapped(MODEL, lambda net, x: net(2 * x.detach() - x))
SHARED = {"transfer": {}, "universal": {"universal.batches": 3}}


@pytest.mark.parametrize("study", SHARED)
def test_two_models_are_not_ranked_on_each_others_examples(study, no_remedies):
    results = run({"m": MODEL, "twin": TWIN}, DATA, study, settings=SHARED[study])
    tests = results.comparisons.query("study == @study")
    assert set(tests.metric) == {"accuracy"}
    assert set(tests.better) == {"cannot tell"}
    headline = results.verdict.splitlines()[-1]
    assert headline.startswith("Cannot tell which model is least accurate under")
    assert "made on a third model" in headline


@pytest.mark.parametrize("study", SHARED)
def test_a_pair_is_tested_on_the_sources_that_are_neither_of_them(study, no_remedies):
    models = {"m": MODEL, "twin": TWIN, "other": convnet(2)}
    results = run(models, DATA[0], study, settings=SHARED[study])
    right = results.records.query("study == @study").groupby(["model", "source"]).correct.mean()
    tests = results.comparisons.query("study == @study and metric == 'mean_accuracy'")
    assert len(tests) == 3
    for test in tests.itertuples():
        (third,) = models.keys() - {test.model_a, test.model_b}
        gap = right[test.model_a, third] - right[test.model_b, third]
        assert test.difference == pytest.approx(gap)
    assert tuple(tests.iloc[0][["model_b", "difference", "better"]]) == ("twin", 0, "cannot tell")


def test_a_white_box_attack_against_a_transferred_one_names_no_winner():
    results = run({"a": MODEL, "b": linear(seed=1)}, DATA[0], "transfer", eps=0.02)
    tests = results.comparisons.query("study == 'transfer'").set_index("source")
    assert tests.difference["a"] < -0.5 and tests.difference["b"] > 0.5
    assert (tests.p_adjusted < 0.001).all()
    assert set(tests.better) == {"cannot tell"}
    assert tests.warning.str.contains("made on one of the two").all()


def corrupted(names):
    settings = {"names": names, "severities": 5, "baseline": "m"}
    settings = {f"corruptions.{key}": setting for key, setting in settings.items()}
    results = run({"m": MODEL}, DATA, "corruptions", settings=settings)
    rows = results.summary.query("study == 'corruptions'").set_index("condition")
    each = results.records.query("study == 'corruptions'").groupby("condition").correct.mean()
    (mce,) = rows.query("metric == 'mce'").index
    return rows.query("metric == 'mean_accuracy'").value[""], each, mce, " ".join(results.notes)


def test_the_mean_over_some_corruptions_includes_the_extra_ones():
    mean, each, mce, notes = corrupted("contrast,saturate,speckle_noise")
    assert mean == pytest.approx(each.mean())
    assert mean != pytest.approx(each["contrast/5"])
    assert "1 of its 15 corruptions, and 2 extra" in mce
    assert "leave out" not in notes


def test_the_mean_over_all_corruptions_is_imagenet_cs_and_says_so():
    mean, each, mce, notes = corrupted("all")
    assert mean == pytest.approx(each[[f"{name}/5" for name in STANDARD]].mean())
    assert mean != pytest.approx(each.mean())
    assert "of its 15" not in mce
    assert all(name in notes.partition("leave out")[2] for name in EXTRA)


def test_each_headline_names_its_norm_if_the_run_has_two():
    models = {"a": MODEL, "b": MODEL}
    assert headlines(run(models, DATA, "fgsm,deepfool")) == [
        "L∞: Cannot tell which model breaks first",
        "L2: Cannot tell which model breaks first",
        "L2: Cannot tell which model takes the smallest change to fool",
        "Cannot tell which model is least accurate under all the threats together",
    ]
    lines = run(models, DATA, "deepfool,universal", settings=SHARED["universal"]).verdict
    assert [line.partition(":")[0] for line in lines.splitlines()] == ["L2", "L2", "L∞"]
    assert headlines(run(models, DATA, "fgsm")) == ["Cannot tell which model breaks first"]


def test_a_model_called_cannot_tell_wins_only_what_it_has_won(no_remedies):
    tied = run({"cannot tell": MODEL, "b": MODEL}, DATA, "fgsm")
    assert headlines(tied) == ["Cannot tell which model breaks first"]
    assert set(tied.comparisons.better) == {""}
    assert "agree on all" in tied.verdict and "images to tell" not in repr(tied)
    ahead = run({"cannot tell": TWIN, "b": MODEL}, DATA, "fgsm", eps=0.02)
    assert ahead.verdict.startswith("b breaks first. cannot tell holds longest.")
    assert "cannot tell is ahead of b" in repr(ahead)


def test_clean_errors_alone_give_no_accuracy_and_no_winner(command, no_remedies):
    def too_far(model, images, labels, eps):
        return images + 2 * eps if model(images).abs().max() < 100 else images

    images, labels = DATA
    data = (images, torch.cat([1 - labels[:12], labels[12:]]))
    given = {"attacks": {"mine": too_far}, "eps": "8/255"}
    results = run({"m": MODEL}, data, (), out="run", **given)
    assert results.verdict == "m is right on 80.0% of clean images."
    rows = results.summary.query("study != 'clean' and metric.str.contains('accuracy|error')")
    assert set(rows.study) == {"mine", "worst_case"}
    assert rows.value.isna().all() and (rows.n == 0).all()
    code, out, _ = command("check", "run", "--min-accuracy", 0, "--allow", "invalid")
    assert (code, "8/255: no accuracy" in out) == (3, True)

    def knows_the_labels(_, x):
        nearest = torch.cdist(x.flatten(1), images.flatten(1)).argmin(1)
        return 200 * torch.eye(2)[data[1][nearest]] + 0 * x.sum()

    both = run({"m": MODEL, "sure": Wrapped(MODEL, knows_the_labels)}, data, (), **given)
    assert value(both, "mine", "accuracy", "sure") == [1]
    assert set(both.comparisons.study) == {"clean"}
    assert both.verdict.startswith("Cannot tell")


def test_a_search_that_always_meets_nan_gives_no_distance(no_remedies):
    images, labels = DATA
    broken = Wrapped(MODEL, lambda net, x: net(x) + (0 * x.sum((1, 2, 3))[:, None]).sqrt())
    results = run(broken, (images, torch.cat([1 - labels[:12], labels[12:]])), "deepfool")
    rows = results.summary.query("study != 'clean' and metric.str.contains('accuracy|distance')")
    assert {"accuracy", "mean_distance"} <= set(rows.metric)
    assert rows.value.isna().all()
