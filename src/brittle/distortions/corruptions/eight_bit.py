"""The steps that work on 8-bit images."""

from collections.abc import Callable
from io import BytesIO

import numpy as np
import torch
from PIL import Image
from torch import Tensor

# In grey levels. Without it, rounding error would drop a value that should be whole by a level.
_SLACK = 1e-3


def truncate(pixels: Tensor) -> Tensor:
    """Clip the pixels, and round them down to a multiple of 1/255."""
    return _unrounded_levels(pixels).floor_().div_(255)


def levels_below(pixels: Tensor) -> Tensor:
    """The bytes of `truncate`'s result."""
    return _bytes(_unrounded_levels(pixels))


def nearest_levels(pixels: Tensor) -> Tensor:
    return _bytes(pixels.mul(255).round_().clamp_(0, 255))


def _unrounded_levels(pixels: Tensor) -> Tensor:
    return pixels.mul(255).add_(_SLACK).clamp_(0, 255)


def _bytes(levels: Tensor) -> Tensor:
    if levels.is_cpu:  # NumPy's cast is several times as fast
        return torch.from_numpy(levels.numpy().astype(np.uint8))
    return levels.byte()


def through_pillow(levels: Tensor, change: Callable[[Image.Image], Image.Image]) -> Tensor:
    """Apply to each image of bytes a Pillow operation that keeps its size and mode."""
    size = levels.shape[3], levels.shape[2]
    mode = "L" if levels.shape[1] == 1 else "RGB"
    changed = bytearray()
    for planes in levels.contiguous().cpu().numpy():
        image = change(Image.merge(mode, [Image.frombuffer("L", size, plane) for plane in planes]))
        for band in mode:
            changed += image.tobytes("raw", band)
    return torch.frombuffer(changed, dtype=torch.uint8).view(levels.shape).to(levels.device)


def through_jpeg(levels: Tensor, quality: int) -> Tensor:
    def save_and_decode(image: Image.Image) -> Image.Image:
        file = BytesIO()
        image.save(file, "JPEG", quality=quality)
        # The size and mode are known, so this spares `Image.open` parsing the header in Python.
        return Image.frombytes(image.mode, image.size, file.getvalue(), "jpeg", image.mode, "")

    return through_pillow(levels, save_and_decode)
