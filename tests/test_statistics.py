"""Intervals and tests against statsmodels and SciPy, and scores against counts made by hand."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from statsmodels.stats.contingency_tables import mcnemar
from statsmodels.stats.multitest import multipletests
from statsmodels.stats.proportion import proportion_confint
from toys import margins, reads_channel, run, value

from brittle.analysis.comparisons import (
    Doubts,
    PairedTest,
    corrected,
    paired_test,
    tabulated,
    with_winners,
)
from brittle.analysis.curves import complete, finished
from brittle.analysis.grids import OVERALL
from brittle.analysis.statistics import (
    holm,
    mean_interval,
    median_interval,
    paired_interval,
    sign_flip_p,
    wilson,
)
from brittle.core.records import Description


@pytest.mark.parametrize(("right", "count"), [(0, 1), (0, 50), (7, 20), (907, 1000), (30, 30)])
def test_wilson(right, count):
    assert wilson(right, count) == pytest.approx(proportion_confint(right, count, method="wilson"))


@pytest.mark.parametrize(("wins", "losses"), [(0, 0), (6, 0), (5, 5), (12, 30), (9000, 9400)])
def test_the_sign_flip_test_is_mcnemars_on_verdicts(wins, losses):
    differences = np.repeat([1, -1, 0], [wins, losses, 10])
    expected = mcnemar([[10, wins], [losses, 0]], exact=True).pvalue
    assert sign_flip_p(differences) == pytest.approx(expected)


def test_the_sign_flip_test_equals_full_enumeration():
    differences = np.array([3, 1, -1, 2, 0, 5, 1, -2, 4, 1, 2])
    expected = stats.permutation_test([differences], np.sum, permutation_type="samples").pvalue
    assert sign_flip_p(differences) == pytest.approx(expected)


def test_holm():
    p_values = [0.01, 0.04, 0.03, 0.005, 0.9, 0.03]
    assert holm(p_values) == pytest.approx(multipletests(p_values, method="holm")[1])


@pytest.mark.parametrize("count", [15, 100])
def test_the_paired_interval_covers_the_truth(count):
    samples = np.random.default_rng(0).choice([1.0, -1, 0], (3000, count), p=[0.2, 0.05, 0.75])
    covered = [low <= 0.15 <= high for low, high in map(paired_interval, samples)]
    assert 0.93 < np.mean(covered) < 0.99


def test_small_gains_that_rare_losses_cancel_seldom_name_a_winner():
    """Over five radii, a model gains one on 25% of the images, and loses all on 5%."""
    cases = [(won, lost, 40 - won - lost) for won in range(25) for lost in range(10)]
    chances = stats.multinomial.pmf(cases, 40, [0.25, 0.05, 0.7])
    tests = []
    for index, counts in enumerate(cases):
        gaps = np.repeat([[1.0, 0, 0, 0, 0], [-1] * 5, [0] * 5], counts, axis=0)
        study = Description(study=str(index), kind="clean", title="", method="")
        result = paired_test(gaps, np.zeros_like(gaps), 0)
        tests.append(PairedTest(study, OVERALL, "mean_accuracy", "a", "b", result))
    table = with_winners(corrected(tabulated(tests)), Doubts(can_rank=True))
    named = table.better.isin(["a", "b"])
    assert chances[table.p_adjusted < 0.05].sum() > 0.1  # the sign-flip test alone
    assert 0 < chances[named].sum() < 0.05
    assert (table.low * table.high > 0)[named].all()


def test_each_metric_has_its_own_denominator():
    data = margins([-0.1] * 20 + [0.01] * 40 + [0.1] * 40)
    results = run(reads_channel(0), data, eps=0.05)
    rows = results.summary.query("study == 'pgd'").set_index("metric")
    assert rows.value.to_dict() == pytest.approx({"accuracy": 0.4, "error": 0.6, "fooled": 0.5})
    assert rows.n.to_dict() == {"accuracy": 100, "error": 100, "fooled": 80}
    assert value(results, "clean", "accuracy") == [0.8]


def test_a_ranking_says_only_what_the_tests_show():
    weak, strong = [0.01] * 30 + [0.1] * 10, [0.1] * 38 + [0.01] * 2
    data = margins(weak, strong, [0.1] * 40)
    models = {name: reads_channel(i) for i, name in enumerate(["weak", "strong", "stronger"])}
    results = run(models, data, eps=[0.03, 0.05])
    assert results.verdict.startswith("weak breaks first. stronger against strong: cannot tell.")
    tests = results.comparisons.query("study == 'pgd'")
    assert list(tests.better) == ["strong"] * 2 + ["stronger"] * 2 + ["cannot tell"] * 2
    assert list(tests.difference) == pytest.approx([-0.7] * 2 + [-0.75] * 2 + [-0.05] * 2)
    assert list(tests.p_adjusted) == pytest.approx(multipletests(tests.p, method="holm")[1])
    del models["weak"]
    assert run(models, data, eps=0.05).verdict.startswith("Cannot tell which model breaks first.")


def test_models_that_met_different_attacks_are_not_ranked():
    data = margins([0.01] * 40, [0.1] * 40, [0.1] * 40)
    run({"weak": reads_channel(0)}, data, "quick", eps=0.05, out="run")
    with pytest.warns(UserWarning, match="hasn't met Quick PGD"):
        results = run({"strong": reads_channel(1)}, data, "fgsm", eps=0.05, out="run")
    assert results.verdict.startswith("Cannot tell")
    assert "didn't meet the same" in repr(results)


@pytest.mark.parametrize("count", [6, 11, 40, 101])
def test_the_median_interval(count):
    values = np.random.default_rng(count).exponential(size=count)
    assert median_interval(values) == tuple(stats.quantile_test(values).confidence_interval())
    assert median_interval(values[:5], floor=0) == (0, np.inf)


def test_the_mean_interval_is_students_on_symmetric_values():
    half = np.random.default_rng(0).normal(size=15)
    values = np.concatenate([half, -half]) - 0.1
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert mean_interval(values, floor=-np.inf) == pytest.approx(tuple(expected))
    assert mean_interval(values + 0.2) == pytest.approx((0, expected.high + 0.2))
    assert mean_interval(np.full(5, 0.1)) == pytest.approx((0.1, 0.1))


def test_the_mean_interval_solves_halls_equation_on_the_skewed_side():
    values = np.random.default_rng(0).exponential(size=30)
    low, high = mean_interval(values)
    assert low == pytest.approx(stats.ttest_1samp(values, 0).confidence_interval().low)
    t, skew = (values.mean() - high) / values.std(ddof=1), stats.skew(values, bias=False)
    transformed = t + skew * t**2 / 3 + skew**2 * t**3 / 27 + skew / (6 * 30)
    assert np.sqrt(30) * transformed == pytest.approx(stats.t.ppf(0.025, 29))
    assert mean_interval(-values, floor=-np.inf) == pytest.approx((-high, -low))


@pytest.mark.parametrize(
    ("distribution", "zeros", "count"),
    [
        (stats.lognorm(1), 0.1, 24),
        pytest.param(stats.lognorm(1), 0, 100, marks=pytest.mark.slow),
        pytest.param(stats.expon(), 0, 10, marks=pytest.mark.slow),
        pytest.param(stats.gamma(0.5), 0.3, 24, marks=pytest.mark.slow),
        (stats.beta(5, 1), 0, 24),
        pytest.param(stats.norm(), 0, 5, marks=pytest.mark.slow),
    ],
)
def test_the_mean_interval_covers_the_truth(distribution, zeros, count):
    rng = np.random.default_rng(0)
    samples = distribution.rvs((2000, count), rng) * (rng.random((2000, count)) >= zeros)
    low, high = np.transpose([mean_interval(values, floor=-np.inf) for values in samples])
    truth = (1 - zeros) * distribution.mean()
    assert 0.93 <= np.mean((low <= truth) & (truth <= high)) < 0.98


def test_distances_are_summarised_and_paired_as_defined():
    near = [-0.1, -0.1, *[0.01] * 10, *[0.03] * 8]
    far = [0.05, *[0.05] * 18, -0.1]
    results = run(
        {"near": reads_channel(0), "far": reads_channel(1)}, margins(near, far, far), "fmn"
    )
    assert value(results, "fmn", "median_distance") == pytest.approx([0.01, 0.05], rel=0.01)
    assert value(results, "fmn", "mean_distance") == pytest.approx([0.017, 0.0475], rel=0.01)
    test = results.comparisons.query("study == 'fmn' and metric == 'median_distance'").iloc[0]
    assert (test.n, test.better, test.p) == (17, "far", pytest.approx(2 / 2**17))
    assert test.difference == pytest.approx(-0.04, rel=0.01)
    assert "near takes the smallest change to fool" in results.verdict


def test_an_unfinished_run_is_scored_up_to_its_first_gap():
    description = Description(
        study="fgsm", kind="radius", title="", method="", settings={"eps": [1]}
    )
    records = pd.DataFrame({"image": ["d", "a", "b", "a"], "eps": [1, 1, 1, 2]})
    assert list(finished(pd.Index(list("abcd")), complete(description, records))) == ["a", "b"]
    description.settings["eps"] = [1, 2]
    assert list(finished(pd.Index(list("abcd")), complete(description, records))) == ["a"]
