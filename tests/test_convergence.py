"""Signs that the attacks weren't enough, and radii that suit the models."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from toys import (
    Wrapped,
    exact_distances,
    labelled,
    linear,
    margins,
    reads_channel,
    rugged,
    run,
    run_unreported,
    value,
)

from brittle import BrittleError
from brittle.attacks.strong import Strong
from brittle.core.radii import NORMS, parse_radii
from brittle.runner.schedule import Schedule

MODEL = linear()
DATA = labelled(MODEL, 60)


def bump():
    """Wrong only while the mean pixel is about 0.6/255 above grey. The gradient points up."""

    def forward(_, images):
        rise = 255 * (images.mean((1, 2, 3)) - 0.5)
        return torch.stack([1 + 0 * rise, 0.01 * rise + 2 * ((rise - 0.6).abs() < 0.05)], 1)

    return Wrapped(torch.nn.Identity(), forward), (torch.full((8, 3, 8, 8), 0.5), torch.zeros(8))


@pytest.mark.parametrize("study", ["quick", "fgsm"])
def test_weak_attacks_alone_are_noted_everywhere_and_fail_a_check(study, command):
    results = run(*bump(), study, eps="1/255,1.5/255", out="run")
    assert value(results, "worst_case", "accuracy")[0] == 1
    assert value(run(*bump(), "pgd", eps="1/255,1.5/255"), "worst_case", "accuracy") == [0, 0]
    words = "Only weak attacks ran at L∞ 1/255"
    assert f"Note: {words}" in command("report", "run")[1]
    assert f'<li class="gap">{words}' in Path("run/report.html").read_text(encoding="utf-8")
    code, out, _ = command("check", "run", "--eps", "1/255", "--min-accuracy", 0.1)
    assert (code, "1/255: only weak attacks ran" in out) == (3, True)


def test_a_radius_that_a_thorough_attack_met_or_none_survived_is_not_warned_of():
    def weak(studies, **given):
        return [note for note in run(MODEL, DATA, studies, **given).notes if "weak" in note]

    assert not weak(None, eps=[0.002, 0.01]) and not weak("fgsm,pgd", eps=0.002)
    assert not weak("fgsm", eps=0.2)
    assert weak("pgd", eps=0.002, settings={"pgd.steps": 3})
    (note,) = weak("fgsm,strong", eps=0.002, settings={"fgsm.eps": "0.002,1/255"})
    assert "at L∞ 1/255, so" in note


@pytest.mark.usefixtures("few_rounds")
def test_a_curve_that_is_still_falling_is_withheld_until_it_is_flat(command):
    given = {"models": {"m": rugged()}, "data": labelled(rugged(), 100), "eps": 0.008, "out": "run"}
    with pytest.warns(UserWarning, match="m: Its accuracy is still falling.* at 0.008"):
        results = run(**given, studies="strong", settings={"strong.effort": 0.12})
    assert list(results.metrics) == ["m/clean/accuracy", "m/clean/ece"]
    rule = "check", "run", "--min-accuracy", 0
    assert (command(*rule)[0], command(*rule, "--allow", "still_falling")[0]) == (3, 0)
    notes = run(**given, studies="strong", settings={"strong.effort": 0.5}).notes
    assert not any("falling" in note for note in notes)


def test_the_effort_rises_with_workers_as_in_one_process(monkeypatch):
    read = Strong.read  # a worker's rounds can't be patched, so the run begins at a lower effort
    monkeypatch.setattr(Strong, "read", lambda given, *_, **__: read({"effort": 0.15} | given))
    given = {"models": rugged(), "data": labelled(rugged(), 100), "eps": 0.008}
    records = run(**given, studies="strong", workers=1).records
    assert records.effort.min() == records.effort.max() > 0.15
    pd.testing.assert_frame_equal(records, run(**given, studies="strong").records)


@pytest.mark.parametrize(
    ("eps", "words"), [(1e-6, "all but untouched"), (0.3, "no model standing")]
)
def test_radii_that_tell_nothing_are_noted(eps, words):
    (note,) = run(MODEL, DATA, eps=eps).notes
    assert words in note and "--eps auto" in note
    assert not run(MODEL, DATA, eps=[eps, 0.004]).notes


STURDY = margins(np.linspace(0.02, 0.08, 20).tolist())  # 5.1/255 to 20.4/255 from the boundary
FIXED = list(parse_radii(NORMS["linf"].radii, "linf"))


def radii_of(results, study="worst_case"):
    return list(results.summary.query("study == @study and metric == 'accuracy'").eps)


@pytest.mark.usefixtures("few_rounds")
def test_default_radii_that_touch_no_model_get_larger_ones_and_the_run_resumes(monkeypatch):
    results = run_unreported({"m": reads_channel(0)}, STURDY, None, out="run")
    radii = [*FIXED, 8 / 255, 16 / 255]
    assert radii_of(results) == radii_of(results, "strong") == radii_of(results, "fgsm") == radii
    exact = [(np.linspace(0.02, 0.08, 20) > radius).mean() for radius in radii]
    assert value(results, "worst_case", "accuracy") == pytest.approx(exact)
    assert "so we added 8/255 and 16/255" in results.methods
    monkeypatch.delattr("brittle.runner.local._run")
    again = run_unreported({"m": reads_channel(0)}, STURDY, None, out="run")
    pd.testing.assert_frame_equal(again.records, results.records)


def test_a_run_that_is_stopped_at_an_added_radius_goes_on(monkeypatch):
    def stopping(schedule):
        if schedule.measurements[-1].description.added_radii:
            raise KeyboardInterrupt
        return remaining(schedule)

    remaining = Schedule.remaining
    monkeypatch.setattr(Schedule, "remaining", stopping)
    with pytest.raises(KeyboardInterrupt):
        run_unreported(reads_channel(0), STURDY, "fgsm", out="run")
    monkeypatch.setattr(Schedule, "remaining", remaining)
    resumed, whole = (
        run_unreported(reads_channel(0), STURDY, "fgsm", out=o) for o in ("run", None)
    )
    pd.testing.assert_frame_equal(resumed.records, whole.records)
    later = run_unreported(reads_channel(0), STURDY, "pgd", out="run")
    assert radii_of(later, "pgd") == radii_of(whole, "fgsm")


@pytest.mark.parametrize(
    "given", [{"eps": FIXED}, {"settings": {"fgsm.eps": FIXED}}, {"protocol": "paper"}]
)
def test_radii_that_were_chosen_stay_as_they_are(given):
    assert radii_of(run_unreported(reads_channel(0), STURDY, "fgsm", **given)) == FIXED


def test_a_rule_is_about_the_fixed_radii_unless_it_names_an_added_one(command):
    shifted = Wrapped(reads_channel(0), lambda net, x: net(x) + 0.13)
    run_unreported({"m": reads_channel(0)}, STURDY, "fgsm", out="old")
    assert radii_of(run_unreported({"m": shifted}, STURDY, "fgsm", out="new")) == FIXED

    def checked(*rule):
        code, out, _ = command("check", *rule, "--allow", "weak_attacks", "--json")
        return code, [check["eps"] for check in json.loads(out)["checks"] if check["eps"]]

    assert checked("old", "--min-accuracy", 0.8) == (0, FIXED)
    assert checked("old", "--min-accuracy", 0.8, "--eps", "16/255") == (3, [16 / 255])
    assert checked("new", "--against", "old", "--max-drop", 0.5) == (0, FIXED)
    assert checked("old", "--against", "new", "--eps", "16/255") == (3, [])


@pytest.mark.parametrize("norm", ["linf", "l2", "l1"])  # in L0, one pixel breaks these models
def test_auto_radii_are_round_and_span_the_fall_of_every_model(norm):
    weak = Wrapped(MODEL, lambda net, x: net(x + 9 * (x - nearest(x))))
    results = run({"sturdy": MODEL, "weak": weak}, DATA, "fgsm", eps="auto", norm=norm)
    radii = sorted(set(results.records.eps.dropna()))
    assert 3 <= len(radii) <= 5
    assert set(radii) <= set(parse_radii(NORMS[norm].round_radii, norm))
    distance = exact_distances(MODEL, *DATA, norm)
    assert (distance / 10 > radii[0]).mean() > 0.7
    assert (distance > radii[-1]).mean() < 0.2
    assert radii[-1] < 3 * distance.max()
    assert "were chosen to span the fall" in results.methods


def nearest(images):
    return DATA[0][torch.cdist(images.detach().flatten(1), DATA[0].flatten(1)).argmin(1)]


def test_auto_radii_are_stored_and_serve_a_later_model(colours, command):
    assert command("compare", *colours, "--eps", "auto")[0] == 0
    chosen = json.loads(Path("run/run.json").read_text())["auto_eps"]["linf"]
    Path("other.py").write_text(Path("colour.py").read_text().replace("20 *", "20 * 3 *"))
    code, _, errors = command("compare", "other.py:build", *colours[1:], "--eps", "auto")
    assert (code, "Finding the radii" in errors) == (0, False)
    manifest = json.loads(Path("run/run.json").read_text())
    assert np.array_equal(manifest["measurements"]["strong-linf"]["radii"], chosen)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_auto_radii_need_a_gradient():
    with pytest.raises(BrittleError, match="Give the radii yourself"):
        run(lambda images: MODEL(images), DATA, "square", eps="auto", out="run")
    assert not Path("run").exists()
