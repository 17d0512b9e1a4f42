"""`brittle.attack`: its answers, what it leaves untouched, and its errors."""

import copy
import random
import runpy
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
import torchattacks
from torch import nn
from toys import Wrapped, brief, convnet, exact_distances, labelled, linear, rowwise, seeded

import brittle
from brittle import BrittleError
from brittle.attacks import ATTACKS
from brittle.attacks.losses import cross_entropy, negative_margin

IMAGES, LABELS = DATA = labelled(linear(10), 30)
RADII = {"linf": 0.006, "l2": 0.07, "l1": 0.5, "l0": 1, "patch": 0.02, "spatial": 5}
EVERY = [(name, norm) for name, attack in ATTACKS.items() for norm in attack.radii]


def short(method):
    return {key.partition(".")[2]: budget for key, budget in brief(method).items()}


def sizes(change, norm):
    if norm == "l0":
        return change.abs().amax(1).flatten(1).count_nonzero(1)
    return change.flatten(1).norm(p={"linf": np.inf, "l2": 2, "l1": 1}[norm], dim=1)


@pytest.mark.parametrize("stop_early", [True, False])
@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.003), ("l2", 0.04)])
def test_the_default_breaks_exactly_the_images_that_can_be_broken(norm, eps, stop_early):
    _, success = brittle.attack(linear(10), *DATA, eps, norm=norm, stop_early=stop_early)
    assert success.tolist() == list(exact_distances(linear(10), *DATA, norm) < eps)
    assert 0 < success.sum() < len(success)


@pytest.mark.usefixtures("few_rounds")
@pytest.mark.parametrize("stop_early", [True, False])
@pytest.mark.parametrize(("method", "norm"), EVERY)
def test_every_attack_returns_allowed_images_and_the_models_verdict_on_them(
    method, norm, stop_early
):
    model, (images, labels), eps = rowwise(), labelled(rowwise(), 8), RADII[norm]
    labels[0] = (labels[0] + 1) % 4
    how = {"method": method, "norm": norm, "stop_early": stop_early, **short(method)}
    found, success = brittle.attack(model, images, labels, eps, **how)
    assert found.shape == images.shape and 0 <= found.min() <= found.max() <= 1
    assert success.dtype == torch.bool and success.equal(model(found).argmax(1) != labels)
    assert success[0] and not found.equal(images)
    if norm not in ("patch", "spatial"):
        assert sizes(found - images, norm).max() <= eps * 1.0001
    order = [5, 2, 7]
    again = brittle.attack(model, images[order], labels[order], eps, **how, batch_size=2)
    assert again.success.equal(success[order])
    torch.testing.assert_close(again.images, found[order], atol=1e-4, rtol=0)


@pytest.mark.parametrize("method", ["strong", "pgd", "apgd", "fgsm", "autoattack", "fmn"])
def test_where_there_is_no_example_it_returns_the_best_point(method):
    model, eps = linear(), 1e-4
    images, labels = labelled(model, 10)
    found, success = brittle.attack(model, images, labels, eps, method=method, **short(method))
    before, after = (negative_margin(model(x), labels) for x in (images, found))
    most = eps * model[1].weight.diff(dim=0).abs().sum()
    assert not success.any()
    torch.testing.assert_close(after - before, most.expand(10), rtol=0.03, atol=0)


def test_the_best_point_may_come_before_the_last():
    def forward(_, images):
        """The rival gains up to a mean of 0.52, but its gradient points up for ever."""
        mean = images.mean((1, 2, 3))
        rival = -(mean.detach() - 0.52).abs() + mean - mean.detach()
        return torch.stack([torch.ones_like(mean), rival], 1)

    grey, how = torch.full((1, 3, 8, 8), 0.5), {"method": "pgd", "steps": 10, "step_size": 0.01}
    found, _ = brittle.attack(Wrapped(nn.Identity(), forward), grey, [0], 0.1, **how)
    assert found.mean() == pytest.approx(0.52)


@pytest.mark.usefixtures("no_remedies")
def test_without_stopping_early_every_image_takes_torchattacks_steps():
    model, rows = convnet(), []
    images, labels = labelled(model, 20)
    labels[:3] = (labels[:3] + 1) % 4

    def watched(pixels):
        rows.extend([len(pixels)] if pixels.requires_grad else [])
        return model(pixels)

    how = {"method": "pgd", "steps": 10, "step_size": 0.005, "stop_early": False}
    found, success = brittle.attack(watched, images, labels, 0.02, **how)
    theirs = torchattacks.PGD(model, 0.02, 0.005, 10, random_start=False)(images, labels)
    assert rows == [20] * 10 and success.sum() > 10
    torch.testing.assert_close(found[success], theirs[success])
    assert (
        negative_margin(model(found), labels) >= negative_margin(model(theirs), labels) - 1e-5
    ).all()


def test_stopping_early_leaves_a_clean_error_as_it_is():
    found, success = brittle.attack(linear(10), IMAGES, (LABELS + 1) % 10, 0.1, method="apgd")
    assert success.all() and found.equal(IMAGES)


def test_a_least_distance_attack_returns_the_closest_example():
    found, success = brittle.attack(linear(10), *DATA, np.inf, method="ddn", norm="l2")
    ratio = sizes(found - IMAGES, "l2").numpy() / exact_distances(linear(10), *DATA, "l2")
    assert success.all() and 1 <= ratio.min() <= np.median(ratio) < 1.02


@pytest.mark.parametrize("target", [3, (LABELS + 2) % 10, "runner-up", "least-likely", "random"])
def test_a_targeted_attack_reaches_its_target(target):
    model = linear(10)
    found, success = brittle.attack(model, *DATA, 0.2, method="pgd", target=target)
    ranked, given = model(IMAGES).argsort(1), model(found).argmax(1)
    assert success.all()
    if isinstance(target, str) and target == "random":
        assert (given != LABELS).all() and len(given.unique()) > 5
    else:
        by_rule = {"runner-up": ranked[:, -2], "least-likely": ranked[:, 0]}
        assert (given == (by_rule[target] if isinstance(target, str) else target)).all()


@pytest.mark.parametrize("eps", [1e-4, 0.008])
def test_the_default_succeeds_only_at_its_target(eps):
    model, targets = linear(10), (LABELS + 2) % 10
    found, success = brittle.attack(model, *DATA, eps, target=targets)
    by_pgd = brittle.attack(model, *DATA, eps, target=targets, method="pgd", steps=50).success
    assert success.equal(model(found).argmax(1) == targets)
    assert (success >= by_pgd).all() and not success.all()


def test_the_seed_changes_the_random_starts():
    def start(seed):
        how = {"method": "pgd", "steps": 1, "random_start": True, "step_size": 1e-6}
        return brittle.attack(linear(10), *DATA, 0.01, seed=seed, stop_early=False, **how).images

    assert start(0).equal(start(0)) and not start(0).equal(start(1))


def test_a_subclass_of_ones_own_is_a_method():
    class Climb(brittle.FixedEpsilonAttack):
        def start(self, model, batch):
            return brittle.State(batch.clean, torch.zeros_like(batch.label))

        def step(self, model, batch, state):
            slope = model.gradient(state.pixels, cross_entropy).gradient
            state.pixels = self.threat.project(state.pixels + slope.sign(), batch.clean, batch.eps)
            return torch.ones_like(batch.label, dtype=torch.bool)

    data = labelled(linear(), 30)
    _, success = brittle.attack(linear(), *data, 0.005, method=Climb)
    assert success.tolist() == list(exact_distances(linear(), *data, "linf") < 0.005)


class Counting(nn.Module):
    """Changes a buffer and draws from every generator in each pass, whatever its mode."""

    def __init__(self, fails_after=None):
        super().__init__()
        self.net, self.fails_after, self.calls = convnet(), fails_after, 0
        self.register_buffer("passes", torch.zeros(()))

    def forward(self, pixels):
        self.passes += 1
        self.calls += 1
        if self.calls == self.fails_after:
            raise KeyboardInterrupt
        return self.net(pixels) + 0 * (torch.rand(()) + np.random.random() + random.random())

    def __deepcopy__(self, _):
        raise AssertionError("it was copied")


@pytest.mark.parametrize("fails_after", [None, 5])
@pytest.mark.parametrize("hidden", [False, True])
def test_the_model_and_the_generators_are_left_as_they_were(hidden, fails_after, capfd):
    model = Counting(fails_after).train()
    model.net[1].eval()
    images, labels = labelled(convnet(), 6)
    loss = model(images).sum()  # a backward pass that is still to come
    model.net[0].weight.grad = torch.ones_like(model.net[0].weight)

    def state():
        flags = [part.training for part in model.modules()]
        grads = [None if p.grad is None else p.grad.tolist() for p in model.parameters()]
        generators = torch.get_rng_state().tolist(), str(np.random.get_state()), random.getstate()
        values = [value.tolist() for value in model.state_dict().values()]
        return flags, grads, generators, values, [p.requires_grad for p in model.parameters()]

    before, given = state(), images.clone()
    with pytest.raises(KeyboardInterrupt) if fails_after else nullcontext():
        brittle.attack((lambda x: model(x)) if hidden else model, given, labels, 0.01)
    assert state() == before and given.equal(images)
    loss.backward()
    assert capfd.readouterr() == ("", "") and not list(Path().iterdir())


@pytest.mark.parametrize(
    "context", [nullcontext, torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_the_callers_modes_change_nothing(context):
    images, labels = labelled(convnet(), 10)
    expected = brittle.attack(convnet(), images, labels, 0.01, method="pgd")
    model = convnet().train()
    with context():
        found = brittle.attack(model, images.clone(), labels, 0.01, method="pgd")
    assert found.images.equal(expected.images) and found.success.equal(expected.success)
    model(found.images).sum().backward()  # they can be trained on
    assert not found.images.requires_grad


@pytest.mark.parametrize(
    "form",
    [
        lambda net: Wrapped(net, lambda inner, x: {"logits": inner(x)}),
        lambda net: Wrapped(net, lambda inner, x: (inner(x), x)),
        lambda net: Wrapped(net, lambda inner, x: inner(x).softmax(1)),
        lambda net: Wrapped(net, lambda inner, x: inner(x).diff(dim=1)),
        lambda net: Wrapped(net, lambda inner, x: inner(x.sub_(1).add_(1))),
        lambda net: copy.deepcopy(net).double(),
    ],
)
def test_each_form_of_a_model_gives_the_same_verdicts(form):
    data = labelled(linear(), 30)
    _, success = brittle.attack(form(linear()), *data, 0.005)
    assert success.tolist() == list(exact_distances(linear(), *data, "linf") < 0.005)


@pytest.mark.parametrize(
    ("given", "returned"), [(torch.float64, torch.float64), (torch.bfloat16, torch.float32)]
)
def test_no_dtype_rounds_the_perturbation_away(given, returned):
    found, _ = brittle.attack(linear(10), IMAGES.to(given), LABELS, 1e-4, method="fgsm")
    assert found.dtype == returned
    assert (found - IMAGES.to(given)).abs().max() == pytest.approx(1e-4, rel=0.01)


def test_an_untrained_model_an_empty_batch_and_the_radius_zero():
    model = seeded(lambda: nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(144, 10)))
    assert brittle.attack(model, *DATA, 0.3, method="pgd").success.all()
    assert brittle.attack(model, IMAGES[:0], LABELS[:0], 0.3).images.shape == (0, 3, 8, 8)
    found, success = brittle.attack(model, *DATA, 0, stop_early=False)
    assert found.equal(IMAGES) and success.equal(model(IMAGES).argmax(1) != LABELS)


def test_a_nan_does_not_pass_for_robustness():
    images = IMAGES.clone()
    images[0, 0, 0, 0] = 0
    model = Wrapped(linear(10), lambda net, x: net(x) + 0 * x[:, 0, 0, :1].sqrt())
    labels = model(images).argmax(1)
    with pytest.warns(UserWarning, match="NaN on 1 of the 30"):
        found, success = brittle.attack(model, images, labels, 0.1, method="pgd")
    assert success.tolist() == [False] + [True] * 29 and found.isfinite().all()
    with pytest.raises(BrittleError, match="NaN on every image"):
        brittle.attack(model, images[:1], labels[:1], 0.1, method="pgd")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"images": IMAGES[0]}, r"images\[None\]"),
        ({"images": IMAGES.numpy()}, "torch.Tensor, not a ndarray"),
        ({"images": (255 * IMAGES).byte()}, "images / 255"),
        ({"images": 255 * IMAGES}, "images / 255"),
        ({"images": (IMAGES - 0.5) / 0.2}, "look normalised"),
        ({"images": IMAGES * torch.nan}, "NaN"),
        ({"images": IMAGES[..., :4]}, r"failed on images of shape"),
        ({"labels": LABELS[:3]}, r"shape \(30,\)"),
        ({"labels": nn.functional.one_hot(LABELS)}, r"labels.argmax\(1\)"),
        ({"labels": LABELS + 5}, "from 0 to 9"),
        ({"labels": LABELS - 1}, "but one is -1"),
        ({"labels": LABELS + 0.5}, "whole numbers"),
        ({"labels": ["cat"] * 30}, "class numbers"),
        ({"eps": 8}, "8/255"),
        ({"eps": -0.1}, "not a radius"),
        ({"eps": np.inf}, "not a radius"),
        ({"eps": [0.1, 0.2]}, "one radius"),
        ({"method": "pdg"}, "Did you mean 'pgd'"),
        ({"method": "ddn"}, "norm='l2'"),
        ({"norm": "l3"}, "norm='linf' or"),
        ({"method": "pgd", "step": 3}, "Did you mean 'steps'"),
        ({"method": "pgd", "steps": 0}, "'steps' can't be 0"),
        ({"method": "autoattack", "target": 1}, "no targeted form"),
        ({"target": "cat"}, "'runner-up'"),
        ({"target": 10}, "target must be whole numbers"),
        ({"method": "patch", "eps": 0.001}, "less than a pixel"),
        ({"batch_size": 0}, "batch_size"),
        ({"seed": "a"}, "seed"),
        ({"model": "resnet18"}, "nn.Module or a function"),
        ({"model": nn.Identity()}, "batch × class logits"),
    ],
)
def test_bad_input_gets_an_error_in_pythons_terms(change, message):
    given = {"model": linear(10), "images": IMAGES, "labels": LABELS, "eps": 0.01}
    with pytest.raises(BrittleError, match=message) as error:
        brittle.attack(**given | change)
    assert "--" not in str(error.value)


@pytest.mark.slow
def test_the_example_trains_a_robust_network():
    example = Path(__file__).parents[1] / "examples/adversarial_training.py"
    with torch.random.fork_rng(devices=[]):
        plain, robust = runpy.run_path(str(example), run_name="__main__")["robust_accuracies"]
    assert robust > plain + 0.15
