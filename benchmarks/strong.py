"""The default command beside AutoAttack: survivors, and the passes or time that they took.

MODELS is a folder of published defended models, with `zoo.py`, `autoattack_reference.py` and
`autoattack.csv`. A backward pass counts as one, and so do the judge's and the clean ones.
"""

import argparse
import importlib
import json
import statistics
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import pandas as pd
import torch
from harness import VIT_B, arguments, model_and_images, timed
from sweeps import RADII, peer_errors
from torch import Tensor, nn
from trained import HELD_OUT, MANY_CLASSES, TUNING, Recipe, fashion_mnist, trained

from brittle import compare
from brittle.models.classifier import Classifier

# The passes of pyautoattack 0.2.0 behind `autoattack.csv`.
PUBLISHED = {
    "cifar_cnn_a_adv": 999_354,
    "cifar_cnn_a_mix": 1_051_550,
    "cifar_resnet2b": 1_085_452,
    "cifar_resnet4b": 1_262_100,
    "cifar_convex_l2": 1_041_982,
    "fashion_convex": 1_342_082,
    "mnist_cnn_a_adv": 1_522_519,
    "mnist_trades": 904_005,
}
TIMED = ("cifar_cnn_a_mix", "cifar_resnet2b")
MASKS: dict[str, Callable[[nn.Module, Tensor], Tensor]] = {
    "rounding": lambda network, pixels: network((255 * pixels).round() / 255),
    "scaled": lambda network, pixels: 1000 * network(pixels),
    "softmax": lambda network, pixels: network(pixels).softmax(1),
}
BATCH = 256
FIRST_ROW = 200  # of NeurIPS-2017; nothing was tuned on the next hundred, or on these weights
# Each with its number of images, and the number that the peer is timed on.
UNDEFENDED = {
    "resnet18": ("timm/resnet18.tv_in1k", 100, 8),
    "resnet50": ("timm/resnet50.tv_in1k", 40, 4),
    "vit": (VIT_B, 20, 1),
}


class Problem(NamedTuple):
    name: str
    network: nn.Module
    images: Tensor
    labels: Tensor
    eps: float
    norm: str


class Wrapped(nn.Module):
    def __init__(self, network: nn.Module, function: Callable[[nn.Module, Tensor], Tensor]) -> None:
        super().__init__()
        self.network, self.function = network, function

    def forward(self, pixels: Tensor) -> Tensor:
        return self.function(self.network, pixels)


def counting(forward: Callable[..., Tensor], passes: list[int]) -> Callable[..., Tensor]:
    def counted(network: nn.Module, pixels: Tensor) -> Tensor:
        passes.append(len(pixels))
        logits = forward(network, pixels)
        if logits.requires_grad:
            logits.register_hook(lambda gradient: passes.append(len(gradient)))
        return logits

    return counted


def ours(problem: Problem, studies: str | None) -> tuple[int, int, float]:
    """The survivors, passes and seconds of one command."""
    passes: list[int] = []
    counted = counting(lambda network, pixels: network(pixels), passes)
    _, network, *data, eps, norm = problem
    given = {"eps": eps, "norm": norm, "progress": False}
    results, seconds = timed(lambda: compare(Wrapped(network, counted), data, studies, **given))
    (accuracy,) = results.summary.query("study == 'worst_case' and metric == 'accuracy'").value
    return round(accuracy * len(problem.images)), sum(passes), seconds


def autoattack(problem: Problem, cache: Path | None = None) -> dict[str, Any]:
    file = cache and cache / f"{problem.name}.json"
    if file and file.exists():
        return json.loads(file.read_text())
    reference = importlib.import_module("autoattack_reference").reference
    found, seconds = timed(lambda: reference(*problem[1:5], problem.norm.capitalize()))
    if file:
        file.write_text(json.dumps(found))
    return found | {"wall": seconds}


def race(rows: Iterator[tuple[Problem, dict[str, Any]]], studies: str | None) -> None:
    ratios, totals = [], [0, 0]
    for problem, peer in rows:
        theirs, (survivors, passes, seconds) = (
            peer["stage"].count("survived"),
            ours(problem, studies),
        )
        ratios.append(peer["passes"] / passes)
        totals = [totals[0] + survivors, totals[1] + theirs]
        time = (
            f" against {peer['wall']:.0f} s, {peer['wall'] / seconds:.1f}×"
            if "wall" in peer
            else ""
        )
        print(
            f"  {problem.name:<18} n = {len(problem.images)}: {survivors:3} survive against "
            f"{theirs:3}; {passes:9,} passes, {ratios[-1]:5.1f}× fewer; {seconds:.1f} s{time}",
            flush=True,
        )
    mean = statistics.geometric_mean(ratios)
    print(
        f"  in all {totals[0]} against {totals[1]}; {mean:.1f}× fewer passes in the geometric mean"
    )


def published(name: str, count: int) -> Problem:
    zoo = importlib.import_module("zoo")
    entry, (images, labels) = zoo.MODELS[name], zoo.data(name)
    data = images[:count], labels[:count].long()
    return Problem(name, zoo.model(name), *data, entry.radius, entry.norm.lower())


def own(recipes: dict[str, Recipe], first: int, given: argparse.Namespace) -> Iterator[Problem]:
    for name, recipe in recipes.items():
        whole = fashion_mnist(given.fashion, "t10k", recipe.in_pairs)
        data = [tensor[first : first + 200] for tensor in whole]
        network = trained(recipe, given.fashion, given.cache / f"{name}.safetensors")
        yield Problem(name, network, *data, recipe.eps, recipe.norm)


def problems(part: str, given: argparse.Namespace) -> Iterator[tuple[Problem, dict[str, Any]]]:
    if part == "published":
        stages = pd.read_csv(given.models / "autoattack.csv").groupby("model").stage.agg(list)
        for name, passes in PUBLISHED.items():
            yield published(name, len(stages[name])), {"stage": stages[name], "passes": passes}
    elif part == "time":
        yield from ((problem := published(name, 200), autoattack(problem)) for name in TIMED)
    elif part == "masked":
        plain = published("mnist_cnn_a_adv", 100)
        for name, mask in MASKS.items():
            problem = plain._replace(name=name, network=Wrapped(plain.network, mask))
            yield problem, autoattack(problem, given.cache)
    else:
        recipes = {"tuning": TUNING, "held-out": HELD_OUT, "classes": MANY_CLASSES}[part]
        first = 5000 if part == "tuning" else 1000
        yield from ((each, autoattack(each, given.cache)) for each in own(recipes, first, given))


def undefended(name: str, count: int, peer_count: int, given: argparse.Namespace) -> None:
    """The default at its five radii, against PGD-20's time for each image."""
    model, *data = model_and_images(name, given.data, FIRST_ROW + count)
    images, labels = (tensor[FIRST_ROW:] for tensor in data)
    passes: list[int] = []
    counted = patch.object(Classifier, "forward", counting(Classifier.forward, passes))
    known = model.checkpoint
    stated = {"model": model.network, "mean": known.mean, "std": known.std, "layout": "rgb"}
    stated |= {"size": 224, "class_order": "from-0"}
    how = {"eps": RADII, "precision": given.precision, "progress": False}
    with counted:
        results, seconds = timed(
            partial(compare, {"m": stated}, (images, labels), given.study, **how)
        )
    right = results.summary.query("study == 'worst_case' and metric == 'accuracy'").value * count
    few = model, images[:peer_count], labels[:peer_count]
    _, peer_seconds = timed(partial(peer_errors, "torchattacks", few, "cpu"))
    print(
        f"  {name}, n = {count}: {[round(each) for each in right]} survive; {sum(passes):,} "
        f"passes; {seconds:.0f} s against {peer_seconds:.0f} s for torchattacks on {peer_count}, "
        f"{(peer_seconds / peer_count) / (seconds / count):.1f}×",
        flush=True,
    )
    for sentence in results.methods.split(". "):
        if "bf16" in sentence or "fp16" in sentence:
            print(f"    {sentence}")


def calls() -> None:
    """On a GPU, a small model's time is its number of calls."""
    _, network, *data, eps, _ = published("cifar_resnet2b", 1000)
    sizes: list[int] = []
    watched = Wrapped(network, lambda net, pixels: sizes.append(len(pixels)) or net(pixels))
    compare(watched, data, "strong", eps=eps, batch_size=BATCH, progress=False)
    print(f"  {len(sizes):,} calls, {sizes.count(1):,} of them on one image")


if __name__ == "__main__":
    more = argparse.ArgumentParser(add_help=False)
    more.add_argument("models", type=Path, metavar="MODELS")
    more.add_argument("--fashion", type=Path, default="/usr/share/datasets/fashion-mnist")
    more.add_argument(
        "--cache", type=Path, default="runs/strong", help="for weights and references"
    )
    more.add_argument("--study", help="in place of the default command's")
    more.add_argument("--precision", default="auto", help="on the ImageNet models")
    parts = ["published", "time", "held-out", "classes", "masked", *UNDEFENDED, "calls", "tuning"]
    given = arguments(__doc__, parts, more)
    sys.path.append(str(given.models))
    given.cache.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    torch.set_flush_denormal(True)  # or training in L2 takes many times as long
    for part in given.only:
        print(part)
        if part in UNDEFENDED:
            undefended(*UNDEFENDED[part], given)
        elif part == "calls":
            calls()
        else:
            race(problems(part, given), given.study)
