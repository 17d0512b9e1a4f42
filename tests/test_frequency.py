"""Frequency filters, Fourier heat maps and spectra, on waves whose fate is known."""

from pathlib import Path

import numpy as np
import pytest
import torch
from toys import Wrapped, brief, convnet, labelled, pixels, run, value

from brittle.distortions.frequency import filtered, with_wave
from brittle.studies import PRESETS

SIDE = 32


def wave(down, across):
    rows, columns = torch.meshgrid(torch.arange(SIDE), torch.arange(SIDE), indexing="ij")
    return torch.cos(2 * torch.pi * (down * rows + across * columns) / SIDE).expand(1, 3, -1, -1)


def detector(down, across):
    """Class 1 while the image holds enough of this wave."""

    def forward(_, images):
        amount = 2 * (images * wave(down, across)).mean((1, 2, 3))
        return 50 * torch.stack([0 * amount + 0.05, amount], 1)

    return Wrapped(torch.nn.Identity(), forward)


@pytest.mark.parametrize("side", [8, 9])
def test_a_full_width_low_pass_changes_nothing(side):
    assert torch.equal(filtered(images := pixels(3, side=side), "low_pass", side), images)


@pytest.mark.parametrize(
    ("kind", "bandwidth", "frequency", "passes"),
    [
        ("low_pass", 10, (5, -5), True),
        ("low_pass", 10, (0, 6), False),
        ("high_pass", 10, (5, -5), False),
        ("high_pass", 10, (6, 1), True),
        ("corner_pass", 10, (11, -12), True),
        ("corner_pass", 10, (10, 16), False),
    ],
)
def test_a_sinusoid_passes_or_vanishes(kind, bandwidth, frequency, passes):
    ripple = 0.2 * wave(*frequency)
    assert torch.allclose(filtered(0.5 + ripple, kind, bandwidth), 0.5 + passes * ripple, atol=1e-5)


@pytest.mark.parametrize("frequency", [(0, 0), (3, -7), (15, 15)])
def test_a_wave_has_its_strength_in_each_channel(frequency):
    change = with_wave(torch.full((8, 3, SIDE, SIDE), 0.5), *frequency, 2.0, torch.arange(8)) - 0.5
    assert torch.allclose(change.flatten(2).norm(dim=2), torch.tensor(2.0))
    assert len(change[:, :, 0, 0].sign().unique(dim=0)) == 8


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.figures
def test_each_model_needs_and_is_attacked_at_its_own_frequency():
    data = (0.5 + 0.1 * (wave(2, 0) + wave(0, 12))).expand(4, -1, -1, -1), torch.ones(4).long()
    models = {"low": detector(2, 0), "high": detector(0, 12)}
    settings = {"frequency.bandwidths": "2,8,32"}
    results = run(models, data, "frequency", settings=settings, out="run")
    # Three low-passes, then three high-passes.
    assert value(results, "frequency", "accuracy", "low") == [0, 1, 1, 1, 0, 0]
    assert value(results, "frequency", "accuracy", "high") == [0, 0, 1, 1, 1, 0]
    low, high = value(results, "frequency", "high_frequency_share")
    assert low < 0.2 < 0.8 < high
    assert {"frequency-masks", "frequency-spectrum"} < {
        p.stem for p in Path("run/figures").iterdir()
    }


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.figures
def test_the_heat_map_is_hot_at_the_models_frequency_alone():
    greys = torch.linspace(0.49, 0.51, 24).view(-1, 1, 1, 1)  # copies would count once
    data = greys + 0.06 * wave(5, -10), torch.ones(24).long()
    results = run(detector(5, -10), data, "fourier", settings={"fourier.grid": 7}, out="run")
    errors = results.summary.query("study == 'fourier' and metric == 'error'")
    assert len(errors) == (7 * 7 + 1) / 2
    assert list(errors.condition[errors.value > 0]) == ["5,-10"]
    assert Path("run/figures/fourier.pdf").is_file()


def test_the_standard_preset_extends_the_quick_one():
    data = labelled(convnet(), 3)
    run(convnet(), data, "quick", out="run")
    results = run(convnet(), data, "standard", settings=brief("autoattack"), out="run")
    assert set(results.records.study) == {"clean", "pgd_quick", *PRESETS["standard"]} - {"pgd"}
    assert np.isfinite(value(results, "worst_case", "mean_accuracy")).all()
