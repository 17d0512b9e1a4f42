"""Boundary, HopSkipJump and Bandits: their strength, their budgets, and what they may see."""

import base64
import re
from pathlib import Path

import foolbox
import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn
from toys import (
    brief,
    by_image,
    convnet,
    distances,
    exact_distances,
    labelled,
    linear,
    pixels,
    run,
    seeded,
    shortest,
    value,
)

from brittle.attacks import ATTACKS
from brittle.attacks.bandits import Bandits
from brittle.attacks.boundary import Boundary
from brittle.attacks.search import Search
from brittle.core.access import Access
from brittle.core.randomness import normals
from brittle.engine.model import Copy, Model
from brittle.engine.oracle import CountingOracle
from brittle.engine.rows import Image, batch_of
from brittle.engine.tracker import Tracker
from brittle.runner.memory import probe_pixels

LABELS_ONLY = [("boundary", "l2"), ("hopskipjump", "l2"), ("hopskipjump", "linf")]


def by_queries(results, study, metric):
    rows = results.summary.query("study == @study and metric == @metric + '_by_queries'")
    return dict(zip(rows.condition.astype(int), rows.value, strict=True))


def oracle_for(model, attack, images, labels, radius):
    rows = [Image(str(row), row, label, None) for row, label in enumerate(labels.tolist())]
    batch = batch_of(images, rows, [Search(attack, radius)] * len(rows), 0, "")
    wrapped = Model(model, images, len(images))
    return CountingOracle(wrapped, Copy(), attack, batch, Tracker.blank(batch, attack)), batch


@pytest.mark.slow
@pytest.mark.parametrize(("study", "norm"), LABELS_ONLY)
def test_the_distance_approaches_a_linear_models_and_never_passes_it(study, norm):
    model = linear()
    data = labelled(model, 12)
    results = run(model, data, study, norm=norm, settings={f"{study}.queries": 7000})
    exact = exact_distances(model, *data, norm)
    traces = by_image(results, study, "trace_distances").iloc[:, 0]
    ratios = np.stack([trace[[11, 17, -1]] for trace in traces]) / exact[:, None]
    early, later, last = np.median(ratios, axis=0)  # after 100, 1,000 and 7,000 queries
    assert early > later > last
    assert last < (1.05 if norm == "l2" else 1.35)
    assert ratios.min() >= 1
    assert distances(results, study) == pytest.approx(ratios[:, -1] * exact)
    assert by_queries(results, study, "median_distance")[1000] == pytest.approx(
        np.median(ratios[:, 1] * exact)
    )


def test_boundary_is_as_strong_as_foolboxs():
    model = convnet()
    images, labels = labelled(model, 30)
    wrapped, peer = (
        foolbox.PyTorchModel(model, (0, 1), device="cpu"),
        foolbox.attacks.BoundaryAttack(steps=1500),
    )
    theirs = (seeded(lambda: peer.run(wrapped, images, labels)) - images).flatten(1).norm(dim=1)
    ours = distances(
        run(model, (images, labels), "boundary", settings={"boundary.steps": 1500}), "boundary"
    )
    assert np.median(ours / theirs.numpy()) < 1.1


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("budget", [3, 8, 41, 250])
@pytest.mark.parametrize("study", ["boundary", "hopskipjump", "bandits", "square"])
def test_the_recorded_queries_are_the_models_own_count_and_within_the_budget(study, budget):
    model, seen = linear(), []

    def counted(images):
        if not torch.equal(images, probe_pixels((3, 8, 8), "cpu")):
            seen.append(len(images))
        return model(images)

    data = labelled(model, 6)
    run(counted, data, "clean")
    overhead = sum(seen)
    seen.clear()
    results = run(
        counted, data, study, settings={f"{study}.queries": budget, f"{study}.eps": 0.001}
    )
    rows = results.records.query("study == @study")
    assert budget / 2 < rows.queries.max() <= budget
    judged = (rows.status == "ok").sum()
    assert sum(seen) - overhead == rows.queries.sum() + judged


@pytest.mark.parametrize(("attack", "allowed"), [(Boundary(), []), (Bandits(), ["query", "probe"])])
def test_the_oracle_shows_only_what_the_threat_model_allows(attack, allowed):
    oracle, batch = oracle_for(linear(), attack, *labelled(linear(), 2), 1.0)
    calls = {"query": 1, "probe": 1, "gradient": 2, "class_gradients": 3, "as_module": 0}
    for name in allowed:
        assert getattr(oracle, name)(batch.clean).logits.shape == (2, 2)
    for name in calls.keys() - allowed:
        with pytest.raises(PermissionError):
            getattr(oracle, name)(*[batch.clean] * calls[name])
    assert attack.access < Access.GRADIENTS


def smooth_linear(side=32):
    """Its gradient varies slowly across the image, as a real network's tends to."""
    coarse = seeded(lambda: torch.randn(2, 3, 4, 4))
    layer = nn.Linear(3 * side * side, 2)
    layer.weight.data = 0.05 * nn.functional.interpolate(
        coarse, (side, side), mode="bilinear"
    ).flatten(1)
    layer.bias.data = torch.tensor([12.0, 0]) - 0.5 * layer.weight.data.sum(1)
    return nn.Sequential(nn.Flatten(), layer), (pixels(12, side=side), torch.zeros(12).long())


def test_bandits_estimate_points_along_the_true_gradient():
    model, data = smooth_linear()
    attack = Bandits(tiles=8)
    oracle, batch = oracle_for(model, attack, *data, 0.01)
    state = attack.start(oracle, batch)
    for _ in range(1000):
        attack.step(oracle, batch, state)
    estimate = nn.functional.interpolate(state.prior, (32, 32)).flatten(1)
    cosines = torch.cosine_similarity(estimate, model[1].weight.diff(dim=0))
    assert cosines.min() > 0.2  # by chance it would be about 0.02


@pytest.mark.slow
def test_each_of_bandits_priors_saves_queries():
    model, data = smooth_linear()
    radius = 2 * exact_distances(model, *data, "l2").max()

    def cost(**settings):
        settings |= {"eps": radius, "queries": 1500}
        results = run(
            model, data, "bandits", settings={f"bandits.{k}": v for k, v in settings.items()}
        )
        return results.records.query("study == 'bandits'").queries.mean()

    both = cost(tiles=8)
    assert both < min(cost(tiles=0), cost(tiles=8, memory=False))
    assert both < 0.5 * cost(tiles=0, memory=False)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_bandits_records_its_authors_count_and_the_papers_protocol_uses_it():
    model = linear()
    data, settings = labelled(model, 20), {"bandits.queries": 100, "bandits.eps": 0.1}
    results = run(model, data, "bandits", protocol="paper", settings=settings)
    rows = results.records.query("study == 'bandits'")
    assert rows.probes.max() == 98
    assert list(rows.queries) == list(rows.probes * 3 // 2)
    broken = rows.query("not correct")
    assert 0 < len(broken) < 20
    assert value(results, "bandits", "mean_queries") == [pytest.approx(broken.probes.mean())]
    assert by_queries(results, "bandits", "fooled")[20] == (broken.probes <= 20).sum() / 20


def test_an_example_carried_up_the_radii_keeps_its_cost():
    data = labelled(linear(), 10)
    results = run(linear(), data, "square", eps=[0.2, 0.3], settings=brief("square"))
    first, second = value(results, "square", "mean_queries")
    assert first == second >= 1


def test_eps_leaves_bandits_radius_alone():
    results = run(linear(), labelled(linear(), 4), "bandits,pgd", norm="l2", eps=0.1)
    assert set(results.records.query("study == 'bandits'").eps) == {5}


def test_eps_replaces_a_settings_files_radii_only_where_it_reaches():
    tables = {
        "fgsm": "0.1",
        "bandits": "0.5\nqueries = 9",
        "deepfool": "0.7",
        "pgd": "0.9\nnorm = 'l2'",
    }
    Path("run.toml").write_text("\n".join(f"[{name}]\neps = {eps}" for name, eps in tables.items()))
    results = run(linear(), labelled(linear(), 4), list(tables), config="run.toml", eps="1/255")
    radii = results.summary.query("metric == 'accuracy'").groupby("study").eps.agg(list)
    assert list(radii[list(tables)]) == [[1 / 255], [0.5], [0.7], [0.9]]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("study", ["boundary", "hopskipjump"])
def test_other_starts_are_tried_when_noise_never_changes_the_class(study):
    images = pixels(4)
    labels, settings = torch.tensor([0, 0, 0, 1]), {f"{study}.queries": 300}

    def near_the_last_image(batch):
        inside = 0.5 - (batch - images[3]).flatten(1).norm(dim=1)
        return torch.stack([0 * inside, inside], 1)

    found = distances(run(near_the_last_image, (images, labels), study, settings=settings), study)
    assert np.isfinite(found).all()

    # Without that image, nothing that it tries is of another class.
    results = run(near_the_last_image, (images[:3], labels[:3]), study, settings=settings)
    rows = results.records.query("study == @study")
    assert (set(rows.status), set(rows.queries), set(rows.distance)) == (
        {"not_found"},
        {300},
        {np.inf},
    )


@pytest.mark.figures
def test_the_report_plots_success_and_distance_against_queries():
    settings = brief("boundary") | brief("bandits")
    run(linear(), labelled(linear(), 6), "boundary,bandits", settings=settings, out="run")
    assert {path.stem for path in Path("run/figures").glob("*queries.png")} == {
        "boundary-l2-fooled_by_queries",
        "boundary-l2-median_distance_by_queries",
        "bandits-l2-fooled_by_queries",
    }
    drawings = re.findall(r'svg\+xml;base64,([^"]*)', Path("run/report.html").read_text())
    assert not any(b"mathdefault" in base64.b64decode(drawing) for drawing in drawings)


def test_step_noise_is_normal_and_new_for_each_row_and_step():
    first, second = (
        normals(torch.tensor([1, 2]), torch.tensor([step, step]), (30_001,)) for step in (0, 1)
    )
    assert stats.kstest(first[0], "norm").pvalue > 0.01
    assert np.abs(np.corrcoef(torch.cat([first, second])) - np.eye(4)).max() < 0.02


def island(images):
    """Only the close neighbours of the last image are of class 1, so noise is never a start."""

    def model(batch):
        inside = 0.5 - (batch - images[-1]).flatten(1).norm(dim=1)
        return torch.stack([0 * inside, inside], 1)

    return model, (images, model(images).argmax(1))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("study", ["boundary", "hopskipjump"])
def test_an_images_start_doesnt_depend_on_the_limit(study):
    given = {"settings": {f"{study}.queries": 100}, "norm": "l2"}
    one, whole = (run(*island(pixels(6)), study, limit=n, **given) for n in (1, None))
    (row,) = one.records.query("study == @study").itertuples()
    assert np.isfinite(row.distance)
    assert row.distance == pytest.approx(distances(whole, study)[int(row.image)], rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "study", [name for name, attack in ATTACKS.items() if "linf" in attack.radii]
)
def test_naming_the_default_norm_changes_nothing(study):
    given = {"models": linear(), "data": labelled(linear(), 2), "settings": shortest()}
    named, plain = (run(**given, studies=study, norm=norm).records for norm in ("linf", None))
    assert plain.equals(named)


def test_square_spends_its_whole_budget_and_reaches_single_pixels_within_it(monkeypatch):
    monkeypatch.setattr("brittle.diagnosis.Diagnosis.check_scores", lambda _: True)  # though flat
    seen, image = [], pixels(1, side=32)

    def flat(images):
        seen.append(images[0])
        return torch.tensor([[1.0, 0]]).expand(len(images), 2)

    settings = {"square.queries": 200, "square.eps": "4/255"}
    results = run(flat, (image, torch.zeros(1)), "square", settings=settings)
    assert list(by_image(results, "square", "queries").iloc[0]) == [200]
    start, *proposals, _judged = seen[-201:]
    changed = [int((proposal != start).any(0).sum()) for proposal in proposals]
    assert changed[0] > 400 and 0 < min(changed) <= max(changed[-30:]) <= 1
