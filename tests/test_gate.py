"""`brittle check`."""

import json
from pathlib import Path

import pytest
import torch
from toys import Wrapped, exact_distances, labelled, linear, run, run_unreported, slow_but

MODEL = linear()
DATA = labelled(MODEL, 80)
RADII = [0.002, 0.008]
# The same answers on clean images, where the first pixel is known, and a far steeper slope.
WEAKER = Wrapped(MODEL, lambda net, x: net(x + 5 * (x - DATA[0][_nearest(x)])))


def _nearest(images):
    return torch.cdist(images.flatten(1), DATA[0].flatten(1)).argmin(1)


def test_the_threshold_is_on_the_worst_case_at_each_radius(command):
    run_unreported({"m": MODEL}, DATA, eps=RADII, out="run")
    small, large = ((exact_distances(MODEL, *DATA, "linf") > r).mean() for r in RADII)
    assert small > large + 0.1
    assert command("check", "run", "--min-accuracy", large)[0] == 0
    code, out, _ = command("check", "run", "--min-accuracy", large + 0.01)
    assert code == 3
    assert f"FAIL  m, Worst case, L∞ 0.008: accuracy {large:.1%}" in out
    assert command("check", "run", "--min-accuracy", small, "--eps", RADII[0])[0] == 0


def test_only_a_significant_fall_fails(command):
    run_unreported({"old": MODEL}, DATA, eps=RADII, out="old")
    run_unreported({"new": WEAKER}, DATA, eps=RADII, out="new")
    run_unreported({"new": WEAKER}, DATA, eps=RADII, out="few", limit=4)
    code, out, _ = command("check", "new", "--against", "old")
    assert (code, "pass  new, clean: +0.0" in out) == (3, True)
    assert command("check", "old", "--against", "new")[0] == 0
    assert "no fall could be significant" in command("check", "few", "--against", "few")[2]
    run_unreported({"new": MODEL}, DATA, eps=RADII, out="same", limit=72)
    code, out, _ = command("check", "same", "--against", "old")
    assert (code, "only 72 of the 80 images" in out) == (0, True)


def test_a_run_needs_nine_in_ten_of_the_earlier_runs_images(command):
    run_unreported({"m": MODEL}, DATA, eps=RADII, out="old")
    run_unreported({"m": MODEL}, DATA, eps=RADII, out="new", limit=71)
    code, out, _ = command("check", "new", "--against", "old")
    assert (code, "71 of its 80" in out) == (3, True)
    assert command("check", "old", "--against", "new")[0] == 0
    run_unreported(
        {"m": MODEL}, DATA, "clean", out="new"
    )  # all the images, but no more of them attacked
    code, out, _ = command("check", "new", "--against", "old")
    assert (code, "71 of its 80" in out) == (3, True)


def test_the_radii_must_be_the_same_but_not_their_order(command):
    for out, radii in (("old", RADII), ("new", RADII), ("more", [*RADII, 0.01])):
        run_unreported({"m": MODEL}, DATA, eps=radii, out=out)
    manifest = json.loads(Path("new/run.json").read_bytes())
    manifest["measurements"]["pgd-linf"]["settings"]["eps"].reverse()
    Path("new/run.json").write_text(json.dumps(manifest))
    assert command("check", "new", "--against", "old")[0] == 0
    assert "other attacks, radii" in command("check", "more", "--against", "old")[1]


def test_the_worst_case_is_set_against_the_earlier_worst_case(command):
    run_unreported(MODEL, DATA, "square,pgd", eps=RADII, settings={"square.queries": 3}, out="run")
    code, out, _ = command("check", "run", "--against", "run")
    assert (code, out.count(": +0.0 points")) == (0, 1 + len(RADII))


@pytest.mark.usefixtures("no_remedies")
def test_a_model_that_hides_its_gradient_does_not_pass(command):
    with pytest.warns(UserWarning, match="gradient"):
        run(Wrapped(MODEL, lambda net, x: net(x.detach())), DATA, eps=RADII, out="run")
    assert command("check", "run", "--min-accuracy", 0.9)[0] == 3
    assert command("check", "run", "--min-accuracy", 0.9, "--allow", "plateau")[0] == 3
    assert (
        command("check", "run", "--min-accuracy", 0.9, "--allow", "plateau,zero_gradient")[0] == 0
    )
    assert "gradient was exactly zero" in Path("run/tables/worst_case-linf.tex").read_text()


def test_a_small_study_does_not_hide_a_large_ones_failures(command):
    run_unreported(MODEL, DATA, eps=RADII[0] / 4, out="run")
    results = run_unreported(MODEL, DATA, "fgsm", eps=RADII[0] / 4, out="run", limit=2)
    assert list(results.records.query("study == 'fgsm'").correct) == [True, True]
    assert any("rests on the 2 images" in note for note in results.notes)
    assert command("check", "run", "--min-accuracy", 0.99)[0] == 3


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("doubt", "change"),
    [
        ("unlabelled", {"data": DATA[0]}),
        ("no_gradient", {"studies": "square", "settings": {"square.queries": 3}}),
        ("invalid", {"attacks": {"mine": lambda model, images, labels, eps: images + 0.1}}),
    ],
)
def test_an_accuracy_that_may_flatter_passes_only_when_allowed(doubt, change, command):
    run_unreported(**{"models": MODEL, "data": DATA, "eps": 0.002, "out": "run"} | change)
    code, out, _ = command("check", "run", "--min-accuracy", 0.1)
    assert (code, f"--allow {doubt}" in out) == (3, True)
    assert command("check", "run", "--min-accuracy", 0.1, "--allow", doubt)[0] == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "nothing to check"),
        (["--min-accuracy", 40], "less than or equal to 1"),
        (["--min-accuracy", 0, "--model", "x"], "no model 'x'"),
    ],
)
def test_a_check_that_would_mean_nothing_is_an_error(arguments, message, command):
    run_unreported({"m": MODEL}, DATA, eps=RADII, out="run")
    code, _, err = command("check", "run", *arguments)
    assert (code, message in err) == (1, True), err


@pytest.mark.parametrize(
    ("other", "arguments", "message"),
    [
        ({}, ["--min-accuracy", 0, "--eps", 0.1], "Choose --eps among them"),
        ({}, ["--min-accuracy", 0, "--norm", "l2"], "met no attack in l2"),
        ({"studies": "fgsm"}, ["--against", "other"], "other attacks"),
        ({"data": labelled(MODEL, 80, seed=3)}, ["--against", "other"], "doesn't share its images"),
    ],
)
def test_missing_results_fail_in_every_format(other, arguments, message, command):
    given = {"models": {"m": MODEL}, "data": DATA, "eps": RADII}
    run_unreported(**given, out="run")
    if other:
        run_unreported(**given | other, out="other")
    for output in ([], ["--json"], ["--markdown", "check.md"]):
        code, out, _ = command("check", "run", *arguments, *output)
        assert (code, message in out) == (3, True), out


@pytest.mark.usefixtures("few_rounds")
@pytest.mark.parametrize("own", slow_but([{}, {"eps": 0.004}, {"norm": "l2"}], {}))
def test_two_runs_of_which_only_one_has_strong_fail_as_missing(own, command):
    settings = {f"{study}.{key}": its for study in ("fgsm", "pgd") for key, its in own.items()}
    for out, studies in (("with", "quick,strong"), ("without", "quick")):
        run_unreported(MODEL, DATA, studies, settings=settings, limit=12, out=out)
    for new, old in (("with", "without"), ("without", "with")):
        code, out, _ = command("check", new, "--against", old, "--json")
        failed = [check for check in json.loads(out)["checks"] if check["result"] != "warn"]
        assert (code, [check["reason"] for check in failed]) == (3, ["missing"])
    assert command("check", "with", "--against", "with")[0] == 0
