"""Noise, drawn apart for every channel of every pixel."""

import torch
from torch import Tensor

from brittle.distortions.corruptions.randomness import Generators, normal_like, uniform_like


def gaussian_noise(pixels: Tensor, severity: int, generators: Generators) -> Tensor:
    deviation = (0.08, 0.12, 0.18, 0.26, 0.38)[severity - 1]
    return pixels + deviation * normal_like(pixels, generators)


def shot_noise(pixels: Tensor, severity: int, generators: Generators) -> Tensor:
    """Poisson counts by inversion, which can stop at white: any more would be clipped."""
    white = (60, 25, 12, 5, 3)[severity - 1]
    rate = white * pixels
    chance = torch.exp(-rate)
    remainder = uniform_like(pixels, generators)
    photons = torch.zeros_like(pixels)
    for count in range(1, white + 1):
        remainder -= chance
        photons += remainder.ceil()  # 1 until the draw is used up, then 0
        chance.mul_(rate).div_(count)
    return photons / white


def impulse_noise(pixels: Tensor, severity: int, generators: Generators) -> Tensor:
    share = (0.03, 0.06, 0.09, 0.17, 0.27)[severity - 1]
    draws = uniform_like(pixels, generators)
    return torch.where(draws < share, (draws < share / 2).to(pixels), pixels)


def speckle_noise(pixels: Tensor, severity: int, generators: Generators) -> Tensor:
    deviation = (0.15, 0.2, 0.35, 0.45, 0.6)[severity - 1]
    return pixels + deviation * pixels * normal_like(pixels, generators)
