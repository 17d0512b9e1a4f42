"""Noise, drawn apart for every channel of every pixel."""

import torch
from torch import Tensor

from brittle.distortions.corruptions.randomness import (
    Generators,
    normal_like,
    stack_like,
    uniform_like,
)


def gaussian_noise(pixels: Tensor, severity: int, generators: Generators) -> Tensor:
    deviation = (0.08, 0.12, 0.18, 0.26, 0.38)[severity - 1]
    return pixels + deviation * normal_like(pixels, generators)


def shot_noise(pixels: Tensor, severity: int, generators: Generators) -> Tensor:
    photons = (60, 25, 12, 5, 3)[severity - 1]
    rates = (photons * pixels.clamp_min(0)).cpu().numpy()
    counts = (g.poisson(rate) for g, rate in zip(generators, rates, strict=True))
    return stack_like(pixels, counts) / photons


def impulse_noise(pixels: Tensor, severity: int, generators: Generators) -> Tensor:
    share = (0.03, 0.06, 0.09, 0.17, 0.27)[severity - 1]
    draws = uniform_like(pixels, generators)
    return torch.where(draws < share, (draws < share / 2).to(pixels), pixels)


def speckle_noise(pixels: Tensor, severity: int, generators: Generators) -> Tensor:
    deviation = (0.15, 0.2, 0.35, 0.45, 0.6)[severity - 1]
    return pixels + deviation * pixels * normal_like(pixels, generators)
