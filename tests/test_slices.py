"""Results by slice, against pandas and SciPy on the records."""

import io
import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from toys import COLOURS, colour_image, colour_model, run, run_unreported

import brittle
from brittle.analysis.slices import surely_worse
from brittle.data.columns import slices_of

MODEL = {"m": {"model": colour_model(), "classes": COLOURS}}


@pytest.fixture
def sheet():
    """Every third image is from the old camera, which swaps the colours of three in four."""
    Path("photos").mkdir()
    rows = []
    for index in range(96):
        label, is_old = index // 3 % 3, index % 3 == 0
        colour_image((label + (is_old and index % 4 > 0)) % 3, index).save(f"photos/{index}.png")
        site = "" if index % 8 == 0 else "ab"[index // 3 % 2]
        camera = "old" if is_old else "new"
        rows.append((f"{index}.png", COLOURS[label], camera, site, 20 + index / 2, f"p_{index}"))
    table = pd.DataFrame(rows, columns=["image", "label", "Camera", "site", "age", "patient"])
    table.to_csv("photos/labels.csv", index=False)
    return table.rename(columns=str.lower)


def test_each_figure_of_each_slice_is_that_of_its_records(sheet):
    results = run(
        MODEL, "photos/labels.csv", "fgsm", eps="1/255,3/255", by="camera,site", out="run"
    )
    slices = results.slices
    assert list(slices) == ["by", "slice", *results.summary]
    assert list(pd.read_csv("run/slices.csv").value) == pytest.approx(list(slices.value))
    assert set(slices.by) == {"camera", "site", "class"}
    columns = sheet.assign(site=sheet.site.replace("", "(empty)")).rename(
        columns={"label": "class"}
    )
    records = results.records.merge(columns, on="image").fillna({"eps": 0})
    shares = slices.query("metric == 'accuracy'").fillna({"eps": 0})
    assert len(shares) == (2 + 3 + 3) * 3
    for row in shares.itertuples():
        right = records[(records[row.by] == row.slice) & (records.eps == row.eps)].correct
        expected = stats.binomtest(int(right.sum()), len(right)).proportion_ci(method="wilson")
        assert (row.value, row.n) == (pytest.approx(right.mean()), len(right))
        assert (row.low, row.high) == pytest.approx(tuple(expected), abs=1e-9)


def test_the_weak_camera_is_found_unasked(sheet):
    results = run_unreported(MODEL, "photos/labels.csv", "clean")
    assert set(results.slices.by) == {"camera", "site", "class"}
    weak = "m is weak where camera is old: it is right on 25.0% of those 32 images, and on 100.0%"
    assert weak in results.verdict and "site" not in results.verdict
    card = results.scorecard.iloc[0]
    assert (card.weakest_slice, card.weakest_slice_name) == (0.25, "camera=old")


def test_numbers_are_cut_at_their_quartiles(sheet):
    results = run_unreported(MODEL, "photos/labels.csv", "clean", by="age")
    rows = results.slices.query("by == 'age' and metric == 'accuracy'")
    right = results.records.merge(sheet, on="image")
    expected = right.groupby(pd.qcut(right.age, 4)).correct.mean()
    assert list(rows.value) == pytest.approx(list(expected))
    assert list(rows.slice) == ["20 to 31.5", "32 to 43.5", "44 to 55.5", "56 to 67.5"]


def test_a_finished_run_is_sliced_without_its_model_or_data(sheet, command):
    run_unreported(MODEL, "photos/labels.csv", "clean", out="run")
    Path("photos").rename("gone")
    assert command("report", "run", "--by", "AGE")[0] == 0
    assert set(pd.read_csv("run/slices.csv").by) == {"age", "class"}
    assert set(brittle.load("run", by="site").slices.by) == {"site", "class"}
    code, _, err = command("report", "run", "--by", "patient")
    assert (code, "is stored only if" in err) == (1, True)
    assert "p_1" not in pd.read_parquet("run/images.parquet").to_csv()


@pytest.mark.parametrize("form", ["paths", "pixels", "parquet"])
def test_other_tables_give_the_same_slices(form, sheet):
    files = [Path("photos", name).absolute() for name in sheet.image]
    data = sheet.assign(image=files if form == "paths" else [f.read_bytes() for f in files])
    if form == "parquet":
        data.to_parquet(data := "table.parquet")
    ours, theirs = (run_unreported(MODEL, d, "clean").slices for d in (data, "photos/labels.csv"))
    pd.testing.assert_frame_equal(ours, theirs)


def test_an_unknown_column_is_refused_with_the_nearest(sheet):
    with pytest.raises(brittle.BrittleError, match=r"no column 'camra'.*Did you mean 'camera'"):
        run(MODEL, "photos/labels.csv", "clean", by="camra", out="run")
    assert not Path("run").exists()


def test_a_rule_is_narrowed_to_a_slice(sheet, command):
    run_unreported(MODEL, "photos/labels.csv", "clean", out="run")

    def check(*flags):
        code, out, _ = command("check", "run", "--study", "clean", "--json", *flags)
        return code, json.loads(out)["checks"][-1]

    code, old = check("--min-accuracy", 0.6, "--slice", "camera=old")
    assert (code, old["slice"], old["value"], old["n"]) == (3, "camera=old", 0.25, 32)
    assert check("--min-accuracy", 0.6, "--slice", "camera=new")[0] == 0
    assert check("--min-accuracy", 0.6, "--slice", "camera=mid")[1]["reason"] == "missing"
    assert check("--against", "run", "--slice", "camera=old")[1]["n"] == 32


@pytest.mark.parametrize(("images", "accuracy"), [(400, 0.7), (4000, 0.9)])
def test_slices_that_do_not_differ_are_seldom_named(images, accuracy):
    rng, runs = np.random.default_rng(0), 300
    slices = pd.Series(np.arange(images) % 20).astype("category")

    def is_named(chances):
        right = pd.DataFrame({0.0: (rng.random(images) < chances).astype(float)})
        view = SimpleNamespace(
            has_clean=True,
            manifest=SimpleNamespace(data=SimpleNamespace(labelled=True, kind="label sheet")),
            slicing=SimpleNamespace(columns={"camera": slices}),
            clean=SimpleNamespace(models={"m": SimpleNamespace(right=right)}),
            of_groups=False,
            look=0,
        )
        view.whole = view
        return bool(surely_worse(view))

    assert sum(is_named(accuracy) for _ in range(runs)) <= 0.05 * runs
    assert is_named(np.where(slices == 3, accuracy - 0.5, accuracy))


@pytest.mark.figures
def test_names_of_slices_stay_text(sheet):
    name = "=1+1 <b>$\\x_$"
    named = sheet.assign(camera=sheet.camera.replace("old", name)).rename(
        columns={"camera": "@<i>"}
    )
    named.to_csv("photos/labels.csv", index=False)
    assert name in run(MODEL, "photos/labels.csv", "clean", out="run").verdict
    for page in ("report.html", "images.html"):
        text = Path("run", page).read_text()
        assert "&lt;b&gt;" in text and "1 <b>$" not in text and "@<i>" not in text
    assert f"'{name}" in set(pd.read_csv("run/slices.csv").slice)
    failures = pd.read_csv(io.StringIO(Path("run/failures.csv").read_text()))
    assert set(failures["'@<i>"]) == {f"'{name}"}


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([*range(1, 25), *[100] * 96], {"1 to 24": 24, "100": 96}),
        (
            [f"{50 * n:,}" for n in range(1, 41)],
            {"50 to 500": 10, "550 to 1000": 10, "1050 to 1500": 10, "1550 to 2000": 10},
        ),
        (
            [*(f"{n},5" for n in range(24)), "n/a"],
            {"0.5 to 5.5": 6, "6.5 to 11.5": 6, "12.5 to 17.5": 6, "18.5 to 23.5": 6, "": 1},
        ),
        (
            [*["1 000"] * 40, *range(1, 25), "#DIV/0!"],
            {"1 to 16": 16, "17 to 24": 8, "1000": 40, "(not a number)": 1},
        ),
        (["a"] * 9 + ["call Mr Smith"] + [""] * 5, {"a": 9, "(rare)": 1, "": 5}),
    ],
    ids=["ties", "thousands", "decimal commas", "spaces and an error", "rare"],
)
def test_a_columns_cells_become_these_slices(cells, expected):
    slices, _ = slices_of(pd.DataFrame({"x": cells}), ())
    assert slices.x.value_counts().to_dict() == expected


def test_a_column_about_people_is_used_only_if_asked_for():
    table = pd.DataFrame(dict.fromkeys(["patient_id", "Name", "site_name"], ["a", "b"] * 6))
    assert list(slices_of(table, ())[0]) == ["site_name"]
    assert list(slices_of(table, ["Name"])[0]) == ["Name", "site_name"]


def test_a_later_command_loses_neither_a_column_nor_a_weak_slice(sheet):
    run_unreported(MODEL, "photos/labels.csv", "clean", out="run")
    sheet[["image", "label"]].to_csv("photos/labels.csv", index=False)
    results = run_unreported(MODEL, "photos/labels.csv", "fgsm", eps=0.01, limit=6, out="run")
    assert "m is weak where camera is old: it is right on 25.0% of those 32" in results.verdict


def test_a_table_of_absolute_paths_can_grow_into_another_folder(sheet):
    Path("later").mkdir()
    colour_image(0, 500).save("later/0.png")
    table = sheet.assign(image=[str(Path("photos", name).absolute()) for name in sheet.image])
    run_unreported(MODEL, table, "clean", out="run")
    table.loc[96] = [str(Path("later/0.png").absolute()), "red", "new", "a", 1, ""]
    images = set(run_unreported(MODEL, table, "clean", out="run").records.image)
    assert images == {*sheet.image, "later/0.png"}
