"""Random models (EOT), surrogates (BPDA), and the controls of PGD and transfer."""

import random
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import timm
import torch
import torchattacks
from scipy import stats
from torch import nn
from toys import (
    Wrapped,
    by_image,
    convnet,
    exact_distances,
    labelled,
    linear,
    rowwise,
    rugged,
    run,
    value,
)

from brittle import BrittleError
from brittle.config.models import ModelSpec
from brittle.models import load_model
from brittle.store.files import DiskFiles
from brittle.store.perturbations import load_transfer
from brittle.store.run import RunStore

LINEAR, NOISE = linear(), 0.1
IMAGES, LABELS = DATA = labelled(LINEAR, 60)


def noisy(model=LINEAR, noise=NOISE):
    return Wrapped(model, lambda net, x: net(x + noise * torch.randn_like(x))).eval()


def drawing(model, draws=8, **options):
    return {"m": {"model": model, "draws": draws, **options}}


def expected_accuracy(l2_radius):
    """Under Gaussian noise, a linear model is right with the chance Φ(distance / deviation)."""
    return stats.norm.cdf((exact_distances(LINEAR, *DATA, "l2") - l2_radius) / NOISE).mean()


def test_every_study_and_the_worst_case_give_the_expected_accuracy():
    how = {"pgd.steps": 5, "pgd.restarts": 2, "apgd.steps": 4, "strong.effort": 0.01}
    studies = ["fgsm", "pgd", "apgd", "strong"]
    results = run(drawing(noisy()), DATA, studies, norm="l2", eps=[1e-6, 0.1], settings=how)
    expected = [expected_accuracy(0), expected_accuracy(0.1)]
    assert 0.7 < expected[0] < 0.9
    # The error of 60 × 16 draws is 0.012. The luckiest of these searches would be far lower.
    assert value(results, "clean", "accuracy") == pytest.approx(expected[:1], abs=0.035)
    for study in (*studies, "worst_case"):
        assert value(results, study, "accuracy") == pytest.approx(expected, abs=0.035)
    assert not any("unreliable" in note for note in results.notes)
    assert "EOT" in results.methods


def test_the_choice_among_many_examples_is_not_the_luckiest(no_remedies):
    """The answer is a coin toss that any change to the pixels tosses again."""
    coin = Wrapped(
        nn.Identity(),
        lambda _, x: torch.sin(1e4 * x.flatten(1).sum(1, keepdim=True) + 7 * torch.rand(len(x), 1)),
    )
    how = {"pgd.steps": 2, "pgd.restarts": 4}
    with warnings.catch_warnings(action="ignore"):  # of chance
        results = run(
            drawing(coin, 2),
            DATA,
            "fgsm,pgd",
            eps={"linf": "0.01,0.02,0.03", "l2": 1},
            settings=how,
            allow_chance=True,
        )
    luckiest = results.records.groupby("image").expected_accuracy.min().mean()
    assert luckiest < 0.36
    assert (
        min(value(results, "worst_case", "accuracy") + value(results, "union", "accuracy")) > 0.42
    )


def test_eot_is_as_strong_as_torchattacks_with_equal_passes():
    model = noisy(convnet(), 0.08)
    images, labels = labelled(convnet(), 60)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        theirs = torchattacks.EOTPGD(model, 0.01, 0.0025, steps=10, eot_iter=8)(images, labels)
        peer = np.mean([(model(theirs).argmax(1) == labels).float().mean() for _ in range(100)])
    results = run(drawing(model), (images, labels), "pgd", eps=0.01, settings={"pgd.steps": 10})
    (clean,), (found,) = (value(results, study, "accuracy") for study in ("clean", "pgd"))
    assert found < clean - 0.15 and found < peer + 0.03


@pytest.mark.parametrize(
    "shift",
    [
        lambda x: torch.randn_like(x),
        lambda x: torch.randn(x.shape[1:]),  # one draw for a whole batch
        lambda x: torch.tensor(np.random.normal(size=x.shape[1:])).float(),
        lambda x: 14 * random.gauss() * torch.eye(8),
    ],
)
def test_draws_are_keyed_and_differ_wherever_they_come_from(shift):
    model = drawing(Wrapped(rowwise(), lambda net, x: net(x + 0.1 * shift(x))), 3)
    data, how = (
        labelled(rowwise(), 6),
        {"eps": 0.01, "settings": {"pgd.steps": 3}, "allow_chance": True},
    )
    first = run(model, data, "pgd", batch_size=6, **how).records
    run(model, data, "pgd", batch_size=1, limit=3, out="run", **how)
    pd.testing.assert_frame_equal(
        run(model, data, "pgd", batch_size=2, out="run", **how).records, first
    )
    assert first.expected_accuracy.between(0, 1, "neither").any()
    other = run(model, data, "pgd", seed=1, **how).records
    assert sorted(other.expected_accuracy) != sorted(first.expected_accuracy)


def test_autoattack_takes_its_rand_form_and_no_search_ends_early():
    results = run(
        drawing(noisy(), 2),
        labelled(LINEAR, 8),
        "autoattack",
        eps=0.1,
        settings={"autoattack.steps": 5},
    )
    rows = results.records.query("study == 'autoattack'")
    assert (rows.queries == 10).all() and (rows.expected_accuracy == 0).all()
    assert set(rows.attack) <= {"apgd-ce", "apgd-dlr", ""} and "rand version" in results.methods


def test_random_models_are_compared_and_gated_on_their_shares(command):
    models = {
        name: {"model": noisy(noise=noise), "draws": 2} for name, noise in (("a", 0.03), ("b", 0.3))
    }
    how = {"transfer.steps": 2, "corruptions.names": "contrast", "corruptions.severities": 1}
    results = run(models, DATA, "fgsm,transfer,corruptions", eps=0.001, settings=how, out="run")
    (test,) = results.comparisons.query(
        "study == 'worst_case' and metric == 'accuracy'"
    ).itertuples()
    first, second = value(results, "worst_case", "accuracy")
    assert (test.better, test.difference) == ("a", pytest.approx(first - second))
    rows = results.records.query("study == 'corruptions' and model == 'b'")
    assert value(results, "corruptions", "accuracy", "b") == [
        pytest.approx(rows.expected_accuracy.mean())
    ]
    rule = "--min-accuracy", 0.75, "--allow", "weak_attacks"
    codes = [command("check", "run", "--model", m, *rule)[0] for m in "ab"]
    assert codes == [0, 3]


def test_a_random_model_has_no_least_distance_and_a_folder_keeps_its_draws():
    with pytest.raises(BrittleError, match="no distance is the least"):
        run(drawing(noisy()), DATA, "ddn")
    run(drawing(noisy()), DATA, "clean", out="run")
    with pytest.raises(BrittleError, match="other weights or options"):
        run(drawing(noisy(), 20), DATA, "clean", out="run")


class Rounding(nn.Module):
    def forward(self, pixels):
        return torch.from_numpy(np.round(255 * pixels.detach().numpy()) / 255)


BARE = convnet()
EIGHT_BIT = (255 * labelled(BARE)[0]).round() / 255
ROUNDED_DATA = EIGHT_BIT, BARE(EIGHT_BIT).argmax(1)
ROUNDED = nn.Sequential(Rounding(), BARE)


@pytest.mark.parametrize(
    "options",
    [
        {"model": ROUNDED, "surrogate": BARE},
        {"model": ROUNDED, "surrogate": "0"},
        {"model": Wrapped(ROUNDED, lambda net, x: net(x).softmax(1)), "surrogate": {"model": BARE}},
        {"model": lambda x: ROUNDED(torch.as_tensor(x)), "surrogate": BARE},
    ],
)
@pytest.mark.filterwarnings("ignore:.*probabilities")
def test_rounding_falls_to_the_bare_models_accuracy_with_a_surrogate(options):
    how = {"eps": "2/255,4/255", "settings": {"pgd.step_size": "1/255"}}
    bare = value(run(BARE, ROUNDED_DATA, **how), "pgd", "accuracy")
    results = run({"m": options}, ROUNDED_DATA, **how)
    assert value(results, "pgd", "accuracy") == bare and bare[1] < bare[0] < 0.8
    assert "BPDA" in results.methods and not any("gradient" in note for note in results.notes[1:])


def test_without_one_rounding_falls_as_far():
    how = {"eps": "2/255,4/255", "settings": {"pgd.step_size": "1/255"}}
    found, bare = (value(run(m, ROUNDED_DATA, **how), "pgd", "accuracy") for m in (ROUNDED, BARE))
    assert found == bare


def test_the_real_model_is_the_one_judged():
    stubborn = Wrapped(
        LINEAR, lambda net, x: net((x + 0.5).floor() * 0 + 0.5) + torch.tensor([9, 0])
    )
    data = IMAGES[LABELS == 0], LABELS[LABELS == 0]
    with pytest.warns(UserWarning, match="the attacks are failing"):
        results = run(
            {"m": {"model": stubborn, "surrogate": LINEAR}}, data, eps=[0.1, 0.3], allow_chance=True
        )
    assert value(results, "pgd", "accuracy") == [1, 1]


@pytest.mark.parametrize(
    ("surrogate", "message"),
    [
        ("2", "neither a model nor a part.*parts are 0, 1"),
        ("1", "changes its input's shape"),
        (LINEAR, "4 outputs, but its surrogate has 2"),
        (lambda x: x, "has no gradient"),
    ],
)
def test_a_surrogate_that_cannot_serve_is_refused(surrogate, message):
    with pytest.raises(BrittleError, match=message):
        run({"m": {"model": ROUNDED, "surrogate": surrogate}}, ROUNDED_DATA)


def exported(results, study):
    rows = results.records.query("study == @study and file != ''")
    return {
        int(row.image): torch.from_numpy(np.load(f"run/{row.file}")) for row in rows.itertuples()
    }


def test_a_step_size_is_torchattacks_alpha():
    images, labels = data = labelled(BARE)
    how = {"pgd.steps": 3, "pgd.step_size": "2/255"}
    results = run(BARE, data, eps="5/255", settings=how, protocol="paper", export=True, out="run")
    theirs = torchattacks.PGD(BARE, 5 / 255, 2 / 255, 3, random_start=False)(images, labels)
    assert len(found := exported(results, "pgd")) == (BARE(theirs).argmax(1) != labels).sum() > 5
    assert all(torch.allclose(pixels, theirs[row], atol=1e-6) for row, pixels in found.items())


def test_restarts_only_add_examples_and_turn_off_the_presets_quick_pgd():
    data, how = labelled(rugged()), {"pgd.steps": 4}
    once = by_image(run(rugged(), data, eps=0.01, settings=how), "pgd")
    results = run(rugged(), data, "quick", eps=0.01, settings=how | {"pgd.restarts": 8})
    often = by_image(results, "pgd")
    assert (often <= once).all().all() and often.sum().item() < once.sum().item()
    assert "8 restarts" in results.methods and "Quick PGD" not in results.methods


@pytest.mark.parametrize("study", ["pgd", "apgd"])
def test_the_margin_loss_follows_the_runner_up_alone(study):
    model = linear(10)
    images, labels = data = labelled(model, 100)
    how = {f"{study}.loss": "margin"} | ({"apgd.steps": 10} if study == "apgd" else {})
    margin, usual = (
        value(run(model, data, study, eps=0.004, settings=s), study, "accuracy")[0]
        for s in (how, {})
    )
    best = (exact_distances(model, images, labels, "linf") > 0.004).mean()
    assert best <= margin <= best + 0.05 and margin < usual


@pytest.mark.parametrize(
    ("settings", "peer"),
    [
        ({"transfer.momentum": 1}, lambda: torchattacks.MIFGSM(BARE, 0.05, 0.01, 5, decay=1)),
        (
            {"transfer.momentum": 1, "transfer.kernel": 5},
            lambda: torchattacks.TIFGSM(BARE, 0.05, 0.01, 5, 1, len_kernel=5, diversity_prob=0),
        ),
    ],
)
def test_momentum_and_translation_invariance_are_torchattacks(settings, peer):
    images, labels = data = labelled(BARE, 12)
    how = {
        "transfer.steps": 5,
        "transfer.step_size": 0.01,
        "transfer.stable_loss": False,
    } | settings
    run({"m": BARE}, data, "transfer", eps=0.05, settings=how, out="run")
    store = RunStore(DiskFiles(Path("run")), "run")
    levels = np.stack([load_transfer(store, "m", str(row)).levels[0] for row in range(12)])
    assert (
        np.isclose(0.05 * levels / 32767, peer()(images, labels) - images, atol=1e-4).mean() > 0.99
    )


def test_input_diversity_shows_the_model_a_smaller_image_about_half_the_time():
    seen = []

    def watched(_, pixels):
        if pixels.requires_grad and len(pixels) > 2:
            seen.extend((pixels == 0).float().mean((1, 2, 3)).tolist())
        return pixels.mean((2, 3))

    images = 0.3 + 0.4 * torch.rand(20, 3, 96, 96, generator=torch.Generator().manual_seed(0))
    data = images, images.mean((2, 3)).argmax(1)
    run(Wrapped(nn.Identity(), watched), data, "transfer", settings={"transfer.diversity": 0.5})
    assert 0.35 < np.mean(np.array(seen) > 0) < 0.6 and 0.15 < max(seen) < 0.2


def test_a_folder_knows_its_models_noise():
    run(drawing(noisy()), DATA, "clean", out="run")
    run(drawing(noisy()), DATA, "clean", out="run")
    with pytest.raises(BrittleError, match="computes otherwise"):
        run(drawing(noisy(noise=0.2)), DATA, "clean", out="run")


def test_a_fall_in_a_random_models_shares_fails_the_gate(command):
    """No image goes from always right to always wrong, so whole-number gaps would all be zero."""
    for out, noise in (("old", 0.05), ("new", 0.3)):
        run(drawing(noisy(noise=noise)), DATA, "fgsm", eps=0.001, out=out)
    code, out, _ = command("check", "new", "--against", "old")
    assert (code, out.count("The model is worse")) == (3, 2)


def test_a_random_model_has_no_curve_of_effort():
    how = {"eps": 0.01, "settings": {"strong.effort": 0.01}, "out": "run"}
    assert not value(run(drawing(noisy(), 2), DATA, "strong", **how), "strong", "passes_by_effort")


@pytest.mark.parametrize("study", ["fgsm", "transfer"])
def test_a_target_does_not_help_the_images_of_its_own_class(study):
    rows = run(drawing(noisy()), DATA, study, eps=0.1, target="1").records
    assert set(rows.query("study == @study and label == 1").distance) == {0}
    assert rows.query("study == @study and label == 0").distance.min() > 0.09


def test_a_surrogate_gets_the_normalisation_that_the_model_found_for_itself():
    network = timm.create_model("test_resnet", num_classes=4)
    model = load_model("m", ModelSpec(model=network, surrogate=BARE))
    assert model.surrogate.checkpoint.mean == network.pretrained_cfg["mean"]
    assert model.surrogate.checkpoint.std == network.pretrained_cfg["std"]


def test_a_step_size_has_one_norm():
    with pytest.raises(BrittleError, match="step_size can't be in several norms"):
        run(LINEAR, DATA, eps={"linf": 0.01, "l2": 1}, settings={"pgd.step_size": 0.01})
