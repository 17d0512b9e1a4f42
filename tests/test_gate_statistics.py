"""The gate's decisions on simulated results. `benchmarks/gate.py` runs more of them."""

import numpy as np
import pytest
from gate import DEFAULT, JUST, SIZES, corrupted, counted, gate, passing, point, simulated
from scipy import stats
from statsmodels.stats.proportion import proportion_confint

from brittle.analysis.gate.thresholds import min_accuracy
from brittle.analysis.score_intervals import lower_end


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(("allowed", "gained"), [(0.02, 0), (0.1, 0), (0.02, 0.002)])
def test_a_fall_just_over_the_limit_rarely_passes(size, allowed, gained):
    assert passing(simulated(size, gained + allowed + JUST, gained, allowed, 1000)) <= 0.05


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("gained", [0, 0.01])
def test_so_does_one_of_just_over_five_points_at_the_default_gate(size, gained):
    assert passing(simulated(size, gained + 0.05 + JUST, gained, DEFAULT.max_drop, 1000)) <= 0.05


def test_so_does_one_in_a_mean_over_corruptions_that_most_images_hide():
    checks = corrupted("most gain and a few lose all", 40, 0.02 + JUST, 0.02, 200)
    assert np.mean([check.value for check in checks]) == pytest.approx(-0.02, abs=0.01)
    assert passing(checks) <= 0.05


def test_a_fall_just_within_the_limit_is_rarely_called_worse():
    checks = simulated(200, 0.055 - JUST, 0.005, 0.05, 1000)
    assert 0 < np.mean([check.reason == "worse" for check in checks]) <= 0.05


def test_a_pass_with_nothing_to_lose_says_so():
    assert "only 0.0% to lose" in gate([0] * 200, [0] * 200, 0.03).text
    assert "to lose" not in gate([0, 1] * 100, [0, 1] * 100, 0.03).text


@pytest.mark.parametrize("right", [[1, 0], [1, 1], [0.4, 0.93]])
def test_an_unchanged_model_passes_on_200_images_but_not_on_40(right):
    assert gate(right * 100, right * 100, 0.03).result == "pass"
    few = gate(right * 20, right * 20, 0.03)
    assert (few.result, few.reason) == ("fail", "too_few_images")
    assert gate(*[np.resize(right, few.images_needed)] * 2, 0.03).result == "pass"
    assert 125 <= few.images_needed <= 130  # z² (1 - 0.03) / 0.03, rounded up


@pytest.mark.parametrize(
    ("lost", "gained", "same"), [(0, 0, 40), (7, 0, 33), (0, 5, 9), (30, 22, 948), (3, 9, 0)]
)
def test_the_interval_is_tangos(lost, gained, same):
    """At each end, the closed form of his score statistic is the normal quantile."""
    size, check = lost + gained + same, counted(lost, gained, same, 0.02)
    for end, side in ((check.low, 1), (check.high, -1)):
        linear = -gained - lost + (2 * size - gained + lost) * end
        root = np.sqrt(linear**2 + 8 * size * lost * end * (1 - end))
        variance = size * (2 * (root - linear) / (4 * size) + end * (1 - end))
        score = (gained - lost - size * end) / np.sqrt(variance)
        assert score == pytest.approx(side * stats.norm.isf(0.025), abs=1e-4)


@pytest.mark.parametrize("size", [1, 2, 50, 50_000])
def test_the_interval_when_every_image_changes(size):
    low, _ = proportion_confint(size, size, method="wilson")
    assert lower_end(np.ones(size)) == pytest.approx(2 * low - 1, abs=1e-6)
    assert lower_end(-np.ones(size)) == -1


@pytest.mark.parametrize(("lost", "gained", "outcome"), [(5, 4, None), (9, 3, "worse")])
def test_the_images_that_it_asks_for_decide_four_times_in_five(lost, gained, outcome):
    needed = counted(lost, gained, 100 - lost - gained, 0.03).images_needed
    checks = simulated(needed, lost / 100, gained / 100, 0.03, 150)
    assert 0.72 < np.mean([check.reason == outcome for check in checks]) < 0.9


def test_confident_takes_wilsons_lower_end():
    right = point([1] * 45 + [0] * 5)
    low, high = proportion_confint(45, 50, method="wilson")
    assert min_accuracy(right, low - 1e-6, confident=True).result == "pass"
    assert min_accuracy(right, low + 1e-6, confident=True).result == "fail"
    assert min_accuracy(right, high - 1e-6, confident=True).reason == "too_few_images"
    assert min_accuracy(right, high + 1e-6, confident=True).reason == "worse"
    needed = min_accuracy(right, 0.85, confident=True).images_needed
    passes = proportion_confint(np.arange(needed + 1), needed, method="wilson")[0] >= 0.85
    assert 0.75 < stats.binom.pmf(np.arange(needed + 1), needed, 0.9)[passes].sum() < 0.87


def test_a_limit_that_no_sample_can_clear_names_no_number():
    for check in (gate([1] * 50, [1] * 50, 0), min_accuracy(point([1] * 50), 1, confident=True)):
        assert (check.result, check.images_needed) == ("fail", None)


def test_images_with_no_result_count_against_a_pass():
    before, now = [1] * 1000, [1] * 950 + [np.nan] * 50
    for check in (gate(now, before, 0.03), gate([0] * 1000, [0] * 950 + [np.nan] * 50, 0.03)):
        assert (check.result, check.reason, check.value, check.n) == ("fail", "missing", 0, 950)
    assert gate(now, before, 0.08).result == "pass"
    assert gate([np.nan] * 1000, before, 0.99).result == "fail"
