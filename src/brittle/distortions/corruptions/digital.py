"""Changes of tone, colour and resolution. None is random."""

import torch
from PIL import Image
from torch import Tensor

from brittle.distortions.corruptions.eight_bit import nearest_levels, through_jpeg, through_pillow
from brittle.distortions.corruptions.randomness import Generators


def brightness(pixels: Tensor, severity: int, _: Generators) -> Tensor:
    """Raises HSV's value. With hue and saturation fixed, that scales all channels alike."""
    lift = (0.1, 0.2, 0.3, 0.4, 0.5)[severity - 1]
    value = pixels.amax(1, keepdim=True)
    shares = (pixels / value).nan_to_num_(1)  # black turns grey
    return shares.mul_((value + lift).clamp_max_(1))


def saturate(pixels: Tensor, severity: int, _: Generators) -> Tensor:
    """Changes HSV's saturation, which scales each channel's gap to the brightest."""
    gain, lift = ((0.3, 0), (0.1, 0), (2, 0), (5, 0.1), (20, 0.2))[severity - 1]
    if pixels.shape[1] == 1:
        return pixels
    value = pixels.amax(1, keepdim=True)
    chroma = value - pixels.amin(1, keepdim=True)
    saturation = torch.where(chroma > 0, chroma / value, 0)
    red = pixels.new_tensor([0, 1, 1]).view(3, 1, 1)  # the hue that HSV gives to grey
    gaps = torch.where(chroma > 0, (value - pixels) / chroma, red)
    return value * (1 - (gain * saturation + lift).clamp_max(1) * gaps)


def contrast(pixels: Tensor, severity: int, _: Generators) -> Tensor:
    gain = (0.4, 0.3, 0.2, 0.1, 0.05)[severity - 1]
    # Axis by axis: one long sum is split among threads, differently for each batch size.
    mean = pixels.mean(3, keepdim=True).mean(2, keepdim=True)
    return (pixels - mean).mul_(gain).add_(mean)


def pixelate(pixels: Tensor, severity: int, _: Generators) -> Tensor:
    scale = (0.6, 0.5, 0.4, 0.3, 0.25)[severity - 1]
    height, width = (max(int(side * scale), 1) for side in pixels.shape[2:])
    small, box = (width, height), Image.Resampling.BOX
    levels = nearest_levels(pixels)
    return through_pillow(levels, lambda image: image.resize(small, box).resize(image.size, box))


def jpeg_compression(pixels: Tensor, severity: int, _: Generators) -> Tensor:
    return through_jpeg(nearest_levels(pixels), (25, 18, 15, 10, 7)[severity - 1])
