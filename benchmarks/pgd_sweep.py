"""The five-radius PGD-20 sweep on a CPU, against torchattacks."""

import torch
import torchattacks
from harness import RESNET_18, VIT_B, arguments, model_and_images, timed, wrong
from torch import Tensor, nn

from brittle import compare

RADII = [levels / 255 for levels in (0.1, 0.3, 0.5, 1, 3)]
STEPS = 20
BATCH = 8  # for both; the peer is slower on a CPU with larger ones
WORK = {"resnet18": (RESNET_18, 40), "vit": (VIT_B, 8)}


def peer_errors(model: nn.Module, images: Tensor, labels: Tensor) -> list[float]:
    errors = []
    for radius in RADII:
        attack = torchattacks.PGD(model, radius, 2.5 * radius / STEPS, STEPS, random_start=False)
        batches = zip(images.split(BATCH), labels.split(BATCH), strict=True)
        errors.append(torch.cat([wrong(model, attack(x, y), y) for x, y in batches]).float().mean())
    return [float(error) for error in errors]


def our_errors(model: nn.Module, images: Tensor, labels: Tensor) -> list[float]:
    results = compare(
        model, (images, labels), "pgd", eps=RADII, batch_size=BATCH, device="cpu", progress=False
    )
    return list(results.summary.query("study == 'pgd' and metric == 'error'").value)


def measure(name: str, count: int, data: str) -> None:
    work = model_and_images(name, data, count)
    ours, our_time = timed(lambda: our_errors(*work))
    theirs, their_time = timed(lambda: peer_errors(*work))
    print(f"{name}, {count} images: {their_time / our_time:.2f}× torchattacks")
    for who, seconds, errors in (("brittle", our_time, ours), ("torchattacks", their_time, theirs)):
        print(f"  {who:<13}{seconds:7.1f} s   error", *(f"{e:6.1%}" for e in errors), flush=True)


if __name__ == "__main__":
    given = arguments(__doc__, list(WORK))
    for key in given.only:
        measure(*WORK[key], given.data)
