"""Noise, drawn apart for every channel of every pixel."""

from functools import cache

import torch
from torch import Tensor

from brittle.distortions.corruptions.randomness import Generators, normal_like, uniform_like

_CELLS = 512  # along each side of the table of photons
_UNSETTLED = -1


def gaussian_noise(pixels: Tensor, severity: int, generators: Generators) -> Tensor:
    deviation = (0.08, 0.12, 0.18, 0.26, 0.38)[severity - 1]
    return normal_like(pixels, generators).mul_(deviation).add_(pixels)


def shot_noise(pixels: Tensor, severity: int, generators: Generators) -> Tensor:
    """Poisson counts: most are looked up, and those near a step of the table are worked out."""
    white = (60, 25, 12, 5, 3)[severity - 1]
    values, draws = pixels.flatten(), uniform_like(pixels, generators).flatten()
    if white < 20:  # so few steps cost less than the table
        return _photons(values, draws, white).div_(white).view_as(pixels)
    rows, columns = ((_CELLS * axis).int().clamp_(0, _CELLS - 1) for axis in (values, draws))
    cells = columns.add_(rows, alpha=_CELLS)
    counts = _photon_table(white).to(pixels.device).index_select(0, cells)
    unsettled = (counts == _UNSETTLED).nonzero()[:, 0]
    photons = counts.to(pixels)
    photons[unsettled] = _photons(values[unsettled], draws[unsettled], white)
    return photons.div_(white).view_as(pixels)


def _photons(values: Tensor, draws: Tensor, white: int) -> Tensor:
    """Counts by inversion, which can stop at white: any more would be clipped."""
    rate = white * values
    chance = torch.exp(-rate)
    remainder = draws.clone()
    photons = torch.zeros_like(values)
    for count in range(1, white + 1):
        remainder -= chance
        photons += remainder.ceil()  # 1 until the draw is used up, then 0
        chance.mul_(rate).div_(count)
    return photons


@cache
def _photon_table(white: int) -> Tensor:
    """The count in each cell of values by draws. It rises with both, so two corners settle it."""
    edges = torch.linspace(0, 1, _CELLS + 1, dtype=torch.float32, device="cpu")
    values, draws = torch.meshgrid(edges, edges, indexing="ij")
    corners = _photons(values, draws, white).to(torch.int8)
    least, most = corners[:-1, :-1], corners[1:, 1:]
    return torch.where(least == most, least, _UNSETTLED).flatten()


def impulse_noise(pixels: Tensor, severity: int, generators: Generators) -> Tensor:
    share = (0.03, 0.06, 0.09, 0.17, 0.27)[severity - 1]
    draws = uniform_like(pixels, generators)
    # Compared in place, which gives floats: on a CPU, masks and `where` are several times slower.
    spared, white = draws.clone().ge_(share), draws.lt_(share / 2)
    return white.addcmul_(spared, pixels)


def speckle_noise(pixels: Tensor, severity: int, generators: Generators) -> Tensor:
    deviation = (0.15, 0.2, 0.35, 0.45, 0.6)[severity - 1]
    return pixels + deviation * pixels * normal_like(pixels, generators)
