"""Rony et al., "Decoupling Direction and Norm for Efficient Gradient-Based L2 Attacks", 2019."""

from dataclasses import dataclass

import torch
from pydantic import Field
from torch import Tensor

from brittle.attacks.base import L2_ONLY, MinimalAttack, Oracle, State, Task
from brittle.attacks.geometry import (
    annealed,
    choose,
    farthest,
    length,
    maybe_any,
    per_row,
    steepest,
)
from brittle.attacks.losses import lead, log_odds
from brittle.attacks.randomness import normals


@dataclass
class DDNState(State):
    radius: Tensor


class DDN(MinimalAttack[DDNState]):
    """Follows the gradient on a sphere, which shrinks after a success and grows after a failure."""

    title = "DDN"
    radii = L2_ONLY

    steps: int = Field(100, gt=0, description="gradient steps")
    first_radius: float = Field(1.0, gt=0, description="the sphere's largest first radius")
    gamma: float = Field(0.05, gt=0, lt=1, description="the share by which it changes each step")
    # Cross-entropy pulls towards all likely classes at once, and so misses the nearest boundary.
    margin: bool = Field(True, description="follow the margin; the original follows cross-entropy")

    def passes(self) -> float:
        return 2 * self.steps

    def start(self, model: Oracle, task: Task) -> DDNState:
        radius = torch.full_like(task.radius, self.first_radius)
        return DDNState(task.clean, torch.zeros_like(task.label), radius)

    def step(self, model: Oracle, task: Task, state: DDNState) -> Tensor:
        fooled, gap, gradient = model.gradient(state.pixels, lead if self.margin else log_odds)
        if self.margin:  # from too far out, the sphere wouldn't shrink to a near boundary in time
            near = (state.step == 0) & (gap < 0)
            guess = (10 * gap.abs() / length(gradient, "l2")).minimum(state.radius)
            state.radius = torch.where(near, guess, state.radius)
        if maybe_any(flat := length(gradient, "linf") == 0):
            gradient = choose(flat, normals(task.seed, state.step, gradient.shape[1:]), gradient)
        stride = per_row(annealed(state.step, self.steps, 1.0, 0.01))
        delta = state.pixels - task.clean + stride * steepest(gradient, "l2")
        factor = torch.where(fooled, 1 - self.gamma, 1 + self.gamma)
        state.radius = torch.minimum(state.radius * factor, farthest(task.clean, "l2"))
        state.pixels = (task.clean + per_row(state.radius) * steepest(delta, "l2")).clamp(0, 1)
        state.step = state.step + 1
        return state.step >= self.steps
