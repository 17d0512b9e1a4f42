"""A threat model: what an attacker may do to a clean image, within a radius `eps`."""

import math
from abc import ABC, abstractmethod

from torch import Tensor


class ThreatModel(ABC):
    """An attack proposes candidates, a row for each image, and the threat makes pixels of them."""

    @abstractmethod
    def origin(self, clean: Tensor) -> Tensor:
        """The candidates that change nothing."""

    @abstractmethod
    def render(self, candidates: Tensor, clean: Tensor) -> Tensor: ...

    @abstractmethod
    def distance(self, candidates: Tensor, clean: Tensor) -> Tensor:
        """The least radius that allows each candidate."""

    def parameters(self, candidates: Tensor) -> list[list[float]] | None:
        """The few numbers that describe each candidate in its record, if there are any."""
        return None

    def tolerance(self, eps: Tensor) -> Tensor | float:
        """How far past `eps` the rounding of fp32 pixels can put a distance."""
        return 1e-6 + 1e-5 * eps

    def contains(self, distance: Tensor, eps: Tensor) -> Tensor:
        return (distance < math.inf) & (distance <= eps + self.tolerance(eps))

    def hides_pixels(self, candidates: Tensor) -> Tensor | None:
        """Which candidates' gradients miss part of the image, if any can."""
        return None
