"""`brittle paper` from end to end on tiny models."""

import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from playwright.sync_api import sync_playwright
from test_browser import CHROMIUM
from toys import colour_folders, colour_image

from brittle.core.aliases import ALIASES
from brittle.core.imagenet import synsets
from brittle.paper import published

# The channels' means decide the class. `bluff` adds a slope that only a gradient attack can use.
MODELS = """
import torch
from torch.nn import functional

class Net(torch.nn.Module):
    def __init__(self, bluff):
        super().__init__()
        self.bluff = bluff

    def forward(self, pixels):
        stripes = pixels[..., ::2, :].mean((2, 3)) - pixels[..., 1::2, :].mean((2, 3))
        logits = 20 * (pixels.mean((2, 3)) + self.bluff * stripes)
        return functional.pad(logits, (0, 997), value=-9)

def strong(): return Net(0)
def middling(): return Net(1.5)
def weak(): return Net(5)
"""
BLIND = """
class Blind(Net):
    def __init__(self): super().__init__(0)
    def forward(self, pixels): return super().forward(pixels.detach())

class NoRed(Net):
    def __init__(self): super().__init__(0)
    def forward(self, pixels): return super().forward(pixels) - 3 * (torch.arange(1000) == 0)
"""
SHORT = """
[cw]
rounds = 3
steps = 30
[boundary]
steps = 30
[bandits]
queries = 20
[universal]
batches = 3
[toy]
seeds = 2
size = 32
networks = "FC,CNN"
cw_steps = 60
ddn_steps = 60
"""
FAMILIES = {"vit-b16": "vit", "mixer-b16": "mixer", "resnet18": "cnn"}


def tables(strengths=("strong", "middling", "weak")):
    return "".join(
        f'[models.{name}]\nmodel = "nets.py:{strength}"\nfamily = "{family}"\n'
        for (name, family), strength in zip(FAMILIES.items(), strengths, strict=True)
    )


@pytest.fixture
def paper(command):
    Path("nets.py").write_text(MODELS)
    Path("neurips/images").mkdir(parents=True)
    for index in range(36):
        colour_image(index % 3, index % 4 + 12 * index).save(f"neurips/images/{index}.png")
    rows = [f"{index},{index % 3 + 1}" for index in range(36)]
    Path("neurips/images.csv").write_text("\n".join(["ImageId,TrueLabel", *rows]))

    def call(*arguments, models=None):
        Path("paper.toml").write_text(SHORT + (tables() if models is None else models))
        given = ("--config", "paper.toml", "--data", "neurips", "--size", 8, "--out", "run")
        return command("paper", *given, *arguments)

    return call


def values(**keys):
    rows = pd.read_csv("run/paper.csv").fillna({"source": "", "condition": "", "note": ""})
    return rows[(rows[list(keys)] == pd.Series(keys)).all(axis=1)] if keys else rows


@pytest.mark.slow
@pytest.mark.figures
def test_all_of_it(paper):
    colour_folders(Path("imagenet"), 20, synsets()[:3])
    for severity in range(1, 6):
        colour_folders(Path(f"c/fog/{severity}"), 2, synsets()[:3])
    code, out, err = paper("--imagenet", "imagenet", "--imagenet-c", "c")
    assert code == 0, err

    rows, titles = values(), [ALIASES[name].title for name in FAMILIES]
    expected = rows.model.isin([*titles, "FC", "CNN"]) & rows.source.isin(["", *titles])
    assert list(rows.value.notna()) == list(expected)
    assert rows.note[~expected].str.startswith("not run: ").all()
    assert set(rows.table[expected]) == set(range(1, 8))
    assert ((rows.low <= rows.value) & (rows.value <= rows.high))[expected].all()

    records = pd.read_parquet("run/records").query("study == 'pgd' and model == 'mixer-b16'")
    error = 100 * (1 - records[records.eps == 1 / 255].correct.mean())
    (row,) = values(study="pgd", model="Mixer-B/16", condition="eps=1/255").itertuples()
    assert 0 < error < 100
    assert (row.value, row.difference, row.n) == pytest.approx((error, error - row.published, 36))
    assert "nets.py:middling stands in for Mixer-B/16" in row.note
    assert "boundary.steps is 30, not 25000" in values(study="boundary").note.iloc[0]
    assert "5 of ImageNet-C's 75" in values(metric="mCE").note.iloc[0]
    assert "scoring slip" in values(study="universal", model="Mixer-B/16").note.iloc[0]

    claims = pd.read_csv("run/claims.csv")
    assert len(claims) == 10
    assert (
        "not tested" not in " ".join(claims.evidence.drop(2)).lower()
    )  # one can't transfer to itself
    assert all(f"{c.claim}: {c.verdict}" in out for c in claims.itertuples())
    figures = {path.stem.partition("-")[0] for path in Path("run/figures").iterdir()}
    assert figures >= {"classwise", "toy", "frequency", "corruptions", "universal"}

    page = Path("run/report.html").read_text()
    Path("run/report.html").unlink()
    command = [sys.executable, "-X", "importtime", "-m", "brittle", "report", "run"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert " torch\n" not in imports
    assert Path("run/report.html").read_text() == page


@pytest.mark.parametrize(
    ("strengths", "limit", "verdict"),
    [
        (("strong", "middling", "weak"), 36, "supported"),
        pytest.param(("strong", "weak", "middling"), 36, "contradicted", marks=pytest.mark.slow),
        pytest.param(("strong", "middling", "weak"), 4, "not decided", marks=pytest.mark.slow),
    ],
)
def test_the_first_claim_follows_the_models(strengths, limit, verdict, paper):
    assert paper("--study", "pgd,deepfool", "--limit", limit, models=tables(strengths))[0] == 0
    assert list(pd.read_csv("run/claims.csv").verdict) == [verdict, *["untested"] * 9]


def test_a_claim_that_nothing_tested_is_called_untested(paper):
    code, out, _ = paper("--study", "fgsm", models=tables().partition("[models.mixer")[0])
    assert code == 0
    assert set(pd.read_csv("run/claims.csv").verdict) == {"untested"}
    assert set(pd.read_csv("run/claim_parts.csv").verdict) == {"untested"}
    results, _, _ = Path("run/report.html").read_text().partition('id="method"')
    for text in (out, results):
        assert "10 claims on this run: 10 untested." in text
        assert "not decided" not in text
        assert "strong study" not in text
        assert "Not counted: 6 marked *" in text  # a stand-in can't reproduce a value


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
@pytest.mark.figures
@pytest.mark.slow
def test_the_page_opens_with_the_answer(paper, monkeypatch):
    measured = published._measured

    def as_published_but_for_one(evidence, row):
        if "value" not in (found := measured(evidence, row)):
            return found
        value = row.published + 5 * ((row.model, row.condition) == ("ResNet-18", "eps=0.1/255"))
        return found | {"value": value, "low": value - 1, "high": value + 1, "note": ""}

    monkeypatch.setattr(published, "_measured", as_published_but_for_one)
    code, out, _ = paper("--study", "fgsm")
    first = "18 of the paper's 325 values were measured, and 17 agree."
    differs = "Table 1, ResNet-18, FGSM 0.1 differs: it is 47.0 (46.0–48.0, n = 36)"
    assert (code, first in out, differs in out) == (0, True, True)
    assert values().agrees.value_counts().to_dict() == {True: 17, False: 1}
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM).new_page()
        page.goto(Path("run/report.html").resolve().as_uri())
        for width in (1280, 375):
            page.set_viewport_size({"width": width, "height": 700})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert page.locator("h2").first.bounding_box()["y"] < 200
        assert page.locator("h2").first.inner_text().startswith(first)
        assert page.locator(".reproduction img").evaluate("(image) => image.naturalWidth")
        assert page.locator("#table-1 td.agrees").count() == 17
        assert page.locator("#table-1 td.differs").inner_text().startswith("47.0 ✗")
        folded = page.locator("#not-run table")
        assert [table.is_visible() for table in folded.all()] == [False] * 7


def test_what_cannot_be_had_is_named_and_the_rest_goes_on(paper, loopback, monkeypatch):
    monkeypatch.setenv("BRITTLE_VIT_URL", loopback.address)
    code, out, err = paper("vit-l16", "--study", "fgsm,classwise")
    assert code == 0
    assert "Without --imagenet, these are not run on it: classwise" in err
    assert "Not run. Can't load vit-l16. Can't download" in out
    assert set(values(study="fgsm", model="ViT-L/16").note) == {
        "not run: vit-l16 couldn't be loaded"
    }
    assert values(study="fgsm", model="ViT-B/16").value.notna().all()
    assert values(condition="imagenet").note.str.contains("--imagenet").all()
    assert "the run lacks the models vit-b16-1k, vit-l16-1k, mixer-l16, resnet18-swsl, " in out
    assert "results are missing for pgd, cw, deepfool, boundary, " in out
    assert "None of the models" in paper("vit-l16", "--study", "fgsm", models="")[2]


@pytest.mark.slow
def test_the_toy_alone_loads_no_model_and_others_can_join_it(paper):
    assert paper("gone.py:build", "--study", "toy", "--set", "toy.networks=FC")[0] == 0
    assert set(values().dropna(subset="value").model) == {"FC"}
    assert paper("--study", "clean")[0] == 0
    assert len(values().dropna(subset="value")) == 3 + 3


def test_a_dry_run_counts_the_work_and_fetches_and_writes_nothing(command, loopback, monkeypatch):
    for variable in ("BRITTLE_VIT_URL", "BRITTLE_NEURIPS_URL"):
        monkeypatch.setenv(variable, loopback.address)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    code, out, _ = command("paper", "--dry-run")
    assert code == 0
    assert ", ".join(ALIASES) in out
    assert "200,000 passes a model" in out  # PGD: 1,000 images, 5 radii, 20 steps there and back
    assert "100 images of neurips2017, 8 models" in out
    assert not loopback.asked
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--imagenet", "neurips/images"], "has no labels"),
        (["--imagenet-c", "neurips"], "is not ImageNet-C"),
        (["--study", "corruptions"], "Without --imagenet-c"),
        (["--set", "toy.seed=1"], "Did you mean 'seeds'"),
        (["--study", "pdg"], "Did you mean 'pgd'"),
    ],
)
def test_bad_input_is_named_before_any_work(arguments, message, paper):
    code, _, err = paper(*arguments)
    assert (code, message in err, Path("run").exists()) == (1, True, False), err


@pytest.mark.usefixtures("no_remedies")
def test_a_model_without_results_or_with_a_warning_keeps_a_claim_open(paper):
    def verdict():
        return pd.read_csv("run/claims.csv").loc[0, ["verdict", "evidence"]]

    Path("nets.py").write_text(MODELS + BLIND)
    blind = '[models.blind]\nmodel = "nets.py:Blind"\nfamily = "cnn"\n'
    paper("--study", "pgd")
    assert verdict().verdict == "supported"
    for study, reason in (
        ("clean", "blind has no results for PGD"),
        ("pgd", "blind failed the check"),
    ):
        paper("--study", study, models=blind)
        assert (verdict().verdict, reason in verdict().evidence) == ("not decided", True)


@pytest.mark.slow
def test_clean_errors_decide_no_claim_and_odd_settings_run(paper):
    Path("nets.py").write_text(MODELS + BLIND)
    settings = ("--set", "universal.eps=0", "--set", "frequency.filters=corner_pass")
    studies = ("--study", "universal,frequency,fgsm,boundary", "--eps", "0.1/255")
    # Larger pixels would outweigh NoRed's bias, so the last table states how they are read.
    models = tables(("strong", "strong", "NoRed")) + "mean = 0\nstd = 1\n"
    assert paper(*studies, *settings, models=models)[0] == 0
    assert pd.read_csv("run/claims.csv").verdict[7] == "not decided"


def test_table_6_alone_gets_its_clean_column(paper):
    colour_folders(Path("imagenet"), 2, synsets()[:3])
    colour_folders(Path("c/fog/1"), 2, synsets()[:3])
    assert paper("--study", "corruptions", "--imagenet", "imagenet", "--imagenet-c", "c")[0] == 0
    (row,) = values(table=6, model="ViT-B/16", condition="clean").itertuples()
    assert (row.value, "imagenet has 6 images, not 50000" in row.note) == (100, True)


def test_two_families_are_not_compared_on_each_others_universal_perturbations(paper):
    two = tables().replace('family = "mixer"', 'family = "cnn"').partition("[models.resnet18]")[0]
    assert paper("--study", "universal", models=two)[0] == 0
    assert pd.read_csv("run/claims.csv").evidence[7].startswith("Not tested: it needs a third")


@pytest.mark.slow
def test_generated_corruptions_can_join_the_papers_folder(paper, command):
    colour_folders(Path("c/fog/1"), 2, synsets()[:3])
    assert paper("--study", "fgsm,corruptions", "--imagenet-c", "c")[0] == 0
    before = values()
    Path("models.toml").write_text(tables())
    given = ("--config", "models.toml", "--data", "neurips", "--size", 8, "--out", "run")
    contrast = ("--study", "corruptions", "--set", "corruptions.names=contrast")
    assert command("compare", *given, *contrast)[0] == 0
    assert command("report", "run")[0] == 0
    pd.testing.assert_frame_equal(values(), before)
    assert "contrast" in Path("run/tables/corruptions-each.md").read_text()
    assert "fog" in Path("run/tables/imagenet-c-corruptions-each.md").read_text()
