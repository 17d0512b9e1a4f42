"""The Boundary attack on a CPU, against Foolbox's at the same number of steps and so of queries."""

import foolbox
import torch
from digits import robust_digits
from harness import RESNET_18, Peer, Work, arguments, model_and_images
from white_box import race


def with_foolbox(steps: int) -> Peer:
    def run(*work: torch.nn.Module | torch.Tensor) -> torch.Tensor:
        model, images, labels = work
        wrapped = foolbox.PyTorchModel(model, (0, 1), device="cpu")
        torch.manual_seed(0)
        with torch.no_grad():
            return foolbox.attacks.BoundaryAttack(steps=steps).run(wrapped, images, labels)

    return run


def measure(title: str, work: Work, steps: int) -> None:
    peers = {"foolbox": with_foolbox(steps)}
    race(f"{title}, {steps} steps", work, "boundary", peers, settings={"boundary.steps": steps})


if __name__ == "__main__":
    given = arguments(__doc__, ["digits", "resnet18"])
    if "digits" in given.only:
        measure("Boundary, digits", robust_digits(50), 25_000)
    if "resnet18" in given.only:
        measure("Boundary, ResNet-18", model_and_images(RESNET_18, given.data, 8), 2000)
