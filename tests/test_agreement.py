"""Which values agree with the paper's, and the tables that show them."""

import numpy as np
import pandas as pd
import pytest

from brittle.analysis.statistics import wilson
from brittle.paper.agreement import agrees, details, headline
from brittle.paper.evidence import Evidence, PaperRecord
from brittle.paper.published import side_by_side
from brittle.paper.tables import measured_sections, not_run_sections

RADII = ("0.1", "0.3", "0.5", "1", "3")
MODELS = ["ViT-B/16", "ViT-L/16", "Mixer-B/16", "Mixer-L/16", "ResNet-18 (SWSL)"]
MODELS += ["ResNet-50 (SWSL)", "ResNet-18", "ResNet-50"]


def measured(query, gap=0):
    """The paper's values, with those of the query measured `gap` too high, give or take 1."""
    values = side_by_side(Evidence(PaperRecord(), None, None, None, None))
    ran = values.eval(query)
    value = (values.published + gap)[ran]
    values = values.assign(value=value, low=value - 1, high=value + 1, n=np.where(ran, 50, np.nan))
    values = values.assign(difference=value - values.published, note=values.note.mask(ran, ""))
    return values.assign(agrees=agrees(values)).astype({"n": "Int64"})


def tables(sections):
    return {table.name: table for section in sections for table in section.tables}


@pytest.mark.parametrize(("gap", "agreeing"), [(0, 50), (1, 50), (-1, 50), (1.1, 0), (-1.1, 0)])
def test_the_headline_counts_the_values_inside_their_intervals(gap, agreeing):
    values = measured("study == 'fgsm'", gap)
    assert headline(values).startswith(
        f"50 of the paper's 325 values were measured, and {agreeing} agree."
    )
    assert "about 48 would agree" in headline(values)
    assert f"is {abs(gap):.1f} points from the paper's" in details(values)[1]


def test_a_value_that_departs_from_the_paper_is_not_counted():
    values = measured("study == 'fgsm'")
    values.loc[values.model == "ViT-B/16", "note"] = "other weights"
    values["agrees"] = agrees(values)
    assert headline(values).startswith("45 of the paper's 325 values were measured, and 45 agree")
    assert details(values)[-1].startswith("Not counted: 5 marked *")


@pytest.mark.parametrize("count", [30, 100])
def test_another_sample_than_the_papers_agrees_as_often_as_the_headline_says(count):
    rng = np.random.default_rng(0)
    ours, theirs = rng.binomial(count, 0.7, 4000), rng.binomial(100, 0.7, 4000)
    low, high = 100 * np.transpose([wilson(successes, count) for successes in ours])
    columns = {"value": 100 * ours / count, "low": low, "high": high, "published": theirs}
    values = pd.DataFrame(columns).assign(n=count, note="")
    assert agrees(values.assign(table=3)).mean() == pytest.approx(0.95, abs=0.015)
    assert agrees(values.assign(table=1)).mean() < 0.93


def test_the_tables_are_laid_out_as_in_the_paper():
    values = measured("table > 0")
    found = tables(measured_sections(values))
    attacks = [f"{attack} {radius}" for attack in ("PGD", "FGSM") for radius in RADII]
    clean, distances = ["Clean ImageNet", "Clean NeurIPS"], ["C&W (L2)", "DeepFool (L2)"]
    for number, columns, name, row in (
        (1, [*clean, *attacks, *distances], "ViT-B/16",
         [81.4, 90.7, 22.6, 63.6, 86.5, 97.5, 99.9, 19.1, 38.7, 52.8, 66.3, 79.7, 0.468, 0.425]),
        (2, MODELS, "Boundary (L2)", [3.98, 7.408, 1.968, 1.951, 1.403, 1.846, 1.468, 1.74]),
        (3, MODELS, "#Q", [1307, 2558, 1748, 1697, 564, 893, 861, 743]),
        (4, MODELS, "ResNet-50", [17.7, 13.6, 28.4, 34.5, 73.9, 63.9, 80.6, 100]),
        (5, ["C&W (L2)", "DDN (L2)", "#params"], "FC", [25.06, 25.39, 4.82]),
        (6, ["ImageNet", "ImageNet-C", "mCE"], "ResNet-18", [69.76, 32.92, 84.67]),
        (7, MODELS, "ViT-L/16", [42.1, 84.8, 95.6, 95.6, 39.0, 21.2, 41.6, 31.7]),
    ):  # fmt: skip
        table = found[f"paper-{number}"]
        shown = [cell.detail.split(";")[0].removeprefix("paper ") for cell in table.rows[name]]
        assert (table.columns, list(map(float, shown))) == (columns, row)
    assert sum(len(table.columns) * len(table.rows) for table in found.values()) == len(values)
    assert not list(not_run_sections(values))


def test_what_was_not_run_is_folded_away():
    values = measured("study == 'transfer' and source == 'ResNet-50' and model == 'ViT-B/16'", 2)
    (shown,) = tables(measured_sections(values)).values()
    assert (shown.columns, list(shown.rows)) == (["ViT-B/16"], ["ResNet-50"])
    assert str(shown.rows["ResNet-50"][0]) == "19.7 ✗ (paper 17.7; 18.7–20.7; n = 50)"
    folded = tables(not_run_sections(values))
    assert [table.layout for table in folded.values()] == ["collapsed"] * 7
    assert [cell.value for cell in folded["paper-4-not-run"].rows["ResNet-50"][:2]] == ["–", "13.6"]
