"""The scorecard, the verdict, and what goes into a paper, on models with planted margins."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from statsmodels.stats.proportion import proportion_confint
from toys import labelled, linear, margins, reads_channel, run

import brittle
from brittle.analysis.mistakes import confusions, differing_images
from brittle.report import publication
from brittle.studies import STUDIES

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ACCURATE = [0.1] * 10 + [0.01] * 70
ROBUST = [0.1] * 60 + [-0.1] * 20
NEARLY = [0.01] * 8 + [0.1] * 56 + [-0.1] * 16
DATA = margins(ACCURATE, ROBUST, NEARLY)
# In BGR, the last model would read the first one's margins.
MODELS = {
    name: {"model": reads_channel(i), "layout": "rgb"}
    for i, name in enumerate(["accurate", "robust", "nearly"])
}
TWO = {name: MODELS[name] for name in ("accurate", "robust")}


def test_the_scorecard_has_each_value_and_marks_only_a_shown_lead():
    results = run(MODELS, DATA, "fgsm", eps=0.05, out="run")
    card = results.scorecard.set_index("model")
    (attacked,) = card.filter(regex=r"^worst_case_linf_[^_]*$")
    assert list(card.index) == ["robust", "nearly", "accurate"]
    assert list(card.clean) == pytest.approx([60 / 80, 64 / 80, 1])
    assert list(card[attacked]) == pytest.approx([60 / 80, 56 / 80, 10 / 80])
    interval = card.loc["robust", [f"{attacked}_low", f"{attacked}_high"]]
    assert tuple(interval) == pytest.approx(proportion_confint(60, 80, method="wilson"))
    assert list(card.clean_mark) == ["", "", "best"]
    assert set(card[f"{attacked}_mark"]) == {""}
    assert (card.inference_ms > 0).all()
    assert list(pd.read_csv("run/scorecard.csv").clean) == pytest.approx(list(card.clean))
    assert repr(results).startswith("Scorecard")


def test_the_weakest_class_and_the_parameters():
    images, labels = labelled(linear(), 60)
    labels[torch.where(labels == 0)[0][:6]] = 1
    model = {"model": linear(), "classes": ["cat", "dog"]}
    (row,) = run({"m": model}, (images, labels), "clean").scorecard.itertuples()
    assert (row.weakest_class_name, row.parameters) == ("dog", 2 * 192 + 2)
    assert row.weakest_class == pytest.approx(1 - 6 / int(labels.sum()))


def test_the_verdict_gives_the_lead_and_the_trade():
    verdict = run(TWO, DATA, "fgsm", eps=0.05).verdict
    assert verdict.startswith("accurate breaks first. robust holds longest.")
    assert "robust is ahead of accurate by 62.5 points" in verdict
    assert "accurate is 25.0 points better than robust on clean images, and 62.5" in verdict
    choice = verdict.splitlines()[1]
    assert choice.startswith("Choose robust, if accuracy under attack matters most.")
    assert re.search(r"behind accurate by 25\.0 points \(.*\) on clean images", choice)


def test_a_close_call_says_how_many_images_would_tell():
    verdict = run(MODELS, DATA, "fgsm", eps=0.05).verdict
    assert "holds longest" not in verdict
    assert re.search(r"robust against nearly: cannot tell.*about [\d,]+ more images", verdict)


def test_without_labels_nothing_is_called_right():
    results = run(linear(), labelled(linear())[0], "fgsm")
    assert "agrees with its clean prediction" in results.verdict
    assert "right" not in results.verdict
    assert "clean" not in results.scorecard


def test_copies_of_images_add_no_evidence():
    images, labels = (part[6:14] for part in DATA)
    once = run(TWO, (images, labels), "fgsm", eps=0.05)
    copied = run(TWO, (images.repeat(10, 1, 1, 1), labels.repeat(10)), "fgsm", eps=0.05)
    assert copied.verdict == once.verdict
    assert copied.verdict.startswith("Cannot tell")
    pd.testing.assert_frame_equal(copied.summary, once.summary)
    assert "72 of the 80 images are duplicates" in " ".join(copied.notes)


def test_the_images_that_differ_and_what_classes_are_taken_for():
    analysis = run(TWO, DATA, "fgsm", eps=0.05)._analysis
    shown = {"accurate": range(60, 80), "robust": range(10, 60)}
    differing = differing_images(analysis)
    assert {item.ahead for item in differing} == shown.keys()
    assert all(int(item.image) in shown[item.ahead] for item in differing)
    assert confusions(analysis, attacked=False).sort_values("actual").values.tolist() == [
        ["robust", "0", "1", 10, 40],
        ["robust", "1", "0", 10, 40],
    ]
    attacked = confusions(analysis, attacked=True)
    assert set(zip(attacked.model, attacked.times, strict=True)) == {("accurate", 35)}


def test_the_latex_table_has_a_row_a_method_and_the_best_in_bold():
    run(TWO, DATA, "fgsm,pgd", eps=0.05, out="run")
    lines = Path("run/tables/results.tex").read_text().splitlines()
    assert [line.removesuffix(r" \\").split(" & ") for line in lines if " & " in line] == [
        ["Method", "Clean", "FGSM", "PGD", "Worst case"],
        ["accurate", r"\textbf{100.0}$\dagger$", *["12.5"] * 3],
        ["robust", "75.0", *[r"\textbf{75.0}$\dagger$"] * 3],
    ]
    assert "on n = 80 images" in lines[3] and "Significantly higher" in lines[3]


def test_the_latex_table_repeats_no_figure():
    def cells(studies, eps):
        run(TWO, DATA, studies, eps=eps, out=studies)
        lines = Path(studies, "tables/results.tex").read_text().splitlines()
        return [line.removesuffix(r" \\").split(" & ") for line in lines if " & " in line]

    assert cells("fgsm,strong", 0.05)[0] == ["Method", "Clean", "FGSM", "Worst case"]
    header, *rows = cells("fgsm", [0.05, 0.2])
    assert (header[1:], len(rows)) == (["Clean", r"L$\infty$ 0.05", r"L$\infty$ 0.2"], 2)


def test_the_methods_are_prose_with_no_advice_or_path():
    file = Path("data.npz").absolute()
    np.savez(file, x_train=DATA[0], y_train=DATA[1], x_test=DATA[0], y_test=DATA[1])
    with pytest.warns(UserWarning, match="--split picks another"):
        methods = run(TWO, file, "quick", eps=0.05).methods
    assert "of data.npz" in methods and "The split test was read" in methods
    assert not re.search(r"--| = |Caution|Run the", methods)


def test_a_message_gives_a_flags_name_in_python():
    with pytest.raises(
        brittle.BrittleError, match="In Python, --allow-chance is allow_chance=True"
    ):
        run(linear(4), (labelled(linear(4), 80)[0], torch.arange(80) % 4), "clean")
    with pytest.raises(brittle.BrittleError, match=r"call brittle\.load"):
        brittle.Results("run")


def cited(text):
    return set(re.findall(r"@\w+{(\w+),", text))


def test_the_references_are_of_exactly_what_ran():
    run(linear(), labelled(linear(), 4), "fgsm,deepfool", out="run")
    assert cited(Path("run/references.bib").read_text()) == {
        "goodfellow2015explaining",
        "moosavi2016deepfool",
    }


def test_every_study_has_a_reference():
    assert STUDIES.keys() - publication.CITED.keys() == {"clean"}
    known = Path(publication.__file__).with_name("references.bib").read_text(encoding="utf-8")
    tables = publication.CITED, publication.CITED_OPTIONS, publication.CITED_DATA
    wanted = " ".join(keys for table in tables for keys in table.values())
    assert {*wanted.split(), publication.SPARSE_RS, publication.SMOOTHING} == cited(known)


def test_a_model_that_met_fewer_attacks_comes_last():
    run({"robust": MODELS["robust"]}, DATA, "fgsm", eps=0.05, out="run")
    card = run({"accurate": MODELS["accurate"]}, DATA, "fgsm,pgd", eps=0.05, out="run").scorecard
    assert list(card.model) == ["accurate", "robust"]
    assert list(card.filter(regex="worst_case.*mark").iloc[:, 0]) == ["", "distrusted"]


def test_the_latex_table_has_the_corruptions_mean():
    how = {"corruptions.names": "contrast", "corruptions.severities": 1}
    card = run(TWO, DATA, "corruptions", settings=how, out="run").scorecard
    table = Path("run/tables/results.tex").read_text()
    assert "Clean & Generated corruptions" in table
    assert all(f"{100 * mean:.1f}" in table for mean in card.corruptions)
