"""The default command on defences that hide their gradient, beside an adaptive attack on each.

DEFENCES is a folder with `defences.py` and `reference.csv`, and MODELS is as for `strong.py`.
A backward pass counts as one, and so does a pass that ends before the network's first layer.
"""

import argparse
import importlib
import sys
import time
import warnings
from pathlib import Path

import pandas as pd
from strong import Wrapped, published
from torch import Tensor, nn
from unseen_defences import DEFENCES, reference

from brittle import compare

NETWORK, IMAGES = "cifar_cnn_a_mix", 64


class Counted(nn.Module):
    passes = 0

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: Tensor) -> Tensor:
        Counted.passes += len(pixels) * (2 if pixels.requires_grad else 1)
        return self.model(pixels)


def measure(
    name: str,
    model: nn.Module,
    data: tuple[Tensor, Tensor],
    eps: float,
    reference: float,
    seed: int,
) -> None:
    Counted.passes, started = 0, time.process_time()
    results = compare({"m": Counted(model)}, data, eps=eps, seed=seed, progress=False)
    (accuracy,) = results.summary.query("study == 'worst_case' and metric == 'accuracy'").value
    remedies = ", ".join(results._analysis.manifest.models["m"].remedies) or "no remedy"
    print(
        f"  {name:<14} {accuracy * len(data[1]):5.1f} against {reference:5.1f}; "
        f"{Counted.passes:7,} passes, {time.process_time() - started:3.0f} s; {remedies}",
        *(f"; failed {check}" for check in results.checks.query("outcome == 'failed'").name),
        flush=True,
    )


def twelve(given: argparse.Namespace) -> None:
    sys.path.insert(0, str(given.defences))
    defences = importlib.import_module("defences")
    for row in pd.read_csv(given.defences / "reference.csv").itertuples():
        if row.defence in (given.only or defences.FORWARDS):
            model, data = defences.build(row.defence), defences.test_images()
            measure(row.defence, model, data, row.radius, row.adaptive_reference, given.seed)


def unseen(given: argparse.Namespace) -> None:
    sys.path.insert(0, str(given.models))
    _, network, images, labels, eps, _ = published(NETWORK, IMAGES)
    net = nn.Sequential(network[0], *network[1])
    stages = pd.read_csv(given.models / "autoattack.csv").query("model == @NETWORK").stage
    for name, defence in DEFENCES.items():
        if name in (given.only or DEFENCES):
            known = float((stages[:IMAGES] == "survived").sum())
            known = reference(defence, net, images, labels, eps) if defence.twin else known
            measure(name, Wrapped(net, defence.forward), (images, labels), eps, known, given.seed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("defences", type=Path, metavar="DEFENCES")
    parser.add_argument("models", type=Path, metavar="MODELS")
    parser.add_argument("--only", nargs="+", help="the names of some defences")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    twelve(given)
    unseen(given)
