"""The ways in which a pool saves time, none of which may change a record."""

import pandas as pd
import pytest
import torch
from toys import (
    Wrapped,
    distances,
    exact_distances,
    labelled,
    linear,
    rowwise,
    run_unanalysed,
    seeded,
)

import brittle
from brittle.attacks.losses import cross_entropy, log_odds
from brittle.attacks.strong import LATER
from brittle.engine.copies import Tuned
from brittle.engine.judge import judge
from brittle.engine.model import Model


def with_batch_sizes(model, *given, **arguments):
    """A run's records, and the size of each batch that the model met."""
    sizes = []
    watched = Wrapped(model, lambda inner, images: sizes.append(len(images)) or inner(images))
    records = run_unanalysed(watched, *given, **arguments).records
    return records.sort_values(["study", "image", "eps"], ignore_index=True), sizes


@pytest.mark.parametrize(
    ("study", "norm", "eps"),
    [
        ("autoattack", "linf", [0.004, 0.012]),
        ("autoattack", "l2", [0.05, 0.15]),
        ("strong", "linf", [0.012]),
        ("strong", "l1", [0.2]),
    ],
)
@pytest.mark.usefixtures("no_remedies")
def test_a_random_search_that_looks_ahead_ends_as_it_would_step_by_step(
    study, norm, eps, monkeypatch
):
    monkeypatch.setattr("brittle.attacks.strong.LAST_QUERIES", 300)
    monkeypatch.setattr("brittle.attacks.strong.LATER", LATER[:1])
    # With no gradient, the random search has examples left to find.
    model = Wrapped(rowwise(), lambda inner, images: inner(images.detach()) + 0 * images.mean())
    settings = {"autoattack.steps": 2, "autoattack.queries": 300} if study == "autoattack" else {}
    given = {"data": labelled(rowwise(), 8), "studies": study, "norm": norm, "eps": eps}
    found, together = with_batch_sizes(model, **given, settings=settings)
    monkeypatch.setattr("brittle.engine.look_ahead.WIDTH", 0)
    expected, in_turn = with_batch_sizes(model, **given, settings=settings)

    pd.testing.assert_frame_equal(found, expected, check_exact=True)
    searched = found.query("study == @study")
    assert searched.attack.isin(["square", "random-search"]).any() and searched.correct.any()
    assert len(together) < 0.7 * len(in_turn)
    assert sum(together) < 1.4 * sum(in_turn)


@pytest.mark.usefixtures("no_remedies")
def test_a_random_search_whose_first_point_fools_looks_no_further_ahead(monkeypatch):
    stripes = seeded(lambda: torch.randn(4, 3, 1, 8))  # upright, as Square's first point has them

    def forward(_, images):
        return ((images.detach()[:, None] - 0.5) * stripes).sum((2, 3, 4)) + 0 * images.mean()

    model = Wrapped(torch.nn.Identity(), forward)
    settings = {"autoattack.steps": 2, "autoattack.targets": 1, "autoattack.queries": 300}
    given = model, labelled(model, 40), "autoattack"
    how = {"eps": [0.002, 0.004, 0.016, 0.06], "settings": settings, "batch_size": 64}
    found, _ = with_batch_sizes(*given, **how)
    monkeypatch.setattr("brittle.engine.look_ahead.WIDTH", 0)
    pd.testing.assert_frame_equal(found, with_batch_sizes(*given, **how)[0])


def test_a_study_that_reports_its_queries_makes_no_others():
    given = {"data": labelled(linear(), 1), "studies": "square", "eps": 1e-5}
    (short, few), (long, many) = (
        with_batch_sizes(linear(), **given, settings={"square.queries": n}) for n in (10, 400)
    )
    assert sum(many) - sum(few) == long.queries.sum() - short.queries.sum() > 300


def test_a_large_batch_is_judged_less_often_and_wastes_no_pass(monkeypatch):
    images, labels = labelled(linear(), 500)
    given = {"data": (images, labels), "eps": [0.003, 0.01], "batch_size": 160}
    found, seldom = with_batch_sizes(linear(), **given)
    monkeypatch.setattr("brittle.engine.pool.MOST_STEPS", 1)
    expected, each_step = with_batch_sizes(linear(), **given)

    pd.testing.assert_frame_equal(found, expected)
    robust = (exact_distances(linear(), images, labels, "linf") > 0.01).sum()
    assert found.query("study == 'pgd' and eps == 0.01").correct.sum() == robust
    assert sum(seldom) == sum(each_step)
    assert len(seldom) < 0.8 * len(each_step)


def test_a_rejected_search_goes_on_from_where_it_was_however_late_it_is_read(monkeypatch):
    def hasty(model, _):
        def forward(inner, images):
            logits = inner(images)
            return logits + torch.tensor([0.02, 0])

        return Tuned(Wrapped(model, forward), "biased")

    monkeypatch.setattr("brittle.engine.model.tune", hasty)
    given = {"data": labelled(linear(), 40), "eps": [0.003, 0.01]}
    expected, _ = with_batch_sizes(linear(), **given)
    monkeypatch.setattr(Model, "sync_every", 4)
    pd.testing.assert_frame_equal(with_batch_sizes(linear(), **given)[0], expected)
    assert expected.queries.max() > 20  # some ran again on the model itself


@pytest.mark.slow
@pytest.mark.parametrize("study", ["ddn", "fmn", "deepfool", "cw", "boundary", "hopskipjump"])
def test_a_least_distance_survives_a_judge_that_rounds_another_way(study, monkeypatch):
    """The judge's boundary lies 5% further from each image than the one that the search meets."""

    def stricter(model, batch, pixels, *rest):
        shifted = Wrapped(model.module, lambda net, x: net(x.lerp(batch.clean, 1 - 1 / 1.05)))
        return judge(Model(shifted, batch.clean, len(pixels)), batch, pixels, *rest)

    monkeypatch.setattr("brittle.engine.pool.judge", stricter)
    data, settings = labelled(linear(), 6), {"boundary.steps": 3000}
    results = run_unanalysed(linear(), data, study, norm="l2", settings=settings)
    ratio = distances(results, study) / exact_distances(linear(), *data, "l2")
    assert 1.05 <= ratio.min() <= ratio.max() < 1.16
    for traced in results.records.dropna(subset="trace_distances").itertuples():
        assert traced.trace_distances[-1] == pytest.approx(traced.distance)


class InPlace(brittle.FixedEpsilonAttack):
    """Changes its state in place, and has nothing for a step past its last."""

    def start(self, model, batch):
        return brittle.State(batch.clean.clone(), torch.zeros_like(batch.label))

    def step(self, model, batch, state):
        lengths = torch.full((5,), 0.2)[state.step] * batch.eps
        gradient = model.gradient(state.pixels, cross_entropy).gradient
        state.pixels += lengths.view(-1, 1, 1, 1) * gradient.sign()
        state.step += 1
        return state.step >= 5


def test_a_users_attack_is_never_stepped_past_its_end(monkeypatch):
    monkeypatch.setattr(Model, "sync_every", 4)
    images, labels = labelled(linear(), 40)
    records = run_unanalysed(
        linear(), (images, labels), [], attacks={"mine": InPlace}, eps=0.01
    ).records
    robust = (exact_distances(linear(), images, labels, "linf") > 0.01).sum()
    assert 0 < records.query("study == 'mine'").correct.sum() == robust < 40


def test_the_log_odds_have_the_gradient_of_their_finite_differences():
    logits = 5 * torch.randn(6, 4, dtype=torch.double, generator=torch.Generator().manual_seed(0))
    labels = torch.arange(6) % 4
    right = logits.softmax(1)[range(6), labels]
    torch.testing.assert_close(log_odds(logits, labels), ((1 - right) / right).log())
    assert torch.autograd.gradcheck(lambda leaf: log_odds(leaf, labels), logits.requires_grad_())
