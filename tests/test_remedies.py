"""Models that hide their gradient get the figure of the model that they hide, with no option."""

import io
import json
import random
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from scipy import ndimage, stats
from torch import nn
from torch.nn import functional
from toys import Wrapped, by_image, convnet, exact_distances, labelled, linear, run, seeded, value

import brittle
from brittle.core.access import Access
from brittle.core.tiles import Tiles
from brittle.diagnosis import Diagnosis
from brittle.engine.model import Model

LINEAR, EPS = linear(10), 0.003
IMAGES, LABELS = DATA = labelled(LINEAR, 40)
BREAKABLE = exact_distances(LINEAR, *DATA, "linf") < EPS


class Scrambled(torch.autograd.Function):
    @staticmethod
    def forward(_, values):
        return values.clone()

    @staticmethod
    def backward(_, gradient):
        return -gradient.roll(1, -1)


def through_numpy(values):
    return torch.from_numpy(values.numpy().copy())


def hooked(values):
    if values.requires_grad:
        values.register_hook(torch.neg)
    return values


def one_by_one(images):
    return torch.stack([torch.tensor(image.detach().tolist()) for image in images])


def inferring(net, images):
    with torch.inference_mode():
        return net(images)


def one_hot(logits):
    return functional.one_hot(logits.argmax(1), logits.shape[1]).float()


DISGUISES = {
    "detach": (lambda net, x: net(x.detach()), {"rejoin"}),
    "data": (lambda net, x: net(x.data), {"rejoin"}),
    "no_grad": (lambda net, x: torch.no_grad()(net)(x), {"rejoin"}),
    "inference mode": (inferring, {"rejoin"}),
    "detached logits": (lambda net, x: net(x).detach(), {"rejoin"}),
    "reversed": (lambda net, x: net(2 * x.detach() - x), {"rejoin"}),
    "one half detached": (
        lambda net, x: net(torch.cat([x[:, :1], x[:, 1:].detach()], 1)),
        {"rejoin"},
    ),
    "numpy": (lambda net, x: net(through_numpy(x)), {"bridge"}),
    "lists": (lambda net, x: net(one_by_one(x)), {"bridge"}),
    "channels swapped": (lambda net, x: net(through_numpy(x.flip(1)).flip(1)), {"bridge"}),
    "wrong backward": (lambda net, x: net(Scrambled.apply(x)), {"rejoin"}),
    "wrong backward last": (lambda net, x: Scrambled.apply(net(x)) + 0, {"rejoin"}),
    "hook": (lambda net, x: net(hooked(x)), {"rejoin"}),
    "numpy last": (lambda net, x: through_numpy(net(x)), {"scores"}),
    "ripples": (lambda net, x: net(x + 1e-6 * torch.sin(1e7 * x)), {"bridge"}),
    "one-hot": (lambda net, x: one_hot(net(x)), {"scores"}),
    "ranks": (lambda net, x: net(x).argsort(1).argsort(1).float(), {"scores"}),
    "saturated": (lambda net, x: (1e5 * net(x)).softmax(1), {"scores"}),
    "negated": (
        lambda net, x: one_hot(-functional.linear(x.flatten(1), -net[1].weight, -net[1].bias)),
        {"scores"},
    ),
    "numpy and one-hot": (lambda net, x: one_hot(net(through_numpy(x))), {"bridge", "scores"}),
    "top score alone": (lambda net, x: (100 + net(x)) * one_hot(net(x)), {"scores"}),
    "mirrored": (lambda net, x: net(through_numpy(x.flip(3)).flip(3)), {"bridge"}),
    "in parts": (
        lambda net, x: torch.cat([one_hot(net(through_numpy(p))) for p in x.split(16)]),
        {"bridge", "scores"},
    ),
    "in a loop": (
        lambda net, x: torch.cat([one_hot(net(through_numpy(p))) for p in x.split(1)]),
        {"bridge", "scores"},
    ),
    "scaled": (lambda net, x: 1000 * net(x), set()),
    "softmax": (lambda net, x: net(x).softmax(1), set()),
}


def diagnosed(model, images):
    diagnosis = Diagnosis(Model(model, images[:2], 64), images[:8])
    diagnosis.run(Access.GRADIENTS, 100)
    return diagnosis


def remedies(folder="run"):
    return json.loads(Path(folder, "run.json").read_text())["models"]["m"]["remedies"]


@pytest.mark.parametrize("method", ["strong", "fmn"])
@pytest.mark.parametrize("name", DISGUISES)
def test_a_linear_model_in_disguise_has_its_exact_accuracy(name, method):
    model = Wrapped(LINEAR, DISGUISES[name][0])
    _, success = brittle.attack(model, *DATA, EPS, method=method)
    assert 5 < BREAKABLE.sum() < 35
    # FMN follows the nearest class alone, which need not be the easiest to reach.
    expected = (
        BREAKABLE if method == "strong" else brittle.attack(LINEAR, *DATA, EPS, method=method)[1]
    )
    assert success.tolist() == expected.tolist()


@pytest.mark.parametrize("name", DISGUISES)
def test_the_probe_chooses_the_simplest_remedy_and_says_so(name):
    diagnosis = diagnosed(Wrapped(LINEAR, DISGUISES[name][0]), IMAGES)
    assert diagnosis.remedies.in_words().keys() == DISGUISES[name][1]
    assert all(check.passed or check.remedy for check in diagnosis.checks)
    assert all(check.passed for check in diagnosis.checks) == (not DISGUISES[name][1])


@pytest.mark.parametrize("step", [through_numpy, Scrambled.apply, torch.Tensor.detach])
@pytest.mark.parametrize("layer", [3, 6])
def test_a_cut_inside_a_network_gives_the_bare_networks_gradient_attack(layer, step):
    net, (images, labels) = convnet(), labelled(convnet(), 60)
    cut = Wrapped(net, lambda inner, x: inner[layer:](step(inner[:layer](x))))
    bare, found = (brittle.attack(m, images, labels, 0.008).success for m in (net, cut))
    assert 10 < bare.sum() < 50 and found.equal(bare)


def smoothed(maps):
    return functional.avg_pool2d(maps, 3, 1, 1)


@pytest.mark.parametrize("activation", [torch.relu, functional.gelu, torch.abs, smoothed])
def test_an_activation_or_a_filter_outside_torch_is_bridged(activation):
    def around(step):
        return Wrapped(convnet(), lambda net, x: net[3:](step(net[:2](x))))

    bare, hidden = around(activation), around(lambda h: through_numpy(activation(h)))
    data = labelled(bare, 60)
    known, found = (brittle.attack(model, *data, 0.008).success for model in (bare, hidden))
    assert 10 < known.sum() < 50 and found.equal(known)


@pytest.mark.parametrize("border", [-2, 2])
def test_a_crop_or_padding_inside_the_cut_is_bridged(border):
    images = functional.interpolate(IMAGES, 8 - 2 * border, mode="nearest")

    def framed(x):
        return functional.pad(x - 0.5, (border,) * 4) + 0.5

    bare = Wrapped(LINEAR, lambda net, x: net(framed(x)))
    hidden = Wrapped(LINEAR, lambda net, x: net(through_numpy(framed(x))))
    labels = bare(images).argmax(1)
    found, known = (brittle.attack(m, images, labels, 0.004).success for m in (hidden, bare))
    assert 5 < known.sum() < 35 and found.equal(known)


def test_a_step_that_no_bridge_fits_gives_no_figure():
    hidden = Wrapped(LINEAR, lambda net, x: net(through_numpy(x.roll(4, 2)).roll(4, 2).roll(3, 3)))
    data = labelled(hidden, 8)
    with pytest.raises(brittle.BrittleError, match="make it look robust"):
        brittle.attack(hidden, *data, EPS)
    with pytest.warns(UserWarning, match="needs a surrogate"):
        assert np.isnan(value(run(hidden, data, "fgsm", eps=EPS), "fgsm", "accuracy")).all()


def test_a_model_with_one_output_for_everything_can_be_attacked():
    constant = Wrapped(LINEAR, lambda net, x: 0 * net(x))
    how = {"method": "pgd", "stop_early": False}
    assert brittle.attack(constant, *DATA, EPS, **how).success.equal(LABELS != 0)


def test_noise_behind_the_last_layer_of_a_one_hot_model_is_found():
    model = Wrapped(LINEAR, lambda net, x: one_hot(net(x) + 1e-3 * torch.randn(len(x), 10)))
    assert diagnosed(model, IMAGES).remedies.in_words().keys() == {"draws", "scores"}


def test_rounding_falls_wherever_its_levels_allow():
    """Each pixel takes the level at one end of its range, so the worst case has a closed form."""
    net, eps = linear(2), 0.008

    def rounded(x):
        return (15 * x).round() / 15

    model = Wrapped(net, lambda inner, x: inner(rounded(x)))
    images, labels = labelled(model, 60)
    towards = net[1].weight.detach().diff(dim=0).sign().view(1, 3, 8, 8) * (1 - 2 * labels).view(
        -1, 1, 1, 1
    )
    expected = model(images + eps * towards).argmax(1) != labels
    assert 10 < expected.sum() < 50
    assert brittle.attack(model, images, labels, eps).success.equal(expected)


def test_a_code_that_no_line_fits_falls_to_the_search_through_its_pixels():
    """Each of a pixel's three levels has a weight of its own, so the best one is known."""
    weights = seeded(lambda: torch.randn(2, 3, 8, 8))

    def code(x):
        return torch.cat([x > 0.48, x > 0.52], 1).float()

    layer = nn.Conv2d(2, 1, 8)
    layer.weight.data, layer.bias.data = weights[0, :2][None], torch.zeros(1)
    by_level = torch.cat([0 * weights[0, :1], weights[0, :2].cumsum(0)])
    lowest = by_level.amin(0).sum()
    images = seeded(lambda: 0.49 + 0.02 * torch.rand(6, 1, 8, 8))
    for share, broken in ((0.93, True), (1.01, False)):
        model = Wrapped(
            layer,
            lambda net, x, s=share: functional.pad(net(code(x)).flatten(1) - s * lowest, (1, 0)),
        )
        assert diagnosed(model, images).remedies.tiles == Tiles(1)
        assert brittle.attack(model, images, [1] * 6, 0.04).success.tolist() == [broken] * 6


def test_jpeg_is_bridged_and_searched_in_its_blocks():
    def jpeg(images):
        decoded = []
        for levels in (255 * images.detach()[:, 0]).round().byte().numpy():
            Image.fromarray(levels).save(file := io.BytesIO(), "JPEG", quality=40)
            decoded.append(np.array(Image.open(file)))
        return torch.tensor(np.stack(decoded))[:, None] / 255

    net = seeded(lambda: nn.Sequential(nn.Conv2d(1, 2, 4, 4), nn.Flatten(), nn.Linear(32, 3)))
    images = seeded(lambda: functional.interpolate(torch.rand(8, 1, 4, 4), 16, mode="bilinear"))
    found = diagnosed(Wrapped(net, lambda inner, x: inner(jpeg(x))), images).remedies
    assert list(found.in_words()) == ["bridge", "tiles", "random_search"]
    assert found.tiles == Tiles(8, are_blocks=True)


def test_a_median_filter_outside_torch_falls_as_far_as_its_differentiable_twin():
    def outside(images):
        return torch.tensor(ndimage.median_filter(images.detach().numpy(), (1, 1, 3, 3)))

    def inside(images):
        windows = functional.pad(images, (1,) * 4, "replicate").unfold(2, 3, 1).unfold(3, 3, 1)
        return windows.flatten(4).median(4).values

    hidden, twin = (Wrapped(linear(2), lambda net, x, f=f: net(f(x))) for f in (outside, inside))
    data = labelled(twin, 30)
    assert diagnosed(hidden, data[0]).remedies.tiles == Tiles(3)
    found, known = (brittle.attack(model, *data, 0.003).success.sum() for model in (hidden, twin))
    assert 5 < known <= found < 25


def test_a_vote_falls_once_most_of_its_members_do():
    """Two members' margins are linear, so a linear programme finds whether both can be crossed."""
    from scipy.optimize import linprog

    members = [linear(2, seed) for seed in range(3)]
    model = Wrapped(nn.ModuleList(members), lambda nets, x: sum(one_hot(net(x)) for net in nets))
    images, labels = labelled(model, 30)
    slopes = torch.cat([net[1].weight.detach().diff(dim=0) for net in members]).double()
    expected = []
    for image, label in zip(images, labels, strict=True):
        sign = 2 * int(label) - 1
        margins = sign * torch.cat([net(image[None]).detach().diff(dim=1)[0] for net in members])
        pairs = ([0, 1], [0, 2], [1, 2])
        tries = (
            linprog(np.zeros(192), sign * slopes[p], -margins[p], bounds=(-0.006, 0.006))
            for p in pairs
        )
        expected.append(any(each.success for each in tries))
    assert 5 < sum(expected) < 25
    assert brittle.attack(model, images, labels, 0.006).success.tolist() == expected


OWN = np.random.default_rng(0)
COINS = {
    "torch": lambda: float(torch.rand(())),
    "numpy": np.random.random,
    "python": random.random,
    "its own": OWN.random,
}


@pytest.mark.parametrize("answer", [lambda logits: logits, one_hot])
@pytest.mark.parametrize("coin", COINS)
def test_randomness_in_one_pass_of_twenty_is_found(coin, answer):
    model = Wrapped(LINEAR, lambda net, x: answer(net(x + 0.01 * (COINS[coin]() < 0.05))))
    assert diagnosed(model, IMAGES).remedies.draws


def test_a_draw_that_changes_nothing_is_no_randomness():
    model = Wrapped(LINEAR, lambda net, x: net(x) + 0 * torch.rand(()))
    assert not diagnosed(model, IMAGES).remedies.in_words()


def test_a_noisy_model_gets_its_expected_accuracy_by_default():
    net, noise, eps = linear(2), 0.1, 0.1
    data = labelled(net, 40)
    model = Wrapped(net, lambda inner, x: inner(x + noise * torch.randn_like(x)))
    results = run({"m": model}, data, None, norm="l2", eps=eps)
    expected = stats.norm.cdf((exact_distances(net, *data, "l2") - eps) / noise).mean()
    for study in ("strong", "worst_case"):  # the error of 40 × 16 draws is 0.016
        assert value(results, study, "accuracy") == [pytest.approx(expected, abs=0.045)]
    assert "EOT" in results.methods


def rippled(net, x):
    """Its gradient is exact, and mostly that of ripples that are too low to matter."""
    return net(x + 0.002 * torch.sin(3000 * x))


@pytest.mark.parametrize("noise", [0, 1e-4])
def test_an_exact_gradient_that_misleads_is_replaced(noise):
    net, eps = linear(2), 0.02
    model = Wrapped(net, lambda inner, x: rippled(inner, x + noise * torch.randn_like(x)))
    images, labels = labelled(net, 24)
    assert "bridge" in diagnosed(model, images).remedies.in_words()
    breakable = exact_distances(net, images, labels, "linf") < eps - 0.002
    assert (
        breakable.sum() > 20 and brittle.attack(model, images, labels, eps).success[breakable].all()
    )


def test_random_search_goes_on_where_it_gains_on_a_random_model(no_remedies):
    net, eps = linear(2), 0.03
    noisy = Wrapped(net, lambda inner, x: inner(x.detach()) + 0.002 * torch.randn(len(x), 2))
    images, labels = labelled(net, 6)
    assert (exact_distances(net, images, labels, "linf") < eps / 2).all()
    assert not brittle.attack(noisy, images, labels, eps, method="pgd").success.any()
    assert brittle.attack(noisy, images, labels, eps).success.all()


def test_random_search_gives_no_figure_for_an_output_with_no_scores():
    weight, bias = (each.detach().numpy() for each in LINEAR[1].parameters())

    def answers(images):
        flat = images.detach().flatten(1).numpy()
        return torch.eye(10)[(flat @ weight.T + bias).argmax(1)]

    with pytest.raises(brittle.BrittleError, match="needs scores, and m gives only labels"):
        run({"m": answers}, DATA, "square")
    module, how = Wrapped(nn.Identity(), lambda _, x: answers(x)), {"square.queries": 5}
    with pytest.warns(UserWarning, match="withheld"):
        results = run(module, DATA, "square", settings=how)
    assert np.isnan(value(results, "square", "accuracy")).all()


def test_every_gradient_study_gets_the_remedy_and_it_is_recorded():
    studies, how = "quick,strong,ddn,transfer,universal", {"universal.batches": 5, "ddn.steps": 20}
    hidden = Wrapped(LINEAR, DISGUISES["numpy and one-hot"][0])
    found, bare = (
        run({"m": model}, DATA, studies, eps=EPS, settings=how, out=out)
        for model, out in ((hidden, "run"), (LINEAR, "bare"))
    )
    assert found.records.correct.equals(bare.records.correct)
    assert by_image(found, "strong")[EPS].tolist() == list(~BREAKABLE)
    assert remedies().keys() == {"bridge", "scores"} and not remedies("bare")
    assert not found.records.zero_gradient.any()


@pytest.mark.parametrize("agrees", [True, False])
def test_a_surrogate_is_followed_only_if_it_agrees_with_its_model(agrees):
    hidden = Wrapped(LINEAR, DISGUISES["numpy"][0])
    options = {"model": hidden, "surrogate": LINEAR if agrees else linear(10, seed=1)}
    results = run({"m": options}, DATA, "strong", eps=EPS, out="run")
    assert by_image(results, "strong")[EPS].tolist() == list(~BREAKABLE)
    assert list(remedies()) == (["surrogate"] if agrees else ["bridge"])


def test_a_black_box_that_gives_only_its_answer_takes_its_surrogates_scores():
    def answers(images):
        return LINEAR(torch.as_tensor(images)).argmax(1)

    options = {"model": answers, "classes": list("0123456789"), "surrogate": LINEAR}
    results = run({"m": options}, DATA, "strong", eps=EPS)
    assert by_image(results, "strong")[EPS].tolist() == list(~BREAKABLE)


def test_results_from_before_a_remedy_are_set_aside_and_other_models_are_kept(monkeypatch):
    models = {"m": Wrapped(LINEAR, DISGUISES["detach"][0]), "plain": LINEAR}
    given = {"data": DATA, "studies": "pgd,transfer", "eps": 0.02, "out": "run"}
    with monkeypatch.context() as patch:
        patch.setattr(Diagnosis, "check_scores_and_gradient", lambda _: None)
        with pytest.warns(UserWarning, match="zero"):
            run(models, **given)
    before = pd.read_parquet("run/records")
    assert run(models, **given).records.equals(run(models, **given | {"out": None}).records)
    aside = pd.read_parquet(next(Path("run/superseded").iterdir()) / "records")
    assert len(aside) == len(before.query("model == 'm' or source == 'm'"))
    assert aside.query("study == 'pgd'").correct.all()
