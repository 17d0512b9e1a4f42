"""What a release promises: the wheel runs alone, and earlier run folders still open."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from released import REVISED

from brittle.analysis.comparisons import WHITE_BOX

ROOT = Path(__file__).parents[1]
FIXTURES = sorted((ROOT / "tests/fixtures").glob("format-*.zip"))
PACKAGED = ("report/references.bib", "paper/one_recipe/trained/vit/seed4.safetensors")
MEANS = ("mean_distance", "mean_queries", "high_frequency_share", "mean L2", "mean queries")


def test_the_wheel_does_the_main_job_outside_the_checkout_and_never_imports_ray(colours, tmp_path):
    install = ["pip", "install", "--quiet", "--no-deps", "--target", "site", str(ROOT)]
    subprocess.run([sys.executable, "-m", *install], check=True)
    for data in ("py.typed", "data/neurips2017.sha256", "paper/published.csv", *PACKAGED):
        assert Path("site/brittle", data).is_file()
    script = "import brittle.cli as cli; print(cli.__file__); cli.main()"
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    command = [sys.executable, "-X", "importtime", "-c", script, "compare", *colours]
    command += ["--study", "fgsm"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert done.stdout.startswith(str(tmp_path / "site"))
    assert " torch\n" in done.stderr
    assert " ray\n" not in done.stderr
    assert "is right on 100.0% of clean images" in Path("run/report.html").read_text()


def test_every_format_has_its_fixture():
    from brittle.store.manifest import FORMAT

    assert [file.stem for file in FIXTURES] == [f"format-{n}" for n in range(1, FORMAT + 1)]


def corrected(name, new, old):
    """Both tables, with exactly the values that the release got wrong set right in the old one."""
    if name != "run/paper.csv":  # the union of its two norms is an addition
        assert "union" in set(new.study) - set(old.study)
        new = new[new.study != "union"].reset_index(drop=True)
    if name == "run/comparisons.csv":
        # The fixture's two models were ranked on each other's examples.
        unfair = old.study.isin(["transfer", "universal"]) & (old.metric == "mean_accuracy")
        old = old[~unfair].reset_index(drop=True)
        # One lead on six images had a winner, though its interval ran from -10 to 42 points.
        old.loc[(old.low < 0) & (old.high > 0), "better"] = "cannot tell"
        white_box = (old.source == old.model_a) | (old.source == old.model_b)
        old["warning"] = [
            WHITE_BOX if row else w for row, w in zip(white_box, old.warning, strict=True)
        ]
    else:
        # Student's intervals for means were too narrow on skewed values. They may only widen.
        means = old.metric.isin(MEANS) & old.value.notna()
        assert (new.low <= old.low + 1e-9)[means].all() and (new.high >= old.high - 1e-9)[
            means
        ].all()
        old.loc[means, ["low", "high"]] = new.loc[means, ["low", "high"]]
    return new, old


def test_a_released_folder_opens_whole(command):
    """A `brittle paper` folder with every study and its inputs, less its pages and figures."""
    shutil.unpack_archive(ROOT / "tests/fixtures/format-1.zip")
    names = ("run/summary.csv", "run/comparisons.csv", "run/paper.csv")
    before = [pd.read_csv(name) for name in names]
    for name in names:
        Path(name).unlink()
    assert command("report", "run")[0] == 0
    for name, old in zip(names, before, strict=True):
        columns = old.columns.drop("note", errors="ignore")
        pd.testing.assert_frame_equal(*corrected(name, pd.read_csv(name)[columns], old[columns]))
    assert "most fragile" in Path("run/images.html").read_text()
    card = pd.read_csv("run/scorecard.csv")
    clean = before[0].query("study == 'clean' and metric == 'accuracy'")
    assert dict(zip(card.model, card.clean, strict=True)) == dict(
        zip(clean.model, clean.value, strict=True)
    )
    assert card.inference_ms.isna().all()  # which that release didn't record
    assert "madry2018towards" in Path("run/references.bib").read_text()
    assert r"\toprule" in Path("run/tables/results.tex").read_text()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_every_study_of_a_format_1_folder_resumes_and_grows(command):
    shutil.unpack_archive(ROOT / "tests/fixtures/format-1.zip")
    Path("compare.toml").write_text(Path("paper.toml").read_text().partition("[toy]")[0])
    in_the_paper = "fgsm,pgd,deepfool,cw,transfer,frequency,bandits,boundary"
    commands = [
        f"--study {in_the_paper} --protocol paper",
        "--study ddn,fmn,autoattack,square,hopskipjump,fourier --export png"
        " --set hopskipjump.norm=l2",
    ]

    columns = pd.read_parquet("run/records").columns.drop(
        ["trace_queries", "trace_distances", "spectrum"]
    )

    def records(*flags):
        for words in flags:
            code, _, errors = command(
                "compare", "--config", "compare.toml", "--out", "run", *words.split()
            )
            assert code == 0, errors
        return pd.read_parquet("run/records")[columns]

    nested = [pd.read_parquet(f"run/{name}/records") for name in ("imagenet", "imagenet-c")]
    before, elsewhere = (
        records(),
        "--imagenet imagenet --imagenet-c c --study classwise,corruptions,toy",
    )
    assert command("paper", "--config", "paper.toml", "--out", "run", *elsewhere.split())[0] == 0
    for name, old in zip(("imagenet", "imagenet-c"), nested, strict=True):
        assert pd.read_parquet(f"run/{name}/records")[old.columns].equals(old)
    assert records(*commands, "--study universal --protocol paper").equals(before)
    assert before.study.nunique() == 16  # all 18 but the two of the nested folders

    grown = records(*(f"{words} --limit 9" for words in commands))
    counts = grown.groupby(["study", "norm"]).image.nunique().drop("universal")
    assert set(counts) == {9}
    revised = before.study.isin(REVISED)
    assert len(grown.merge(before[~revised])) == (~revised).sum()
    aside = pd.concat(map(pd.read_parquet, Path("run/superseded").glob("*/records")))[columns]
    assert len(aside) == len(aside.merge(before[revised])) == revised.sum()


def test_a_folder_with_strong_added_radii_and_both_pgds_opens_and_goes_on(command):
    shutil.unpack_archive(ROOT / "tests/fixtures/grown.zip")
    summary, before = pd.read_csv("run/summary.csv"), pd.read_parquet("run/records")
    assert set(before.study) == {"clean", "fgsm", "pgd", "pgd_quick", "strong"}
    flags = ["colour.py:build", "--data", "images", "--size", 8, "--eps", "auto", "--out", "run"]
    assert command("compare", *flags)[0] == 0
    pd.testing.assert_frame_equal(pd.read_csv("run/summary.csv"), summary)

    assert command("compare", *flags, "--set", "strong.effort=10")[0] == 0
    after = pd.read_parquet("run/records")
    assert after.correct.sum() == before.correct.sum()
    assert after.queries.sum() > before.queries.sum()
    assert set(after.query("study == 'strong'").effort) == {10}
