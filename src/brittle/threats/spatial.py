"""A shift, and a rotation of at most `eps` degrees about the centre. The fill is black."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from brittle.threats.base import ThreatModel

ANY_SHIFT = 1e-4  # the distance of a shift with no rotation, which the radius 0 doesn't allow


@dataclass(frozen=True)
class Spatial(ThreatModel):
    """A candidate is 1 × 1 × 3: degrees anticlockwise, and pixels to the right and down."""

    shift: float  # the most, in each direction

    def origin(self, clean: Tensor) -> Tensor:
        return clean.new_zeros(len(clean), 1, 1, 3)

    def render(self, candidates: Tensor, clean: Tensor) -> Tensor:
        degrees, right, down = candidates.flatten(1).unbind(1)
        cos, sin = degrees.deg2rad().cos(), degrees.deg2rad().sin()
        height, width = clean.shape[2:]
        # From each pixel of the result to its place in the image, in halves of the sides.
        across = torch.stack([cos, -sin * height / width, -2 * right / width], 1)
        along = torch.stack([sin * width / height, cos, -2 * down / height], 1)
        grid = functional.affine_grid(torch.stack([across, along], 1), list(clean.shape), False)
        return functional.grid_sample(clean, grid, align_corners=False).clamp(0, 1)

    def distance(self, candidates: Tensor, clean: Tensor) -> Tensor:
        sizes = candidates.flatten(1).abs()
        shift = sizes[:, 1:].amax(1)
        degrees = sizes[:, 0].maximum(ANY_SHIFT * shift.sign())
        return degrees.where(self.contains(shift, torch.full_like(shift, self.shift)), torch.inf)

    def parameters(self, candidates: Tensor) -> list[list[float]]:
        return candidates.flatten(1).tolist()


class FillAlone(Spatial):
    """Blacks out what the same move would fill, and leaves the rest of the image where it is."""

    def render(self, candidates: Tensor, clean: Tensor) -> Tensor:
        return clean * super().render(candidates, torch.ones_like(clean[:, :1]))
