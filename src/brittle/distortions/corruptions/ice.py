"""The pane of frost that is laid over an image: part of a photograph, or a drawing."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from brittle.distortions.corruptions.filters import gaussian

# The mean colour and the deviation of 224-pixel crops of the released set's five photographs.
_PANES = (
    ((0.29, 0.57, 0.64), 0.06),
    ((0.79, 0.80, 0.84), 0.08),
    ((0.78, 0.80, 0.84), 0.08),
    ((0.57, 0.63, 0.68), 0.10),
    ((0.39, 0.44, 0.48), 0.13),
)
# Weights of the layers, which share that deviation among scales much as the photographs do.
_CRYSTALS, _GRAIN, _PATCHES = 0.8, 0.35, 0.55

_PIXELS_PER_FEATHER = 500
_LONGEST_STEM = 80
_BARBS = 12
_PATCH_SIDE = 48


def photographed_frost(
    photographs: Sequence[Tensor], height: int, width: int, generator: np.random.Generator
) -> Tensor:
    """A random crop of a random photograph, which is enlarged first if it is too small."""
    photograph = photographs[int(generator.integers(len(photographs)))]
    scale = max(height / photograph.shape[1], width / photograph.shape[2])
    if scale > 1:
        size = [math.ceil(side * scale) for side in photograph.shape[1:]]
        photograph = F.interpolate(photograph[None], size, mode="bicubic")[0].clamp(0, 1)
    top = int(generator.integers(photograph.shape[1] - height + 1))
    left = int(generator.integers(photograph.shape[2] - width + 1))
    return photograph[:, top : top + height, left : left + width]


def drawn_frost(height: int, width: int, generator: np.random.Generator) -> Tensor:
    """Feathers of ice on a grainy, unevenly lit pane."""
    colour, deviation = _PANES[generator.integers(len(_PANES))]
    texture = (
        _CRYSTALS * _standardised(_feathers(height, width, generator))
        + _GRAIN * generator.standard_normal((height, width), np.float32)
        + _PATCHES * _patches(height, width, generator)
    )
    return (torch.tensor(colour).view(3, 1, 1) + deviation * torch.from_numpy(texture)).clamp_(0, 1)


def _feathers(height: int, width: int, generator: np.random.Generator) -> NDArray[np.float32]:
    """Stems with barbs at 60°, as ice grows. Points and directions are complex numbers."""
    count = math.ceil(height * width / _PIXELS_PER_FEATHER)
    roots = generator.uniform(0, width, (count, 1)) + 1j * generator.uniform(0, height, (count, 1))
    headings = np.exp(2j * np.pi * generator.random((count, 1)))
    stems = _LONGEST_STEM * generator.uniform(0.25, 1, (count, 1)) * headings
    along = generator.random((count, _BARBS))
    turns = np.exp(1j * np.pi / 3 * generator.choice((-1, 1), along.shape))
    barbs = 0.35 * (1 - along) * stems * turns

    starts = np.hstack([roots, roots + along * stems]).ravel()
    strokes = np.hstack([stems, barbs]).ravel()
    dots = np.ceil(np.abs(strokes)).astype(int)
    stroke = np.repeat(np.arange(len(dots)), dots)
    travelled = np.arange(len(stroke)) - (dots.cumsum() - dots)[stroke]
    points = starts[stroke] + travelled * (strokes / dots)[stroke]

    # A feather that leaves the pane enters at the other side, so the edges are as dense.
    rows, columns = np.floor(points.imag).astype(int), np.floor(points.real).astype(int)
    shine = generator.uniform(0.2, 1, count).repeat(1 + _BARBS)[stroke]
    ink = np.bincount(rows % height * width + columns % width, shine, height * width)
    canvas = torch.from_numpy(ink).float().view(1, 1, height, width)
    return gaussian(canvas, 0.7, wrap=True)[0, 0].numpy()


def _patches(height: int, width: int, generator: np.random.Generator) -> NDArray[np.float32]:
    down, across = (_bicubic(side // _PATCH_SIDE + 2, side) for side in (height, width))
    coarse = generator.standard_normal((down.shape[1], across.shape[1]), np.float32)
    return (down @ torch.from_numpy(coarse) @ across.T).numpy()


@lru_cache(2)
def _bicubic(knots: int, side: int) -> Tensor:
    """The side × knots matrix that enlarges a line bicubically."""
    identity = torch.eye(knots, dtype=torch.float32)
    return F.interpolate(identity[None, None], (side, knots), mode="bicubic")[0, 0]


def _standardised(layer: NDArray[np.float32]) -> NDArray[np.float32]:
    return np.asarray((layer - layer.mean()) / (layer.std() or 1))
