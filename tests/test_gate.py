"""`brittle check`."""

import json
from pathlib import Path

import pytest
import torch
from toys import Wrapped, exact_distances, labelled, linear, run, run_unreported, slow_but

MODEL = linear()
DATA = labelled(MODEL, 80)
RADII = [0.002, 0.008]
FEW = {"square.queries": 3}
# The same answers on clean images, where the first pixel is known, and a far steeper slope.
WEAKER = Wrapped(MODEL, lambda net, x: net(x + 5 * (x - DATA[0][_nearest(x)])))


def _nearest(images):
    return torch.cdist(images.flatten(1), DATA[0].flatten(1)).argmin(1)


def test_the_threshold_is_on_the_worst_case_at_each_radius(command):
    run_unreported({"m": MODEL}, DATA, eps=RADII, out="run")
    small, large = ((exact_distances(MODEL, *DATA, "linf") > r).mean() for r in RADII)
    assert small > large + 0.1
    rule = "check", "run", "--no-confident", "--min-accuracy"
    assert command(*rule, large)[0] == 0
    code, out, _ = command(*rule, large + 0.01)
    assert code == 3
    assert f"FAIL  m, Worst case, L∞ 0.008: accuracy {large:.1%}" in out
    assert command(*rule, small, "--eps", RADII[0])[0] == 0


def test_against_alone_passes_only_a_fall_that_is_surely_within_five_points(command):
    run_unreported({"old": MODEL}, DATA, eps=RADII, out="old")
    run_unreported({"new": WEAKER}, DATA, eps=RADII, out="new")
    run_unreported({"new": WEAKER}, DATA, eps=RADII, out="few", limit=4)
    code, out, _ = command("check", "new", "--against", "old")
    assert (code, "pass  new, clean: +0.0" in out) == (3, True)
    assert command("check", "old", "--against", "new")[0] == 0
    assert (code, out) == command("check", "new", "--against", "old", "--max-drop", 0.05)[:2]
    code, out, _ = command("check", "few", "--against", "few")
    assert (code, "Too few images to tell" in out) == (3, True)
    run_unreported({"new": MODEL}, DATA, eps=RADII, out="same", limit=74)
    code, out, _ = command("check", "same", "--against", "old")
    assert (code, "only 74 of the 80 images" in out) == (0, True)


def test_a_run_needs_nine_in_ten_of_the_earlier_runs_images(command):
    run_unreported({"m": MODEL}, DATA, eps=RADII, out="old")
    run_unreported({"m": MODEL}, DATA, eps=RADII, out="new", limit=71)
    code, out, _ = command("check", "new", "--against", "old")
    assert (code, "71 of its 80" in out) == (3, True)
    assert command("check", "old", "--against", "new", "--max-drop", 0.1)[0] == 0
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
    assert command("check", "run", "--min-accuracy", 0.99, "--no-confident")[0] == 3


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("doubt", "change"),
    [
        ("unlabelled", {"data": DATA[0]}),
        ("no_gradient", {"studies": "square", "settings": {"square.queries": 3}}),
        ("weak_attacks", {"studies": "quick"}),
        ("weak_attacks", {"studies": "apgd", "settings": {"apgd.steps": 2}}),
        ("weak_attacks", {"studies": "fgsm,square", "settings": {"square.queries": 100}}),
        ("weak_attacks", {"models": lambda x: MODEL(x), "studies": "square", "settings": FEW}),
        ("no_gradient", {"studies": "pgd,square", "settings": {"pgd.target": "random", **FEW}}),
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
        ({"models": {"a": MODEL, "b": MODEL}}, ["--against", "other"], "has no model 'm'"),
        ({"restrict_classes": True}, ["--against", "other"], "--restrict-classes"),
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
        assert (code, {check["reason"] for check in failed}) == (3, {"missing"})
        lacks_union = "norm" in own and new == "without"
        assert ("has no union" if lacks_union else "met other attacks") in failed[-1]["text"]
    itself = "--against", "with", "--no-confident", "--allow", "weak_attacks"
    assert command("check", "with", *itself)[0] == 0


def test_a_rule_may_be_about_the_union(command):
    eps = {"linf": 0.004, "l1": 0.35}
    for out, model in (("old", MODEL), ("new", WEAKER)):
        run_unreported({"m": model}, DATA, "pgd", eps=eps, out=out)
    right = [exact_distances(MODEL, *DATA, norm) > radius for norm, radius in eps.items()]
    rule = "check", "old", "--study", "union", "--json", "--min-accuracy"
    code, out, _ = command(*rule, 0.2)
    (check,) = json.loads(out)["checks"]
    assert (code, check["value"]) == (0, pytest.approx((right[0] & right[1]).mean()))
    assert command(*rule, check["value"])[0] == 3
    assert "FAIL  m, Union: -" in command("check", "new", "--against", "old")[1]
    assert command("check", "old", "--against", "new", "--study", "union")[0] == 0


@pytest.mark.parametrize(
    ("more", "message"),
    [({"studies": "fgsm", "eps": {"l2": 0.01}}, "only weak attacks"), (None, "has no union")],
)
def test_a_union_is_no_surer_than_its_threats(more, message, command):
    run_unreported({"m": MODEL}, DATA, eps=0.002, out="run")
    if more:
        run_unreported({"m": MODEL}, DATA, out="run", **more)
    code, out, _ = command("check", "run", "--study", "union", "--min-accuracy", 0.1)
    assert (code, message in out) == (3, True)


@pytest.mark.usefixtures("no_remedies")
def test_a_random_model_must_have_had_the_same_draws(command):
    noisy = Wrapped(MODEL, lambda net, x: net(x + 0.001 * torch.randn_like(x)))
    for draws in (1, 2):
        model = {"m": {"model": noisy, "draws": draws}}
        run_unreported(model, DATA, "fgsm", eps=0.002, limit=6, out=str(draws))
    rule = "--max-drop", 0.9, "--allow", "weak_attacks"
    code, out, _ = command("check", "1", "--against", "2", *rule)
    assert (code, "had 2 draws in 2 and 1 here" in out) == (3, True)
    assert command("check", "2", "--against", "2", *rule)[0] == 0


def test_a_folder_without_its_image_list_gets_advice_that_works(command):
    run_unreported(MODEL, DATA, "clean", out="run")
    Path("run/images.parquet").rename("kept")
    rule = "check", "run", "--study", "clean", "--min-accuracy", 0.5
    code, _, err = command(*rule)
    assert (code, "images.parquet is gone" in err, "Put that file back" in err) == (1, True, True)
    Path("kept").rename("run/images.parquet")
    assert command(*rule)[0] == 0
