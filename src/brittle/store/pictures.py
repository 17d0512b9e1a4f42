"""Small pictures of images that a model got wrong, for images.html."""

import io

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from brittle.core.naming import file_stem

SIDE = 160
ATTACKED = 100  # the run's first so many images keep a picture of their adversarial example
PICTURED = ("pictures", "examples", "adversarial")  # the folders that hold the user's images


def picture_file(key: str, image: str, variant: str = "") -> str:
    """Where an image is pictured as the measurement with this key changed it."""
    return f"pictures/{key}/{file_stem(variant) + '/' if variant else ''}{file_stem(image)}.jpg"


def attacked_file(key: str, model: str, image: str, eps: float | None) -> str:
    return picture_file(key, f"{image} {eps}", model)


def to_image(pixels: NDArray[np.floating], side: int | None = None) -> Image.Image:
    """Convert channels × height × width pixels, shrunk to fit `side` if that is given."""
    levels = np.round(255 * pixels.clip(0, 1)).astype(np.uint8)
    image = Image.fromarray(levels[0] if len(levels) == 1 else levels.transpose(1, 2, 0))
    if side:
        image.thumbnail((side, side))
    return image


def jpeg(pixels: NDArray[np.floating]) -> bytes:
    to_image(pixels, SIDE).save(content := io.BytesIO(), "jpeg", quality=90, subsampling=0)
    return content.getvalue()
