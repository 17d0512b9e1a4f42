"""The images within `eps` of a clean one in some norm, with pixels from 0 to 1."""

from abc import abstractmethod

import torch
from torch import Tensor

from brittle.core.tensors import TINY, dot, per_row
from brittle.threats.base import ThreatModel


class Ball(ThreatModel):
    """The geometry of one norm. Its candidates are the pixels themselves."""

    @abstractmethod
    def norm(self, vectors: Tensor) -> Tensor: ...

    @abstractmethod
    def step_direction(self, gradient: Tensor) -> Tensor:
        """The unit step that raises a linear function most. A zero gradient gives no step."""

    @abstractmethod
    def project(self, pixels: Tensor, clean: Tensor, eps: Tensor) -> Tensor:
        """Move the pixels into the ball around `clean`, and into the range 0 to 1."""

    @abstractmethod
    def noise(self, like: Tensor, seeds: Tensor) -> Tensor:
        """A random vector of any length, whose direction is uniform on this norm's sphere."""

    @abstractmethod
    def random_point(self, clean: Tensor, eps: Tensor, seeds: Tensor) -> Tensor: ...

    def origin(self, clean: Tensor) -> Tensor:
        return clean

    def render(self, candidates: Tensor, clean: Tensor) -> Tensor:
        return candidates

    def distance(self, candidates: Tensor, clean: Tensor) -> Tensor:
        return self.norm(candidates - clean)

    def ascend(
        self, pixels: Tensor, gradient: Tensor, step_size: Tensor, clean: Tensor, eps: Tensor
    ) -> Tensor:
        """Take one projected step up the gradient."""
        return self.project(
            pixels.addcmul(per_row(step_size), self.step_direction(gradient)), clean, eps
        )

    def steepest(self, gradient: Tensor, clean: Tensor, eps: Tensor) -> Tensor:
        """The point of the ball at which a linear function is highest."""
        return (clean + per_row(eps) * self.step_direction(gradient)).clamp(0, 1)

    def dual_norm(self, gradient: Tensor) -> Tensor:
        """How much a linear function rises over the steepest unit step."""
        return dot(gradient, self.step_direction(gradient))

    def rise(self, gradient: Tensor, clean: Tensor, eps: Tensor) -> Tensor:
        """The most that a linear function can rise within the ball."""
        return eps * self.dual_norm(gradient)

    def stretched(self, pixels: Tensor, clean: Tensor, eps: Tensor) -> Tensor:
        """The same change, scaled to reach the edge of the ball."""
        delta = pixels - clean
        grown = delta * per_row(eps) / per_row(self.norm(delta).clamp_min(TINY))
        return self.project(clean + grown, clean, eps)

    def farthest(self, clean: Tensor) -> Tensor:
        """The distance to the far corner of the pixel range."""
        return self.norm(torch.maximum(clean, 1 - clean))

    def to_levels(self, pixels: Tensor, clean: Tensor, eps: float) -> Tensor:
        """Round pixels to whole levels from 0 to 255, inside the ball where that is possible."""
        return (255 * pixels).round()
