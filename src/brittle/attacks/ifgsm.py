"""Kurakin, Goodfellow and Bengio, "Adversarial Examples in the Physical World", 2017.

Its options are Dong et al.'s momentum (2018), Xie et al.'s input diversity (2019), and Dong et
al.'s translation invariance (2019).
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from pydantic import Field, field_validator
from torch import Tensor
from torch.nn import functional

from brittle.attacks.base import Batch, Oracle, State
from brittle.attacks.basic_pgd import BasicPGD
from brittle.core.radii import Norm
from brittle.core.randomness import uniforms
from brittle.core.tensors import TINY, choose, per_row

SMALLEST = 299 / 330  # the share of each side that a resized input still fills


@dataclass
class MomentumState(State):
    velocity: Tensor


class IFGSM(BasicPGD):
    """I-FGSM examples are made on each model, with every step on every image, and shown to all."""

    title = "Transfer"
    radii: ClassVar[dict[Norm, str]] = {"linf": "16/255"}

    steps: int = Field(7, gt=0, description="gradient steps")
    travel: float = Field(20 / 16, gt=0, description="all the steps' length together, in radii")
    momentum: float = Field(0, ge=0, description="MI: how much of it is kept; usually 1")
    diversity: float = Field(
        0, ge=0, le=1, description="DI: the chance of a resized input; usually 0.5"
    )
    kernel: int = Field(0, ge=0, le=99, description="TI: the side of the gradient's blur")

    @field_validator("kernel")
    @classmethod
    def _has_a_centre(cls, side: int) -> int:
        if side and side % 2 == 0:
            raise ValueError("it must be odd")
        return side

    def start(self, model: Oracle, batch: Batch) -> MomentumState:
        first = super().start(model, batch)
        return MomentumState(first.pixels, first.step, torch.zeros_like(first.pixels))

    def step(self, model: Oracle, batch: Batch, state: State) -> Tensor:
        assert isinstance(state, MomentumState)
        with torch.enable_grad():
            leaf = state.pixels.detach().requires_grad_()
            seen = (
                _resized(leaf, batch.seed, state.step, self.diversity) if self.diversity else leaf
            )
        gradient = model.gradient(seen.detach(), self._loss()).gradient
        (gradient,) = torch.autograd.grad(seen, leaf, gradient)
        if self.kernel > 1:
            gradient = _blurred(gradient, self.kernel)
        if self.momentum:
            size = per_row(gradient.abs().flatten(1).mean(1).clamp_min(TINY))
            gradient = state.velocity = self.momentum * state.velocity + gradient / size
        return self._ascend(batch, state, gradient)


def _resized(pixels: Tensor, seeds: Tensor, step: Tensor, chance: float) -> Tensor:
    """With this chance, shrink an image a little, and put it at a random place on black."""
    whether, size, across, down = uniforms(seeds, step, 4).unbind(1)
    zoom, zero = 1 / (SMALLEST + (1 - SMALLEST) * size), torch.zeros_like(size)
    shifts = [(2 * place - 1) * (zoom - 1) for place in (across, down)]
    matrix = torch.stack([zoom, zero, shifts[0], zero, zoom, shifts[1]], 1).view(-1, 2, 3)
    grid = functional.affine_grid(matrix, list(pixels.shape), align_corners=False)
    moved = functional.grid_sample(pixels, grid, "nearest", align_corners=False)
    return choose(whether < chance, moved, pixels)


def _blurred(gradient: Tensor, side: int) -> Tensor:
    """Convolve each channel with a Gaussian that spans three deviations each way."""
    line = torch.linspace(-3, 3, side, device=gradient.device).square().div(-2).softmax(0)
    kernel = line.outer(line).expand(gradient.shape[1], 1, -1, -1)
    return functional.conv2d(gradient, kernel, padding=side // 2, groups=len(kernel))
