"""Pintor et al., "Fast Minimum-norm Adversarial Attacks", 2021."""

from dataclasses import dataclass

import torch
from pydantic import Field
from torch import Tensor

from brittle.attacks.base import MinimalAttack, Oracle, State, Task
from brittle.attacks.geometry import (
    TINY,
    annealed,
    dual_length,
    farthest,
    length,
    per_row,
    project,
    steepest,
)
from brittle.attacks.losses import lead

# Aimed exactly at the boundary, the search would approach it for ever and never cross, above all
# where pixels at 0 or 1 can't take their share of the step.
OVERSHOOT = 1.05


@dataclass
class FMNState(State):
    radius: Tensor
    best: Tensor


class FMN(MinimalAttack[FMNState]):
    """Follows the margin's gradient inside a ball whose radius homes in on the boundary."""

    title = "FMN"

    steps: int = Field(100, gt=0, description="gradient steps")
    stride: float = Field(1.0, gt=0, description="the first step's L2 length; it falls to 1%")
    gamma: float = Field(
        0.05, gt=0, lt=1, description="the radius's first change; it falls to 0.001"
    )

    def passes(self) -> float:
        return 2 * self.steps

    def start(self, model: Oracle, task: Task) -> FMNState:
        unknown = torch.full_like(task.radius, torch.inf)
        return FMNState(task.clean, torch.zeros_like(task.label), radius=unknown, best=unknown)

    def step(self, model: Oracle, task: Task, state: FMNState) -> Tensor:
        fooled, gap, gradient = model.gradient(state.pixels, lead)
        size = length(state.pixels - task.clean, self.norm)
        state.best = torch.where(fooled, torch.minimum(state.best, size), state.best)

        gamma = annealed(state.step, self.steps, self.gamma, 0.001)
        shrunk = torch.minimum(state.radius * (1 - gamma), state.best)
        guess = OVERSHOOT * (size + gap.abs() / dual_length(gradient, self.norm).clamp_min(TINY))
        grown = torch.where(state.best.isfinite(), state.radius * (1 + gamma), guess)
        state.radius = torch.where(fooled, shrunk, grown).minimum(farthest(task.clean, self.norm))

        stride = per_row(annealed(state.step, self.steps, self.stride, self.stride / 100))
        moved = state.pixels + stride * steepest(gradient, "l2")
        state.pixels = project(moved, task.clean, state.radius, self.norm)
        state.step = state.step + 1
        return state.step >= self.steps
