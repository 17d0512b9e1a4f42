"""Targeted attacks, against the optimum of a linear model."""

from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import optimize
from toys import Wrapped, brief, by_image, distances, labelled, linear, run, slow_but, value

from brittle import BrittleError
from brittle.attacks import ATTACKS
from brittle.attacks.base import Targetable

MODEL = linear(6)
IMAGES, LABELS = DATA = labelled(MODEL, 24)


def targets(results, study, model=None):
    return by_image(results, study, "target", model).iloc[:, 0].astype(int).to_numpy()


def least_distance(image, target, norm):
    """The least change at which the target's logit is at least every other."""
    weight, logits = MODEL[1].weight.detach().numpy(), MODEL(image[None])[0].detach().numpy()
    slopes, gaps = (np.delete(v - v[target], target, 0).astype(float) for v in (weight, logits))
    count = slopes.shape[1]
    if norm == "l2":  # by its dual, which has one unknown a class
        factor = np.linalg.cholesky(slopes @ slopes.T)
        weights, _ = optimize.nnls(factor.T, np.linalg.solve(factor, gaps))
        return np.linalg.norm(slopes.T @ weights)
    if norm == "l1":
        pixels = image.flatten().tolist()
        bounds = [*((0, 1 - x) for x in pixels), *((0, x) for x in pixels)]
        return optimize.linprog(
            np.ones(2 * count), np.c_[slopes, -slopes], -gaps, bounds=bounds
        ).fun
    # With the change as a share of the radius, the inverse of the radius is what is maximised.
    bounds = [*[(-1, 1)] * count, (0, None)]
    return (
        -1
        / optimize.linprog(-np.eye(count + 1)[-1], np.c_[slopes, gaps], 0 * gaps, bounds=bounds).fun
    )


def exact(results, study, norm):
    pairs = zip(IMAGES, targets(results, study), strict=True)
    return np.array([least_distance(*pair, norm) for pair in pairs])


@pytest.mark.parametrize("target", slow_but(["random", "least-likely"], "random"))
@pytest.mark.parametrize(
    ("norm", "radii"), [("linf", [0.01, 0.02, 0.03]), ("l2", [0.1, 0.2, 0.35]), ("l1", [0.5, 1, 2])]
)
def test_the_default_reaches_the_targets_that_a_linear_model_allows(target, norm, radii):
    results = run(MODEL, DATA, "default", norm=norm, eps=radii, target=target)
    expected = exact(results, "strong", norm)[:, None] <= radii
    found = by_image(results, "strong", "hit").to_numpy(bool)
    assert 0.1 < expected.mean() < 0.9
    assert (found <= expected).all() and (found != expected).mean(0).max() <= 1 / 12
    assert value(results, "worst_case", "hit_rate") == pytest.approx(found.mean(0))
    assert list(results.scorecard.filter(regex=r"hit_rate.*\d$").iloc[0]) == pytest.approx(
        found.mean(0)
    )


@pytest.mark.parametrize("study", ["cw", "ddn", "fmn"])
def test_least_distances_to_a_target(study):
    results = run(MODEL, DATA, study, norm="l2", target="random")
    ratio = distances(results, study) / exact(results, study, "l2")
    assert ratio.min() > 0.999 and np.median(ratio) < 1.05


def test_a_wrong_answer_that_is_not_the_target_lowers_the_accuracy_and_is_no_hit():
    results = run(MODEL, DATA, "fgsm", eps=0.02, target="least-likely")
    rows = results.records.query("study == 'fgsm'")
    (hit,), (error,) = (value(results, "fgsm", metric) for metric in ("hit_rate", "error"))
    assert hit == pytest.approx((rows.prediction == rows.target).mean()) and hit < error
    assert any("go by their hit rate" in note for note in results.notes)


@pytest.mark.parametrize(("rule", "rank"), [("runner-up", -2), ("least-likely", 0)])
def test_targets_by_the_clean_logits(rule, rank):
    results = run(MODEL, DATA, "fgsm", target=rule, batch_size=5)
    assert list(targets(results, "fgsm")) == MODEL(IMAGES).argsort(1)[:, rank].tolist()


def test_a_random_target_is_uniform_and_the_same_class_for_every_model():
    names, (images, labels) = list("abcdef"), labelled(MODEL, 600)
    flipped = Wrapped(MODEL, lambda net, x: net(x).flip(1))
    models = {
        "a": {"model": MODEL, "classes": names},
        "b": {"model": flipped, "classes": names[::-1]},
    }
    results = run(models, (images, [names[n] for n in labels]), "fgsm", eps=0.01, target="random")
    found = targets(results, "fgsm", "a")
    assert (found == 5 - targets(results, "fgsm", "b")).all()
    counts = np.bincount((found - labels.numpy()) % 6)
    assert counts[0] == 0 and 90 < counts[1:].min() <= counts.max() < 150


@pytest.mark.parametrize(
    "study",
    slow_but(
        [*(n for n, a in ATTACKS.items() if issubclass(a, Targetable)), "transfer", "universal"],
        *("pgd", "fmn", "square", "boundary", "patch", "transfer", "universal"),
    ),
)
def test_every_targeted_study_reaches_a_named_class_and_leaves_its_images_alone(study):
    norm = next(iter(ATTACKS[study].radii)) if study in ATTACKS else "linf"
    eps = {"linf": 0.2, "l2": 4, "l0": 40, "patch": 0.6, "spatial": 180}[norm]
    how = brief(study) | {f"{study}.eps": eps, "universal.batches": 60}
    how |= {"bandits.queries": 600, "square.queries": 600}
    model = {"m": {"model": MODEL, "classes": list("abcdef")}}
    results = run(model, DATA, study, norm=norm, target="C", settings=how, out="run")
    rows = results.records.query("study == @study and source in ('', 'm')")
    own = rows.label == 2
    assert (rows.target == 2).all() and rows.hit[own].isna().all() and own.any()
    hits = results.summary.query("study == @study and metric == 'hit_rate'").iloc[0]
    assert hits.n == (~own).sum() and hits.value == pytest.approx(
        (rows.prediction[~own] == 2).mean()
    )
    assert hits.value > 0.6
    assert "reached the target" in Path("run/report.html").read_text(encoding="utf-8")


def test_an_exported_example_is_a_hit():
    results = run(MODEL, DATA, "pgd", eps=0.02, target="random", export=True, out="run")
    rows = results.records.query("study == 'pgd'")
    assert list(rows.file != "") == list(rows.hit == 1) and 0 < rows.hit.mean() < 1
    for row in rows.query("hit == 1").itertuples():
        assert MODEL(torch.from_numpy(np.load(f"run/{row.file}"))[None]).argmax() == row.target


@pytest.mark.parametrize(
    ("study", "target", "message"),
    [
        ("deepfool", "random", "deepfool has no targeted form"),
        ("autoattack", "random", "autoattack has no targeted form"),
        ("transfer", "runner-up", "its own runner-up"),
        ("universal", "random", "Name its class"),
        ("corruptions", "random", "reaches no attack"),
        ("pgd", "runnerup", "Did you mean 'runner-up'"),
        ("pgd", 6, "no class '6'"),
    ],
)
def test_a_target_with_no_meaning_is_refused(study, target, message):
    with pytest.raises(BrittleError, match=message):
        run(MODEL, DATA, study, target=target, out="run")
    assert not Path("run/run.json").exists()


def test_a_folder_keeps_its_target():
    run(MODEL, DATA, "fgsm", target=0, out="run")
    for other in (None, "random"):
        with pytest.raises(BrittleError, match="same --target"):
            run(MODEL, DATA, "fgsm", target=other, out="run")


def test_a_random_target_outside_the_data_is_the_same_class_for_every_model():
    names, few = list("abcdef"), LABELS < 2
    models = {
        "a": {"model": MODEL, "classes": names},
        "b": {"model": Wrapped(MODEL, lambda net, x: net(x).flip(1)), "classes": names[::-1]},
    }
    data = IMAGES[few], [names[label] for label in LABELS[few]]
    results = run(models, data, "fgsm", eps=0.01, target="random")
    found = targets(results, "fgsm", "a")
    assert (found == 5 - targets(results, "fgsm", "b")).all() and found.max() > 1


def test_targeted_attacks_alone_do_not_pass_a_gate(command):
    run(MODEL, DATA, eps=0.001, target="random", out="run")
    check = "check", "run", "--min-accuracy", 0.1
    assert (command(*check)[0], command(*check, "--allow", "targeted")[0]) == (3, 0)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize("later", [False, True])
@pytest.mark.parametrize(
    ("other", "target", "message"),
    [("more", "random", "different numbers of classes"), ("flipped", 1, "'b' for a|'e' for b")],
)
def test_models_that_would_not_share_their_targets_are_refused(other, target, message, later):
    names = list("abcdef")
    others = {
        "more": (lambda net, x: torch.cat([net(x), net(x)[:, :1] - 9], 1), [*names, "g"]),
        "flipped": (lambda net, x: net(x).flip(1), names[::-1]),
    }
    first = {"a": {"model": MODEL, "classes": names}}
    second = {"b": {"model": Wrapped(MODEL, others[other][0]), "classes": others[other][1]}}
    given = {"data": (IMAGES, [names[n] for n in LABELS]), "target": target, "out": "run"}
    if later:
        run(first, studies="fgsm", **given)
    with pytest.raises(BrittleError, match=message):
        run(second if later else first | second, studies="fgsm", **given)


@pytest.mark.parametrize("classes", [None, list("abcdef")])
def test_a_target_number_is_the_models_own_among_restricted_classes(classes):
    few = torch.isin(LABELS, torch.tensor([0, 2, 3, 5]))
    labels = [classes[n] for n in LABELS[few]] if classes else LABELS[few]
    given = {"m": {"model": MODEL, "classes": classes}}, (IMAGES[few], labels), "fgsm"
    assert set(targets(run(*given, target=3, restrict_classes=True), "fgsm")) == {2}
    with pytest.raises(BrittleError, match="no class '1' among the data's"):
        run(*given, target=1, restrict_classes=True)
