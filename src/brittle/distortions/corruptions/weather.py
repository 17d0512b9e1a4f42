"""Snow, frost and fog."""

from collections.abc import Sequence

import torch
from torch import Tensor

from brittle.distortions.corruptions.eight_bit import truncate
from brittle.distortions.corruptions.filters import colours_like, grey, streak, zooms
from brittle.distortions.corruptions.ice import drawn_frost, photographed_frost
from brittle.distortions.corruptions.randomness import Generators, normal_like, uniform_like

_FOG_SIDE = 256


def snow(pixels: Tensor, severity: int, generators: Generators) -> Tensor:
    mean, flake_size, threshold, radius, sigma, kept = (
        (0.1, 3, 0.5, 10, 4, 0.8),
        (0.2, 2, 0.5, 12, 4, 0.7),
        (0.55, 4, 0.9, 12, 8, 0.7),
        (0.55, 4.5, 0.85, 12, 8, 0.65),
        (0.55, 2.5, 0.85, 12, 12, 0.55),
    )[severity - 1]
    (field,) = zooms(mean + 0.3 * normal_like(pixels[:, :1], generators), [flake_size])
    flakes = truncate(field * (field >= threshold))
    falling = streak(flakes, radius, sigma, [g.uniform(-135, -45) for g in generators])
    whitened = pixels.maximum(1.5 * grey(pixels) + 0.5)
    return kept * pixels + (1 - kept) * whitened + (falling + falling.flip(2, 3))


def frost(
    pixels: Tensor, severity: int, generators: Generators, photographs: Sequence[Tensor] = ()
) -> Tensor:
    kept, added = ((1, 0.4), (0.8, 0.6), (0.7, 0.7), (0.65, 0.7), (0.6, 0.75))[severity - 1]
    height, width = pixels.shape[2:]
    if len(photographs):
        panes = [photographed_frost(photographs, height, width, g) for g in generators]
    else:
        panes = [drawn_frost(height, width, g) for g in generators]
    return kept * pixels + added * colours_like(pixels, torch.stack(panes))


def fog(pixels: Tensor, severity: int, generators: Generators) -> Tensor:
    density, decay = ((1.5, 2), (2, 2), (2.5, 1.7), (2.5, 1.5), (3, 1.4))[severity - 1]
    count, _, height, width = pixels.shape
    jitter = 2 * uniform_like(pixels.new_empty(count, 1, _FOG_SIDE, _FOG_SIDE), generators) - 1
    # The map wraps around, so its copies cover a larger image with no seam.
    copies = [-(-side // _FOG_SIDE) for side in (height, width)]
    cloud = _diamond_square(jitter, decay).tile(copies)[:, :, :height, :width]
    peak = pixels.amax((1, 2, 3), keepdim=True)
    return (pixels + density * cloud) * (peak / (peak + density))


def _diamond_square(jitter: Tensor, decay: float) -> Tensor:
    """Fractal maps from 0 to 1. Each new point is the mean of four neighbours, plus its jitter."""
    heights = torch.zeros_like(jitter)
    step, amplitude = jitter.shape[-1], 1.0

    def fill(top: int, left: int, neighbours: Tensor) -> Tensor:
        points = ..., slice(top, None, step), slice(left, None, step)
        heights[points] = neighbours / 4 + amplitude * jitter[points]
        return heights[points]

    while half := step // 2:
        corners = heights[..., ::step, ::step]
        across, down = corners + corners.roll(-1, 3), corners + corners.roll(-1, 2)
        centres = fill(half, half, across + across.roll(-1, 2))
        fill(0, half, across + centres + centres.roll(1, 2))
        fill(half, 0, down + centres + centres.roll(1, 3))
        step, amplitude = half, amplitude / decay**2

    heights -= heights.amin((2, 3), keepdim=True)
    return heights / heights.amax((2, 3), keepdim=True)
