"""The strong study: its answer, its cost, its effort, and its place in the default."""

import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from toys import (
    Wrapped,
    by_image,
    convnet,
    exact_distances,
    labelled,
    linear,
    rowwise,
    rugged,
    run,
    run_unanalysed,
    value,
)

from brittle import BrittleError
from brittle.attacks import strong
from brittle.runner.memory import probe_pixels

MODEL = linear(10)
DATA = labelled(MODEL, 40)
EPS = {"linf": [0.001, 0.003, 0.01], "l2": [0.01, 0.04, 0.1]}


def counting(model, passes):
    def forward(net, images):
        logits = net(images)
        if not torch.equal(images, probe_pixels(images.shape[1:], "cpu")):
            passes.append(len(images))
            if logits.requires_grad:
                logits.register_hook(lambda gradient: passes.append(len(gradient)))
        return logits

    return {"m": Wrapped(model, forward)}


def rows(results):
    return results.records.query("study == 'strong'").reset_index(drop=True)


@pytest.mark.parametrize("norm", EPS)
@pytest.mark.parametrize("classes", [2, 10, 1000])
def test_a_linear_model_has_its_exact_curve_and_a_survivor_leaves_at_once(classes, norm):
    model = linear(classes)
    data = labelled(model, 40)
    results = run(model, data, "strong", norm=norm, eps=EPS[norm])
    exact = exact_distances(model, *data, norm)[:, None] > EPS[norm]
    assert 0 < exact.mean() < 1
    assert np.array_equal(by_image(results, "strong"), exact)
    spent = by_image(results, "strong", "queries").to_numpy()
    assert np.median(spent[exact & (spent > 0)]) <= 28
    assert ((spent > 0) & exact).sum(1).max() == 1  # one radius settles all the smaller ones


def test_the_recorded_passes_are_the_models_own_count():
    whole, checking = [], []
    run(counting(MODEL, checking), DATA, "clean", batch_size=1)
    found = rows(run(counting(MODEL, whole), DATA, "strong", eps=EPS["linf"], batch_size=1))
    judged = (~found.correct.astype(bool)).sum()
    assert sum(whole) - sum(checking) == found.queries.sum() + judged


def test_it_goes_on_from_where_quick_pgd_ended_and_keeps_no_such_point():
    model = convnet()
    given = {"models": {"m": model}, "data": labelled(model, 30), "eps": 0.004}
    default, alone = (run_unanalysed(**given, studies=s, out=s or "run") for s in (None, "strong"))
    survive = by_image(default, "strong")[0.004].astype(bool)
    assert 5 < survive.sum() < 30 and survive.equals(by_image(alone, "strong")[0.004].astype(bool))
    spent = [by_image(each, "strong", "queries")[0.004][survive] for each in (default, alone)]
    assert spent[0].min() == spent[1].min() - 2 * strong.FIRST.steps
    assert not [file for file in Path("run").rglob("*.z") if file.is_file()]


def test_a_run_that_stops_before_strong_goes_on_from_the_same_points():
    given = {"models": {"m": convnet()}, "data": labelled(convnet(), 20), "eps": [0.002, 0.004]}
    stopping = mock.patch.object(strong.Strong, "plan", side_effect=KeyboardInterrupt)
    with stopping, pytest.raises(KeyboardInterrupt):
        run_unanalysed(**given, studies=None, out="run")
    assert list(Path("run/searches").rglob("*.z"))
    resumed, whole = (run_unanalysed(**given, studies=None, out=out) for out in ("run", None))
    pd.testing.assert_frame_equal(resumed.records, whole.records)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.usefixtures("few_rounds")
def test_the_default_goes_on_at_a_higher_effort_without_quick_pgds_points():
    def at(effort, out):
        given = {"eps": [0.004, 0.008], "settings": {"strong.effort": effort}, "out": out}
        return run_unanalysed(rugged(), labelled(rugged(), 100), None, **given).records

    low, continued, direct = at(1e-3, "run"), at(1, "run"), at(1, None)
    pd.testing.assert_frame_equal(continued, direct)
    assert direct.correct.sum() < low.correct.sum()


def bowl(depth, side):
    """Around grey, the margin at the L∞ radius 0.1 falls from 1 to exactly 1 - depth.

    Some values have their best change inside the ball, so PGD only approaches the optimum.
    """
    order = torch.randperm(3 * side**2, generator=torch.Generator().manual_seed(0))
    best = 0.1 * torch.linspace(0.8, 3, len(order))[order].view(3, side, side)
    most = (best**2 - (best - best.clamp_max(0.1)) ** 2).sum()

    def forward(_, images):
        gained = (best**2 - (best - (images - 0.5)) ** 2).sum((1, 2, 3))
        return torch.stack([torch.ones_like(gained), depth * gained / most], 1)

    return Wrapped(torch.nn.Identity(), forward)


@pytest.mark.parametrize(("depth", "most_passes"), [(0.97, 200), (0.999, 2500), (1.002, 2500)])
@pytest.mark.parametrize("side", [8, 64])
def test_one_optimum_is_approached_only_while_the_trend_can_reach_the_boundary(
    side, depth, most_passes
):
    data = torch.full((1, 3, side, side), 0.5), torch.zeros(1).long()
    (record,) = rows(run_unanalysed(bowl(depth, side), data, "strong", eps=0.1)).itertuples()
    assert record.correct == (depth < 1)
    assert record.queries <= most_passes


# Its gradient never turns, and a finite difference seldom meets one of its jumps.
STEPPED = Wrapped(MODEL, lambda net, x: net(x) + 3 * net((50 * x).round() / 50))


@pytest.mark.usefixtures("no_remedies", "few_rounds")
@pytest.mark.parametrize(
    ("model", "is_smooth"), [(MODEL, True), (rugged(), False), (STEPPED, False)]
)
def test_a_rugged_model_is_told_from_a_smooth_one(model, is_smooth):
    settings = {"strong.effort": 1e-3}
    run_unanalysed(model, labelled(model, 30), "strong", eps=0.004, settings=settings, out="run")
    files = Path("run/searches").rglob("*.json")
    found = [json.loads(file.read_text())["0.004"]["is_smooth"] for file in files]
    assert len(found) > 5 and set(found) == {is_smooth}


MASKS = {
    "rounding": lambda net, x: net((255 * x).round() / 255),
    "no gradient": lambda net, x: net(x.detach()),
    "reversed gradient": lambda net, x: net(2 * x.detach() - x),
    "faint wrong gradient": lambda net, x: net(x.detach() + 1e-4 * (x.detach() - x)),
    "gradient of a part": lambda net, x: net(x.detach() + (x - x.detach()) * TOP_ROW),
    "scaled": lambda net, x: 1000 * net(x),
    "softmax": lambda net, x: net(x).softmax(1),
}
TOP_ROW = (torch.arange(8) == 0)[:, None]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.usefixtures("no_remedies")
def test_a_masked_gradient_that_no_remedy_reaches_saves_no_image(mask):
    """Every image here can be broken, and half of them need most of the radius."""
    model, eps = linear(2), 3 / 255
    images = (255 * labelled(model, 300)[0]).round() / 255
    labels = model(images).argmax(1)
    distance = exact_distances(model, images, labels, "linf")
    chosen = np.flatnonzero((distance > 0.3 * eps) & (distance < 0.75 * eps))[:30]
    results = run(Wrapped(model, MASKS[mask]), (images[chosen], labels[chosen]), "strong", eps=eps)
    assert value(results, "strong", "accuracy") == [0]
    checks = results.checks.set_index("name")
    assert checks.passed["gradient_free"] == (mask in ("scaled", "softmax"))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.usefixtures("no_remedies")
def test_an_image_with_no_gradient_stays_for_every_round(monkeypatch):
    short = [plan._replace(steps=2, waves=1, width=1, queries=5) for plan in strong.LATER]
    monkeypatch.setattr(strong, "LATER", short)
    monkeypatch.setattr(strong, "LAST_QUERIES", 20)
    blind = Wrapped(MODEL, MASKS["no gradient"])
    found = rows(run(blind, DATA, "strong", eps=1e-5, limit=3, settings={"strong.effort": 0.01}))
    assert [len(trace) for trace in found.round_passes] == [len(short) + 2] * 3


@pytest.mark.usefixtures("few_rounds")
def test_a_nan_is_neither_robust_nor_fooled():
    images = DATA[0][:6].clone()
    images[0, 0, 0, 0] = 0
    model = Wrapped(MODEL, lambda net, x: net(x) + 0 * x[:, 0, 0, :1].sqrt())
    with pytest.warns(UserWarning, match="logits or gradient were NaN on 1 of the 6 images"):
        results = run(model, (images, model(images).argmax(1)), "strong", eps=1e-6)
    assert list(by_image(results, "strong", "status")[1e-6]) == ["numerical_failure"] + ["ok"] * 5


@pytest.mark.usefixtures("few_rounds")
def test_a_higher_effort_goes_on_from_a_lower_one(monkeypatch):
    monkeypatch.setattr("brittle.engine.look_ahead.WIDTH", 0)  # its dropped passes vary

    def at(effort, out=None):
        passes, given = [], {"eps": [0.004, 0.008], "settings": {"strong.effort": effort}}
        model = counting(rugged(), passes)
        return run(model, labelled(rugged(), 100), "strong", out=out, **given), sum(passes)

    (low, first), (nothing, checking) = at(0.001, "run"), at(0.001, "run")
    (continued, second), (direct, whole) = at(0.15, "run"), at(0.15)
    assert nothing.records.equals(low.records)
    pd.testing.assert_frame_equal(continued.records, direct.records)
    assert first + second == whole + checking
    assert rows(direct).correct.sum() < rows(low).correct.sum()
    lower, passes = at(0.05, "run")
    assert (lower.records.equals(continued.records), passes) == (True, checking)
    assert "an effort of 0.15" in lower.methods


@pytest.mark.usefixtures("few_rounds")
def test_the_curve_against_passes_is_that_of_real_runs_at_each_effort():
    data = labelled(rugged(), 100)

    def at(effort):
        return run(rugged(), data, "strong", eps=[0.004, 0.008], settings={"strong.effort": effort})

    curve = at(0.32).summary.set_index(["metric", "condition"]).value
    for effort in (0.02, 0.08, 0.32):
        found = rows(at(effort))
        assert curve["accuracy_by_effort", f"{effort:g}"].item() == pytest.approx(
            found.correct.mean()
        )
        assert curve["passes_by_effort", f"{effort:g}"].item() == pytest.approx(
            found.queries.sum() / 100
        )
    assert curve["passes_by_effort", "before"].item() == 0
    assert curve["accuracy_by_effort", "before"].item() == 1
    assert curve["accuracy_by_effort", "0.32"].item() < curve["accuracy_by_effort", "0.02"].item()


@pytest.mark.figures
@pytest.mark.usefixtures("few_rounds")
def test_the_default_has_the_quick_rows_and_strongs_worst_case():
    quick, default = (run(MODEL, DATA, s, eps=EPS["linf"], out=s or "run") for s in ("quick", None))
    assert default.records.query("study != 'strong'").equals(quick.records)
    assert value(default, "worst_case", "accuracy") == value(default, "strong", "accuracy")
    known = by_image(quick, "pgd_quick").eq(False) | by_image(quick, "fgsm").eq(False)
    assert known.any(axis=None)
    assert not (by_image(default, "strong", "queries")[known] > 0).any(axis=None)
    assert "autoattack" not in default.methods.casefold()
    assert "an effort of 1 and" in default.methods
    assert Path("run/figures/strong-linf-convergence.png").stat().st_size > 1000
    assert set(run(MODEL, DATA, None, protocol="paper", limit=2).records.study) == {
        "clean",
        "fgsm",
        "pgd",
    }


@pytest.mark.parametrize("name", ["strong", "default", "apgd", "sigma_zero", "patch", "spatial"])
def test_an_attack_of_the_users_cant_take_a_built_in_ones_place(name):
    with pytest.raises(BrittleError, match=f"'{name}' can't name your attack"):
        run(MODEL, DATA, None, attacks={name: lambda m, x, y, eps: x})


def test_an_earlier_default_folder_resumes(colours, command):
    """The first release's default was the quick preset, in a folder of the same name."""
    flags = [*colours[:-2], "--eps", "1/255,4/255"]
    folder = Path(command("compare", *flags, "--study", "quick")[1].split()[-1]).parent
    before = pd.read_parquet(folder / "records")
    assert command("compare", *flags)[0] == 0
    assert pd.read_parquet(folder / "records").query("study != 'strong'").equals(before)
    assert "strong-linf" in json.loads((folder / "run.json").read_text())["measurements"]
    assert command("check", folder, "--min-accuracy", 0)[0] == 0  # weak attacks alone would fail


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_searches_that_are_left_from_another_model_save_no_image():
    sturdy = Wrapped(MODEL, lambda net, x: net(x) + 100 * (torch.arange(10) == 0))
    run({"m": sturdy}, DATA[0], "strong", eps=0.01, out="old")
    shutil.copytree("old/searches", "run/searches")
    found, fresh = (run({"m": MODEL}, DATA[0], "strong", eps=0.01, out=o) for o in ("run", None))
    assert found.records.equals(fresh.records)


def test_a_damaged_search_file_can_be_deleted():
    def at(effort, out):
        given = {"eps": 0.003, "out": out, "settings": {"strong.effort": effort}}
        return run(rowwise(), labelled(rowwise()), "strong", **given)

    at(1, "run")
    (file := min(Path("run/searches").rglob("*.json"))).write_text("{")
    with pytest.raises(BrittleError, match="Delete that file and run the command again"):
        at(2, "run")
    file.unlink()
    assert at(2, "run").records.equals(at(2, None).records)


@pytest.mark.usefixtures("few_rounds")
def test_it_starts_from_quick_pgd_in_a_folder_that_has_full_pgd():
    given = {"models": rugged(), "data": labelled(rugged(), 40), "out": "run"}
    run(**given, studies="pgd", eps=1e-4)
    results = run(**given, studies=None, eps=0.008)
    known = by_image(results, "pgd_quick")[0.008].eq(False)
    assert (known & by_image(results, "fgsm")[0.008].eq(True)).any()
    assert not by_image(results, "strong", "queries")[0.008][known].any()


@pytest.mark.usefixtures("few_rounds")
def test_full_pgd_after_the_default_is_not_credited_with_quick_pgds_examples():
    given = {"models": rugged(), "data": labelled(rugged(), 40), "eps": 0.008, "out": "run"}
    assert "pgd_quick" in set(rows(run(**given, studies=None)).attack)
    results = run(**given, studies="pgd", settings={"pgd.steps": 1})
    broken = results.summary.query("metric == 'broken'").set_index("condition").value
    for study in ("pgd", "pgd_quick"):
        assert broken[study] == by_image(results, study).eq(False).sum(axis=None)


@pytest.mark.usefixtures("few_rounds")
def test_an_example_at_a_small_radius_serves_a_larger_one_where_the_search_met_nan():
    image = DATA[0][:1]
    small = 1.2 * exact_distances(MODEL, image, DATA[1][:1], "linf")[0]

    def forward(net, x):
        distance = (x - image).flatten(1).abs().amax(1, keepdim=True)
        return net(x) + torch.where((distance > 1.01 * small) & (x.max() < 0.95), torch.nan, 0)

    results = run(Wrapped(MODEL, forward), (image, DATA[1][:1]), "strong", eps=[small, 0.1, 0.2])
    assert list(rows(results).correct) == [False] * 3
