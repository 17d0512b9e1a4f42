"""On a large image, strong takes a class's optima to be alike, unless the model shrinks it."""

import pytest
import torch
from torch import nn
from toys import Wrapped, by_image, run_unanalysed

from brittle.attacks import strong
from brittle.attacks.first_estimate import SMOOTH_TURN

SIDE, CLASSES, EPS = 64, 4, 0.04


def deep_relu(lead, *before):
    """A network whose gradient turns, since many ReLUs switch. Class 0 has a lead on all images."""
    torch.manual_seed(0)
    layers = list(before)
    for channels in (3, 8, 8):
        layers += [nn.Conv2d(channels, 8, 3, 2, 1), nn.BatchNorm2d(8, momentum=1), nn.ReLU()]
    head = nn.Flatten(), nn.LazyLinear(CLASSES), nn.BatchNorm1d(CLASSES, momentum=1)
    network, images = nn.Sequential(*layers, *head), torch.rand(30, 3, SIDE, SIDE)
    network(images)  # sets the norms' statistics
    network.eval().requires_grad_(False)
    network[-1].bias[0] = lead
    return network, (images, torch.zeros(len(images)).long())


def least_margins(network, images, steps=100):
    """By plain PGD towards every class."""
    least = torch.full((len(images),), torch.inf)
    for target in range(1, CLASSES):
        change = torch.zeros_like(images)
        for step in range(steps):
            logits = network((images + change.requires_grad_()).clamp(0, 1))
            margin = logits[:, 0] - logits[:, target]
            (gradient,) = torch.autograd.grad(margin.sum(), change)
            change = change.detach() - EPS / 2 * (1 - step / steps) * gradient.sign()
            change, least = change.clamp(-EPS, EPS), least.minimum(margin.detach())
    return least


@pytest.mark.usefixtures("no_remedies", "few_rounds")
@pytest.mark.parametrize(
    ("before", "is_smooth"),
    [((), True), ((nn.AvgPool2d(2),), False), ((nn.Upsample(24, mode="bicubic"),), False)],
)
def test_a_turning_gradient_is_rugged_only_if_the_model_shrinks_the_image(
    before, is_smooth, monkeypatch
):
    found = []

    def watched(linear, looks_smooth=strong.looks_smooth):
        if linear.turn > SMOOTH_TURN:
            found.append(looks_smooth(linear))
        return looks_smooth(linear)

    monkeypatch.setattr(strong, "looks_smooth", watched)
    run_unanalysed(*deep_relu(100, *before), "strong", eps=EPS, settings={"strong.effort": 1e-3})
    assert len(found) > 2 and set(found) == {is_smooth}


def test_the_default_breaks_every_image_that_a_long_search_does():
    network, (images, _) = deep_relu(0)
    least = least_margins(network, images)
    lead = -least.median()  # so that every image is near the boundary, and half are past it
    results = run_unanalysed(*deep_relu(lead), None, eps=EPS)
    quick, final = (
        torch.tensor(by_image(results, study)[EPS].astype(bool).to_numpy())
        for study in ("pgd_quick", "strong")
    )
    is_breakable = least + lead < 0
    assert (quick & is_breakable).any()
    assert not (final & is_breakable).any()


@pytest.mark.usefixtures("no_remedies")
def test_a_class_that_the_linear_model_underrates_is_searched_where_the_gradient_turns():
    """Class 1 rises at once, but never wins. Class 2 starts slowly, and wins at a corner."""
    torch.manual_seed(0)
    near, far, phases = torch.randn(3, 3, SIDE, SIDE)

    def forward(_, images):
        change = (images - 0.5) / EPS
        first, second = ((each.sign() * change).mean((1, 2, 3)) for each in (near, far))
        ripples = (20 * change + 10 * phases).sin().mean((1, 2, 3)) / 10
        slow = 0.1 * second + 3 * second**3 - 0.5
        return torch.stack([torch.full_like(first, 1.8), first + ripples, slow], 1)

    data = torch.full((1, 3, SIDE, SIDE), 0.5), torch.zeros(1).long()
    results = run_unanalysed(Wrapped(nn.Identity(), forward), data, None, eps=EPS)
    assert by_image(results, "pgd_quick")[EPS].item()
    assert not by_image(results, "strong")[EPS].item()
