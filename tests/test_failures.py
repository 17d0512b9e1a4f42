"""failures.csv and images.html, and what a run must not give away."""

import base64
import io
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from toys import COLOUR_MODEL, COLOURS, colour_folders, colour_image, colour_model, run

from brittle import BrittleError

MODEL = {"m": {"model": colour_model(), "classes": COLOURS}}
GIVEN = {"eps": "4/255", "transforms": {"roll": lambda x: x.roll(1, 1)}, "out": "run"}


@pytest.fixture
def photos():
    """Two of the reds look blue, the second of them more so."""
    folder = colour_folders(Path("photos"))
    for index in (0, 1):
        colour_image(2, 20 + index).save(folder / f"red/{index}.png")
    return folder


def cards():
    return re.findall(r"(?s)<figure data-facets.*?</figure>", Path("run/images.html").read_text())


def pictures(card):
    encoded = re.findall(r'base64,([^"]*)"', card)
    return [np.asarray(Image.open(io.BytesIO(base64.b64decode(e))), float) for e in encoded]


def test_each_failure_stands_once_with_its_names(photos):
    records = run(MODEL, photos, "quick", **GIVEN).records
    failures = pd.read_csv("run/failures.csv")
    clean = failures.query("study == 'clean'")
    assert clean[["image", "label", "prediction"]].values.tolist() == [
        ["red/1.png", "red", "blue"],
        ["red/0.png", "red", "blue"],
    ]
    rolled = failures.query("condition == 'roll'")
    assert len(rolled) == 16 and set(rolled.query("label == 'green'").prediction) == {"blue"}
    broken = set(records.query("attack != ''").image)
    assert sorted(failures.query("norm == 'linf'").image) == sorted(broken) != []


def test_the_pictures_are_what_the_model_was_shown(photos):
    run(MODEL, photos, "fgsm", **GIVEN)
    confidences = [float(re.search(r"\(([\d.]+)%\)", card)[1]) for card in cards()]
    assert confidences == sorted(confidences, reverse=True)
    assert len(confidences) == len(pd.read_csv("run/failures.csv"))
    for card in cards():
        label, given = re.findall(r"<b>(\w+)</b>", card)
        means = [
            dict(zip(COLOURS, picture.mean((0, 1)), strict=True)) for picture in pictures(card)
        ]
        leads = [mean[given] - mean[label] for mean in means]
        if "Clean<br>" in card:
            assert len(leads) == 1 and leads[0] > 2
        else:  # FGSM moves each of the two channels by 4, and JPEG by up to 1
            assert leads[0] < 0 and leads[1] - leads[0] > 4


def test_many_failures_give_a_stated_sample_of_each_kind(photos, monkeypatch):
    monkeypatch.setattr("brittle.analysis.failures.SHOWN", 6)
    run(MODEL, photos, "fgsm", **GIVEN)
    total, page = len(pd.read_csv("run/failures.csv")), Path("run/images.html").read_text()
    assert f"a sample of 6 of the {total} failures" in page
    assert [sum(kind in card for card in cards()) for kind in ("Clean<", "roll<", "FGSM")] == [
        2
    ] * 3


def test_no_pictures_stores_none_then_or_later(photos):
    run(MODEL | {"other": MODEL["m"]}, photos, "quick", **GIVEN, no_pictures=True, limit=9)
    run(MODEL, photos, "quick,deepfool", **GIVEN)
    held = {file.relative_to("run").parts[0] for file in Path("run").rglob("*") if file.is_file()}
    assert not held & {"pictures", "examples", "thumbnails.parquet"}
    assert cards() and "<img" not in Path("run/images.html").read_text()


def test_no_pictures_is_refused_where_it_could_not_hold(photos):
    with pytest.raises(BrittleError, match="--export saves pictures"):
        run(MODEL, photos, "fgsm", **GIVEN, no_pictures=True, export="png")
    run(MODEL, photos, "fgsm", **GIVEN)
    with pytest.raises(BrittleError, match=r"has stored pictures.*delete pictures/, examples/"):
        run(MODEL, photos, "fgsm", **GIVEN, no_pictures=True)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_no_file_names_the_users_folders_and_the_report_no_image():
    home = Path("alice smith").absolute()
    colour_folders(home / "clinic", names="012")
    colour_folders(home / "site/test", names="012")
    colour_folders(home / "site/train", 1, names="012")
    (home / "clinic/0/secret.png").write_bytes((home / "clinic/0/1.png").read_bytes())
    (home / "clinic/1/secret.png").write_text("cut off")
    (home / "site/test/0/secret.txt").write_text("a remark")
    rows = [
        (f, f.parent.name, f.parent.parent / "ab"[len(f.name) > 5]) for f in home.glob("clinic/*/*")
    ]
    pd.DataFrame(rows, columns=["image", "label", "batch"]).to_csv(home / "sheet.csv", index=False)
    (home / "colour.py").write_text(COLOUR_MODEL + "\ndef same(x):\n    return x\n")
    given = {
        "shifts": {"s": {"data": home / "site", "split": "test"}},
        "transforms": {"t": f"{home}/colour.py:same"},
    }
    given |= {"skip_unreadable": True, "eps": "4/255", "size": 8, "out": "run"}
    results = run(f"{home}/colour.py:build", home / "sheet.csv", "fgsm", **given)
    assert set(results.records.model) == {"colour.py:build"}
    assert "clinic/0/0.png" in set(results.records.image) and "secret" in " ".join(results.notes)
    for file in (file for file in Path("run").rglob("*") if file.is_file()):
        text = pd.read_parquet(file).to_csv() if file.suffix == ".parquet" else file.read_bytes()
        assert "alice" not in f"{file} {text}", file
    report = Path("run/report.html").read_text() + results.methods
    assert not re.search("secret|image/(png|jpeg)", report) and 'href="images.html"' in report


def test_export_is_refused_where_no_attack_would_use_it(photos):
    with pytest.raises(BrittleError, match=r"images\.html shows the images"):
        run(MODEL, photos, "corruptions", export="png", out="run")
