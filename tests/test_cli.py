"""The command line, and its settings file."""

import json
import logging
import re
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pandas as pd
import pytest
from toys import COLOUR_MODEL

from brittle.studies import STUDIES


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "brittle", "compare", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--protocol" in done.stdout
    assert re.search(r"\| +typer$", done.stderr, re.MULTILINE)
    assert "torch" not in done.stderr


def test_compare_shows_progress_then_the_table_and_the_verdict(colours, command):
    code, out, err = command("compare", f"mine={colours[0]}", *colours[1:], "--eps", "1/255,8/255")
    assert code == 0
    assert re.search(r"PGD on mine: 0/18 images, about \d+ s left", err)
    assert re.search(r"8/255 +0\.0 \(0\.0–17\.6\)", out)
    assert "mine is right on 100.0% of clean images, and on 0.0% at a radius of 8/255." in out


def test_the_same_command_finds_its_default_folder_again(colours, command):
    for more in (["--limit", "6"], [], ["--eps", "0.01"]):
        assert command("compare", *colours[:-2], "--study", "fgsm", *more)[0] == 0
    assert len(list(Path("runs").iterdir())) == 2


def test_list_shows_every_study_and_its_settings(command):
    out = command("list")[1]
    assert all(f"{name}: " in out for name in STUDIES)
    assert "pgd.steps=20" in out
    assert "quick (preset): fgsm, pgd" in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["resnet18.a1_in1k"], "Did you mean 'timm/resnet18.a1_in1k'"),
        (["torchvision/resnet81"], "Did you mean 'resnet18'"),
        (["gone.py:build"], "no file gone.py"),
        (["colour.py"], "colour.py:FUNCTION"),
        (["images"], "has no config.json"),
        (["colour.py:build"], "Two models are called"),
        (["--study", "pdg"], "no study 'pdg'. Did you mean 'pgd'"),
        (["--set", "pgd.step=3"], "Did you mean 'steps'"),
        (["--set", "pdg.steps=3"], "no study 'pdg'"),
        (["--set", "pgd.steps=0"], "'pgd.steps' can't be '0'"),
        (["--set", "deepfool.reach=0.5"], "skip the nearest class"),
        (["--set", f"pgd.steps={10**12}"], "'pgd.steps' can be 10,000,000 at most"),
        (["--set", f"square.queries={10**12}"], "10,000,000 at most"),
        (["--eps", ",".join(f"{n}e-5" for n in range(2000))], "2000 radii, and the limit is 1000"),
        (["--norm", "l2", "--eps", "1e300"], "larger than any image"),
        (["--set", "bandits.eps=1e300"], "larger than any image"),
        (["--set", "steps=3"], "STUDY.KEY"),
        (["--set", "pgd.steps"], "has no value"),
        (["--data", "imags"], "no folder or file 'imags'. Did you mean 'images'"),
        (["--eps", "8"], "Did you mean 8/255"),
        (["--eps", "1"], "Did you mean 1/255"),
        (["--eps", "0.1,0.3,0.5/255"], "only the last radius is divided"),
        (["--eps", "-1/255"], "not a radius"),
        (["--eps", "nan"], "not a radius"),
        (["--norm", "l3"], "'linf' or 'l2'"),
        (["--limit", "0"], "greater than 0"),
        (["--device", "abacus"], "device 'abacus'"),
        (["--config", "gone.toml"], "gone.toml"),
        (["--out", "colour.py"], "Can't use colour.py as the run folder"),
    ],
)
def test_bad_input_gets_a_short_message_and_leaves_no_folder(arguments, message, colours, command):
    code, _, err = command("compare", *colours, *arguments)
    assert code == 1
    assert message in err
    assert len(err.partition("Error: ")[2]) < 500
    assert not Path("run").exists()


def test_an_unserved_hub_id_is_explained(colours, command, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    code, _, err = command("compare", "timm/resnet18.a1_in1", *colours[1:])
    assert code == 1
    assert "Did you mean 'timm/resnet18.a1_in1k'" in err


def test_report_needs_a_run_folder(command):
    code, _, err = command("report", "nowhere")
    assert (code, "no run.json" in err, Path("nowhere").exists()) == (1, True, False)


CONFIG = """\ufeffdata = "images"\r
study = "pgd"
eps = ["2/255", 0.02]
size = 8
limit = 3

[pgd]
steps = 3

[models.mine]
model = "colour.py:build"
mean = 0.5
std = [0.2, 0.2, 0.2]
"""


@pytest.mark.usefixtures("colours")
def test_a_settings_file_works_from_any_folder_and_flags_win(command, tmp_path, monkeypatch):
    Path("run.toml").write_text(CONFIG, encoding="utf-8")
    monkeypatch.chdir(tmp_path / "images/0")
    code, _, err = command(
        "compare", "--config", "../../run.toml", "--limit", 6, "--out", tmp_path / "run"
    )
    assert code == 0, err
    manifest = json.loads((tmp_path / "run/run.json").read_text())
    assert manifest["models"]["mine"]["mean"] == [0.5]
    settings = manifest["measurements"]["pgd-linf"]["settings"]
    assert (settings["steps"], settings["eps"]) == (3, [2 / 255, 0.02])
    assert pd.read_parquet(tmp_path / "run/records").image.nunique() == 6


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("limit", "limt", "Did you mean 'limit'"),
        ("mean", "maen", "'models.mine.maen'. Did you mean 'mean'"),
        ("mean = 0.5", "", "both 'mean' and 'std'"),
        ("mean = 0.5", "mean = 127.5", "divide by 255"),
        ('model = "colour.py:build"', "", "needs either 'model'"),
        ("size = 8", "size = ", "line 4"),
        (CONFIG, "", "holds no settings"),
        ('"2/255"', "2/255", "straight quotes"),
        ("mean = 0.5", "seed = 1", "'seed' fell into [models.mine]"),
        ("[models.", "[model.", "as [models.NAME]"),
        ("size = 8", 'studies = "fgsm"', "both 'study' and 'studies'"),
    ],
)
@pytest.mark.usefixtures("colours")
def test_a_slip_in_the_settings_file_is_named(old, new, message, command):
    Path("run.toml").write_text(CONFIG.replace(old, new), encoding="utf-8")
    code, _, err = command("compare", "--config", "run.toml")
    assert (code, message in err) == (1, True), err


@pytest.mark.usefixtures("colours")
def test_a_flag_wins_over_a_studys_table_and_set_wins_over_both(command):
    Path("run.toml").write_text(CONFIG.replace("steps = 3", "eps = 0.001"), encoding="utf-8")
    flags = ["--study", "quick", "--eps", "0.002", "--set", "fgsm.eps=0.003", "--out", "run"]
    assert command("compare", "--config", "run.toml", *flags)[0] == 0
    radii = pd.read_parquet("run/records").groupby("study").eps.max().dropna()
    assert radii.to_dict() == {"fgsm": 0.003, "pgd_quick": 0.002}


def test_the_manual_has_every_study():
    manual = (Path(__file__).parents[1] / "docs/attacks.md").read_text(encoding="utf-8")
    table = manual.partition("| Study |")[2].partition("\n\n")[0]
    assert [name for name in STUDIES if f"`{name}`" not in table] == []


def test_a_dry_run_tries_a_model_at_the_given_size(colours, command):
    code = (
        "from torch import nn\ndef build(): return nn.Sequential(nn.Flatten(), nn.Linear(192, 3))"
    )
    Path("colour.py").write_text(code)
    code, out, _ = command("paper", *colours, "--study", "fgsm", "--dry-run")
    assert (code, "in all on" in out) == (0, True)


def test_the_papers_dry_run_reads_the_chosen_split(colours, command):
    shutil.copytree("images", "data/mine")
    shutil.copytree("images/0", "data/other/0")
    flags = ["--data", "data", "--split", "mine", "--study", "fgsm", "--dry-run"]
    code, out, err = command("paper", *colours, *flags)
    assert (code, "18 images of data" in out) == (0, True), (out, err)


def test_version(command):
    assert command("--version")[:2] == (0, f"brittle {version('brittle')}\n")


def test_verbose_logs_loads_the_precision_fallbacks_and_resumes(colours, command, caplog):
    caplog.set_level(logging.WARNING, "brittle")  # and back again afterwards
    caplog.handler.setLevel(logging.INFO)
    Path("colour.py").write_text(
        COLOUR_MODEL.replace("return 20", "assert pixels.itemsize == 4\n        return 20")
    )
    command("compare", *colours, "--study", "fgsm")
    assert not caplog.text
    command("compare", *colours, "--study", "pgd", "--precision", "fp16", "--verbose")
    for words in ("Resuming run", "Loaded colour", "can't run in fp16", "colour.py:build in fp32"):
        assert words in caplog.text
