"""The page, the tables and the notebook view."""

import base64
import copy
import io
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from toys import exact_distances, headlines, labelled, linear, run

DATA = labelled(linear(), 30)


def test_a_change_to_the_records_reaches_no_later_reader():
    results = run(linear(), DATA, "boundary", limit=3, settings={"boundary.steps": 2})
    expected, changed = copy.deepcopy(results.records.to_dict("list")), results.records
    changed.trace_distances.dropna().iloc[0][:] = -1
    changed.loc[0, "queries"] = -1
    del changed["label"]
    np.testing.assert_equal(results.records.to_dict("list"), expected)


def test_a_model_that_lacks_an_added_radius_is_told_which():
    run({"a": linear(), "b": linear()}, DATA, "fgsm", eps="1/255", out="run")
    words = "b: FGSM, L∞ is unfinished, and is left out at every radius until .* has met 2/255 too"
    with pytest.warns(UserWarning, match=words):
        run({"a": linear()}, DATA, "fgsm", eps="2/255", out="run")


def test_the_page_leads_with_the_verdict_and_stands_alone():
    results = run({"a": linear(), "b": {"model": linear(), "mean": 0, "std": 1}}, DATA, out="run")
    body = Path("run/report.html").read_text().partition("<body>")[2]
    landmarks = [
        "No model is surely the best.",
        "Scorecard",
        'class="figure"',
        headlines(results)[0],
        'id="method"',
    ]
    assert sorted(landmarks, key=body.index) == landmarks
    assert all(
        link.startswith(("data:image/svg", "#", "images.html"))
        for link in re.findall(r'(?:src|href)="([^"]*)', body)
    )
    assert body.count('class="figure"') == 3  # the worst case, the classes and the confidence
    row = results.summary.query("study == 'pgd' and metric == 'accuracy'").iloc[3]
    assert f"{100 * row.value:.1f} <small>({100 * row.low:.1f}–{100 * row.high:.1f}" in body
    assert all(text in results._repr_html_() for text in (headlines(results)[0], "Scorecard"))


def test_the_pictured_perturbation_is_the_real_one():
    model = linear()
    run(model, DATA, "fgsm", eps=0.05, out="run")
    page = Path("run/images.html").read_text()
    encoded = re.search(r'base64,([^"]*)" alt="The magnified', page)[1]
    picture = np.asarray(Image.open(io.BytesIO(base64.b64decode(encoded)))).transpose(2, 0, 1)
    towards_one = (model[1].weight.diff(dim=0) > 0).view(3, 8, 8).numpy()
    assert np.array_equal(picture, 255 * towards_one) or np.array_equal(picture, 255 * ~towards_one)
    assert "change × 10<" in page or "change × 10.0<" in page


@pytest.mark.figures
def test_report_rebuilds_everything_without_torch():
    run(linear(), DATA, out="run")
    derived = [p for p in Path("run").rglob("*") if p.suffix in (".html", ".csv", ".md", ".png")]
    before = [path.read_bytes() for path in derived]
    shutil.rmtree("run/figures")
    for path in derived:
        path.unlink(missing_ok=True)
    command = [sys.executable, "-X", "importtime", "-m", "brittle", "report", "run"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert not re.search(r"\| +torch$", imports, re.MULTILINE)
    assert [path.read_bytes() for path in derived] == before


@pytest.mark.figures
def test_names_stay_text_everywhere(tmp_path):
    name = "=1+1 <b>&[red]|$\\x_$/../../up"
    results = run({name: linear(), "_plain": linear()}, DATA, out="deep/run")
    folder = Path("deep/run")
    assert "<b>&[red]" not in (folder / "report.html").read_text() + results._repr_html_()
    assert set(pd.read_csv(folder / "summary.csv").model) == {f"'{name}", "_plain"}
    assert r"\<b\>\&\[red\]\|" in (folder / "tables/clean.md").read_text()
    assert r"\$\textbackslash{}x\_\$" in (folder / "tables/clean.tex").read_text()
    assert name in repr(results)
    assert name in set(pd.read_parquet(folder / "records").model)
    assert all(folder.resolve() in path.parents for path in tmp_path.rglob("*") if path.is_file())


def test_the_gallery_has_the_most_fragile_images_however_the_run_grew():
    run(linear(), DATA, "deepfool", limit=12, out="run", batch_size=5)
    run(linear(), DATA, "deepfool", out="run")
    shown = re.findall(r"<figcaption>(\d+) ·", Path("run/images.html").read_text())
    assert list(map(int, shown)) == list(exact_distances(linear(), *DATA, "l2").argsort()[:3])
    assert len(list(Path("run/examples").iterdir())) == 3


def test_the_methods_paragraph_states_what_was_run():
    settings = {"autoattack.queries": 10, "autoattack.steps": 3}
    results = run(
        {"mine": linear()},
        DATA,
        "autoattack",
        eps="8/255",
        limit=7,
        seed=4,
        settings=settings,
        out="run",
    )
    assert Path("run/methods.txt").read_text().strip() == results.methods
    for fact in (
        "mine",
        "7 of the 30",
        "seed 4",
        "8 × 8",
        "ran at L∞ 8/255",
        "10 queries",
        "the target's logit less the label's",
    ):
        assert fact in results.methods


@pytest.mark.parametrize("content", [None, "{}", '{"m": []}'])
def test_missing_class_names_become_output_numbers(content, command):
    model = {"model": linear(), "classes": ["cat", "dog"]}
    named = run({"m": model}, DATA, "classwise", eps=0.005, out="run").summary
    Path("run/classes.json").unlink()
    if content:
        Path("run/classes.json").write_text(content)
    assert command("report", "run")[0] == 0
    rows = pd.read_csv("run/summary.csv").query("metric == 'class_accuracy'")
    assert list(rows.condition) == ["0", "1"]
    assert list(rows.value) == pytest.approx(list(named.query("metric == 'class_accuracy'").value))
    captions = re.findall(r'alt="The clean image">(.*?)<', Path("run/images.html").read_text())
    assert len(captions) == 3 and set(captions) <= {"0", "1"}


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_study_of_the_general_kind_is_reported_from_its_description(command):
    models = {"a": linear(), "b": linear(seed=1)}
    results = run(models, DATA[0], "fourier", settings={"fourier.grid": 3}, out="run")
    manifest = json.loads(Path("run/run.json").read_bytes())
    general = {"kind": "conditions", "title": "Ripples", "method": "Waves."}
    general["settings"] = {"revision": 1}
    manifest["measurements"]["fourier"] |= general
    Path("run/run.json").write_text(json.dumps(manifest))
    shutil.rmtree("run/figures")
    code, out, _ = command("report", "run")
    assert (code, "keeps its clean prediction least often under Ripples." in out) == (0, True)

    right = results.records.query("study == 'fourier'").groupby(["condition", "model"]).correct
    lines = Path("run/tables/fourier.md").read_text(encoding="utf-8").splitlines()
    assert lines[0].startswith("Ripples, 30 images: agreement")
    table = {line.split()[1]: re.findall(r"\| ([\d.]+) \(", line) for line in lines[4:]}
    expected = (100 * right.mean()).map("{:.1f}".format).unstack()
    assert table == {condition: list(row) for condition, row in expected.iterrows()}
    tests = pd.read_csv("run/comparisons.csv").query("study == 'fourier'")
    assert list(tests.metric) == ["accuracy"] * len(table) + ["mean_accuracy"]
    assert Path("run/figures/fourier.png").exists()
    assert "Ripples (waves) ran on 30 images." in Path("run/methods.txt").read_text()


def test_a_folder_without_its_list_of_images_says_what_to_do(command):
    run(linear(), DATA, "clean", out="run")
    Path("run/images.parquet").unlink()
    code, _, err = command("report", "run")
    assert (code, "images.parquet is gone" in err, "another --out" in err) == (1, True, True)
