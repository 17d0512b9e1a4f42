"""Defocus, glass, motion, zoom and Gaussian blur."""

from functools import lru_cache

import numpy as np
import scipy
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from brittle.distortions.corruptions.eight_bit import truncate
from brittle.distortions.corruptions.filters import gaussian, streak, zooms
from brittle.distortions.corruptions.randomness import Generators


def defocus_blur(pixels: Tensor, severity: int, _: Generators) -> Tensor:
    radius, softness = ((3, 0.1), (4, 0.5), (6, 0.5), (8, 0.5), (10, 0.5))[severity - 1]
    reach = max(radius, 8)
    height, width = pixels.shape[2:]
    padded = _mirrored(pixels, reach)
    size = tuple(scipy.fft.next_fast_len(side, real=True) for side in padded.shape[2:])
    response = _disc_response(radius, softness, reach, size, pixels.dtype).to(pixels.device)
    # Image by image, since a batched transform may round differently.
    spectra = (torch.fft.rfft2(image, size) * response for image in padded)
    wrapped = torch.stack([torch.fft.irfft2(spectrum, size) for spectrum in spectra])
    return wrapped.narrow(2, 2 * reach, height).narrow(3, 2 * reach, width)


@lru_cache(5)
def _disc_response(
    radius: int, softness: float, reach: int, size: tuple[int, ...], dtype: torch.dtype
) -> Tensor:
    kernel = torch.from_numpy(_soft_disc(radius, softness, reach)).to(dtype)
    response: Tensor = torch.fft.rfft2(kernel, size)
    return response


def _soft_disc(radius: int, softness: float, reach: int) -> NDArray[np.float64]:
    """The defocus kernel. As in ImageNet-C, mirrored edges make the two widest sum to 1.01."""
    rows, columns = np.ogrid[-reach : reach + 1, -reach : reach + 1]
    disc = rows**2 + columns**2 <= radius**2
    smoothing = 1 if radius <= 8 else 2
    return np.asarray(
        scipy.ndimage.gaussian_filter(disc / disc.sum(), softness, mode="mirror", radius=smoothing)
    )


def _mirrored(pixels: Tensor, reach: int) -> Tensor:
    if reach < min(pixels.shape[2:]):  # torch reflects only once
        return F.pad(pixels, [reach] * 4, mode="reflect")
    rows, columns = (np.pad(range(side), reach, "reflect").tolist() for side in pixels.shape[2:])
    return pixels[:, :, rows][:, :, :, columns]


def glass_blur(pixels: Tensor, severity: int, generators: Generators) -> Tensor:
    strengths = (0.7, 1, 2), (0.9, 2, 1), (1, 2, 3), (1.1, 3, 2), (1.5, 4, 2)
    sigma, reach, sweeps = strengths[severity - 1]
    height, width = pixels.shape[2:]
    flat = truncate(gaussian(pixels, sigma)).flatten(2)
    for _ in range(sweeps):
        jumps = np.stack([_jumps(height, width, reach, g) for g in generators])
        sources = _sweep(torch.from_numpy(jumps).to(pixels.device))
        flat = flat.gather(2, sources[:, None].expand_as(flat))
    return gaussian(flat.view_as(pixels), sigma)


def _jumps(
    height: int, width: int, reach: int, generator: np.random.Generator
) -> NDArray[np.int32]:
    """The offset, in the flattened image, of the neighbour that each inner pixel copies."""
    down, right = generator.integers(-reach, reach, (2, height, width), np.int32)
    jumps: NDArray[np.int32] = down * width + right
    for lines in (jumps, jumps.T):
        lines[: reach + 1] = lines[max(len(lines) + 1 - reach, 0) :] = 0
    return jumps.ravel()


def _sweep(jumps: Tensor) -> Tensor:
    """Where each pixel's value comes from, after one sweep from the last pixel to the first.

    Each inner pixel copies the neighbour at its jump (the released code meant to swap them).
    A later neighbour has been overwritten by then, so copies form chains. Following every link
    twice over halves all the chains at once, and a few rounds replace the loop over pixels.
    """
    own = torch.arange(jumps.shape[1], dtype=jumps.dtype, device=jumps.device)
    ends = (own + jumps.clamp_min(0)).long()
    while not torch.equal(further := ends.gather(1, ends), ends):
        ends = further
    return (own + jumps).gather(1, ends).long()


def motion_blur(pixels: Tensor, severity: int, generators: Generators) -> Tensor:
    radius, sigma = ((10, 3), (15, 5), (15, 8), (15, 12), (20, 15))[severity - 1]
    return streak(pixels, radius, sigma, [g.uniform(-45, 45) for g in generators])


def zoom_blur(pixels: Tensor, severity: int, _: Generators) -> Tensor:
    step, count = ((0.01, 12), (0.01, 16), (0.02, 11), (0.02, 13), (0.03, 11))[severity - 1]
    total = 2 * pixels  # the image, and its zoom by 1
    for layer in zooms(pixels, (1 + index * step for index in range(1, count))):
        total += layer
    return total.div_(count + 1)


def gaussian_blur(pixels: Tensor, severity: int, _: Generators) -> Tensor:
    return gaussian(pixels, (1, 2, 3, 4, 6)[severity - 1])
