"""L∞: no pixel value changes by more than `eps`."""

import torch
from torch import Tensor

from brittle.core.randomness import draw
from brittle.core.tensors import per_row
from brittle.threats.ball import Ball


class Linf(Ball):
    def norm(self, vectors: Tensor) -> Tensor:
        if vectors.is_cpu:  # where torch's own norm takes ten times as long
            return vectors.flatten(1).abs().amax(1)
        sizes: Tensor = torch.linalg.vector_norm(vectors.flatten(1), torch.inf, 1)
        return sizes

    def step_direction(self, gradient: Tensor) -> Tensor:
        return gradient.sign()

    def project(self, pixels: Tensor, clean: Tensor, eps: Tensor) -> Tensor:
        bound = per_row(eps)
        change = (pixels - clean).clamp_min_(-bound).clamp_max_(bound)  # `clamp` is far slower
        return change.add_(clean).clamp_(0, 1)

    def noise(self, like: Tensor, seeds: Tensor) -> Tensor:
        return 2 * draw(torch.rand, like, seeds) - 1

    def random_point(self, clean: Tensor, eps: Tensor, seeds: Tensor) -> Tensor:
        return self.project(clean + per_row(eps) * self.noise(clean, seeds), clean, eps)

    def tolerance(self, eps: Tensor) -> float:
        return 2e-7

    def to_levels(self, pixels: Tensor, clean: Tensor, eps: float) -> Tensor:
        nearest = (255 * pixels).round()
        change = nearest - 255 * clean
        inward = nearest - change.sign()
        fits = (inward - 255 * clean).abs() <= 255 * eps
        return torch.where((change.abs() > 255 * eps + 5e-5) & fits, inward, nearest)


LINF = Linf()
