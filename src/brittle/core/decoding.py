"""The choices that an image file leaves to the program that reads it."""

from typing import Literal

from pydantic import BaseModel

Alpha = Literal["white", "black", "drop"]  # blended with that colour, or left out
Exif = Literal["apply", "ignore"]


class Decoding(BaseModel, frozen=True):
    """What becomes of an image's alpha channel, and of the orientation in its EXIF data."""

    alpha: Alpha = "white"
    exif: Exif = "apply"
