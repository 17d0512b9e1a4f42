"""Frequency filters and Fourier noise, after Yin et al., "A Fourier Perspective", 2019."""

import torch
from torch import Tensor

from brittle.distortions.spectrum import mask


def filtered(pixels: Tensor, kind: str, bandwidth: int) -> Tensor:
    kept = mask(kind, bandwidth, *pixels.shape[2:])
    if kept.all():
        return pixels
    spectrum = torch.fft.fft2(pixels) * torch.from_numpy(kept).to(pixels.device)
    result: Tensor = torch.fft.ifft2(spectrum).real
    return result.clamp(0, 1)


def with_wave(pixels: Tensor, down: int, across: int, strength: float, seeds: Tensor) -> Tensor:
    """Adds a wave of L2 norm `strength` to each channel, signed by a bit of the seed."""
    _, channels, height, width = pixels.shape
    rows, columns = (torch.arange(n, dtype=torch.float64) / n for n in (height, width))
    phase = 2 * torch.pi * (down * rows[:, None] + across * columns) + torch.pi / 4
    wave: Tensor = ((2 / (height * width)) ** 0.5 * phase.cos()).to(pixels)
    signs: Tensor = 2 * (seeds[:, None] >> torch.arange(channels, device=seeds.device) & 1) - 1
    return (pixels + strength * signs[:, :, None, None] * wave).clamp(0, 1)
