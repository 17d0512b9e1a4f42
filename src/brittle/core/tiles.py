"""How far one pixel reaches, in a step that stands before a network."""

from typing import NamedTuple


class Tiles(NamedTuple):
    side: int
    are_blocks: bool = False  # of a fixed grid, as in JPEG; or else each pixel is its tile's centre

    def __str__(self) -> str:
        if self.side == 1:
            return "each pixel"
        return (
            f"each {'block' if self.are_blocks else 'window'} of {self.side} × {self.side} pixels"
        )
