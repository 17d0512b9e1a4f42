"""L1, L0, patches, rotations and their union, against closed forms and peers."""

import itertools
import json
from pathlib import Path

import foolbox
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import optimize
from toys import Wrapped, by_image, convnet, distances, labelled, linear, run, run_unanalysed, value

from brittle import BrittleError
from brittle.threats.sparse import L0, L1

MODEL = linear(5)
IMAGES = (3 * labelled(MODEL, 24)[0] - 1).clamp(0, 1)  # many values can move only one way
LABELS = MODEL(IMAGES).argmax(1)
DATA = IMAGES, LABELS


def gaps_and_slopes(image, label):
    weight, logits = MODEL[1].weight.detach().double(), MODEL(image[None])[0].detach().double()
    for other in set(range(len(logits))) - {int(label)}:
        slope = (weight[other] - weight[label]).view_as(image)
        yield float(logits[label] - logits[other]), slope, torch.where(slope > 0, 1 - image, image)


def least_distance(image, label, norm):
    found = []
    for gap, slope, room in gaps_and_slopes(image, label):
        if norm == "l0":
            gains = (slope.abs() * room).sum(0).flatten().sort(descending=True).values
            found.append(1 + int((gains.cumsum(0) <= gap).sum()))
        else:
            bounds = [(0, most) for most in room.flatten().tolist()]
            rates = -slope.abs().flatten().numpy()[None]
            found.append(optimize.linprog(np.ones(len(bounds)), rates, [-gap], bounds=bounds).fun)
    return min(found)


def exact(norm):
    return np.array([least_distance(*pair, norm) for pair in zip(*DATA, strict=True)])


def test_the_l1_projection_is_the_nearest_point_of_the_ball_and_the_range():
    generator = torch.Generator().manual_seed(0)
    clean, far = torch.rand(2, 4, 1, 3, 4, generator=generator)
    far, eps = 4 * far - 1.5, torch.tensor([0.1, 1, 3, 100])
    for found, start, aim, budget in zip(L1.project(far, clean, eps), clean, far, eps, strict=True):
        wanted = (aim - start).flatten().double().numpy()
        room = np.where(wanted > 0, 1 - start.flatten(), start.flatten())
        best = optimize.minimize(
            lambda sizes, wanted=wanted: np.square(sizes - abs(wanted)).sum(),
            np.zeros(12),
            bounds=[(0, most) for most in room],
            constraints=optimize.LinearConstraint(np.ones(12), ub=float(budget)),
            tol=1e-12,
        )
        assert np.allclose((found - start).flatten(), np.sign(wanted) * best.x, atol=1e-4)


def test_l0_counts_pixels_and_keeps_those_that_the_range_lets_move():
    clean = torch.tensor([[1.0, 0.5, 0.5]]).expand(1, 3, 1, 3)
    found = L0.project(clean + torch.tensor([9, 0.4, 0.1]), clean, torch.ones(1))
    assert L0.norm(found - clean) == 1
    assert torch.allclose(found, torch.tensor([1, 0.9, 0.5]))


@pytest.mark.parametrize(("norm", "radii"), [("l1", [0.3, 1, 2]), ("l0", [1, 2, 3])])
def test_the_default_finds_all_that_a_linear_model_allows(norm, radii):
    results = run(MODEL, DATA, "default", norm=norm, eps=radii)
    expected = exact(norm)[:, None] > radii
    assert 0.1 < expected.mean() < 0.9
    assert (by_image(results, "strong").to_numpy() == expected).all()


@pytest.mark.parametrize(("study", "norm"), [("fmn", "l1"), ("fmn", "l0"), ("sigma_zero", "l0")])
def test_least_distances_are_near_a_linear_models(study, norm):
    found, least = distances(run(MODEL, DATA, study, norm=norm), study), exact(norm)
    assert (found >= least * (1 - 1e-4)).all()
    assert (found > 1.05 * least).mean() <= 1 / 12


@pytest.mark.parametrize("norm", ["l1", "l0"])
def test_random_search_breaks_a_model_with_no_gradient(norm, few_rounds, no_remedies, monkeypatch):
    monkeypatch.setattr("brittle.attacks.strong.LAST_QUERIES", 500)
    masked = Wrapped(MODEL, lambda net, x: net(x.detach()))
    results = run(masked, (IMAGES[:8], LABELS[:8]), "strong", norm=norm, eps=6)
    assert (exact(norm)[:8] < 5).all()
    attacks = set(results.records.query("study == 'strong'").attack)
    assert "random-search" in attacks and attacks <= {"random-search", "margin-pgd"}
    assert value(results, "strong", "accuracy") == [0]


def test_a_patch_finds_the_best_place_on_a_linear_model():
    def breaks(image, label, side):
        places = list(itertools.product(range(9 - side), repeat=2))
        return any(
            (slope.abs() * room)[:, top : top + side, left : left + side].sum() > gap
            for gap, slope, room in gaps_and_slopes(image, label)
            for top, left in places
        )

    expected = [[not breaks(*pair, side) for side in (1, 2)] for pair in zip(*DATA, strict=True)]
    found = by_image(run(MODEL, DATA, "patch", eps="1/64,5/64"), "patch").to_numpy(bool)
    assert 0.1 < np.mean(expected) < 0.9
    assert (found >= expected).all() and (found != expected).mean(0).max() <= 1 / 12


@pytest.mark.usefixtures("no_remedies")
def test_random_search_finds_the_patches_that_a_reversed_gradient_hides():
    hidden = Wrapped(MODEL, lambda net, images: net(2 * images.detach() - images))
    given = {"data": DATA, "studies": "patch", "eps": "5/64", "settings": {"patch.steps": 5}}
    plain, found = (run_unanalysed(model, **given) for model in (MODEL, hidden))
    broken, by_search = (~by_image(r, "patch").to_numpy(bool) for r in (plain, found))
    assert broken.sum() > 5 and by_search.sum() >= 0.8 * broken.sum()
    assert (found.records.attack == "patch-rs").sum() > by_search.sum() / 3


def test_spatial_agrees_with_foolboxs_grid():
    images, _ = labelled(model := convnet(), 40)
    images = torch.nn.functional.avg_pool2d(images, 3, 1, 1, count_include_pad=False)
    # Only the middle counts, so that the fill doesn't decide every image.
    model = Wrapped(
        model, lambda net, x: net(torch.nn.functional.pad(x[..., 2:6, 2:6], [2] * 4, value=0.5))
    )
    labels = model.eval()(images).argmax(1)
    # Foolbox's shifts are short by one part in a side.
    how = {"spatial.shift": 0.35, "spatial.rotations": 5, "spatial.shifts": 3}
    found = by_image(run(model, (images, labels), "spatial", eps=8, settings=how), "spatial")
    peer = foolbox.attacks.SpatialAttack(0.4, 8, 3, 5)
    broken = peer(foolbox.PyTorchModel(model, (0, 1)), images, labels)[2]
    assert 0.1 < broken.float().mean() < 0.9
    assert list(found[8]) == (~broken).tolist()


def test_the_control_shows_what_the_fill_alone_costs():
    """One model looks at a corner, and the other at a spot in the middle."""
    images = torch.full((10, 1, 16, 16), 0.7) + torch.arange(10).view(-1, 1, 1, 1) / 100
    images[..., 7, 7] = 1
    models = {
        "corner": Wrapped(torch.nn.Identity(), lambda _, x: x[:, :, 0, 0] - 0.5),
        "spot": Wrapped(torch.nn.Identity(), lambda _, x: x[:, :, 7, 7] - 0.9),
    }
    data = images, torch.ones(10).long()
    results = run(models, data, "spatial", allow_chance=True, out="run")
    assert value(results, "spatial", "accuracy") == [0, 0]
    assert value(results, "spatial_fill", "accuracy") == [0, 1]
    assert "Fill alone" not in results.methods.split("The worst case is over")[1]
    assert "and turned" in Path("run/images.html").read_text(encoding="utf-8")


def test_the_union_counts_the_images_that_survive_every_threat():
    eps = {"linf": [0.005, 0.021], "l1": 1.4, "patch": 0.02}
    results = run(
        {"a": MODEL, "b": Wrapped(MODEL, lambda net, x: 2 * net(x))}, DATA, None, eps=eps, out="run"
    )
    rows = results.records.query("model == 'a' and study != 'clean'")
    alone = rows.groupby(["norm", "image"]).correct.all().unstack()
    assert set(alone.index) == set(eps)
    assert 0 < alone.all().mean() < alone.mean(axis=1).min()
    assert value(results, "union", "accuracy") == [pytest.approx(alone.all().mean())] * 2
    assert list(pd.read_csv("run/scorecard.csv").union) == pytest.approx([alone.all().mean()] * 2)
    assert "under all the threats together" in results.verdict
    assert "1 × 1 at row" in Path("run/images.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "flags",
    [
        "--eps linf=1/255,2/255,l2=0.1",
        "--norm linf,l2 --eps linf=1/255 --eps linf=2/255 --eps l2=0.1",
        "--config run.toml",
    ],
)
def test_each_norm_has_its_own_radii(flags, colours, command):
    Path("run.toml").write_text('[eps]\nlinf = ["1/255", "2/255"]\nl2 = 0.1')
    code, _, err = command("compare", *colours, "--study", "fgsm,deepfool", *flags.split())
    assert code == 0, err
    stored = json.loads(Path("run/run.json").read_text())["measurements"]
    radii = {key: entry["radii"] for key, entry in stored.items() if entry["radii"]}
    assert radii == {"fgsm-linf": [1 / 255, 2 / 255], "fgsm-l2": [0.1], "deepfool-l2": [0.1]}


def test_radii_are_chosen_for_each_norm():
    results = run(MODEL, DATA, "pgd", norm="l1,l0", eps="auto")
    for norm in ("l1", "l0"):
        radii = results.records.query("norm == @norm").eps
        assert radii.min() <= np.median(exact(norm)) <= radii.max()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"norm": "linf,l2", "eps": 0.1}, "which radii are in which"),
        ({"eps": "0.1,l2=1"}, "name the norm of 0.1"),
        ({"eps": {"l_1": 1}}, "no norm 'l_1'"),
        ({"norm": "l0", "eps": 0.5}, "counts pixels"),
        ({"norm": "l1", "studies": "autoattack"}, "works only in linf or l2"),
        ({"studies": "patch", "eps": 5}, "share of the image"),
        ({"studies": "patch", "eps": 0.001}, "less than a pixel"),
        ({"studies": "spatial", "eps": "auto", "norm": "spatial"}, "doesn't choose"),
        ({"eps": {"linf": 0.1, "patch": 0.1}}, "No study of this run works in patch"),
        ({"norm": "l1,l2", "settings": {"pgd.eps": 1}}, "several norms at once"),
    ],
)
def test_what_has_no_meaning_is_refused(arguments, message):
    with pytest.raises(BrittleError, match=message):
        run(MODEL, DATA, **arguments)


def test_a_place_that_the_model_ignores_is_no_masked_gradient():
    model = Wrapped(linear(), lambda net, x: net(x * (torch.arange(8) < 3)))
    results = run(model, labelled(model, 12), "patch", eps=1 / 64, settings={"patch.steps": 2})
    assert results.records.query("study == 'patch'").correct.any()
    assert not results.records.zero_gradient.any()
