"""The GPU's targets, sized for ten minutes, from about 60 MB of files and with no network.

MODELS is the folder of published defended models that `strong.py` takes. The ViT has random
weights, which show the speed of a step and nothing of a search's length.
"""

import argparse
import sys
import warnings
from functools import partial
from pathlib import Path

import torch
from harness import RESNET_18, arguments, model_and_images, timed, wrong
from pyautoattack import AutoAttack
from rates import gradient_rate, share_in_model, with_own_answers
from strong import published
from sweeps import race_sweeps

from brittle import compare


def strong(given: argparse.Namespace) -> None:
    _, network, images, labels, eps, _ = published("cifar_resnet2b", 4 * given.images)
    how = {"eps": eps, "device": given.device, "progress": False}
    compare(network, (images[:2], labels[:2]), "clean", **how | {"eps": None})  # starts CUDA
    results, ours = timed(partial(compare, network, (images, labels), **how))
    (accuracy,) = results.summary.query("study == 'worst_case' and metric == 'accuracy'").value

    network, images, labels = (each.to(given.device) for each in (network, images, labels))
    attack = AutoAttack(network, eps=eps, seed=0, device=given.device).run_standard_evaluation
    (found, _), theirs = timed(partial(attack, images, labels, batch_size=len(images)))
    print(
        f"{len(images)} images: {round(accuracy * len(images))} survive in {ours:.1f} s, against "
        f"{(~wrong(network, found, labels)).sum()} in {theirs:.1f} s, {theirs / ours:.1f}×"
    )


def resnet18(given: argparse.Namespace) -> None:
    work = model_and_images(given.resnet, given.data, given.images)
    race_sweeps("ResNet-18", work, given.device, ["torchattacks"])
    share_in_model(work, given.device, queries=max(10, 2 * given.images))


def vit(given: argparse.Namespace) -> None:
    work = with_own_answers(given.vit, torch.rand(2 * given.images, 3, 224, 224), given.device)
    gradient_rate(work, given.device)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (strong, resnet18, vit)}
    more = argparse.ArgumentParser(add_help=False)
    more.add_argument("models", type=Path, metavar="MODELS")
    more.add_argument("--resnet", default=RESNET_18, help="or a local copy of its folder")
    more.add_argument(
        "--vit", default="vit_base_patch16_224", help="for a trial, with no true rate"
    )
    more.add_argument("--images", type=int, default=250)
    more.add_argument("--device", default="cuda")
    given = arguments(__doc__, list(parts), more)
    sys.path.append(str(given.models))
    warnings.simplefilter("ignore")
    if given.device == "cuda":
        print(torch.cuda.get_device_name())
    for name in given.only:
        print(name, flush=True)
        parts[name](given)
