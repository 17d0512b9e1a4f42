"""Filters that several corruptions share.

They add weighted lines or shifted copies rather than call a convolution, whose algorithm, and so
whose rounding, may change with the batch size. Truncation and JPEG would grow that to several
grey levels.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

Taps = tuple[Tensor, Tensor]  # for each line of a result, the lines it mixes and their weights


def bell(offsets: NDArray[np.integer], sigma: float) -> NDArray[np.float64]:
    """Gaussian weights that sum to 1."""
    weights = np.exp(-0.5 * (offsets / sigma) ** 2)
    return np.asarray(weights / weights.sum())


def gaussian(pixels: Tensor, sigma: float, wrap: bool = False) -> Tensor:
    """Gaussian blur, cut at 4σ, with the edges replicated or else wrapped around."""
    height, width = pixels.shape[2:]
    rows = _mixed(_rows(pixels), _gaussian_taps(height, sigma, wrap))
    columns = _mixed(_transposed(rows.view(-1, width)), _gaussian_taps(width, sigma, wrap))
    return _images_like(pixels, _transposed(columns))


@lru_cache(32)
def _gaussian_taps(side: int, sigma: float, wrap: bool) -> Taps:
    reach = int(4 * sigma + 0.5)
    offsets = np.arange(-reach, reach + 1)
    sources = np.arange(side)[:, None] + offsets
    sources = sources % side if wrap else sources.clip(0, side - 1)
    return torch.from_numpy(sources), torch.from_numpy(np.tile(bell(offsets, sigma), (side, 1)))


def streak(pixels: Tensor, radius: int, sigma: float, degrees: Sequence[float]) -> Tensor:
    """ImageMagick's motion blur: half a Gaussian along a ray, at each row's own angle."""
    height, width = pixels.shape[2:]
    reach = 2 * radius
    steps = np.arange(reach + 1)
    weights = bell(steps, sigma).tolist()
    padded = F.pad(pixels, [reach] * 4, mode="replicate")
    blurred = torch.zeros_like(pixels)
    for total, image, angle in zip(blurred, padded, np.radians(degrees), strict=True):
        corners = reach + np.ceil(np.outer(steps, (np.sin(angle), np.cos(angle))) - 0.5)
        for (top, left), weight in zip(corners.astype(int).tolist(), weights, strict=True):
            total.add_(image[:, top : top + height, left : left + width], alpha=weight)
    return blurred


def zooms(pixels: Tensor, factors: Iterable[float]) -> Iterator[Tensor]:
    """For each factor, the middle of each image, enlarged bilinearly to fill it."""
    height, width = pixels.shape[2:]
    columns = _transposed(_rows(pixels).view(-1, width))
    for factor in factors:
        rows = _transposed(_mixed(columns, _zoom_taps(width, factor))).view(height, -1)
        yield _images_like(pixels, _mixed(rows, _zoom_taps(height, factor)))


@lru_cache(128)
def _zoom_taps(side: int, factor: float) -> Taps:
    kept = math.ceil(side / factor)
    enlarged = round(kept * factor)
    shown = (enlarged - side) // 2 + np.arange(side, dtype=np.float32)
    places = shown * np.float32((kept - 1) / max(enlarged - 1, 1))
    share, before = np.modf(places)
    # The later line comes first, so that the sum rounds as `F.interpolate`'s does.
    sources = (side - kept) // 2 + np.minimum(before.astype(int)[:, None] + (1, 0), kept - 1)
    return torch.from_numpy(sources), torch.from_numpy(np.column_stack([share, 1 - share]))


def _rows(pixels: Tensor) -> Tensor:
    """A matrix whose line y holds row y of every channel of every image."""
    return pixels.permute(2, 0, 1, 3).contiguous().flatten(1)


def _images_like(pixels: Tensor, rows: Tensor) -> Tensor:
    count, channels, height, width = pixels.shape
    return rows.view(height, count, channels, width).permute(1, 2, 0, 3)


def _mixed(lines: Tensor, taps: Taps) -> Tensor:
    """Weighted sums of a matrix's lines, in one pass however many lines a sum has."""
    sources, weights = taps[0].to(lines.device), taps[1].to(lines)
    return F.embedding_bag(sources, lines, mode="sum", per_sample_weights=weights)


def _transposed(matrix: Tensor) -> Tensor:
    """`matrix.T.contiguous()`, by a channels-last kernel that is three times as fast on a CPU."""
    if matrix.device.type == "mps":  # which lacks that kernel
        return matrix.T.contiguous()
    channels = matrix.view(1, 1, 1, -1).permute(0, 3, 1, 2)
    return F.channel_shuffle(channels, len(matrix)).view(-1, len(matrix))


def grey(pixels: Tensor) -> Tensor:
    if pixels.shape[1] == 1:
        return pixels
    red, green, blue = pixels.chunk(3, dim=1)
    return 0.299 * red + 0.587 * green + 0.114 * blue


def colours_like(pixels: Tensor, colours: Tensor) -> Tensor:
    """Move RGB `colours` to the pixels' device, and make them grey if the pixels are grey."""
    colours = colours.to(pixels)
    return grey(colours) if pixels.shape[1] == 1 else colours
