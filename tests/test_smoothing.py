"""Randomised smoothing, against closed forms."""

import numpy as np
import pytest
import torch
from scipy import stats
from statsmodels.stats.proportion import proportion_confint

from brittle.bounds.smoothing import certify, largest_radius, least_share, looks, noisy_answers

SIGMA = 0.25


def coin(distance, rng):
    """The draws of a linear model at this distance from its boundary."""
    return lambda count: int(rng.binomial(count, stats.norm.cdf(distance / SIGMA)))


def test_the_bound_on_a_share_is_clopper_and_pearsons():
    assert least_share(99_000, 100_000, 0.001) == pytest.approx(0.988989, abs=1e-6)
    assert least_share(100, 100, 0.001) == pytest.approx(0.001 ** (1 / 100))
    assert least_share(0, 100, 0.001) == 0
    assert least_share(70, 90, 0.01) == pytest.approx(proportion_confint(70, 90, 0.02, "beta")[0])


def test_the_looks_double_and_end_at_the_last_draw():
    assert looks(100_000) == [100 * 2**k for k in range(10)] + [100_000]
    assert looks(400) == [100, 200, 400] and looks(50) == [50]


def test_a_radius_just_beyond_the_true_one_is_certified_in_at_most_alpha_of_the_runs():
    rng, runs = np.random.default_rng(0), 1000
    found = [certify(coin(0.25, rng), [0.25], SIGMA, alpha=0.05).radius or 0 for _ in range(runs)]
    assert 0 < np.mean(np.array(found) > 0.25) <= 0.05


def test_the_drawing_stops_as_soon_as_every_radius_is_decided():
    rng = np.random.default_rng(0)
    assert certify(coin(2, rng), [0.25], SIGMA).draws == 100
    assert certify(coin(-1, rng), [0.25], SIGMA) == (None, 100)
    near = certify(coin(0.5, rng), [0.1, 0.48, 0.9], SIGMA)
    assert 0.48 < near.radius < 0.5 and 3000 < near.draws < 100_000
    most = largest_radius(SIGMA)
    assert most == pytest.approx(SIGMA * stats.norm.ppf((0.001 / 11) ** 1e-5))
    assert certify(coin(9, rng), [most - 1e-9], SIGMA) == (most, 100_000)
    assert certify(coin(9, rng), [most + 1e-9], SIGMA).draws == 100


def test_the_noise_is_gaussian_unclipped_and_the_same_in_any_batches():
    def beyond(pixels):  # class 1 is a deviation away, outside the range of pixels
        return torch.stack([torch.full((len(pixels),), 1 + SIGMA), pixels[:, 0, 0, 0]], 1)

    found = []
    for batch_size in (7, 100, 1024):
        answers = noisy_answers(beyond, torch.ones(1, 3, 3), SIGMA, 5, batch_size)
        found.append(torch.cat([answers(100), answers(9950)]))
    assert all(each.equal(found[0]) for each in found) and len(found[0]) == 10_050
    assert found[0].float().mean() == pytest.approx(stats.norm.sf(1), abs=0.012)


def test_a_linear_models_radius_is_the_closed_form():
    """At a distance of 0.5, 100,000 draws give a radius of mean 0.4933 and deviation 0.0022."""
    weights = torch.tensor([[0.6, 0.0], [0.8, 0.0]])
    image, radii = 0.5 * weights[:, 0].view(1, 1, 2), []
    for seed in range(20):
        answers = noisy_answers(lambda x: x.flatten(1) @ weights, image, SIGMA, seed, 100_000)
        hits = int((answers(100_000) == 0).sum())
        radii.append(SIGMA * stats.norm.ppf(least_share(hits, 100_000, 0.001)))
    assert np.mean(radii) == pytest.approx(0.4933, abs=3 * 0.0022 / 20**0.5)
    assert sum(radius > 0.5 for radius in radii) <= 1  # each may be, with probability 0.001


def test_a_nan_is_no_vote():
    answers = noisy_answers(lambda x: x.flatten(1) * torch.nan, torch.ones(1, 2, 2), SIGMA, 0, 8)
    assert (answers(10) == -1).all()
