"""The packaged CNNs, ViTs and Mixers, and the commands that run on them."""

import gzip
import struct
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

import brittle
from brittle.paper.one_recipe import SMALL_MODELS, experiment, train

TRAINED = experiment.HERE / "trained"


def accuracies(family, rows):
    """Each seed's accuracy on these test images, without Brittle's loading or scoring."""
    with np.load(TRAINED / "test.npz") as file:
        images, labels = (torch.tensor(file[key][rows]) for key in ("images", "labels"))
    for path in sorted((TRAINED / family).iterdir()):
        network = train.NETWORKS[family]().eval()
        network.load_state_dict(load_file(path))
        yield train.accuracy(network, images, labels)


def test_the_package_is_small_and_credits_its_data():
    assert sum(path.stat().st_size for path in TRAINED.rglob("*")) <= 4_000_000
    assert "Zalando" in (TRAINED / "LICENSE").read_text()


def test_the_families_are_alike_in_size_and_accuracy():
    sizes = [sum(p.numel() for p in build().parameters()) for build in train.NETWORKS.values()]
    assert max(sizes) < 1.03 * min(sizes)
    table = np.array([list(accuracies(family, slice(None))) for family in train.NETWORKS])
    assert table.shape == (3, 5)
    assert table.min() > 0.87 and np.ptp(table.mean(axis=1)) < 0.02


def test_the_recipe_reads_idx_files():
    levels = np.random.default_rng(0).integers(0, 256, (2, 28, 28), np.uint8)
    for name, content in (
        ("images-idx3", struct.pack(">4I", 0x803, 2, 28, 28) + levels.tobytes()),
        ("labels-idx1", struct.pack(">2I", 0x801, 2) + bytes([7, 3])),
    ):
        Path(f"t10k-{name}-ubyte.gz").write_bytes(gzip.compress(content))
    images, labels = train.read_idx(Path(), "t10k")
    assert torch.equal(images, torch.tensor(levels[:, None])) and images.dtype == torch.uint8
    assert (labels.tolist(), labels.dtype) == ([7, 3], torch.int64)


def test_the_recipe_learns(monkeypatch):
    monkeypatch.setattr(train, "BATCH", 20)
    with np.load(TRAINED / "test.npz") as file:
        images, labels = (torch.tensor(file[key]) for key in ("images", "labels"))
    with torch.random.fork_rng(devices=[]):
        network = train.train("mixer", 0, images[:200], labels[:200])
    assert train.accuracy(network, images[200:], labels[200:]) > 0.5


def test_the_experiment_scores_the_families_and_says_that_they_are_small(command):
    code, out, err = command("paper", "--one-recipe", "--study", "fgsm", "--limit", 100)
    assert code == 0, err
    card = pd.read_csv("runs/one-recipe/scorecard.csv").set_index("model")
    sample = pd.read_parquet("runs/one-recipe/images.parquet").image.astype(int).to_numpy()
    for family, title in experiment.FAMILIES.items():
        assert card.clean[title] == pytest.approx(np.mean(list(accuracies(family, sample))))
    parts = pd.read_csv("runs/one-recipe/claim_parts.csv").query("number == 1")
    assert set(parts.about) == {"groups"}
    assert "small models on small images" in out
    assert "small models on small images" in Path("runs/one-recipe/report.html").read_text()


def test_it_takes_no_other_models(command):
    code, _, err = command("paper", "--one-recipe", "timm/resnet18.a1_in1k")
    assert (code, "brings its own models" in err) == (1, True)


@pytest.mark.slow
def test_the_demo_runs_the_default_attack_and_warns_of_nothing(command):
    assert command("demo")[0] == 0
    results = brittle.load("runs/demo")
    assert set(results.records.study) == {"clean", "fgsm", "pgd_quick", "strong"}
    assert results.notes == [SMALL_MODELS]
    assert set(results.checks.outcome) == {"passed"}
    assert results.verdict.startswith("Mixer breaks first.")
