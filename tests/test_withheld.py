"""A figure is fit to publish, or withheld with its cause. Faults are written into the run folder,
so that no remedy can mend them."""

import json
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import released
from toys import Wrapped, labelled, linear, run, shortest, value

import brittle

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

MODEL = linear(4)
DATA = labelled(MODEL, 40)
TWO = {"plain": MODEL, "odd": MODEL}
CAUSE = "Its gradient is 90% off <finite> differences."
FAILED = {"question": "Is its gradient right?", "measured": CAUSE, "passed": False}


def edit_model(name, folder="run", **fields):
    manifest = json.loads(Path(folder, "run.json").read_text())
    manifest["models"][name] |= fields
    Path(folder, "run.json").write_text(json.dumps(manifest))
    return brittle.load(folder)


def edit_records(start, change):
    (file,) = Path("run/records").glob(f"{start}*")
    table = pq.read_table(file)
    change(rows := table.to_pandas())
    pq.write_table(pa.Table.from_pandas(rows, table.schema, preserve_index=False), file)
    return brittle.load("run")


def withheld(results, model="odd"):
    rows = results.summary.query("metric == 'withheld' and model == @model")
    return set(zip(rows.study, rows.condition, strict=True))


def outcomes(results, name):
    return list(results.checks.query("model == 'odd' and name == @name").outcome)


def test_a_withheld_figure_is_nowhere_and_its_cause_stands_in_its_place(command):
    fit = run(TWO, DATA, "pgd", eps={"linf": 0.004, "l2": 0.05}, out="run")
    results = edit_model("odd", checks=[FAILED])
    assert list(results.summary) == list(fit.summary)
    assert results.records.equals(fit.records)
    assert {study for study, _ in withheld(results)} == {"pgd", "worst_case", "union"}
    rows = results.summary.query("model == 'odd' and study != 'clean'")
    assert rows[["value", "low", "high"]].isna().all(axis=None)
    assert results.metrics == {
        key: figure
        for key, figure in fit.metrics.items()
        if key.startswith(("plain/", "odd/clean"))
    }
    assert set(results.comparisons.study) == {"clean"}
    card = results.scorecard.set_index("model")
    assert card.filter(regex="^(worst|union).*(?<!mark)$").loc["odd"].isna().all()
    assert (card.union_mark["odd"], card.withheld["odd"]) == ("withheld", CAUSE)
    assert all(f"odd's figure is withheld. {CAUSE}" in line for line in results.verdict.split("\n"))

    terminal = command("report", "run")[1]
    assert f"Withheld: odd: {CAUSE}" in terminal and CAUSE in results.methods
    for name in ("scorecard.md", "results.tex", "pgd-linf.md", "worst_case-l2.tex", "union.md"):
        caption, *rows = (
            line for line in Path("run/tables", name).read_text().splitlines() if "odd" in line
        )
        assert "Its gradient is 90" in caption and all("withheld" in row for row in rows), name
    page = Path("run/report.html").read_text(encoding="utf-8")
    assert "&lt;finite&gt;" in page and "<finite>" not in page


def test_the_gate_states_no_withheld_figure_unless_it_is_allowed(command):
    for out in ("run", "fit"):
        run(TWO, DATA, "pgd", eps=0.004, out=out)
    edit_model("odd", checks=[FAILED])
    for rule in (
        ["run", "--min-accuracy", 0],
        ["run", "--against", "fit", "--no-confident"],
        ["fit", "--against", "run", "--no-confident"],
        ["fit", "--against", "run", "--max-drop", 0.5],
    ):
        code, out, _ = command("check", *rule, "--json")
        checks = json.loads(out)["checks"]
        (failure,) = (check for check in checks if check["result"] == "fail")
        assert (code, failure["reason"], CAUSE in failure["text"]) == (3, "distrusted", True)
        assert {c["model"] for c in checks if c["study"] == "worst_case"} == {"plain"}
        assert command("check", *rule, "--allow", "masked_gradient")[0] == 0
    assert command("check", "run", "--min-accuracy", 0.9, "--study", "clean")[0] == 0


@pytest.mark.usefixtures("few_rounds")
def test_what_needs_no_gradient_of_the_model_stands(command):
    studies = "strong,fmn,square,classwise,transfer,frequency,corruptions,spatial"
    models = {name: {"model": linear(4, n), "group": "ab"[n // 2]} for n, name in enumerate("wxyz")}
    run(models, DATA, studies, eps=0.01, limit=6, allow_chance=True, settings=shortest(), out="run")
    rows = edit_model("z", checks=[FAILED]).summary.query("model == 'z' and n > 0")
    assert set(zip(rows.study, rows.norm, strict=True)) == {
        *[("clean", ""), ("frequency", ""), ("corruptions", ""), ("square", "linf")],
        *[("transfer", "linf"), ("worst_case", "spatial")],
        *[("spatial", "spatial"), ("spatial_fill", "spatial")],
    }
    assert set(rows.source) == {"", "w", "x", "y"}
    assert set(brittle.load("run").groups.study) == {
        *(
            "clean",
            "frequency",
            "corruptions",
            "square",
            "transfer",
            "spatial",
            "spatial_fill",
            "worst_case",
        )
    }
    for name in models:
        results = edit_model(name, checks=[FAILED | {"of_gradient": False}])
    assert not results.metrics and results.summary.value.isna().all()
    code, out, _ = command("report", "run")
    assert (code, " nan" in out, "no figure to publish" in out) == (0, False, True)


def test_a_ranking_says_whom_it_leaves_out():
    models = TWO | {"frail": Wrapped(MODEL, lambda net, x: net(x).roll(1, 1))}
    run(models, DATA, "fgsm", eps=0.004, allow_chance=True, out="run")
    results = edit_model("odd", checks=[FAILED])
    assert results.verdict.startswith("Leaving out odd: frail breaks first. plain holds longest.")
    assert list(results.scorecard.model) == ["plain", "frail", "odd"]


def test_a_remedy_is_named_and_warns_of_nothing(command):
    fit = run(TWO, DATA, "pgd", eps=0.004, out="run")
    remedies = {"scores": "reads the last layer", "bridge": "bridges the step"}
    results = edit_model("odd", checks=[FAILED | {"remedy": "It is bridged."}], remedies=remedies)
    assert (results.notes, results.metrics, results.verdict) == ([], fit.metrics, fit.verdict)
    terminal, page = command("report", "run")[1], Path("run/report.html").read_text()
    words = "For odd, the search reads the last layer, and bridges the step."
    assert all(words in text for text in (terminal, page, results.methods))
    assert "Remedied: It is bridged." in Path("run/tables/checks.md").read_text()


def test_the_checks_that_passed_are_shown_with_their_numbers():
    results = run(MODEL, DATA, None, eps="0.5/255,1/255", out="run")
    checks = results.checks.set_index("name")
    assert set(checks.index) >= {
        "nan",
        "zero_gradient",
        "gradient_free",
        "plateau",
        "still_falling",
    }
    assert set(checks.outcome) == {"passed"} and not results.notes
    before, after = (round(40 * share) for share in value(results, "worst_case", "accuracy"))
    words = f"From 0.5/255 to 1/255, it loses {before - after} more of the 40 images."
    assert checks.measured["plateau"] == words
    for name in ("report.html", "tables/checks.md", "tables/checks.tex"):
        assert words in Path("run", name).read_text(encoding="utf-8")


@pytest.mark.parametrize(("survivors", "outcome"), [(0, "passed"), (1, "passed"), (2, "failed")])
def test_a_zero_gradient_counts_on_the_images_that_it_may_have_saved(survivors, outcome):
    def flatten(rows):
        rows.loc[~rows.correct, "zero_gradient"] = True
        rows.loc[rows.index[rows.correct][:survivors], "zero_gradient"] = True

    run(TWO, DATA, "pgd", eps=0.004, out="run")
    results = edit_records("pgd-linf-odd", flatten)
    assert outcomes(results, "zero_gradient") == [outcome]
    assert bool(withheld(results)) == (outcome == "failed")


def test_the_papers_protocol_keeps_its_figures():
    fit = run(TWO, DATA, "pgd", eps=0.004, protocol="paper", out="run")
    results = edit_model("odd", checks=[FAILED])
    assert value(results, "pgd", "accuracy") == value(fit, "pgd", "accuracy")
    assert withheld(results) == {("worst_case", "masked_gradient")}


def test_random_search_that_wins_withholds_unless_it_was_planned():
    def credit_random_search(rows):
        rows.loc[rows.attack != "", "attack"] = "random-search"

    run(TWO, DATA, "strong", eps=0.004, out="run")
    results = edit_records("strong-linf-odd", credit_random_search)
    assert withheld(results) == {("strong", "gradient_free"), ("worst_case", "gradient_free")}
    assert "'surrogate'" in results.verdict
    results = edit_model("odd", checks=[FAILED | {"remedy": "It is frozen.", "of_gradient": False}])
    assert withheld(results) and "It is frozen." in results.methods
    results = edit_model("odd", remedies={"bridge": "bridges the step"})
    assert (outcomes(results, "gradient_free"), results.notes) == (["remedied"], [])


@pytest.mark.parametrize("weak", [{"pgd.steps": 1, "pgd.travel": 0.01}, {"pgd.target": "random"}])
def test_square_that_beats_a_weak_attack_shows_no_masking(weak):
    results = run(MODEL, DATA, "pgd,square", eps=0.008, settings=weak | {"square.queries": 300})
    assert value(results, "square", "accuracy")[0] < value(results, "pgd", "accuracy")[0] - 0.2
    assert results.checks.passed.all()


@pytest.mark.parametrize("study", ["fgsm", "quick", "pgd", "strong"])
def test_small_radii_withhold_only_the_worst_case_of_a_search_that_is_unconfirmed(study):
    results = run({"odd": MODEL}, DATA, study, eps=[1e-6, 1e-5])
    assert withheld(results) == ({("worst_case", "plateau")} if study == "pgd" else set())
    assert ("Add --study strong." in results.verdict) == (study == "pgd")
    assert any(note.startswith("odd") for note in results.notes) == (study == "pgd")


def test_a_released_folders_warnings_become_checks():
    shutil.unpack_archive(released.FIXTURES / "released.zip")
    old = json.loads(Path("second/run.json").read_text())
    first, second = list(old["models"])[:2]
    old["models"][first]["notes"] = [
        {"text": "Its logits are saturated: 30 apart. Mind that.", "check": "saturated"},
        {"text": "It was resized.", "check": ""},
    ]
    old["models"][second]["notes"] = [{"text": "It is random. Set it.", "check": "randomised"}]
    Path("second/run.json").write_text(json.dumps(old))
    results = brittle.load("second")
    checks = results.checks.set_index("name").loc[["saturated", "randomised"]]
    assert list(checks.outcome) == ["passed", "failed"]
    assert ("worst_case", "randomised") in withheld(results, second)
    assert "saturated" not in {name for _, name in withheld(results, first)}
    assert "It was resized." in results.notes and "Set it" not in " ".join(results.notes)
