"""Further test sets, and the user's own transforms."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torchvision import transforms
from toys import COLOURS, Wrapped, colour_folders, colour_image, colour_model, labelled, linear
from toys import run as run_reported
from toys import run_unreported as run

from brittle import BrittleError
from brittle.analysis.shifts import fall
from brittle.analysis.summary import share_of
from brittle.core.imagenet import synsets

DATA = labelled(linear(), 40)


def row(results, name, metric="accuracy"):
    (found,) = results.summary.query("condition == @name and metric == @metric").itertuples()
    return found


def test_the_interval_of_a_fall_is_newcombes():
    """His example (a) of 1998: 56 of 70 against 48 of 80."""
    found = fall(share_of("", 56, 70, 70), share_of("", 48, 80, 80))
    assert found[1:4] == pytest.approx((0.2, 0.0524, 0.3339), abs=5e-5)


def test_a_set_with_some_classes_is_matched_by_name_and_set_against_those():
    colour_folders(Path("val"), 10)
    for index in range(5):  # half of the reds look green, and the shift has no reds
        colour_image(1, 20 + index).save(f"val/red/{index}.png")
    for name, channels in (("Green", [1] * 8), ("blue", [2] * 4 + [0] * 4)):
        Path("site", name).mkdir(parents=True)
        for index, channel in enumerate(channels):
            colour_image(channel, 40 + index).save(f"site/{name}/{index}.png")
    model = {"m": {"model": colour_model(), "classes": COLOURS}}
    results = run(model, "val", "clean", shifts={"site": "site"})
    assert (row(results, "site").value, row(results, "site").n) == (0.75, 16)
    assert row(results, "site", "clean_accuracy").n == 20
    assert row(results, "site", "fall").value == 0.25
    assert results.scorecard.clean.item() == pytest.approx(25 / 30)
    assert "On site, m loses 25.0 points" in results.verdict
    Path("site/blue").rename("site/bleu")
    with pytest.raises(BrittleError, match="In the shift 'site': The label 'bleu' is not a class"):
        run(model, "val", "clean", shifts={"site": "site"})


def test_a_shift_resumes_grows_and_notices_other_images():
    images, labels = labelled(linear(), 60, seed=1)
    labels[:9] = 1 - labels[:9]
    run({"m": linear()}, DATA, "clean", shifts={"s": (images, labels)}, limit=20, out="run")
    grown = run({"m": linear()}, DATA, "clean", shifts={"s": (images, labels)}, out="run")
    assert (row(grown, "s").value, row(grown, "s").n) == (pytest.approx(51 / 60), 60)
    assert grown.summary.query("study == 'clean'").n.max() == 40
    assert set(grown.failures.image) == set(map(str, range(9)))
    with pytest.raises(BrittleError, match="on other data"):
        run({"m": linear()}, DATA, "clean", shifts={"s": (images.flip(0), labels)}, out="run")


def test_a_shift_whose_numbers_count_other_classes_is_refused():
    images, labels = labelled(linear(4), 80, seed=1)
    with pytest.raises(BrittleError, match="bare numbers, which may count other classes"):
        run(linear(4), labelled(linear(4)), "clean", shifts={"s": (images, (labels + 1) % 4)})


def test_imagenet_c_is_not_taken_for_one_test_set():
    colour_folders(Path("val"), names=synsets()[:3])
    colour_folders(Path("c/fog/1"), names=synsets()[:3])
    with pytest.raises(BrittleError, match="many corrupted copies"):
        run(colour_model(), "val", "clean", size=8, shifts={"c": "c"})


def noisy(pixels):
    noise = torch.randn_like(pixels) + np.random.normal()
    return pixels.add_(0.05 * noise).clamp(0, 1)


def test_a_transform_is_scored_on_exactly_its_pixels():
    results = run(linear(), DATA, "clean", transforms={"dim": lambda x: x.flip(2) * 0.999})
    logits = linear()(DATA[0].flip(2) * 0.999).detach()
    records = (
        results.records.query("condition == 'dim'").astype({"image": int}).sort_values("image")
    )
    assert list(records.prediction) == logits.argmax(1).tolist()
    assert list(records.confidence) == pytest.approx(logits.softmax(1).amax(1).tolist(), abs=1e-6)
    assert row(results, "dim").value == pytest.approx((logits.argmax(1) == DATA[1]).float().mean())


def test_a_transform_is_seeded_for_each_image_and_made_once(monkeypatch):
    calls, real = [], torch.randn_like
    given = {"transforms": {"n": noisy}, "studies": "clean"}
    alone = run({"a": linear()}, DATA, **given, batch_size=7, limit=25).records
    monkeypatch.setattr(torch, "randn_like", lambda x: calls.append(len(x)) or real(x))
    both = run({"a": linear(), "b": linear()}, DATA, **given).records.query("condition == 'n'")
    assert sum(calls) == 40 + 1  # the first is made twice, to see that it repeats
    table = both.pivot(index="image", columns="model", values="confidence")
    assert table.a.equals(table.b) and not both.correct.all()
    alone = alone.query("condition == 'n'").set_index("image").confidence
    assert list(alone) == pytest.approx(list(table.a[alone.index]), abs=1e-6)


@pytest.mark.parametrize("around", [(), (transforms.ToTensor(),)], ids=["tensors", "pictures"])
def test_torchvisions_transforms_are_taken(around):
    images = (255 * DATA[0]).round() / 255
    flip = transforms.Compose([transforms.RandomHorizontalFlip(1), *around])
    results = run(linear(), (images, DATA[1]), "clean", transforms={"f": flip})
    expected = (linear()(images.flip(3)).argmax(1) == DATA[1]).float().mean()
    assert row(results, "f").value == pytest.approx(expected)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: x[:, :, 1:], r"returned the shape \(1, 3, 7, 8\)"),
        (lambda x: 255 * x, "must stay between 0 and 1"),
        (lambda x: x * torch.nan, "NaN"),
        (lambda x: None, "returned a NoneType"),
        (lambda x: x.nonsense(), "failed on the image"),
        (lambda x: x * np.random.default_rng().random(), "two results for one image"),
        (transforms.RandomHorizontalFlip, "is a class"),
        ("missing.py:f", "no file missing.py"),
    ],
)
def test_a_bad_transform_is_refused_before_any_work(function, words):
    with pytest.raises(BrittleError, match=words):
        run(linear(), DATA, transforms={"t": function}, out="run")
    assert not Path("run").exists()


def test_a_changed_transform_is_refused_and_another_joins():
    def blur(sigma):
        return transforms.GaussianBlur(3, sigma)

    run(linear(), DATA, "clean", transforms={"a": blur(0.5)}, out="run")
    with pytest.raises(BrittleError, match="the transform 'a' had other code"):
        run(linear(), DATA, "clean", transforms={"a": blur(0.6)}, out="run")
    results = run(linear(), DATA, "clean", transforms={"a": blur(0.5), "b": blur(2)}, out="run")
    assert row(results, "a").value > row(results, "b").value


def test_a_transform_that_fails_late_can_be_mended(monkeypatch):
    monkeypatch.setattr("brittle.studies.transforms.TRIAL_IMAGES", 1)
    last = run(linear(), DATA, "clean").records.image.iloc[-1]
    spoilt = DATA[0][int(last)]
    bad = {"t": lambda x: x + 2 * x.eq(spoilt).all()}
    with pytest.raises(BrittleError, match=f"For the image {last}"):
        run(linear(), DATA, "clean", transforms=bad, out="run", batch_size=8)
    assert row(run(linear(), DATA, "clean", transforms={"t": lambda x: x}, out="run"), "t").n == 40


def test_both_are_ranked_and_decide_the_choice():
    blind = Wrapped(linear(), lambda net, x: net(x) * (x.mean((1, 2, 3))[:, None] - 0.3).sign())
    dark = labelled(linear(), 40, seed=2)[0] - 0.3
    given = {"transforms": {"dark": lambda x: x - 0.3}, "allow_chance": True}
    given["shifts"] = {"night": (dark, linear()(dark).argmax(1))}
    results = run({"blind": blind, "sound": linear()}, DATA, "clean", **given)
    assert "blind is least accurate on the test set night." in results.verdict
    assert "\nChoose sound. It is ahead of blind by 100.0 points" in results.verdict
    tests = results.comparisons.query("condition in ('dark', 'night')")
    assert list(tests.metric) == ["accuracy"] * 2 and tests.better.iloc[1] == "sound"


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_choice_says_which_figures_it_lacks():
    poor = Wrapped(linear(), lambda net, x: net(x) + x.new_tensor([0.1, 0]))
    given = {"allow_chance": True, "transforms": {"dark": lambda x: x - 0.3}}
    run({"a": linear(), "b": poor}, DATA, "fgsm", eps=0.001, **given, out="run")
    joined = run({"late": linear()}, DATA, "clean", out="run")
    assert "\nLeaving out late: Choose a" in joined.verdict
    blind = Wrapped(linear(), lambda net, x: net(x) + 0 * (x.mean((1, 2, 3))[:, None] - 0.3).log())
    verdict = run({"a": blind, "b": poor}, DATA, "fgsm", eps=0.001, **given).verdict
    assert "a leads, but has no figure under the transform dark." in verdict
    assert "Choose" not in verdict


def test_both_are_given_on_the_command_line_and_gated(colours, command):
    Path("own.py").write_text("def roll(x):\n    return x.roll(1, 1)\n")
    colour_folders(Path("site"), 12, ("0", "2"))  # the second folder's images are of class 1
    given = ("--study", "clean", "--transform", "=<b>=own.py:roll", "--shift", "site=site")
    assert (
        "as NAME=FILE.py:FUNCTION"
        in command("compare", *colours, *given[:2], "--transform", "x")[2]
    )
    given = (*given[:3], "-<b>=own.py:roll", *given[4:], "--allow-chance")
    assert command("compare", *colours, *given)[0] == 0
    assert "'-<b>" in set(pd.read_csv("run/summary.csv").condition)
    assert "-<b>" not in Path("run/report.html").read_text() + Path("run/images.html").read_text()

    def values(*flags):
        checks = json.loads(command("check", "run", "--json", *flags)[1])["checks"]
        return {c["transform"] or c["shift"]: c["value"] for c in checks if c["metric"]}

    assert values("--min-accuracy", 0.9, "--shift", "site") == {"site": 0.5}
    for flag in ("--transform=-<b>", "--corruption=-<b>", "--study=transforms"):
        assert values("--min-accuracy", 0.9, flag) == {"-<b>": 0}
    code, _, err = command("check", "run", "--min-accuracy", 0, "--corruption", "fogg")
    assert (code, "Did you mean 'fog'" in err) == (1, True)
    assert values("--against", "run") == {None: 0, "-<b>": 0, "site": 0}


def test_a_settings_file_names_both_from_its_own_folder():
    colour_folders(Path("job/val"))
    colour_folders(Path("job/site/test"), 3)
    colour_folders(Path("job/site/valid"), 2)
    Path("job/own.py").write_text("def same(x):\n    return x\n")
    Path("job/run.toml").write_text(
        'data = "val"\n[transforms]\nsame = "own.py:same"\n'
        '[shifts]\nplain = "site/test"\n[shifts.picked]\ndata = "site"\nsplit = "valid"\n'
    )
    model = {"m": {"model": colour_model(), "classes": COLOURS}}
    results = run_reported(model, None, "clean", config="job/run.toml")
    assert [row(results, name).n for name in ("same", "plain", "picked")] == [18, 9, 6]


@pytest.mark.slow
def test_workers_give_the_same_records():
    given = {"transforms": {"n": noisy}, "shifts": {"s": labelled(linear(), 30, seed=1)}}
    ours, theirs = (run(linear(), DATA, "clean", **given, workers=n).records for n in (None, 2))
    pd.testing.assert_frame_equal(ours, theirs, atol=1e-6)
