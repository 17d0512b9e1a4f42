"""Groups of models: how they are named, their test, and what is said of them."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import save_file
from scipy import special, stats
from toys import Wrapped, labelled, linear, margins, reads_channel, run, slow_but

import brittle
from brittle.analysis.crossed import crossed_test
from brittle.analysis.power import shortfall
from brittle.config.settings import gather_settings

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def between(first, second):
    """The test of two tables of seeds × images."""
    sides = [
        {(f"{name}{seed}",): pd.Series(row) for seed, row in enumerate(table)}
        for name, table in (("a", first), ("b", second))
    ]
    return crossed_test(*sides, [[model for (model,) in side] for side in sides])


def outcomes(draw, seeds, of_seeds, of_kinds, gap=0, images=300):
    """Two groups' verdicts. Images differ in difficulty, seeds in skill, and kinds by image."""
    difficulty = draw.normal(0, 1.5, images)
    for shift in (gap, 0):
        skill, liking = draw.normal(shift, of_seeds, (seeds, 1)), draw.normal(0, of_kinds, images)
        yield draw.random((seeds, images)) < special.expit(difficulty + skill + liking)


@pytest.mark.parametrize("seeds", slow_but([3, 5], 3))
@pytest.mark.parametrize(("of_seeds", "of_kinds"), [(0, 0), (0.4, 0), (0, 2), (0.3, 1)])
def test_groups_from_one_population_seldom_get_a_winner(seeds, of_seeds, of_kinds):
    draw, trials = np.random.default_rng(seeds), 600
    tests = [between(*outcomes(draw, seeds, of_seeds, of_kinds)) for _ in range(trials)]
    winners = sum(test.p < 0.05 for test in tests)
    print(f"false winners: {winners / trials:.1%}")
    assert winners <= stats.binom.isf(0.01, trials, 0.05)
    assert winners == sum(not test.low <= 0 <= test.high for test in tests)


@pytest.mark.parametrize("seeds", [3, 5])
def test_a_real_difference_is_found(seeds):
    draw = np.random.default_rng(seeds)
    tests = [between(*outcomes(draw, seeds, 0.15, 0.5, gap=1)) for _ in range(100)]
    found = np.mean([test.p < 0.05 and test.difference > 0 for test in tests])
    print(f"found: {found:.0%} at a gap of {np.mean([test.difference for test in tests]):.1%}")
    assert found > 0.9


def test_where_images_add_no_variance_it_is_welchs_test():
    draw = np.random.default_rng(0)
    first, second = draw.normal(0.6, 0.05, 5), draw.normal(0.5, 0.1, 3)
    difficulty = draw.normal(0, 0.2, 200)
    test = between(first[:, None] + difficulty, second[:, None] + difficulty)
    welch = stats.ttest_ind(first, second, equal_var=False)
    assert (test.p, test.low, test.high) == pytest.approx(
        (welch.pvalue, *welch.confidence_interval())
    )


def test_where_seeds_add_none_it_is_the_paired_test():
    first, second = np.random.default_rng(0).normal(size=(2, 50))
    test, paired = between([first] * 3, [second] * 4), stats.ttest_rel(first, second)
    assert (test.p, test.low, test.high) == pytest.approx(
        (paired.pvalue, *paired.confidence_interval())
    )


def test_the_images_asked_for_decide_most_such_tests():
    draw = np.random.default_rng(0)
    gaps = stats.zscore(draw.normal(size=100)) + 0.12
    text = shortfall(between([gaps] * 2, [0 * gaps] * 2))
    count = 100 + int(re.fullmatch(r"about (\d+) more images", text)[1])
    power = np.mean(stats.ttest_1samp(draw.normal(0.12, 1, (2000, count)), 0, axis=1).pvalue < 0.05)
    assert 0.75 < power < 0.88


def test_a_glob_a_list_and_defaults_make_groups():
    for name in ("a/s0.pth", "a/s1.pth", "a/._s0.pth", "b/0/best.pth", "b/1/best.pth", "c.pth"):
        Path("my [runs]", name).parent.mkdir(parents=True, exist_ok=True)
        Path("my [runs]", name).touch()
    Path("my [runs]/run.toml").write_text("""
        [defaults]
        architecture = "resnet18"
        size = 32
        [models.a]
        weights = "a/*.pth"
        [models.b]
        weights = ["b/0/best.pth", "b/1/best.pth"]
        size = 64
        [models.c]
        weights = "c.pth"
        group = "a"
        [models.d]
        model = "net.py:build"
    """)
    models = gather_settings(None, "my [runs]/run.toml").models
    assert {name: (spec.group, spec.size, spec.architecture) for name, spec in models.items()} == {
        "a/s0": ("a", 32, "resnet18"),
        "a/s1": ("a", 32, "resnet18"),
        "b/0/best": ("b", 64, "resnet18"),
        "b/1/best": ("b", 64, "resnet18"),
        "c": ("a", 32, "resnet18"),
        "d": (None, 32, None),
    }
    assert models["b/1/best"].weights.samefile("my [runs]/b/1/best.pth")


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ("gone/*.pth", "No file matches"),
        ([], "one or more paths"),
        (["a.pth", "./a.pth"], "twice"),
        (["a.pth", "b.pth"], "no file b.pth"),
    ],
)
def test_weights_that_make_no_group_are_refused(weights, message):
    Path("a.pth").touch()
    with pytest.raises(brittle.BrittleError, match=message):
        gather_settings({"m": {"architecture": "resnet18", "weights": weights}})


def test_each_member_gets_its_own_weights():
    for seed in range(2):
        save_file(linear(seed=seed).state_dict(), f"seed{seed}.safetensors")
    images, labels = labelled(linear(), 40)
    results = run(
        {"g": {"model": linear(seed=5), "weights": "seed*"}},
        (images, labels),
        "clean",
        allow_chance=True,
    )
    right = [(linear(seed=s)(images).argmax(1) == labels).double().mean().item() for s in range(2)]
    assert list(results.summary.query("metric == 'accuracy'").value) == pytest.approx(right)
    assert tuple(results.scorecard.iloc[0][["model", "members", "clean"]]) == pytest.approx(
        ("g", 2, np.mean(right))
    )


def planted(**survivors):
    """Groups whose members withstand 0.05 on so many of 60 images, each on its own choice."""
    draw, counts = np.random.default_rng(0), [(g, n) for g, its in survivors.items() for n in its]
    excess = [np.where(draw.permutation(60) < n, 0.1, 0.01).tolist() for _, n in counts]
    images, labels = margins(*excess)
    side_by_side = torch.cat(images.split(1, 1), 3).repeat(1, 3, len(counts), 1)

    def member(index):
        return Wrapped(reads_channel(0), lambda net, x: net(x[..., 2 * index : 2 * index + 2]))

    models = {f"{g}{i}": {"model": member(i), "group": g} for i, (g, _) in enumerate(counts)}
    return models, (side_by_side, labels)


def test_the_verdict_the_tables_and_the_files_speak_of_groups():
    results = run(*planted(weak=(10, 12, 17), firm=(48, 50, 55)), "fgsm", eps=0.05, out="run")
    assert results.verdict.startswith("weak breaks first. firm holds longest.")
    (test,) = results.groups.query("study == 'fgsm'").itertuples()
    assert (test.model_a, test.better, test.difference) == ("weak", "firm", pytest.approx(-38 / 60))
    assert pd.read_csv("run/groups.csv").p.tolist() == pytest.approx(results.groups.p.tolist())
    assert list(results.scorecard.model) == ["firm", "weak"]
    deviation = 100 * np.std([48, 50, 55], ddof=1) / 60
    assert f"85.0% ± {deviation:.1f} over 3 models" in repr(results)
    assert rf"\textbf{{85.0 $\pm$ {deviation:.1f}}}" in Path("run/tables/results.tex").read_text()


def test_seeds_that_scatter_leave_a_clear_gap_between_images_undecided():
    results = run(*planted(a=(5, 20, 45), b=(25, 45, 58)), "fgsm", eps=0.05)
    assert results.verdict.startswith("Cannot tell which group breaks first.")
    assert results.groups[["low", "high"]].abs().max().max() == 1
    assert "more seeds a group" in results.verdict


def test_a_group_of_one_supports_no_claim():
    results = run(*planted(weak=(10, 12, 17), lone=(58,)), "fgsm", eps=0.05)
    assert set(results.groups.better) == {"cannot tell"}
    of_groups, of_models, choice = results.verdict.splitlines()[:3]
    assert choice.startswith("Choose lone3.")
    assert "lone is a group of one, which supports no claim about its kind" in of_groups
    assert of_models.startswith("As single models:") and "lone3 holds longest" in of_models


def test_a_member_that_is_there_twice_counts_once():
    models, data = planted(a=(10, 20), b=(40, 50))
    once = run(models, data, "fgsm", eps=0.05)
    twice = run(models | {"again": models["a0"]}, data, "fgsm", eps=0.05)
    pd.testing.assert_frame_equal(twice.groups, once.groups)
    assert "identical to a0" in " ".join(twice.notes)


def test_a_matrix_folds_into_groups_without_a_models_attack_on_itself():
    models = {
        f"{g}{i}": {"model": linear(seed=ord(g) + i * 9), "group": g}
        for g in "ab"
        for i in range(2)
    }
    results = run(models, labelled(linear(), 40)[0], "transfer", eps=0.02, out="run")
    rows = results.records.query("study == 'transfer' and model != source")
    right = rows.groupby([rows.source.str[0], rows.model.str[0]]).correct.mean()
    tests = results.groups.query("study == 'transfer' and source != ''").set_index("source")
    assert tests.difference.to_dict() == pytest.approx(
        {g: right[g, "a"] - right[g, "b"] for g in "ab"}
    )
    assert right["a", "a"] > 0.5 > results.records.query("model == source").correct.mean()
