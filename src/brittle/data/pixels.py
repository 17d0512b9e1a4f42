"""From a file's bytes to the run's image space."""

import io
import math
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import torch
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError
from torch import Tensor

from brittle.core import limits
from brittle.core.decoding import Decoding
from brittle.core.errors import BrittleError
from brittle.core.resizing import Resize
from brittle.data.depth import Depth
from brittle.distortions.resizing import resized

PHOTO_CROP = 0.875
ROUNDING = 1e-4  # how far outside [0, 1] a pixel may lie and still be taken for rounding
BITS_PER_SAMPLE = 258  # the TIFF tag
TOO_LARGE = f"it is larger than the limit of {limits.IMAGE_PIXELS // 10**6} megapixels"
ORIENTATION = ExifTags.Base.Orientation
AMBIGUITY = "brittle.ambiguity"  # its key in a decoded image's `info`


class Ambiguity(NamedTuple):
    """How an image may be decoded otherwise."""

    settings: set[str]  # those of `Decoding` that change it
    decoded: Callable[[Decoding], Image.Image]


def ambiguity_of(image: Image.Image | Tensor) -> Ambiguity | None:
    return None if isinstance(image, Tensor) else image.info.get(AMBIGUITY)


def decode(content: bytes) -> Image.Image:
    return view(content, Depth()).convert("RGB")


def view(content: bytes | IO[bytes], depth: Depth) -> Image.Image:
    """Decode an image file to upright 8-bit grey or RGB."""
    if not content:
        raise ValueError("the file is empty")
    stream = io.BytesIO(content) if isinstance(content, bytes) else content
    try:
        image = Image.open(stream)  # reads only the header
    except Image.DecompressionBombError:
        raise ValueError(TOO_LARGE) from None
    except UnidentifiedImageError:
        raise ValueError("not an image in a format that Pillow reads") from None
    if image.width * image.height > limits.IMAGE_PIXELS:
        raise ValueError(TOO_LARGE)
    if max(image.size) > limits.IMAGE_ASPECT * min(image.size):
        raise ValueError(f"one side is more than {limits.IMAGE_ASPECT} times the other")
    if image.tile and re.fullmatch(r"RGBA?;16[BLN]", _raw_mode(image.tile[0].args)):
        return as_viewed(_deep_colour(image, Image.open(stream), depth))
    return as_viewed(image, depth)


def _raw_mode(arguments: Any) -> str:
    return str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)


def _deep_colour(high: ImageFile.ImageFile, low: ImageFile.ImageFile, depth: Depth) -> Image.Image:
    """Scale 16-bit colour, of which Pillow keeps the high bytes: swapped, it keeps the low ones."""
    mode = _raw_mode(low.tile[0].args)
    is_big = mode[-1] == "B" or (mode[-1] == "N" and sys.byteorder == "big")
    swapped = mode[:-1] + ("L" if is_big else "B")
    low.tile = [
        tile._replace(args=(swapped, *tile.args[1:]) if isinstance(tile.args, tuple) else swapped)
        for tile in low.tile
    ]
    upper, lower = np.array(high), np.array(low)
    shares = depth.shares(256 * upper[..., :3].astype(np.uint16) + lower[..., :3])
    if depth.bits == 16:
        return high
    upper[..., :3] = np.round(255 * shares)
    scaled = Image.fromarray(upper)
    scaled.getexif()[ORIENTATION] = high.getexif().get(ORIENTATION, 1)
    return scaled


def read_image(file: Path) -> Image.Image:
    try:
        return decode(file.read_bytes())
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise BrittleError(
            f"{file} can't be read: {cause}. Mend it, and run this again."
        ) from error


def as_viewed(image: Image.Image, depth: Depth | None = None) -> Image.Image:
    """Convert an image to upright 8-bit grey or RGB, with any transparency laid over white."""
    decoded = partial(_decoded, image, depth or Depth())
    viewed, settings = decoded(Decoding()), set()
    if image.getexif().get(ORIENTATION) in range(2, 9):
        settings.add("exif")
    if image.has_transparency_data and np.asarray(image.convert("RGBA"))[..., 3].min() < 255:
        settings.add("alpha")
    viewed.info[AMBIGUITY] = Ambiguity(settings, decoded) if settings else None
    return viewed


def _decoded(image: Image.Image, depth: Depth, decoding: Decoding) -> Image.Image:
    declared = 12 if getattr(image, "tag_v2", {}).get(BITS_PER_SAMPLE) == (12,) else None
    if decoding.exif == "apply":
        image = ImageOps.exif_transpose(image)
    if image.mode == "F":
        raise ValueError("its pixels are floating-point numbers with no set range")
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey at 255
        shares = depth.shares(np.asarray(image), declared)
        image = Image.fromarray(np.round(255 * shares).astype(np.uint8))
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        image = image.convert("RGBA")
        if decoding.alpha != "drop":
            image = Image.alpha_composite(Image.new("RGBA", image.size, decoding.alpha), image)
    return image.convert(mode)


def checked_range(pixels: Tensor, name: str) -> Tensor:
    """Give a tensor's pixels from 0 to 1, or refuse them with the likely cause."""
    pixels = pixels / 255 if pixels.dtype == torch.uint8 else pixels.float()
    low, high = map(float, pixels.aminmax())
    if not math.isfinite(high - low):
        raise BrittleError(f"Image {name} has pixels that are NaN or infinite.")
    if low < -ROUNDING or high > 1 + ROUNDING:
        cause = (
            "They look like 0 to 255: divide by 255."
            if low >= 0 and high > 5
            else "They look normalised: give plain pixels, and the mean and std with the model."
        )
        raise BrittleError(
            f"Image {name} has pixels from {low:.3g} to {high:.3g}, not 0 to 1. {cause}"
        )
    return pixels


def _grey(pixels: Tensor) -> Tensor:
    from torchvision.transforms.functional import rgb_to_grayscale

    grey: Tensor = pixels[:1] if (pixels == pixels[:1]).all() else rgb_to_grayscale(pixels)
    return grey


@dataclass(frozen=True)
class ImageSpace:
    """The pixels that every model of a run sees, and in which every radius is measured."""

    shape: tuple[int, int, int]
    crop: float
    resize: Resize = Resize()  # noqa: RUF009 (it is frozen)
    decoding: Decoding = Decoding()  # noqa: RUF009

    def pixels(self, image: Image.Image | Tensor) -> Tensor:
        if self.decoding != Decoding() and (ambiguity := ambiguity_of(image)):
            image = ambiguity.decoded(self.decoding)
        if isinstance(image, Tensor) and image.shape == self.shape and not self.resize.always:
            return image.float().clamp(0, 1)
        from torchvision.transforms import functional

        if self.resize.always and isinstance(image, Tensor):  # libraries resize 8-bit pictures
            image = functional.to_pil_image((255 * image).round().clamp(0, 255).byte())
        if self.shape[0] == 1:
            image = _grey(image) if isinstance(image, Tensor) else image.convert("L")
        image = resized(image, self.shape[1:], self.crop, self.resize)
        pixels: Tensor = image if isinstance(image, Tensor) else functional.to_tensor(image)
        return pixels.to(torch.float32).clamp(0, 1).expand(self.shape)
