"""How many images the proofs settle, how fast, and whether any is false.

MODELS is a folder of published defended models, with `zoo.py`. Times are this process's own.
"""

import argparse
import copy
import importlib
import sys
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from harness import arguments
from scipy import stats
from torch import Tensor, nn
from torch.nn import functional
from trained import fashion_mnist

import brittle
from brittle.attacks.losses import negative_margin
from brittle.bounds import smoothing
from brittle.bounds.network import network_of
from brittle.bounds.proof import EFFORT, Proof, prove
from brittle.threats import BALLS

IMAGES = {
    "fashion_convex": 100,
    "cifar_convex_l2": 50,
    "cifar_cnn_a_adv": 200,
    "cifar_cnn_a_mix": 200,
    "mnist_cnn_a_adv": 50,
    "cifar_resnet2b": 50,
    "cifar_resnet4b": 20,
    "mnist_trades": 100,
}
DEEPER_STEPS = 25
SIGMA = 0.25


class Attacked:
    """A published model's first images, after `strong`."""

    def __init__(self, name: str, count: int) -> None:
        zoo = importlib.import_module("zoo")
        self.name, self.model, entry = name, zoo.model(name), zoo.MODELS[name]
        self.radius, self.norm = entry.radius, entry.norm.lower()
        self.images, labels = (part[:count] for part in zoo.data(name))
        self.examples, broken = brittle.attack(
            self.model, self.images, labels, self.radius, norm=self.norm
        )
        right = self.model(self.images).argmax(1) == labels
        self.survivors = (right & ~broken).nonzero()[:, 0].tolist()
        self.broken = (right & broken).nonzero()[:, 0].tolist()
        self.labels, self.network = labels.tolist(), network_of(self.model, self.images[0])

    def prove(self, index: int, effort: int, goal: float | None = None) -> Proof:
        image, label = self.images[index], self.labels[index]
        goal = self.network.slack(self.model, image[None]) if goal is None else goal
        return prove(self.network, image, label, [self.radius], self.norm, goal, effort)


class Timed(NamedTuple):
    is_proved: bool
    seconds: float


def timed(work: Callable[..., object], *given: object) -> Timed:
    started = time.process_time()
    return Timed(bool(work(*given)), time.process_time() - started)


def proved(case: Attacked, options: argparse.Namespace) -> None:
    """Each effort is tried on the images that the one before it left open."""
    left, methods = case.survivors, Counter[str]()
    for effort in options.efforts:
        started = time.process_time()
        proofs = {index: case.prove(index, effort) for index in left}
        methods.update(proof.method for proof in proofs.values() if proof.method)
        left = [index for index, proof in proofs.items() if not proof.method]
        print(
            f"{case.name}, {len(case.images)} images, effort {effort}: {len(case.survivors)} "
            f"survive, {methods.total()} proved {dict(methods)}, "
            f"{time.process_time() - started:.0f} s"
        )


def false_proofs(case: Attacked, options: argparse.Namespace) -> None:
    """Push each example further, and then try to prove a bound just above its margin."""
    ball, exact = BALLS[case.norm], copy.deepcopy(case.model).double()
    labels = torch.tensor(case.labels)[case.broken]
    clean, points = case.images[case.broken], case.examples[case.broken]
    radii = torch.full((len(clean),), case.radius)
    least = -negative_margin(exact(points.double()), labels)
    for step in range(DEEPER_STEPS):
        loss = negative_margin(case.model(points.requires_grad_()), labels)
        (gradient,) = torch.autograd.grad(loss.sum(), points)
        points = ball.ascend(points.detach(), gradient, radii * 0.85**step, clean, radii)
        least = least.minimum(-negative_margin(exact(points.double()), labels))
    goals = zip(case.broken, (least + 1e-7).tolist(), strict=True)
    false = sum(bool(case.prove(i, options.efforts[0], goal).method) for i, goal in goals)
    print(f"{case.name}, {len(case.images)} images: {len(case.broken)} examples, {false} false")


def speed(case: Attacked, options: argparse.Namespace) -> None:
    """Beside `bounds.py` in the folder of --plain, which has the textbook form of each method."""
    plain = importlib.import_module("bounds")
    network = plain.Network(case.model, case.images[0])

    def theirs(index: int) -> bool:
        given = case.images[index], case.labels[index], case.radius, case.norm.capitalize()
        proof = plain.Proof(network, *given)
        proof.crown()
        proof.optimise()
        return proof.branch(500)

    def ours(index: int) -> str:
        return case.prove(index, options.efforts[0]).method

    pairs = [
        (first, timed(ours, index))
        for index in case.survivors
        if (first := timed(theirs, index)).is_proved
    ]
    (count, slow), (also, quick) = np.sum(pairs, 0)
    print(
        f"{case.name}, {len(case.images)} images: it proves {count:.0f} in {slow:.1f} s, and "
        f"Brittle {also:.0f} of those in {quick:.1f} s, {slow / quick:.1f} times faster"
    )


def trained_with_noise(folder: Path) -> nn.Module:
    torch.manual_seed(0)
    images, labels = fashion_mnist(folder, "train")
    network = nn.Sequential(nn.Flatten(), nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10))
    optimiser = torch.optim.Adam(network.parameters(), 2e-3)
    for rows in torch.randint(len(images), (3000, 128)):
        noisy = images[rows] + SIGMA * torch.randn_like(images[rows])
        optimiser.zero_grad()
        functional.cross_entropy(network(noisy), labels[rows]).backward()
        optimiser.step()
    return network.requires_grad_(False)


def early_stopping(folder: Path, count: int) -> None:
    """Beside Cohen et al.'s fixed 100,000 draws, on the same noise."""
    network, (images, labels) = trained_with_noise(folder), fashion_mnist(folder, "t10k")
    hits: list[Tensor] = []
    for index in range(count):
        answers = smoothing.noisy_answers(network, images[index], SIGMA, index, 100)
        if answers(smoothing.VOTES).mode().values == labels[index]:
            hits.append(answers(smoothing.DRAWS) == labels[index])
    totals = np.array([int(each.sum()) for each in hits])
    shares = stats.beta.ppf(smoothing.ALPHA, totals, smoothing.DRAWS - totals + 1)
    fixed, all_draws = SIGMA * stats.norm.ppf(shares), len(hits) * smoothing.DRAWS
    for radii in ([0.25], [0.5], [0.75], [0.25, 0.5, 0.75]):
        found = [smoothing.certify(replay(each), radii, SIGMA) for each in hits]
        early, votes = np.array([each.radius or 0 for each in found]), count * smoothing.VOTES
        fewer = (votes + all_draws) / (votes + sum(each.draws for each in found))
        counts = [(int((early > r).sum()), int((fixed > r).sum())) for r in radii]
        print(f"{count} images, radii {radii}: (early, fixed) {counts}, {fewer:.1f} times fewer")


def replay(hits: Tensor) -> Callable[[int], int]:
    def count_hits(count: int) -> int:
        nonlocal hits
        taken, hits = hits[:count], hits[count:]
        return int(taken.sum())

    return count_hits


def main() -> None:
    parts = {"proved": proved, "false": false_proofs, "speed": speed}
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("folder", metavar="MODELS")
    parser.add_argument("--models", nargs="+", choices=IMAGES, default=list(IMAGES))
    parser.add_argument("--images", type=int, help="for each model")
    parser.add_argument("--efforts", type=int, nargs="+", default=[EFFORT])
    parser.add_argument("--plain", help="a folder with another implementation, for `speed`")
    parser.add_argument("--fashion", type=Path, default="/usr/share/datasets/fashion-mnist")
    options = arguments(__doc__, [*parts, "smoothing"], parser)
    sys.path += filter(None, [options.folder, options.plain])
    chosen = [part for part in options.only if part in parts and (part != "speed" or options.plain)]
    for name in options.models if chosen else ():
        case = Attacked(name, options.images or IMAGES[name])
        for part in chosen:
            parts[part](case, options)
    if "smoothing" in options.only:
        early_stopping(options.fashion, options.images or 200)


if __name__ == "__main__":
    main()
