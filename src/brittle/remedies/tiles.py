"""Finds how far one pixel reaches in the step before a network, for a search through that step."""

from collections.abc import Callable

import torch
from torch import Tensor

from brittle.core.tiles import Tiles

TILES = Tiles(1), Tiles(3), Tiles(5), Tiles(8, are_blocks=True), Tiles(16, are_blocks=True)
LEAK = 0.1  # the share of a change that may reach other tiles
LINEAR = 1e-3  # a step that bends less than this has nothing to search for


def find_tiles(step: Callable[[Tensor], Tensor], here: Tensor, moved: Tensor) -> Tiles | None:
    """The smallest tiles that the step treats one by one, as two nearby sets of pixels show."""
    before, (height, width) = step(here), here.shape[2:]
    whole, half = step(moved) - before, step(here.lerp(moved, 0.5)) - before
    if (2 * half - whole).norm() <= LINEAR * whole.norm():
        return None
    for tiles in TILES:
        if tiles.side < max(height, width):
            changed, reached = _every_other(tiles, height, width, here.device)
            energy = (step(moved.where(changed, here)) - before).square()
            if (energy * ~reached).sum() < LEAK * energy.sum():
                return tiles
    return None


def _every_other(
    tiles: Tiles, height: int, width: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Pixels to change in some of the tiles, and all the pixels of those tiles."""
    down, across = (torch.arange(count, device=device) for count in (height, width))
    down, side = down[:, None], tiles.side
    if tiles.are_blocks:
        chosen = (down // side + across // side) % 2 == 0
        return chosen, chosen
    down, across = down % (2 * side), across % (2 * side)
    return (down == side // 2) & (across == side // 2), (down < side) & (across < side)
