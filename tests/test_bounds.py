"""The bounds against exact minima, and the networks that they refuse."""

import copy
import random
from collections import Counter

import numpy as np
import pytest
import torch
from exact import Residual, least_margin
from torch import nn
from torch.nn import functional
from toys import Wrapped, exact_distances, labelled, linear, seeded, slow_but

from brittle.bounds import crown, proof
from brittle.bounds.crown import Region, Relaxation
from brittle.bounds.dual import Choice, Dual
from brittle.bounds.network import network_of
from brittle.bounds.proof import Proof, prove
from brittle.bounds.tracing import Unsupported
from brittle.models.classifier import Checkpoint, Classifier
from brittle.models.exported import Exported
from brittle.models.restriction import Restriction

SHAPE = (1, 4, 4)


def step(function):
    return Wrapped(nn.Identity(), lambda _, x: function(x))


def conv(given=1, made=2, size=3, **options):
    return nn.Conv2d(given, made, size, **options)


def dense(width):
    return [nn.Flatten(), nn.Linear(width, 5), nn.ReLU(), nn.Linear(5, 3)]


def resize(size):
    return step(lambda x: functional.interpolate(x, size, mode="bilinear", antialias=True))


LAYERS = {
    "linear": lambda: [
        *(nn.Flatten(), nn.Linear(16, 6), nn.ReLU(), nn.Linear(6, 6), nn.ReLU(), *dense(6)),
    ],
    "convolution": lambda: [conv(), nn.ReLU(), conv(2, 4, 2), nn.ReLU(), *dense(4)],
    "strided": lambda: [conv(stride=2, padding=1), nn.ReLU(), *dense(8)],
    "grouped": lambda: [conv(1, 2, 2, dilation=2), nn.ReLU(), conv(2, 4, 2, groups=2), *dense(4)],
    "batch norm": lambda: [conv(), nn.BatchNorm2d(2), nn.ReLU(), *dense(8), nn.BatchNorm1d(3)],
    "max pooling": lambda: [conv(size=1), nn.ReLU(), nn.MaxPool2d(2), *dense(8)],
    "overlapping pooling": lambda: [conv(1, 1, 2), nn.MaxPool2d(3, 2, 1), *dense(4)],
    "average pooling": lambda: [conv(1, 1, 2), nn.ReLU(), nn.AvgPool2d(2, 2, 1), *dense(4)],
    "global pooling": lambda: [conv(), nn.ReLU(), nn.AdaptiveAvgPool2d(1), *dense(2)],
    "residual": lambda: [
        *(conv(1, 1), nn.ReLU(), Residual(conv(1, 1, padding=1), nn.ReLU())),
        *(Residual(nn.ReLU(), conv(padding=1), skip=conv(size=1)), *dense(8)),
    ],
    "normalised": lambda: [
        *(step(lambda x: (x - 0.4) / 0.2), conv(stride=2, padding=1), nn.ReLU(), *dense(8)),
    ],
    "resized": lambda: [resize((3, 5)), conv(), nn.ReLU(), *dense(6)],
}  # fmt: skip


def tiny(kind, seed):
    """A network, an image with some pixels at 0 and 1, its class, and a radius."""

    def build():
        model = nn.Sequential(*LAYERS[kind]()).eval().requires_grad_(False)
        for name, values in model.state_dict().items():
            if values.is_floating_point():
                values.normal_(0, 0.7 if name.endswith("weight") else 0.2)
            if name.endswith("running_var"):
                values.abs_().add_(0.3)
        image = (1.3 * torch.rand(SHAPE) - 0.15).clamp(0, 1)
        return model, image, int(model(image[None]).argmax()), 0.03 + 0.25 * torch.rand(()).item()

    return seeded(build, seed)


def proves(case, goal, norm="linf", effort=400):
    model, image, label, radius = case
    return prove(network_of(model, image), image, label, [radius], norm, goal, effort)


def margins(model, points, label):
    logits = copy.deepcopy(model).double()(points.double())
    return logits[:, label] - logits.index_fill(1, torch.tensor(label), -torch.inf).amax(1)


@pytest.mark.parametrize(
    ("kind", "seeds"),
    slow_but(
        [(kind, seeds) for seeds in (range(2), range(2, 20)) for kind in LAYERS],
        *((kind, range(2)) for kind in LAYERS),
    ),
    ids=str,
)
def test_no_bound_is_above_the_exact_minimum_and_nearly_all_come_close(kind, seeds):
    methods = Counter()
    for seed in seeds:
        model, image, label, _ = case = tiny(kind, seed)
        least = least_margin(*case)
        assert proves(case, least + 1e-7).radius is None, seed
        fall = margins(model, image[None], label).item() - least
        methods[proves(case, least - 0.1 * fall - 1e-4).method] += 1
    assert methods[""] <= len(seeds) // 5


def least_found_in_l2(model, image, label, radius):
    """Projected descent from many starts. Each point lies in the ball, and from 0 to 1."""
    points = image + radius * seeded(lambda: torch.randn(200, *SHAPE)).double()
    least = np.inf
    for length in radius * 0.9 ** np.arange(60):
        change = (points.clamp(0, 1) - image).renorm(2, 0, radius)
        points = (image + change).requires_grad_()
        found = margins(model, points, label)
        (gradient,) = torch.autograd.grad(found.sum(), points)
        points = points.detach() - length * (1e6 * gradient).renorm(2, 0, 1)
        least = min(least, found.min().item())
    return least


@pytest.mark.parametrize("kind", slow_but(list(LAYERS), "convolution", "normalised", "residual"))
def test_no_bound_in_l2_is_above_a_point_of_the_ball(kind):
    for seed in range(2):
        model, image, label, radius = tiny(kind, seed)
        case = model, image, label, 3 * radius
        least = least_found_in_l2(*case)
        assert proves(case, least + 1e-7, "l2").radius is None
        fall = margins(model, image[None], label).item() - least
        assert proves(case, least - 0.3 * fall - 1e-4, "l2").radius


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_any_choice_of_lines_and_splits_bounds_the_points_that_it_covers(norm):
    model, image, _, _ = tiny("linear", 1)
    network, count, radius = network_of(model, image), 3000, {"linf": 0.3, "l2": 1.0}[norm]
    region = Region(image.double().numpy().ravel(), radius, norm)
    relaxation = Relaxation(region)
    assert all(relaxation.add(layer, 100) for layer in network.layers)
    dual, rng = Dual(relaxation, torch.float64), np.random.default_rng(0)
    corners = rng.choice([-1.0, 1.0], (count, 16))
    points = (region.image + corners * radius / {"linf": 1, "l2": 4}[norm]).clip(0, 1)
    values, inputs = torch.from_numpy(points), []
    for layer in copy.deepcopy(model).double():
        inputs += [values] if isinstance(layer, nn.ReLU) else []
        values = layer(values)
    pairs = zip(inputs, relaxation.layers, strict=True)
    signs = torch.cat([each[:, layer.unstable] for each, layer in pairs], 1).T.sign()
    assert all(len(layer.unstable) for layer in relaxation.layers)

    def uniform(shape):  # often at an end of its range
        return torch.from_numpy(rng.uniform(-0.5, 1.5, shape).clip(0, 1))

    # An anchor at the point itself makes the cuts as tight as they can be there.
    anchor = torch.from_numpy(corners.T) * (1 - 2 * uniform((16, count)) * uniform(count))
    split = signs * (uniform(signs.shape) < uniform(count))
    slopes, mixtures, multipliers = uniform((3, *signs.shape))
    choice = Choice(split, slopes, mixtures, multipliers * uniform(count), anchor)
    classes = rng.integers(3, size=count)
    bounds = dual.bound(dual.objective(relaxation.reduced(network.logits[classes])), choice)
    assert (bounds <= values[range(count), classes] + 1e-9).all()


def test_each_cut_lies_above_its_relu_and_touches_it_at_the_anchor():
    """With one layer, the objective −relu(z) shows the upper line itself."""
    model = seeded(lambda: nn.Sequential(nn.Flatten(), nn.Linear(4, 1), nn.ReLU())).double()
    model[1].bias.data = 0.01 - 0.5 * model[1].weight.data.sum(1)
    image = torch.full((1, 2, 2), 0.5, dtype=torch.float64)
    network, relaxation = network_of(model, image), Relaxation(Region(np.full(4, 0.5), 0.2, "linf"))
    relaxation.add(network.layers[0], 1)
    dual, corners = (
        Dual(relaxation, torch.float64),
        torch.cartesian_prod(*[torch.tensor([-1.0, 1])] * 4),
    )
    points, anchors = corners.repeat(16, 1).T.double(), corners.repeat_interleave(16, 0).T.double()
    # A steep price on each pixel holds the worst image at the point.
    objective = dual.objective(relaxation.reduced(-network.logits[np.zeros(256, int)]))
    objective = objective._replace(pixels=-100 * points)
    choice = dual.first_choice(256)._replace(mixtures=torch.ones(1, 256).double(), anchor=anchors)
    lines = -(dual.bound(objective, choice) + 400)
    gaps = (lines - model(0.5 + 0.2 * points.T)[:, 0]).detach().view(16, 16)
    assert gaps.min() > -1e-9 and gaps.diagonal().max() < 1e-9 and gaps.max() > 0.01


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_a_linear_model_is_proved_up_to_its_exact_distance(norm):
    model = linear(4)
    images, labels = labelled(model, 5)
    network, exact = network_of(model, images[0]), exact_distances(model, images, labels, norm)
    for image, label, distance in zip(images, labels.tolist(), exact, strict=True):
        radii = [0.5 * distance, 0.98 * distance, 1.0 * distance, 2 * distance]
        assert prove(network, image, label, radii, norm, 1e-6) == Proof(radii[1], "ibp")


def test_a_tie_and_a_nan_are_not_proofs():
    model, image = linear(2), torch.full((3, 8, 8), 0.3)
    model[1].weight.data[1], model[1].bias.data[1] = model[1].weight[0], model[1].bias[0]
    network = network_of(model, image)
    slack = network.slack(model, image[None])
    assert prove(network, image, 0, [0], "linf", slack) == Proof()
    model, image, label, radius = tiny("convolution", 0)
    network = network_of(model, image)
    assert prove(network, image, label, [radius], "linf", -1e6).radius
    network.layers[1].bias[0] = np.nan
    assert prove(network, image, label, [radius], "linf", -1e6).radius is None


def test_the_slack_grows_with_the_rounding_of_large_logits():
    model, image, *_ = tiny("convolution", 0)
    large = nn.Sequential(model, step(lambda x: x + 1e5))
    assert network_of(model, image).slack(model, image[None]) == 1e-4
    assert network_of(large, image).slack(large, image[None]) > 2**-7  # float32's spacing there


def test_a_higher_effort_keeps_every_proof_and_a_result_repeats():
    case = tiny("linear", 3)
    goal = least_margin(*case) - 0.01
    found = [proves(case, goal, effort=effort) for effort in (0, 2, 10, 400, 400, 4000)]
    proved = [each.radius is not None for each in found]
    assert proved == sorted(proved) and proved[-1] and not proved[0]
    assert found[3] == found[4] == found[5] and found[1].subproblems <= 2


def test_bounding_a_layer_in_parts_changes_nothing(monkeypatch):
    model, image, _, radius = tiny("residual", 0)
    network = network_of(model, image)

    def bounds():
        relaxation = Relaxation(Region(image.double().numpy().ravel(), radius, "linf"))
        assert all(relaxation.add(layer, 100) for layer in network.layers)
        return relaxation.lower_bounds(relaxation.reduced(network.logits))

    whole = bounds()
    monkeypatch.setattr(crown, "ENTRIES_AT_ONCE", 16)
    assert bounds() == pytest.approx(whole)


def test_an_image_with_too_many_unstable_neurons_stays_open(monkeypatch):
    case = tiny("linear", 3)
    goal = least_margin(*case) - 0.1
    assert proves(case, goal).radius
    monkeypatch.setattr(proof, "MOST_UNSTABLE", 1)
    assert proves(case, goal) == Proof()


def hooked():
    layer = conv(3)
    layer.register_forward_hook(lambda _, given, output: output.relu() * 3 - 1)
    layer.register_forward_pre_hook(lambda _, given: given[0].flip(3))
    return layer


def in_place(x):
    y = (x - 0.5).relu_()
    y += x
    return y.mul_(2).sub_(x, alpha=3)


def prepared(**known):
    width = (known.get("channels") or 3) * 36
    network = nn.Sequential(nn.Flatten(), nn.Linear(width, 5))
    model = Classifier("model", Checkpoint(network, "", size=(4, 9), **known))
    model.restriction = Restriction([3, 0, 4], False)
    return model


REWRITTEN = {
    "hooks": hooked,
    "in place": lambda: step(in_place),
    "same padding": lambda: conv(3, 2, (2, 3), padding="same", dilation=(1, 2), bias=False),
    "reflected": lambda: conv(3, padding=(1, 2), padding_mode="reflect", stride=(2, 1)),
    "depthwise": lambda: conv(3, 6, groups=3, padding=1, padding_mode="replicate"),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(conv(3)),
    "script": lambda: torch.jit.script(nn.Sequential(conv(3), nn.ReLU(True))),
    "ceiling": lambda: nn.MaxPool2d((3, 2), 2, (1, 0), (1, 2), ceil_mode=True),
    "uncounted padding": lambda: nn.AvgPool2d(3, 2, 1, True, count_include_pad=False),
    "divisor": lambda: nn.AvgPool2d((2, 3), divisor_override=2),
    "adaptive": lambda: nn.AdaptiveAvgPool2d((4, 3)),
    "nearest": lambda: nn.Upsample(scale_factor=1.5),
    "bicubic": lambda: nn.Upsample((5, 9), mode="bicubic", align_corners=True),
    "joined": lambda: step(lambda x: torch.cat([x.relu(), -x, torch.ones_like(x)], 1)[:, ::2]),
    "padded": lambda: step(lambda x: functional.pad(1 - x, (1, -1, 0, 2), value=0.7)),
    "centred": lambda: step(
        lambda x: (x - x.mean((-1, 2), keepdim=True) + x.sum(1)[:, None]).relu()
    ),
    "split": lambda: step(lambda x: torch.cat(x.split(4, -1)[::-1], -1)),
    "exported": lambda: Exported(torch.export.export(conv(3), (torch.rand(2, 3, 6, 7),)).module()),
    "along a side": lambda: nn.Linear(7, 2),
    "plain norm": lambda: nn.Sequential(nn.BatchNorm2d(3, 0.5, affine=False), nn.Dropout()),
    "one logit": lambda: Classifier("model", Checkpoint(nn.Sequential(conv(3, 1, (6, 7))), "")),
    "softmax": lambda: nn.Sequential(nn.Flatten(), nn.Softmax(1)),
    "grey": lambda: prepared(channels=1, mean=(0.4,), std=(0.2,)),
    "turned": lambda: prepared(bgr=True, channels_last=True, mean=(0.1, 0.2, 0.3), std=(1, 2, 3)),
}


@pytest.mark.parametrize("kind", REWRITTEN)
def test_the_rewritten_network_answers_as_the_model_does(kind):
    model = nn.Sequential(seeded(REWRITTEN[kind]), nn.Flatten()).eval()
    images = seeded(lambda: torch.rand(3, 3, 6, 7), 1)
    network = network_of(model, images[0])
    found = torch.from_numpy(np.stack([network(image) for image in images]))
    found = found.softmax(1) if kind == "softmax" else found
    torch.testing.assert_close(found.float(), model(images), atol=2e-5, rtol=1e-5)


def through_a_view(x):
    x = x - 0.5
    flat = x.flatten(1)
    x.relu_()
    return flat


def caught(x):
    try:
        return x if x.sum() > 0 else -x
    except Exception:
        return x


def swapped(x):
    x = x + 0
    x.data = x * 2
    return x


REFUSED = {
    "uses gelu": nn.GELU(),
    "uses hardtanh": nn.ReLU6(),
    "uses layer_norm": nn.LayerNorm(4),
    "uses round": step(torch.round),
    "uses mul other than": step(lambda x: x * x),
    "uses div other than": step(lambda x: torch.div(x, 0.1, rounding_mode="floor")),
    "uses softmax before": nn.Sequential(nn.Softmax(2), nn.Flatten(), nn.Linear(16, 2)),
    "weights that depend": step(lambda x: functional.conv2d(x, x[:1])),
    "transposed": nn.ConvTranspose2d(1, 1, 2),
    "statistics of its batch": nn.BatchNorm2d(1),
    "is random .*bernoulli": nn.Dropout(),
    "is random .*randn": step(lambda x: x + 1e-9 * torch.randn(x.shape)),
    "computes in float16": step(lambda x: x.half().float()),
    "computes in int64": step(lambda x: (255 * x).long() / 255),
    "by the values": step(lambda x: -x if x.sum().item() > 1e9 else x),
    "uses gt": step(caught),
    "other than by torch.*numpy": step(lambda x: -x if x.numpy().max() > 2 else x),
    "other than by torch.*tolist": step(lambda x: -x if x.sum().tolist() > 1e9 else x),
    "another view": step(through_a_view),
    "into another tensor": step(lambda x: torch.zeros(x.shape).add_(x)),
    "don't make from the image": step(torch.ones_like),
    "from one pass to the next": step(lambda x: x * (1 + 1e-9 * random.random())),
    "recorded from it": step(swapped),
    "were recorded": step(lambda x: x - x.mean(0)),
    "too large": nn.Sequential(nn.Upsample(64), conv(1, 128), conv(128, 128, stride=1)),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_has_no_sound_bound_is_refused_by_name(reason):
    model, image = nn.Sequential(REFUSED[reason], nn.Flatten()), seeded(lambda: torch.rand(SHAPE))
    random.seed(0)
    with pytest.raises(Unsupported, match=reason):
        network_of(model, image)
