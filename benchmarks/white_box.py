"""DeepFool, DDN, C&W and AutoAttack on a CPU, each beside its peers and with its strength."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import foolbox
import numpy as np
import pandas as pd
import pyautoattack
import torch
from digits import RADII, robust_digits
from harness import RESNET_18, Peer, T, Work, adv_lib, arguments, model_and_images, timed, wrong
from torch import Tensor, nn

from brittle import compare


def with_foolbox(attack: foolbox.Attack) -> Peer:
    def run(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        wrapped = foolbox.PyTorchModel(model, (0, 1), device="cpu")
        return attack(wrapped, images, labels, epsilons=None)[0]

    return run


def with_pyautoattack(radius: float) -> Peer:
    def run(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        attack = pyautoattack.AutoAttack(model, eps=radius, seed=0)
        return attack.run_standard_evaluation(images, labels)[0]

    return run


class Seconds(NamedTuple):
    wall: float
    cpu: float  # the one to trust on a busy machine

    def __str__(self) -> str:
        return f"{self.wall:7.1f} s {self.cpu:7.1f} CPU s"

    def over(self, ours: "Seconds") -> str:
        return f"{self.wall / ours.wall:.2f}×, or {self.cpu / ours.cpu:.2f}× in CPU time"


def clocked(work: Callable[[], T]) -> tuple[T, Seconds]:
    started = time.process_time()
    result, wall = timed(work)
    return result, Seconds(wall, time.process_time() - started)


def run_brittle(work: Work, study: str, **settings: Any) -> tuple[pd.DataFrame, Seconds]:
    """The study's rows of the summary, and the time of the whole command."""
    model, images, labels = work
    compare(model, (images[:1], labels[:1]), "clean", device="cpu", progress=False)  # imports
    results, seconds = clocked(
        lambda: compare(model, (images, labels), study, device="cpu", progress=False, **settings)
    )
    return results.summary[results.summary.study == study], seconds


def run_peer(work: Work, peer: Peer, metric: str) -> tuple[float, Seconds]:
    model, images, labels = work
    examples, seconds = clocked(lambda: peer(*work).detach())
    fooled = wrong(model, examples, labels)
    distances = (examples - images).flatten(1).norm(dim=1).where(fooled, torch.inf)
    median = np.median(distances[~wrong(*work)])
    return float(1 - fooled.float().mean() if metric == "accuracy" else median), seconds


def show(name: str, seconds: Seconds, metric: str, strength: float, note: str = "") -> None:
    print(f"  {name:<13}{seconds}   {metric} {strength:.4f}   {note}".rstrip(), flush=True)


def race(title: str, work: Work, study: str, peers: dict[str, Peer], **settings: Any) -> None:
    metric = "accuracy" if study == "autoattack" else "median_distance"
    print(f"{title}, {len(work[1])} images")
    summary, ours = run_brittle(work, study, **settings)
    show("brittle", ours, metric, summary[summary.metric == metric].value.item())
    for name, peer in peers.items():
        strength, theirs = run_peer(work, peer, metric)
        show(name, theirs, metric, strength, theirs.over(ours))


def deepfool(data: str) -> None:
    peers = {"foolbox": with_foolbox(foolbox.attacks.L2DeepFoolAttack())}
    race("DeepFool, ResNet-18", model_and_images(RESNET_18, data, 10), "deepfool", peers)


def ddn(data: str) -> None:
    peers = {"adv-lib": adv_lib("ddn", steps=100, levels=None)}
    race("DDN, ResNet-18", model_and_images(RESNET_18, data, 10), "ddn", peers)


def cw(_: str) -> None:
    """The peers run the original algorithm at a tenth of its steps; Brittle runs its default."""
    work, rounds, steps = robust_digits(200), 9, 1000
    peers = {
        "foolbox": with_foolbox(foolbox.attacks.L2CarliniWagnerAttack(rounds, steps)),
        "adv-lib": adv_lib("carlini_wagner_l2", binary_search_steps=rounds, max_iterations=steps),
    }
    race("C&W, digits", work, "cw", peers)


def autoattack(data: str) -> None:
    for title, work, radius in (
        ("AutoAttack at 4/255, ResNet-18", model_and_images(RESNET_18, data, 10), 4 / 255),
        ("AutoAttack at 0.15, digits", robust_digits(200), RADII["linf"]),
    ):
        race(title, work, "autoattack", {"pyautoattack": with_pyautoattack(radius)}, eps=radius)


if __name__ == "__main__":
    races = {function.__name__: function for function in (deepfool, ddn, cw, autoattack)}
    given = arguments(__doc__, list(races))
    for key in given.only:
        races[key](given.data)
