"""The elastic transform: a random affine warp, then a smooth random displacement."""

from functools import lru_cache

import numpy as np
import scipy
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from brittle.distortions.corruptions.filters import bell
from brittle.distortions.corruptions.randomness import Generators, stack_like

_UNIT = 244  # not 224: the released set was made with this slip
_STRENGTHS = (
    (2, 0.7, 0.1),
    (2, 0.08, 0.2),
    (0.05, 0.01, 0.02),
    (0.07, 0.01, 0.02),
    (0.12, 0.01, 0.02),
)


def elastic_transform(pixels: Tensor, severity: int, generators: Generators) -> Tensor:
    gain, sigma, shift = (_UNIT * share for share in _STRENGTHS[severity - 1])
    height, width = pixels.shape[2:]
    x = torch.arange(width).to(pixels)
    y = torch.arange(height).to(pixels)[:, None]

    maps = stack_like(pixels, (_affine_map(height, width, shift, g) for g in generators))
    per_x, per_y, origin = maps[..., None, None].unbind(1)
    warped = _sample(pixels, (per_x * x + per_y * y).add_(origin), repeat_edge=False)

    damping = _plane_damping(height, width, sigma)
    places = stack_like(pixels, (_smooth_noise(damping, g) for g in generators)).mul_(gain)
    places[:, 0] += x
    places[:, 1] += y
    return _sample(warped, places, repeat_edge=True)


def _affine_map(
    height: int, width: int, shift: float, generator: np.random.Generator
) -> NDArray[np.floating]:
    """The 3×2 matrix that takes a result's (x, y, 1) to its place in the image.

    It moves three corners of a central square. The square and its moves scale with the image,
    as moves made for 224 pixels would turn a small square inside out.
    """
    side = min(height, width)
    half_square = max(side // 3, 1)
    corners = (width // 2, height // 2) + half_square * np.array([(1, 1), (1, -1), (-1, -1)])
    moved = corners + generator.uniform(-shift, shift, (3, 2)) * side / 224
    return np.linalg.solve(np.column_stack([moved, np.ones(3)]), corners)


@lru_cache(3)
def _plane_damping(height: int, width: int, sigma: float) -> NDArray[np.float32]:
    return np.outer(_damping(height, sigma), _damping(width, sigma)).astype(np.float32)


def _damping(side: int, sigma: float) -> NDArray[np.float64]:
    """What a Gaussian blur, cut at 3σ and with reflected edges, leaves of each cosine wave."""
    reach = int(3 * sigma + 0.5)
    offsets = np.arange(-reach, reach + 1)
    # The reflected line repeats after two sides, so the kernel wraps around at that length.
    wrapped = np.bincount(offsets % (2 * side), bell(offsets, sigma), 2 * side)
    return np.asarray(scipy.fft.rfft(wrapped).real[:side])


def _smooth_noise(
    damping: NDArray[np.float32], generator: np.random.Generator
) -> NDArray[np.float32]:
    """Two planes of blurred noise. The kernel has up to 1,025 taps, too many to apply directly."""
    noise = generator.uniform(-1, 1, (2, *damping.shape)).astype(np.float32)
    waves = scipy.fft.dctn(noise, axes=(1, 2), overwrite_x=True)
    waves *= damping
    return np.asarray(scipy.fft.idctn(waves, axes=(1, 2), overwrite_x=True))


def _sample(pixels: Tensor, places: Tensor, repeat_edge: bool) -> Tensor:
    """Bilinear samples at N×2×H×W places, x first. Edges reflect as cba|abc or else as cb|abc."""
    height, width = pixels.shape[2:]
    sides = pixels.new_tensor([width, height]).view(2, 1, 1)
    spans = sides if repeat_edge else (sides - 1).clamp_min(1)
    grid = (2 * places).sub_(sides - 1).div_(spans).permute(0, 2, 3, 1)
    return F.grid_sample(pixels, grid, padding_mode="reflection", align_corners=not repeat_edge)
