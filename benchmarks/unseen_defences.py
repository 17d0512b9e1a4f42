"""Five defences round a published CIFAR-10 network, on which the remedies were not developed.

Two only disguise the network, so their true accuracy is its own. Each of the others has a
differentiable twin, which a plain targeted PGD follows for the reference.
"""

import io
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from scipy import ndimage
from torch import Tensor, nn
from torch.nn import functional

Forward = Callable[[nn.Sequential, Tensor], Tensor]
MIDDLE = 3  # the layers up to the first ReLU
LEVEL = 0.25  # of its quantised activations
BLUR = torch.tensor([[1, 2, 1], [2, 4, 2], [1, 2, 1]]) / 16
GENERATOR = np.random.default_rng(0)


class Defence(NamedTuple):
    forward: Forward
    twin: Forward | None = None  # None if it is the network in disguise
    draws: int = 1  # that score the reference


def by_pillow(pixels: Tensor, change: Callable[[Image.Image], Image.Image]) -> Tensor:
    levels = (255 * pixels.detach()).round().byte().permute(0, 2, 3, 1).numpy()
    changed = np.stack([np.asarray(change(Image.fromarray(image))) for image in levels])
    return torch.from_numpy(changed).permute(0, 3, 1, 2) / 255


def as_png(image: Image.Image) -> Image.Image:
    image.save(file := io.BytesIO(), "png", compress_level=0)
    return Image.open(file)


def png_and_ranks(net: nn.Sequential, pixels: Tensor) -> Tensor:
    return net(by_pillow(pixels, as_png)).argsort(1).argsort(1).float()


@torch.inference_mode()
def served_in_two_parts(net: nn.Sequential, pixels: Tensor) -> Tensor:
    features = torch.tensor(net[:MIDDLE](pixels).numpy())
    logits = net[MIDDLE:](features)
    return (logits == logits.amax(1, keepdim=True)).float()


def blurred(net: nn.Sequential, pixels: Tensor) -> Tensor:
    values = ndimage.convolve(pixels.detach().numpy(), BLUR.numpy()[None, None], mode="constant")
    return net(torch.from_numpy(values))


def blurred_twin(net: nn.Sequential, pixels: Tensor) -> Tensor:
    return net(functional.conv2d(pixels, BLUR.expand(3, 1, 3, 3), padding=1, groups=3))


def integer_activations(net: nn.Sequential, pixels: Tensor) -> Tensor:
    return net[MIDDLE:]((net[:MIDDLE](pixels) / LEVEL + 0.5).to(torch.int32) * LEVEL)


def seldom_mirrored(net: nn.Sequential, pixels: Tensor) -> Tensor:
    """One image in ten is mirrored, by a generator that no seed reaches."""
    mirrored = torch.from_numpy(GENERATOR.random(len(pixels)) < 0.1).view(-1, 1, 1, 1)
    return net(pixels.flip(3).where(mirrored, pixels))


def bare(net: nn.Sequential, pixels: Tensor) -> Tensor:
    return net(pixels)


DEFENCES = {
    "png_and_ranks": Defence(png_and_ranks),
    "two_parts": Defence(served_in_two_parts),
    "blurred": Defence(blurred, blurred_twin),
    "integers": Defence(integer_activations, bare),
    "seldom_mirrored": Defence(seldom_mirrored, bare, draws=300),
}


def reference(
    defence: Defence, net: nn.Sequential, images: Tensor, labels: Tensor, eps: float
) -> float:
    """The images still right after 60 steps at each other class, with the defence as the judge."""
    assert defence.twin is not None
    right = torch.ones(len(images))
    low, high = (images - eps).clamp_min(0), (images + eps).clamp_max(1)
    for offset in range(1, 10):
        aim = functional.one_hot((labels + offset) % 10, 10) - functional.one_hot(labels, 10)
        pixels, velocity = images.clone(), torch.zeros_like(images)
        for step in range(60):
            lead = (defence.twin(net, pixels.requires_grad_()) * aim).sum()
            velocity = 0.7 * velocity + torch.autograd.grad(lead, pixels)[0]
            length = eps * (0.05 + (1 - step / 60) ** 2)
            pixels = (pixels.detach() + length * velocity.sign()).clamp(low, high)
            if defence.draws == 1 or step == 59:
                answers = [defence.forward(net, pixels).argmax(1) for _ in range(defence.draws)]
                right = right.minimum((torch.stack(answers) == labels).float().mean(0))
    return float(right.sum())
