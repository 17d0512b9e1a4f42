import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import toy as benchmark
from scipy import stats
from torch import nn

from brittle import BrittleError
from brittle.engine.copies import same_function
from brittle.paper.toy import experiment, networks
from brittle.paper.toy.experiment import run_toy
from brittle.paper.toy.networks import has_learnt, train
from brittle.paper.toy.results import read_toy, spread
from brittle.paper.toy.settings import ToySettings
from brittle.paper.toy.stripes import shifted_margins, stripes
from brittle.report.formats import markdown
from brittle.report.rendering import render
from brittle.store.files import DiskFiles

SMALL = {"size": "32", "cw_rounds": "4", "cw_steps": "40", "ddn_steps": "100", "pgd_radius": "6"}
SETTINGS = ToySettings.read({**SMALL, "seeds": "1", "networks": "FC,CNN"})
ONE_STEP = dict.fromkeys(["cw_rounds", "cw_steps", "ddn_steps", "starts", "start_steps"], 1)
QUICK = ToySettings(size=32, seeds=1, networks="FC", **ONE_STEP)
# In 3 channels, two stripes of 2 × 30 pixels differ by 0.5.
HALF_WAY = np.sqrt(3 * 2 * 2 * 30 * 0.5**2) / 2


class Linear(nn.Module):
    """Its boundary lies halfway between the two images, square to the line that joins them."""

    def __init__(self, size):
        super().__init__()
        images = networks.Normalise(*networks.NORMALISATIONS["half"])(stripes(size))
        self.register_buffer("images", images.flatten(1))
        self.scale = nn.Parameter(torch.tensor(0.05))

    def forward(self, inputs):
        return self.scale * inputs.flatten(1) @ self.images.T


class Blind(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.logits = nn.Parameter(torch.zeros(2))

    def forward(self, inputs):
        return self.logits.expand(len(inputs), 2)


class Edges(nn.Module):
    """Shift-invariant by construction: the contrast along each axis, summed over the image."""

    def forward(self, pixels):
        return torch.stack([(pixels - pixels.roll(1, d)).abs().sum((1, 2, 3)) for d in (3, 2)], 1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A finished experiment, in which FC has a known answer and the CNN can't learn."""
    folder = tmp_path_factory.mktemp("toy")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(networks.NETWORKS, "FC", Linear)
        patch.setitem(networks.NETWORKS, "CNN", Blind)
        run_toy(SETTINGS.model_copy(update={"normalisation": "half"}), folder, 0, "cpu", False)
    return folder


def value(toy, metric, condition=""):
    return toy.values.set_index(["model", "condition", "metric"]).loc["FC", condition, metric]


@pytest.mark.parametrize("name", networks.NETWORKS)
def test_networks_have_about_the_papers_size(name):
    network = networks.build(name, 224, "imagenet", 0)
    assert 4.55e6 < sum(parameter.numel() for parameter in network.parameters()) < 4.9e6


@pytest.mark.parametrize("name", networks.NETWORKS)
def test_every_network_learns_the_stripes(name):
    network, images = networks.build(name, 32, "imagenet", 0), stripes(32)
    assert not has_learnt(network, images)
    train(network, images, steps=15, rate=1e-3)
    assert has_learnt(network, images)


@pytest.mark.parametrize("attack", ["cw", "ddn"])
def test_distances_match_the_closed_form(folder, attack):
    toy = read_toy(folder)
    assert HALF_WAY <= value(toy, "mean_distance", attack).value < 1.03 * HALF_WAY
    assert value(toy, "outside_share", attack).value < 1e-6


def test_the_multistart_search_is_within_a_thousandth_of_the_closed_form(folder):
    assert (
        HALF_WAY <= value(read_toy(folder), "mean_distance", "multistart").value < 1.001 * HALF_WAY
    )


def test_the_benchmarks_long_runs_find_the_closed_form_too(folder, monkeypatch):
    monkeypatch.setitem(networks.NETWORKS, "FC", Linear)
    summary = benchmark.summary(benchmark.measure(folder, runs=2, steps=50))
    assert list(summary.index) == ["FC"] and summary.close_least["FC"] == 2
    assert summary.fmn["FC"] == pytest.approx(HALF_WAY, rel=0.005)


@pytest.mark.parametrize("name", ["ViT", "Mixer"])
@pytest.mark.parametrize("faster", [networks.speed_up, benchmark.for_search])
def test_a_faster_network_computes_the_same(name, faster):
    before, after = (networks.build(name, 64, "imagenet", 0).eval() for _ in range(2))
    for network in (before, after):  # timm starts the Mixer's head at zero
        network.requires_grad_(False)[1].head.weight.copy_(torch.eye(2, network[1].embed_dim))
    after, pixels = faster(after), torch.rand(2, 3, 64, 64, generator=torch.Generator())
    assert not any(isinstance(layer, nn.Conv2d) for layer in after.modules())
    assert same_function(before, after, pixels, slack=0.1)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_folder_of_the_first_release_opens_and_gains_the_multistart_search(tmp_path):
    shutil.unpack_archive(Path(__file__).parent / "fixtures/format-1.zip", tmp_path)
    before = read_toy(folder := tmp_path / "run/toy")
    assert "No multistart search ran" in before.section().text
    assert "toy-multistart" not in before.section().drawings

    run_toy(ToySettings.read(before.settings), folder, 0, "cpu", False)
    assert read_toy(folder).values.equals(before.values)

    run_toy(ToySettings.read(before.settings | {"starts": 8}), folder, 0, "cpu", False)
    after = read_toy(folder)
    assert "No multistart search ran" not in after.section().text
    assert value(after, "mean_distance", "cw").equals(value(before, "mean_distance", "cw"))
    assert value(after, "least_distance").value < value(before, "least_distance").value
    with pytest.raises(BrittleError, match=r"toy\.starts 8, not 9"):
        run_toy(ToySettings.read(before.settings | {"starts": 9}), folder, 0, "cpu", False)


def test_pgd_takes_every_step(folder):
    change = read_toy(folder).perturbations["FC"]["pgd", 0]
    assert np.linalg.norm(change) == pytest.approx(6, rel=1e-3)


def test_a_network_that_did_not_learn_is_reported_and_not_scored(folder):
    toy = read_toy(folder)
    blind = toy.values[toy.values.model == "CNN"].set_index("metric")
    assert set(blind.index) == {"parameters", "learnt"} and blind.value["learnt"] == 0
    assert "The CNN network didn't learn the images with 1 of 1 seeds" in toy.section().text


def test_shifts_tell_a_template_from_an_invariant_network(folder):
    # A moved stripe meets only the wrong template, in 4 pixels. The central one leads by 64 - 4.
    toy = read_toy(folder)
    assert value(toy, "shift_margin").value == pytest.approx(-4 / 60, rel=1e-4)
    assert value(toy, "shift_accuracy").value == 0
    margins = shifted_margins(Edges(), 224, torch.device("cpu"))
    assert len(margins) == 25 and set(map(tuple, margins.values())) == {(672, 672)}
    aligned = shifted_margins(Edges(), 224, torch.device("cpu"), aligned=True)
    assert list(aligned) == [-96, -64, -32, 0, 32, 64, 96]


def test_only_the_other_classs_stripe_counts_as_repeated():
    images = stripes(224).numpy()
    horizontal = np.zeros_like(images[0])
    horizontal[:, ::2], horizontal[:, 1::2] = 1, -1
    noise = np.random.default_rng(0).normal(size=horizontal.shape)
    area = (216 / 224) ** 2
    assert spread(horizontal, images, 0) == pytest.approx((area, area))
    assert spread(horizontal.transpose(0, 2, 1), images, 1) == pytest.approx((area, area))
    for other, label in ((horizontal, 1), (noise, 0), (np.ones_like(noise), 0)):
        assert spread(other, images, label) == pytest.approx((area, 0), abs=0.01)
    assert spread(images[1] - images[0], images, 0) == (0, 0)


def test_the_section_is_drawn_without_torch(folder):
    code = (
        "import sys, pathlib, brittle.paper.toy.results as t; t.read_toy(pathlib.Path(sys.argv[1]))"
    )
    code += ".section(); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, folder], check=True)
    section = read_toy(folder).section()
    assert all(
        name.startswith("toy") for name in [*section.drawings, *(t.name for t in section.tables)]
    )
    assert all(render(drawing)["png"] for drawing in section.drawings.values())
    assert "| CNN | – | – | – | – | 0.00M | 0 of 1 |" in markdown(section.tables[0])


@pytest.mark.usefixtures("no_report")
def test_an_interrupted_run_resumes_without_training_again(tmp_path, monkeypatch):
    settings, trainings, write = QUICK.model_copy(update={"seeds": 2}), [], DiskFiles.write

    def interrupted(files, name, content):
        if name.startswith("records/pgd"):
            raise KeyboardInterrupt
        write(files, name, content)

    monkeypatch.setattr(experiment, "train", lambda *a: trainings.append(train(*a)))
    state = torch.get_rng_state()
    assert read_toy(tmp_path) is None
    with monkeypatch.context() as patch:
        patch.setattr(DiskFiles, "write", interrupted)
        with pytest.raises(KeyboardInterrupt):
            run_toy(settings, tmp_path, 0, "cpu", False)
    assert read_toy(tmp_path) is None and len(trainings) == 1
    for _ in range(2):
        run_toy(settings, tmp_path, 0, "cpu", False)
    assert len(trainings) == 2 and torch.equal(state, torch.get_rng_state())

    toy = read_toy(tmp_path)
    margins = toy.per_seed.value[toy.per_seed.metric == "shift_margin"]
    interval = stats.ttest_1samp(margins, 0).confidence_interval()
    assert margins.nunique() == 2
    assert value(toy, "shift_margin")[["low", "high"]].tolist() == pytest.approx(interval)
    # One step finds nothing, and that must not pass for a distance.
    assert value(toy, "not_found", "ddn").value == 4
    assert set(toy.values.condition[toy.values.metric == "mean_distance"]) == {"multistart"}


def test_a_run_that_lacks_records_is_unfinished(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    next((copy / "seed-0/records").glob("pgd*")).unlink()
    assert read_toy(copy) is None


def test_other_settings_are_refused(folder):
    with pytest.raises(BrittleError, match=r"toy\.normalisation half, not imagenet"):
        run_toy(SETTINGS, folder, 0, "cpu", False)
    with pytest.raises(BrittleError, match="the seed 0, not 1"):
        run_toy(SETTINGS, folder, 1, "cpu", False)


def test_networks_are_named_in_any_order_or_case():
    assert ToySettings.read({"networks": "vit, fc"}) == ToySettings(networks=["FC", "ViT"])


@pytest.mark.parametrize("bad", [{"networks": "fc,rnn"}, {"networks": ""}, {"size": "50"}])
def test_bad_settings_are_named(bad):
    with pytest.raises(BrittleError, match=f"toy.{next(iter(bad))}"):
        ToySettings.read(bad, "toy.")
