"""Pintor et al., "Fast Minimum-norm Adversarial Attacks", 2021."""

from dataclasses import dataclass

import torch
from pydantic import Field
from torch import Tensor

from brittle.attacks.base import Batch, MinimizationAttack, Oracle, State, Targetable
from brittle.attacks.losses import negative_margin
from brittle.core.radii import NORMS
from brittle.core.tensors import TINY, annealed, per_row
from brittle.threats.l2 import L2
from brittle.threats.sparse import Sparse

# Aimed exactly at the boundary, the search would approach it for ever and never cross, above all
# where pixels at 0 or 1 can't take their share of the step.
OVERSHOOT = 1.05
SPARSE_STRIDES = {"l1": 0.2, "l0": 3}  # of the first step, in radii


@dataclass
class FMNState(State):
    radius: Tensor
    best: Tensor


class FMN(MinimizationAttack[FMNState], Targetable):
    """Follows the margin's gradient inside a ball whose radius homes in on the boundary."""

    title = "FMN"
    revision = 2

    steps: int = Field(100, gt=0, description="gradient steps")
    stride: float = Field(
        1.0, gt=0, description="the first step's L2 length, or an L∞ ball's if longer"
    )
    gamma: float = Field(
        0.05, gt=0, lt=1, description="the radius's first change; it falls to 0.001"
    )

    def passes(self) -> float:
        return 2 * self.steps

    def start(self, model: Oracle, batch: Batch) -> FMNState:
        unknown = torch.full_like(batch.eps, torch.inf)
        return FMNState(batch.clean, torch.zeros_like(batch.label), radius=unknown, best=unknown)

    def step(self, model: Oracle, batch: Batch, state: FMNState) -> Tensor:
        fooled, gap, gradient = model.gradient(state.pixels, negative_margin)
        size = self.threat.norm(state.pixels - batch.clean)
        state.best = torch.where(fooled, torch.minimum(state.best, size), state.best)

        gamma = annealed(state.step, self.steps, self.gamma, 0.001)
        shrunk = torch.minimum(state.radius * (1 - gamma), state.best)
        guess = OVERSHOOT * (size + gap.abs() / self.threat.dual_norm(gradient).clamp_min(TINY))
        grown = torch.where(state.best.isfinite(), state.radius * (1 + gamma), guess)
        state.radius = torch.where(fooled, shrunk, grown).minimum(self.threat.farthest(batch.clean))

        if isinstance(self.threat, Sparse):
            self._sparse_step(self.threat, batch, state, gradient)
        else:
            self._dense_step(batch, state, gradient)
        state.step = state.step + 1
        return state.step >= self.steps

    def _dense_step(self, batch: Batch, state: FMNState, gradient: Tensor) -> None:
        step_size = per_row(annealed(state.step, self.steps, self.stride, self.stride / 100))
        if power := NORMS[self.norm].to_l2:  # `stride` is too short for a large L∞ ball
            corner = state.radius * batch.clean[0].numel() ** power
            step_size = step_size * per_row(corner / self.stride).clamp_min(1)
        moved = state.pixels + step_size * L2.step_direction(gradient)
        state.pixels = self.threat.project(moved, batch.clean, state.radius)

    def _sparse_step(self, ball: Sparse, batch: Batch, state: FMNState, gradient: Tensor) -> None:
        if ball.least_change:  # only a whole pixel more, or fewer than the best, is worth a try
            more = state.radius.maximum(
                ball.distance(state.pixels, batch.clean) + ball.least_change
            )
            fewer = state.radius.minimum(state.best - ball.least_change).clamp_min(1)
            state.radius = fewer.where(state.best.isfinite(), more)
        first = self.stride * SPARSE_STRIDES[self.norm]
        length = state.radius * annealed(state.step, self.steps, first, first / 20)
        state.pixels = ball.ascend(state.pixels, gradient, length, batch.clean, state.radius)
