"""The ImageNet-C corruptions, as the released set was made.

Hendrycks and Dietterich, "Benchmarking Neural Network Robustness to Common Corruptions and
Perturbations", 2019. Lengths are in pixels, and were chosen for images of 224 × 224.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from brittle.core.errors import BrittleError, did_you_mean
from brittle.distortions.corruptions import blur, digital, elastic, noise, spatter, weather
from brittle.distortions.corruptions.eight_bit import levels_below, through_jpeg
from brittle.distortions.corruptions.randomness import Generators

# It returns pixels, or grey levels as bytes if it works on those.
Corruption = Callable[[Tensor, int, Generators], Tensor]

CORRUPTIONS: dict[str, Corruption] = {
    "gaussian_noise": noise.gaussian_noise,
    "shot_noise": noise.shot_noise,
    "impulse_noise": noise.impulse_noise,
    "defocus_blur": blur.defocus_blur,
    "glass_blur": blur.glass_blur,
    "motion_blur": blur.motion_blur,
    "zoom_blur": blur.zoom_blur,
    "snow": weather.snow,
    "frost": weather.frost,
    "fog": weather.fog,
    "brightness": digital.brightness,
    "contrast": digital.contrast,
    "elastic_transform": elastic.elastic_transform,
    "pixelate": digital.pixelate,
    "jpeg_compression": digital.jpeg_compression,
    "speckle_noise": noise.speckle_noise,
    "gaussian_blur": blur.gaussian_blur,
    "spatter": spatter.spatter,
    "saturate": digital.saturate,
}

_RELEASED_QUALITY = 85
# These bound the working memory. Rows count too, as fog needs a whole map for the smallest image.
_PIXELS_AT_ONCE, _ROWS_AT_ONCE = 2**19, 128
# On a CPU, larger parts leave the cache, and their memory is paged in again at each step.
_PIXELS_PER_THREAD = 2**17


def corrupt(
    pixels: Tensor,
    name: str,
    severity: int,
    seeds: Tensor,
    frost: Sequence[Tensor] = (),
    *,
    jpeg: bool = True,
) -> Tensor:
    """N×C×H×W pixels in [0, 1], corrupted, clipped, cut to 8 bits and passed through JPEG.

    A row's result depends only on its pixels and its seed. `frost` holds 3×h×w photographs of
    frost; without any, a texture is drawn. `jpeg=False` leaves out the last step.
    """
    corruptions = CORRUPTIONS | {"frost": partial(weather.frost, photographs=frost)}
    if name not in corruptions:
        raise BrittleError(f"There is no corruption {name!r}.{did_you_mean(name, corruptions)}")
    if severity not in range(1, 6):
        raise BrittleError(f"A corruption's severity is 1, 2, 3, 4 or 5, not {severity}.")
    if pixels.ndim != 4 or pixels.shape[1] not in (1, 3):
        raise BrittleError(f"Corruptions need grey or RGB images, not {tuple(pixels.shape)}.")
    if seeds.shape != pixels.shape[:1]:
        raise ValueError(f"{len(pixels)} rows need one seed each, not {tuple(seeds.shape)}")

    at_once = _rows_at_once(pixels)
    generators = [np.random.default_rng(seed) for seed in seeds.tolist()]
    pixels = pixels.detach().contiguous()
    result = pixels.new_empty(pixels.shape)
    for first in range(0, len(pixels), at_once):
        part = slice(first, first + at_once)
        corrupted = corruptions[name](pixels[part], severity, generators[part])
        levels = levels_below(corrupted) if corrupted.is_floating_point() else corrupted
        result[part].copy_(through_jpeg(levels, _RELEASED_QUALITY) if jpeg else levels).div_(255)
    return result


def _rows_at_once(pixels: Tensor) -> int:
    room = _PIXELS_AT_ONCE
    if pixels.is_cpu:
        room = min(room, _PIXELS_PER_THREAD * torch.get_num_threads())
    return min(max(room // pixels.shape[2:].numel(), 1), _ROWS_AT_ONCE)
