"""Small models and data whose right answers are known without Brittle."""

from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import brittle
from brittle.analysis.duplicates import Duplicates
from brittle.analysis.ranking import rankings
from brittle.analysis.records import Records
from brittle.config.settings import gather_settings
from brittle.runner.comparison import execute, run_comparison
from brittle.runner.progress import Display
from brittle.store.files import MemoryFiles, locked
from brittle.store.run import RunStore
from brittle.studies import STUDIES

SIDE = 8


def run(models, data, studies="pgd", **arguments):
    arguments.setdefault("device", "cpu")
    return brittle.compare(models, data, studies, progress=False, **arguments)


def _gathered(models, data, studies="pgd", *, settings=None, device="cpu", **arguments):
    given = {"data": data, "studies": studies, "device": device}
    return gather_settings(models, None, settings, **given, **arguments)


def run_unreported(*given, **arguments):
    """A run with no warnings and no report. Writing that is most of a small run's time."""
    settings = _gathered(*given, **arguments)
    return brittle.Results(run_comparison(settings, progress=False, report=False))


def run_unanalysed(*given, **arguments):
    """A run with its records alone. The statistics are a third of what is left."""
    settings = _gathered(*given, **arguments)
    with locked(settings.out) if settings.out else nullcontext(MemoryFiles()) as files:
        store = RunStore(files, str(settings.out))
        with Display(False) as display:
            execute(settings, store, display)
        records = Records(store, store.manifest(), Duplicates(store.images()))
        return SimpleNamespace(records=records.whole())


def slow_but(cases, *quick):
    """Cases for `parametrize`, of which `make test` runs only the quick ones."""
    assert all(case in cases for case in quick)
    return [
        pytest.param(
            *(case if isinstance(case, tuple) else [case]),
            marks=() if case in quick else pytest.mark.slow,
        )
        for case in cases
    ]


def seeded(build, seed=0):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return build()


def pixels(count, seed=0, side=SIDE):
    """Far from 0 and 1, so that clipping never matters and closed forms hold."""
    generator = torch.Generator().manual_seed(seed)
    return 0.3 + 0.4 * torch.rand(count, 3, side, side, generator=generator)


def linear(classes=2, seed=0):
    layer = seeded(lambda: nn.Linear(3 * SIDE * SIDE, classes), 1000 + seed)
    layer.bias.data = -0.5 * layer.weight.data.sum(1)  # grey lies on every boundary
    return nn.Sequential(nn.Flatten(), layer)


def convnet(classes=4, seed=0):
    def build():
        net = nn.Sequential(
            *(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8, momentum=1.0), nn.ReLU()),
            *(nn.Conv2d(8, 8, 3, stride=2), nn.BatchNorm2d(8, momentum=1.0), nn.ReLU()),
            *(
                nn.Flatten(),
                nn.Dropout(),
                nn.Linear(72, classes),
                nn.BatchNorm1d(classes, momentum=1.0),
            ),
        )
        with torch.no_grad():
            net(pixels(256, seed=99))  # sets the norms' statistics, which balances the classes
        return net.eval()

    return seeded(build, seed)


def labelled(model, count=40, seed=0):
    """Images with the model's own answers as labels."""
    images = pixels(count, seed)
    with torch.no_grad():
        return images, model(images).argmax(1)


def exact_distances(model, images, labels, norm):
    """To a linear model's nearest decision boundary."""
    weight, bias = (p.detach().double() for p in model[1].parameters())
    logits = images.double().flatten(1) @ weight.T + bias
    gaps = logits.gather(1, labels[:, None]) - logits
    dual = {"linf": 1, "l2": 2, "l1": torch.inf}[norm]
    slopes = (weight[labels][:, None] - weight).norm(p=dual, dim=2)
    return (gaps / slopes).nan_to_num(torch.inf).amin(1).clamp_min(0).numpy()


class Wrapped(nn.Module):
    """`function(inner, pixels)` as a model."""

    def __init__(self, inner, function):
        super().__init__()
        self.inner, self.function = inner, function

    def forward(self, images):
        return self.function(self.inner, images)


def by_image(results, study, column="correct", model=None):
    """Images in the data's order × radii, for tensor data."""
    rows = results.records.query("study == @study")
    rows = rows if model is None else rows.query("model == @model")
    rows = rows.assign(image=rows.image.astype(int))
    return rows.pivot(index="image", columns="eps", values=column)


def value(results, study, metric, model=None):
    rows = results.summary.query("study == @study and metric == @metric")
    return list((rows if model is None else rows.query("model == @model")).value)


def brief(study):
    """Settings that keep a long attack short, where its strength is not what is tested."""
    budgets = {"steps": 20, "queries": 60, "rounds": 3, "places": 4, "rotations": 5, "shifts": 3}
    if study in ("boundary", "hopskipjump"):
        budgets = {"queries": 400, "probes": 20}
    keys = {setting.key for setting in STUDIES[study].settings()}
    return {f"{study}.{key}": budget for key, budget in budgets.items() if key in keys}


def distances(results, study):
    return by_image(results, study, "distance").iloc[:, 0].to_numpy()


COLOURS = ("red", "green", "blue")
COLOUR_MODEL = '''
from torch import nn

class Colour(nn.Module):
    """Says which channel is brightest."""

    def forward(self, pixels):
        return 20 * pixels.mean((2, 3))

def build():
    return Colour()
'''


def colour_model():
    return Wrapped(nn.Identity(), lambda _, images: 20 * images.mean((2, 3)))


def colour_image(channel, seed=0, size=(SIDE, SIDE)):
    levels = np.random.default_rng(seed).integers(100, 104, (size[1], size[0], 3))
    levels[..., channel] += 3 + seed % 12
    return Image.fromarray(levels.astype(np.uint8))


def colour_folders(root, each=6, names=COLOURS):
    for channel, name in enumerate(names):
        (root / name).mkdir(parents=True, exist_ok=True)
        for index in range(each):
            colour_image(channel % 3, index).save(root / name / f"{index}.png")
    return root


def rowwise(seed=0, classes=4, total=lambda terms: terms.sum((2, 3, 4))):
    """A curved model with no matrix product, whose rounding would change with the batch."""
    shared, own = (torch.Generator().manual_seed(s) for s in (classes, 100 + seed))
    weight = sum(
        scale * torch.randn(classes, 3, SIDE, SIDE, generator=generator)
        for scale, generator in ((1, shared), (0.2, own))
    )
    return Wrapped(nn.Identity(), lambda _, x: total(torch.sin(2 * x[:, None] - 1) * weight) / 2)


def shortest():
    """Settings under which every study ends in a moment."""
    budgets = {"steps": 6, "queries": 40, "probes": 5, "batches": 7, "rounds": 2, "targets": 2}
    budgets |= {"batch": 2, "fit_images": 2, "grid": 3, "spectrum_steps": 2}
    budgets |= {"names": "shot_noise,contrast", "severities": "5", "bandwidths": "2,4"}
    budgets |= {"places": 2, "rotations": 3, "shifts": 2}
    return {
        f"{name}.{setting.key}": budgets[setting.key]
        for name, study in STUDIES.items()
        for setting in study.settings()
        if setting.key in budgets
    }


def rugged():
    """Fine ripples on a smooth model, so that a short search often ends in a poor optimum."""
    return Wrapped(rowwise(), lambda net, images: net(images) + net(200 * images) / 100)


def reads_channel(channel):
    """Class 1 while that channel's mean is above a half, so the L∞ distance is the excess."""
    return Wrapped(nn.Identity(), lambda _, x: 10 * (x[:, channel].mean((1, 2))[:, None] - 0.5))


def margins(*channels):
    """Images with these excesses in their channels. A ripple of mean zero makes each distinct."""
    excess = torch.tensor(channels).T[:, :, None, None]
    ripple = torch.linspace(0, 0.2, len(excess))[:, None, None, None] * (2 * torch.eye(2) - 1)
    images, labels = 0.5 + excess + ripple, torch.arange(len(excess)) % 2
    return torch.where(labels[:, None, None, None] == 1, images, 1 - images), labels


def headlines(results):
    """The first sentence of each ranking, with which the verdict starts."""
    lines = results.verdict.splitlines()[: len(rankings(results._analysis))]
    return [line.partition(". ")[0].removesuffix(".") for line in lines]
