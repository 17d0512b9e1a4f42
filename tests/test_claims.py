"""Each of the paper's claims is decided as the truth that was planted in a run's records."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from torch import nn
from toys import Wrapped, labelled, linear, run_unanalysed, shortest, slow_but

from brittle.analysis.analyse import analyse
from brittle.analysis.statistics import Difference
from brittle.paper.claims import findings
from brittle.paper.evidence import Evidence, PaperRecord
from brittle.paper.hypotheses import (
    CONTRADICTED,
    SUPPORTED,
    UNDECIDED,
    UNTESTED,
    Comparison,
    Part,
    decide,
)
from brittle.store.files import DiskFiles, MemoryFiles
from brittle.store.run import RunStore

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

FAMILIES = ("vit", "mixer", "cnn")
STUDIES = "fgsm,bandits,transfer,frequency,corruptions,universal"


def stored(folder, models, data, studies, **arguments):
    run_unanalysed(models, data, studies, out=folder, eps=0.05, **arguments)
    return RunStore(DiskFiles(folder), "run")


@pytest.fixture(scope="module")
def two_of_each(tmp_path_factory):
    models = {f"{f}-{i}": {"model": linear(), "family": f} for f in FAMILIES for i in range(2)}
    settings = shortest() | {"bandits.queries": 4, "frequency.spectrum_steps": 0}
    folder = tmp_path_factory.mktemp("two")
    return stored(folder, models, labelled(linear(), 60), STUDIES, settings=settings)


def found(store, plant):
    """The findings after `plant` has rewritten the records."""
    table = store.records()
    records = table.to_pandas().sort_values(["study", "model", "source", "condition", "image"])
    plant(records)
    planted = RunStore(MemoryFiles(), "planted")
    for number, (_, rows) in enumerate(records.groupby(["study", "model", "source"])):
        part = pa.Table.from_pandas(rows, table.schema, preserve_index=False)
        planted.save_table(f"records/part-{number:05d}.parquet", part)
    with mock.patch.object(RunStore, "records_in_memory", return_value=planted):
        return list(findings(Evidence(PaperRecord(), analyse(store), None, None, None)))


def right_by(chance):
    """Make each verdict right with the chance that its row is given, and each search as long."""

    def plant(records):
        rows = records[records.study != "clean"]
        measurement = [rows.study, rows.model, rows.source, rows.condition]
        rows = rows.assign(target=rows.model.str[:-2], source=rows.source.str[:-2])
        chances = np.array(list(map(chance, rows.itertuples())))
        # Ranks, so that each measurement's accuracy is exact, while its images are random.
        draws = rows.assign(draw=np.random.default_rng(0).random(len(rows)))
        draws = draws.groupby(measurement).draw.rank(pct=True)
        right = draws <= chances
        records.loc[rows.index, "correct"] = right
        records.loc[rows.index, "queries"] = (100 * chances + 60 * draws).round().astype(int)
        records.loc[rows.index, "attack"] = rows.study.where(~right | (rows.study == "bandits"), "")
        records.loc[rows.index, ["status", "zero_gradient"]] = "ok", False

    return plant


def by_family(vit, mixer, cnn):
    return lambda row: {"vit": vit, "mixer": mixer, "cnn": cnn}[row.target]


def by_pair(inside, cnn_to_vit):
    def chance(row):
        if row.source == row.target:
            return inside
        return cnn_to_vit if (row.source, row.target) == ("cnn", "vit") else 0.5

    return chance


def by_filter(low_pass, high_pass):
    return lambda row: (low_pass if row.condition.startswith("low") else high_pass)(row)


IN_ORDER, CNN_FIRST = by_family(0.9, 0.5, 0.1), by_family(0.1, 0.5, 0.9)
PLANTED = {
    "in order": (IN_ORDER, {SUPPORTED: [1, 2, 6, 8], CONTRADICTED: [5, 7]}),
    "reversed": (CNN_FIRST, {CONTRADICTED: [1, 2, 5, 6, 7, 8]}),
    "weak Mixer": (by_family(0.9, 0.1, 0.5), {SUPPORTED: [7, 8], CONTRADICTED: [1, 2, 6]}),
    "inside a family": (by_pair(0.1, 0.9), {SUPPORTED: [3]}),
    "across families": (by_pair(0.9, 0.9), {CONTRADICTED: [3]}),
    "CNN to ViT": (by_pair(0.1, 0.1), {CONTRADICTED: [3]}),
    "frequencies": (by_filter(IN_ORDER, CNN_FIRST), {SUPPORTED: [5]}),
    "Mixer as CNN": (by_family(0.9, 0.1, 0.1), {SUPPORTED: [10], UNDECIDED: [1, 2, 6]}),
    "Mixer as ViT": (by_family(0.9, 0.9, 0.1), {CONTRADICTED: [10], UNDECIDED: [1, 2]}),
    "all alike": (
        by_family(0.5, 0.5, 0.5),
        {UNDECIDED: [1, 2, 3, 5, 6, 7, 8, 10], UNTESTED: [4, 9]},
    ),
}


@pytest.mark.parametrize("truth", slow_but(PLANTED, "in order", "inside a family"))
def test_the_claims_follow_the_records(truth, two_of_each):
    chance, expected = PLANTED[truth]
    claims = found(two_of_each, right_by(chance))
    expected = {number: verdict for verdict, numbers in expected.items() for number in numbers}
    assert {number: claims[number - 1].verdict for number in expected} == expected


def test_an_effect_is_the_gap_between_the_families(two_of_each):
    def plant(records):
        right_by(IN_ORDER)(records)
        means.update(
            records.query("study == 'fgsm'").groupby(records.model.str[:-2]).correct.mean()
        )

    means = {}
    parts = found(two_of_each, plant)[0].parts
    assert [part.title for part in parts][2] == "ViT ahead of CNN"
    effect, low, high = parts[2].comparisons[0].effect
    assert effect == pytest.approx(100 * (means["vit"] - means["cnn"]))
    assert 60 < low < 80 < high < 100
    assert "for these checkpoints" in str(parts[2])


def test_an_open_claim_says_what_it_lacks(two_of_each):
    def plant(records):
        right_by(by_family(0.55, 0.5, 0.45))(records)

    evidence = [" ".join(claim.evidence) for claim in found(two_of_each, plant)]
    assert "more images" in evidence[0]
    assert "it needs the study toy" in evidence[3]
    assert "it needs the study classwise" in evidence[8]


def test_a_vit_and_a_cnn_decide_their_parts(tmp_path):
    models = {f"{f}-0": {"model": linear(), "family": f} for f in ("vit", "cnn")}
    store = stored(tmp_path / "run", models, labelled(linear(), 40), "fgsm")
    claim = found(store, right_by(IN_ORDER))[0]
    assert [part.verdict for part in claim.parts] == [UNTESTED, UNTESTED, SUPPORTED]
    assert claim.by_part == "of its 3 parts, 1 supported, 2 untested"
    assert (claim.verdict, "it needs a Mixer" in claim.evidence[-1]) == (UNDECIDED, True)
    assert found(store, right_by(CNN_FIRST))[0].verdict == CONTRADICTED


@pytest.mark.slow
def test_the_claim_on_classes(tmp_path):
    """A lead in over 94.5% of the classes takes about a hundred classes to show."""
    labels = torch.arange(2400) % 120
    images = torch.rand(2400, 3, 2, 2, generator=torch.Generator().manual_seed(0))
    images[:, 0, 0, 0] = labels / 120
    model = Wrapped(nn.Identity(), lambda _, x: -(120 * x[:, 0, 0, :1] - torch.arange(120)).abs())
    models = {f"{family}-0": {"model": model, "family": family} for family in FAMILIES}
    settings = {"classwise.steps": 1, "classwise.eps": 0.001}
    run_unanalysed(models, (images, labels), "classwise", out="run", settings=settings)
    store = RunStore(DiskFiles(tmp_path / "run"), "run")

    def parts(chance, uneven):
        plant = right_by(lambda row: chance(row) + uneven * (row.label % 2))
        return [part.verdict for part in found(store, plant)[8].parts]

    assert parts(by_family(0.7, 0.7, 0), 0.3) == [SUPPORTED] * 3
    assert parts(by_family(1, 0.99, 0.99), 0) == [CONTRADICTED, UNDECIDED, UNDECIDED]
    # A small lead in every class loses many of them by chance, which contradicts nothing.
    assert parts(by_family(0.55, 0.1, 0.5), 0)[1:] == [UNDECIDED, CONTRADICTED]
    assert parts(by_family(0.6, 0.6, 0), 0.1) == [UNDECIDED, SUPPORTED, SUPPORTED]


@pytest.mark.parametrize(
    ("distance", "share", "verdict"),
    [(5, 0.6, SUPPORTED), (15, 0.6, CONTRADICTED), (5, 0.1, CONTRADICTED), (9.9, 0.6, UNDECIDED)],
)
def test_the_claim_on_the_toy(distance, share, verdict):
    rows = [
        (model, condition, metric, (ours if model == "CNN" else theirs) * scatter)
        for model in ("FC", "CNN", "ViT")
        for condition, metric, ours, theirs in (
            ("", "least_distance", distance, 10),
            ("pgd", "repeated_share", share, 0.3),
        )
        for scatter in (0.9, 1, 1.05, 1.1)
    ]
    toy = SimpleNamespace(
        per_seed=pd.DataFrame(rows, columns=["model", "condition", "metric", "value"])
    )
    assert list(findings(Evidence(PaperRecord(), None, None, None, toy)))[3].verdict == verdict


def test_a_claim_needs_every_part_and_survives_the_correction():
    def tested(p, gap):
        return Comparison("accuracy", Difference(100, gap, -1, 1, p, gap))

    clear, faint, against = tested(0.001, 0.1), tested(0.03, 0.1), tested(0.001, -0.1)
    for parts, verdict in (
        ([[clear], [faint]], SUPPORTED),
        ([[faint], [faint]], UNDECIDED),
        ([[clear], []], UNDECIDED),
        ([[], []], UNTESTED),
        ([[clear, against], []], CONTRADICTED),
    ):
        assert decide("", [Part("part", (), its) for its in parts]).verdict == verdict
