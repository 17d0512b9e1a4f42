"""C&W, DeepFool, DDN, FMN and FAB against closed forms and Foolbox."""

import foolbox
import numpy as np
import pytest
import torch
from scipy import optimize
from toys import (
    Wrapped,
    convnet,
    distances,
    exact_distances,
    labelled,
    linear,
    pixels,
    run,
    seeded,
    slow_but,
    value,
)

from brittle.attacks.fab import TargetedFAB, move_to_plane
from brittle.engine.copies import Tuned
from brittle.studies import STUDIES
from brittle.studies.attack import AttackStudy

MINIMAL = [("cw", "l2"), ("deepfool", "l2"), ("ddn", "l2"), ("fmn", "l2"), ("fmn", "linf")]


@pytest.mark.parametrize("classes", slow_but([2, 3, 12], 12))
@pytest.mark.parametrize(("study", "norm"), MINIMAL)
def test_within_5_percent_of_a_linear_models_distance_and_never_below(study, norm, classes):
    model = linear(classes)
    data = labelled(model, 60)
    ratio = distances(run(model, data, study, norm=norm), study) / exact_distances(
        model, *data, norm
    )
    assert np.median(ratio) < 1.05
    assert ratio.min() >= 1


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_fab_finds_a_linear_models_distance(norm, monkeypatch):
    monkeypatch.setitem(STUDIES, "fab", AttackStudy("fab", TargetedFAB, steps=100, targets=1))
    data = labelled(linear())
    ratio = distances(run(linear(), data, "fab", norm=norm), "fab") / exact_distances(
        linear(), *data, norm
    )
    assert 1 <= ratio.min() <= np.median(ratio) < 1.02


@pytest.mark.parametrize("gap", [0.3, -2.0, 4.0])
def test_fabs_projection_is_the_optimum_inside_the_pixel_range(gap):
    generator = torch.Generator().manual_seed(1)
    point, normal = (
        torch.rand(1, 1, 5, 5, generator=generator),
        torch.randn(1, 1, 5, 5, generator=generator),
    )
    u, w = point.flatten().double().numpy(), normal.flatten().double().numpy()
    box = list(zip(-u, 1 - u, strict=True))
    bound = np.hstack([np.vstack([np.eye(25), -np.eye(25)]), -np.ones((50, 1))])
    least_linf = optimize.linprog(
        np.eye(26)[-1], bound, np.zeros(50), [[*w, 0]], [-gap], bounds=[*box, (0, None)]
    ).fun
    on_plane = optimize.LinearConstraint(w, -gap, -gap)
    least_l2 = optimize.minimize(
        lambda d: d @ d, 0 * u, bounds=box, constraints=on_plane, tol=1e-12
    ).fun
    for norm, order, least in (("linf", np.inf, least_linf), ("l2", 2, least_l2**0.5)):
        move = move_to_plane(point, normal, torch.tensor([gap]), norm).flatten().numpy()
        assert np.linalg.norm(move, order) == pytest.approx(least, rel=1e-3)
        assert w @ move == pytest.approx(-gap, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("study", "settings", "peer"),
    [
        ("deepfool", {"deepfool.reach": 0}, foolbox.attacks.L2DeepFoolAttack()),
        ("deepfool", {}, foolbox.attacks.L2DeepFoolAttack()),
        ("ddn", {"ddn.margin": False}, foolbox.attacks.DDNAttack(steps=100)),
        (
            "cw",
            {"cw.anneal": False, "cw.tanh": True, "cw.rate": 0.01, "cw.first_c": 1e-3}
            | {"cw.steps": 200},
            foolbox.attacks.L2CarliniWagnerAttack(binary_search_steps=5, steps=200),
        ),
    ],
)
def test_the_original_algorithms_find_foolboxs_distances(study, settings, peer):
    model = convnet(12)
    images, labels = labelled(model, 12)
    wrapped = foolbox.PyTorchModel(model, (0, 1), device="cpu")
    # One image at a time, since Foolbox ends a C&W round on the whole batch's loss.
    theirs = [
        float((peer(wrapped, x, y, epsilons=None)[0] - x).norm())
        for x, y in zip(images.split(1), labels.split(1), strict=True)
    ]
    ours = distances(run(model, (images, labels), study, settings=settings), study)
    assert np.median(ours / theirs) == pytest.approx(1, abs=0.02)


def test_one_run_gives_the_accuracy_at_any_radius():
    model = linear()
    data = labelled(model, 100)
    run(model, data, "fmn", norm="l2", out="run")
    radii = [0.02, 0.05, 0.1]
    results = run(model, data, "fmn", norm="l2", eps=radii, out="run")
    exact = (exact_distances(model, *data, "l2")[:, None] > radii).mean(0)
    assert value(results, "fmn", "accuracy") == pytest.approx(exact, abs=0.011)
    assert len(results.records) == 200


def test_the_worst_case_takes_each_images_best_distance():
    model = convnet(12)
    results = run(model, labelled(model), "deepfool,ddn", settings={"ddn.steps": 70})
    each = np.stack([distances(results, "deepfool"), distances(results, "ddn")])
    assert set(each.argmin(0)) == {0, 1}
    assert value(results, "worst_case", "mean_distance") == [pytest.approx(each.min(0).mean())]


@pytest.mark.filterwarnings("ignore:Wrapped")
@pytest.mark.parametrize(("study", "norm"), MINIMAL)
def test_a_failure_is_infinitely_far_and_counted(study, norm):
    def forward(inner, images):  # no image can pull class 0's logit below 0
        return torch.stack([inner(images)[:, 0].tanh() + 2, torch.zeros(len(images))], 1)

    data = labelled(linear(), 4)[0], torch.tensor([0, 0, 0, 1])
    results = run(Wrapped(linear(), forward), data, study, norm=norm)
    assert list(distances(results, study)) == [np.inf, np.inf, np.inf, 0]
    assert value(results, study, "median_distance") == [np.inf]
    assert value(results, study, "not_found") == [3]
    assert set(value(results, study, "accuracy")) == {0.75}


def test_an_example_that_only_fools_the_search_copy_is_searched_again(monkeypatch):
    def eager(inner, images):  # gives up class 0 a little before the real model does
        return inner(images) - torch.tensor([0.002, 0])

    monkeypatch.setattr("brittle.engine.model.tune", lambda m, _: Tuned(Wrapped(m, eager), "eager"))
    images, labels = labelled(linear())
    data = images[labels == 0], labels[labels == 0]
    results = run(linear(), data, "fmn", norm="l2")
    ratio = distances(results, "fmn") / exact_distances(linear(), *data, "l2")
    assert 1 <= ratio.min() <= ratio.max() < 1.01
    assert set(results.records.query("study == 'fmn'").queries) == {200}


def test_deepfool_takes_one_forward_pass_a_step(no_remedies):
    passes = []

    def forward(inner, images):
        passes.append(images.requires_grad and images.max() < 0.9)  # not the probe of noise
        return inner(images)

    run(Wrapped(linear(12), forward), labelled(linear(12), 1), "deepfool")
    assert sum(passes) == 2  # one step reaches a flat boundary, and the next sees that it did


@pytest.mark.parametrize(("study", "norm"), [pair for pair in MINIMAL if pair[0] != "deepfool"])
def test_black_and_white_pixels_dont_hold_a_search_back(study, norm):
    model = linear()
    images = (labelled(model, 30)[0] > 0.5).float()
    gap = model(images).diff(dim=1)[:, 0].detach()
    normal = -gap.sign().view(-1, 1, 1, 1) * model[1].weight.diff(dim=0).view(1, 3, 8, 8).detach()
    free = (normal * ((normal > 0) != (images > 0))).flatten(1)  # pixels that can move that way
    exact = (gap.abs() / free.norm(p=1 if norm == "linf" else 2, dim=1)).numpy()
    ratio = distances(run(model, (images, gap > 0), study, norm=norm), study) / exact
    assert 0.9999 <= ratio.min() <= np.median(ratio) < 1.05
    assert ratio.max() < np.inf


@pytest.mark.parametrize(("study", "norm"), MINIMAL)
def test_a_masked_class_doesnt_push_examples_out(study, norm):
    masked = Wrapped(linear(3), lambda inner, images: inner(images) - torch.tensor([0, 0, 1e4]))
    plain = Wrapped(linear(3), lambda inner, images: inner(images)[:, :2])
    data = labelled(plain, 12)
    found, expected = (distances(run(m, data, study, norm=norm), study) for m in (masked, plain))
    assert np.median(found / expected) == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("study", ["cw", "ddn", "fmn"])
def test_a_very_near_boundary_is_found(study):
    model = linear()
    images = 0.5 + 0.01 * (labelled(model, 20)[0] - 0.5)
    data = images, model(images).argmax(1)
    found = distances(run(model, data, study, norm="l2"), study)
    assert np.median(found / exact_distances(model, *data, "l2")) < 1.05


def test_a_search_cut_short_by_nan_is_a_failure_and_no_distance():
    model = linear()
    images, labels = labelled(model, 20)

    def forward(inner, batch):  # the gradient is NaN wherever class 1 is ahead
        logits = inner(batch)
        lag = logits[:, :1] - logits[:, 1:]
        return logits + 0 * lag.sqrt().nan_to_num()

    with pytest.warns(UserWarning, match="NaN"):
        results = run(Wrapped(model, forward), (images[labels == 0], labels[labels == 0]), "ddn")
    assert set(results.records.query("study == 'ddn'").status) == {"numerical_failure"}


def test_fmns_linf_distance_is_tight_on_a_large_image_at_a_large_radius():
    layer = seeded(lambda: torch.nn.Linear(3 * 224 * 224, 2))
    images, model = pixels(1, side=224), torch.nn.Sequential(torch.nn.Flatten(), layer)
    reach = layer.weight.diff(dim=0).abs().sum() * 8 / 255
    layer.bias.data[0] += (reach + model(images).diff(dim=1)).item()
    data = images, torch.zeros(1).long()
    ratio = distances(run(model, data, "fmn"), "fmn") / exact_distances(model, *data, "linf")
    assert 1 <= ratio[0] < 1.003  # a step of L2 length 1 ends 1.7% too far
