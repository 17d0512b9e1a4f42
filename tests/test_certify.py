"""The study `certify` and the option `smoothing`, from the command to the report and the gate."""

import json
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import torch
from exact import least_margin
from test_bounds import tiny
from torch import nn
from toys import (
    Wrapped,
    by_image,
    convnet,
    exact_distances,
    labelled,
    linear,
    run,
    run_unanalysed,
    run_unreported,
    seeded,
    value,
)

import brittle
from brittle import BrittleError
from brittle.bounds.proof import Proof
from brittle.studies import certify

pytestmark = [
    pytest.mark.usefixtures("few_rounds", "short_probe"),
    pytest.mark.filterwarnings("ignore::UserWarning"),
]

MODEL = linear(3)
DATA = labelled(MODEL, 40)
DATA[1][:2] = (DATA[1][:2] + 1) % 3  # two clean errors
RADII = [0.002, 0.006]
SIGMA = 0.05
SMOOTHED = {"model": linear(), "smoothing": SIGMA}
TWO_CLASSES = labelled(linear(), 30)


def truth(model, data, norm, radii):
    return exact_distances(model, *data, norm)[:, None] > np.array(radii)


@pytest.fixture
def asked(monkeypatch):
    """The radii that each call for a proof was given."""
    calls, prove = [], certify.prove
    monkeypatch.setattr(certify, "prove", lambda *given: calls.append(given[3]) or prove(*given))
    return calls


@pytest.mark.figures
def test_the_bracket_closes_on_a_linear_models_exact_accuracy(asked, command):
    results = run({"m": MODEL}, DATA, "certify", eps=RADII, out="run")
    robust = truth(MODEL, DATA, "linf", RADII)
    assert 0 < robust[:, 1].sum() < robust[:, 0].sum() < 38
    assert (by_image(results, "certify").to_numpy() == robust).all()
    assert len(asked) == robust[:, 0].sum()  # only the survivors
    shares = pytest.approx(list(robust.mean(0)))
    assert value(results, "certify", "proved") == shares == value(results, "worst_case", "accuracy")
    assert value(results, "certify", "open") == [0, 0]
    assert results.metrics["m/certify/linf/0.006/proved"] == robust[:, 1].mean()
    card = pd.read_csv("run/scorecard.csv").iloc[0]
    assert card["proved_linf_0.006"] == card["worst_case_linf_0.006"] == robust[:, 1].mean()
    assert f"is exactly {robust[:, 1].mean():.1%}" in results.verdict
    page = Path("run/report.html").read_text()
    assert "(exact)" in page and "exploit rounding" in page and "float64" in results.methods
    assert Path("run/figures/certify-linf.png").stat().st_size
    assert "wang2021beta" in Path("run/references.bib").read_text()
    assert "& Proved, " in Path("run/tables/results.tex").read_text()

    def check(*flags):
        code, out, _ = command("check", "run", "--study", "certify", "--json", *flags)
        return code, json.loads(out)["checks"]

    share = robust[:, 1].mean()
    code, (passed,) = check("--eps", 0.006, "--min-accuracy", share, "--no-confident")
    assert (code, passed["metric"], passed["value"]) == (0, "proved", share)
    assert check("--min-accuracy", share + 0.01, "--no-confident")[0] == 3
    assert "Fewer images are proved" in check("--min-accuracy", 0.999)[1][0]["text"]


def test_the_proof_is_of_the_normalised_resized_and_restricted_model():
    network = nn.Sequential(nn.Flatten(), seeded(lambda: nn.Linear(75, 5)))
    mean, std = torch.tensor([[0.5, 0.4, 0.6], [0.2, 0.3, 0.1]])[:, :, None, None]

    def whole(pixels):
        small = nn.functional.interpolate(pixels, 5, mode="bilinear", antialias=True)
        return network((small - mean) / std)[:, [0, 2, 3]]

    same = linear(3)
    with torch.no_grad():
        network[1].bias -= network(((0.5 - mean) / std).expand(1, 3, 5, 5))[0]
        same[1].bias.data = whole(torch.zeros(1, 3, 8, 8))[0]
        same[1].weight.data = (whole(torch.eye(192).view(-1, 3, 8, 8)) - same[1].bias).T
    images, labels = data = labelled(same, 30)
    options = {"model": network, "mean": mean.flatten(), "std": std.flatten(), "size": 5}
    given = {"size": 8, "restrict_classes": True, "norm": "l2", "eps": 0.05}
    results = run_unanalysed(
        {"m": options}, (images, torch.tensor([0, 2, 3])[labels]), "certify", **given
    )
    robust = truth(same, data, "l2", [0.05])
    assert 5 < robust.sum() < 25 and (by_image(results, "certify").to_numpy() == robust).all()


def test_open_images_widen_the_band_and_a_higher_effort_tries_only_those(asked, command):
    model = tiny("linear", 1)[0]
    images = seeded(lambda: torch.rand(8, 1, 4, 4))
    data = images, model(images).argmax(1)

    def at(effort, out):
        given = {"eps": 0.25, "out": out, "allow_chance": True}
        return run_unreported(
            {"m": model}, data, "certify", settings={"certify.effort": effort}, **given
        )

    low = at(0, "low")
    states = by_image(low, "certify")[0.25]
    (proved,), (left,), (most,) = (value(low, "certify", m) for m in ("proved", "open", "unbroken"))
    assert left == states.isna().mean() > 0 and proved + left == pytest.approx(most)
    assert f"from {proved:.1%} (proved) to {most:.1%} (unbroken)" in low.verdict
    assert "exactly" not in low.verdict
    asked.clear()
    high = at(500, "low")
    assert len(asked) == states.isna().sum()
    assert value(high, "certify", "proved")[0] > proved
    pd.testing.assert_frame_equal(by_image(high, "certify"), by_image(at(500, "fresh"), "certify"))
    for index in np.flatnonzero(states.isna() & by_image(high, "certify")[0.25].eq(True)):
        assert least_margin(model, images[index], int(data[1][index]), 0.25) > 0
    asked.clear()
    assert at(10, "low").metrics == high.metrics and not asked

    at(0, "none")
    against = "check", "low", "--study", "certify", "--no-confident", "--against"
    assert command(*against, "fresh")[0] == 0
    assert "other proofs" in command(*against, "none")[1]


def test_a_run_resumes_and_grows_with_only_the_new_proofs(asked):
    def records(radii, **given):
        found = run_unanalysed({"m": MODEL}, DATA, "certify", eps=radii, **given)
        return found.records.query("study == 'certify'").reset_index(drop=True)

    expected, whole, prove = records([0.001, *RADII]), len(asked), certify.prove
    asked.clear()

    def interrupted(*given):
        if len(asked) == 5:
            raise KeyboardInterrupt
        return prove(*given)

    with patch.object(certify, "prove", interrupted), pytest.raises(KeyboardInterrupt):
        records(RADII, out="run", limit=20)
    records(RADII, out="run")
    robust = truth(MODEL, DATA, "linf", RADII)[:, 0].sum()
    assert len(asked) == robust
    pd.testing.assert_frame_equal(records(0.001, out="run"), expected)
    assert asked[robust:] == [[0.001]] * (whole - robust)  # a proof serves the smaller radii


def test_an_image_that_is_both_proved_and_broken_stops_the_run(monkeypatch):
    given = {"eps": 0.006, "out": "run"}
    with monkeypatch.context() as faulty:  # it proves every image, broken or not
        faulty.setattr(certify, "prove", lambda *given: Proof(0.006, "ibp"))
        faulty.setattr(certify.Earlier, "example_within", lambda *_: None)
        with pytest.raises(BrittleError, match="both proved and broken for m: Strong"):
            run({"m": MODEL}, DATA, "certify", **given)
    assert not Path("run/report.html").exists()
    with pytest.raises(BrittleError, match="both proved and broken"):
        brittle.load("run")


def test_radii_that_are_added_or_set_for_one_study_reach_both():
    def radii(model, **given):
        rows = run_unanalysed({"m": model}, labelled(model, 6), "certify", **given).records
        return [set(rows.query("study == @name").eps) for name in ("strong", "certify")]

    assert radii(MODEL, settings={"certify.eps": 0.01}, allow_chance=True) == [{0.01}, {0.01}]
    sturdy = linear()
    sturdy[1].bias.data[0] += 1
    strong, proofs = radii(sturdy, allow_chance=True)
    assert strong == proofs and len(proofs) > 5
    smoothed = {"m": {"model": sturdy, "smoothing": 1}}
    rows = run_unanalysed(smoothed, labelled(sturdy, 6), "certify", allow_chance=True).records
    assert rows.query("study == 'certify'").eps.nunique() == 5  # no attack, so none is added


def test_a_model_that_is_lent_or_takes_one_image_at_a_time_is_proved_as_it_is_judged():
    class Uncopied(Wrapped):
        def __deepcopy__(self, memo):
            raise TypeError

    models = {
        "lent": Uncopied(MODEL, lambda net, x: net(x)),
        "alone": Wrapped(MODEL, lambda net, x: net(2 * x - x.mean(0))),  # x itself, in a batch of 1
    }
    results = run_unanalysed(models, DATA, "certify", eps=RADII, batch_size=1)
    for name in models:
        assert (by_image(results, "certify", model=name) == truth(MODEL, DATA, "linf", RADII)).all(
            None
        )


def noisy(network, pixels):
    return network(pixels + 0.01 * torch.randn_like(pixels))


def black_box(pixels):
    return SMOOTHED["model"](torch.as_tensor(pixels)).detach().numpy()


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (nn.Sequential(nn.GELU(), linear()), "uses gelu"),
        (Wrapped(linear(), noisy), "is random"),
        (Wrapped(linear(), lambda net, x: net(x) + 1e-3 * np.random.rand()), "is random"),
        (black_box, "other than by torch"),
        (nn.Sequential(nn.Upsample(224), nn.Conv2d(3, 64, 7), nn.AdaptiveAvgPool2d(1)), "large"),
    ],
    ids=["layer", "random", "random in NumPy", "black box", "large"],
)
def test_a_model_with_no_bounds_is_refused_before_anything_is_written(model, reason):
    with pytest.raises(BrittleError, match=f"for m, which .*({reason}).*'smoothing'"):
        run({"m": model}, TWO_CLASSES, "certify", out="run", allow_chance=True)
    assert not Path("run/run.json").exists()


@pytest.mark.parametrize(
    ("studies", "given", "message"),
    [
        ("pgd", {}, "s is smoothed.*pgd can't attack"),
        ("certify,transfer", {"norm": "l2"}, "transfer can't attack"),
        ("certify", {"norm": "linf"}, "in L2, not in L∞"),
        ("certify", {"norm": "l1"}, "works only in linf or l2"),
        ("certify", {"target": "random"}, "no targeted form"),
        ("certify", {"settings": {"certify.alpha": 0.7}}, "certify.alpha"),
    ],
)
def test_what_cant_be_done_with_a_smoothed_model_is_refused(studies, given, message):
    with pytest.raises(BrittleError, match=message):
        run({"s": SMOOTHED}, TWO_CLASSES, studies, **given)


@pytest.mark.parametrize("smoothing", [0, -1, True, "a", 64])
def test_the_noise_must_be_a_deviation_in_pixels(smoothing):
    with pytest.raises(BrittleError, match="smoothing"):
        run({"s": {"model": linear(), "smoothing": smoothing}}, TWO_CLASSES, "certify")


def test_a_smoothed_linear_model_is_certified_up_to_its_true_radius(command):
    radii = [0.02, 0.06, 0.5]
    results = run({"s": SMOOTHED}, TWO_CLASSES, "certify", eps=radii, out="run")
    distances = exact_distances(linear(), *TWO_CLASSES, "l2")
    certified = by_image(results, "certify", "proved_radius")[0.02].fillna(0).to_numpy()
    assert (certified < distances).all()
    robust = distances[:, None] > radii
    clear = abs(distances[:, None] - radii) > SIGMA / 25  # which 100,000 draws can tell
    proved = by_image(results, "certify").eq(True).to_numpy()
    assert (proved == robust)[clear].all() and clear.mean() > 0.9
    assert value(results, "certify", "proved") == list(proved.mean(0))
    assert by_image(results, "certify", "queries").sum(axis=None) < 30 * 100_000 / 10
    page = Path("run/report.html").read_text()
    for text in (page, results.methods):
        assert "another classifier than the one given" in text and "at most 0.001" in text
    assert "exact" not in results.verdict and "(exact)" not in page
    assert "be certified beyond a radius of 0.187" in page
    assert "cohen2019" in Path("run/references.bib").read_text()
    rule = "--study", "certify", "--norm", "l2", "--eps", 0.02, "--min-accuracy", 0.5
    assert command("check", "run", *rule)[0] == 0

    again = run_unreported({"s": SMOOTHED}, TWO_CLASSES, "certify", eps=radii, out="run")
    pd.testing.assert_frame_equal(again.records, results.records)
    with pytest.raises(BrittleError, match="other weights or options"):
        run({"s": SMOOTHED | {"smoothing": 0.1}}, TWO_CLASSES, "certify", eps=radii, out="run")


def test_the_noise_comes_before_normalising_and_every_figure_is_the_votes():
    """The network says 0 only very near the clean pixel, so its vote under noise says 1."""
    near = Wrapped(nn.Identity(), lambda _, x: x[:, 0, 0, :1].abs() - 1)
    images = torch.full((6, 1, 2, 2), 0.5)
    images[:, 0, 1, 1] = torch.linspace(0, 1, 6)
    model = {"model": near, "mean": 0.5, "std": 0.01, "smoothing": 0.25}
    given = {"eps": [0.4, 0.6], "allow_chance": True, "transforms": {"same": lambda x: x}}
    results = run_unreported({"s": model}, (images, torch.ones(6).long()), "certify", **given)
    assert results.records.query("study != 'certify'").correct.tolist() == [True] * 12
    assert value(results, "certify", "proved") == [1, 0]  # the share is 0.968, or 1.85 deviations


def test_black_boxes_and_random_models_are_smoothed_beside_a_model_with_bounds():
    models = {
        "plain": linear(),
        "box": {"model": black_box, "smoothing": SIGMA},
        "random": {"model": Wrapped(linear(), noisy), "smoothing": SIGMA},
        "net": SMOOTHED,
    }
    given = {"norm": "l2", "eps": 0.03, "settings": {"certify.draws": 800}, "limit": 12}
    results = run(models, TWO_CLASSES, "certify", out="run", **given)
    assert set(results.records.query("study == 'strong'").model) == {"plain"}
    proved = {name: by_image(results, "certify", model=name).eq(True)[0.03] for name in models}
    assert proved["box"].equals(proved["net"])
    for name in ("net", "random"):
        assert proved[name].sum() > 5 and not (proved[name] & ~proved["plain"]).any()
    assert "hasn't met" not in results.methods and "is random" not in results.methods
    other = run_unanalysed(models, TWO_CLASSES, "certify", batch_size=7, out="run", **given)
    assert len(other.records) == len(results.records)


def test_groups_and_slices_have_the_proved_share():
    models = {name: {"model": linear(3), "group": "g"} for name in "ab"}
    models["b"]["model"][1].bias.data[0] += 0.05
    results = run(models, DATA, "certify", eps=0.004, out="run")
    each = value(results, "certify", "proved")
    assert each[0] != each[1]
    assert pd.read_csv("run/scorecard.csv")["proved_linf_0.004"][0] == pytest.approx(np.mean(each))
    slices = results.slices.query("metric == 'proved' and model == 'a'")
    assert (slices.value * slices.n).sum() == pytest.approx(40 * each[0])


@pytest.mark.slow
def test_workers_make_the_same_proofs():
    models = {"m": convnet(), "s": {"model": convnet(), "smoothing": SIGMA}}
    given = {"norm": "l2", "eps": 0.02, "settings": {"certify.draws": 400}}
    here, there = (
        run_unanalysed(models, labelled(convnet(), 6), "certify", workers=workers, **given).records
        for workers in (None, 1)
    )
    assert here.proved_radius.notna().any()
    pd.testing.assert_frame_equal(*(each.query("study == 'certify'") for each in (here, there)))
