"""PGD with the option of spending its steps only where they can change the verdict."""

from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from brittle.attacks.base import Oracle, State, Task
from brittle.attacks.geometry import TINY, dual_length, length, per_row, project, steepest
from brittle.attacks.losses import lead, log_odds
from brittle.attacks.pgd import PGD

FIRST_STRIDE, SLOWING = 0.8, 0.35  # in radii; step t takes 0.8 / (1 + 0.35 t)
# What the remaining steps might gain: this many strides times the linear bound, or else this share
# of the ball's whole linear range, since a curved loss can keep rising past its bound.
HOPE, CURVATURE = 3.5, 0.4


class QuickPGD(PGD):
    """Many small steps up the gradient of the cross-entropy, each projected into the radius."""

    paper: ClassVar[dict[str, Any]] = {**PGD.paper, "quick": False}

    quick: bool = Field(False, description="long steps, warm starts, and leaving a hopeless radius")

    def passes(self) -> float:
        return super().passes() / (4 if self.quick else 1)

    def method(self) -> str:
        if not self.quick:
            return super().method()
        return (
            "PGD with long, shrinking steps. Each radius starts from the end of the one below, and "
            "all but the largest are left once the gradient shows the boundary far out of reach."
        )

    def start(self, model: Oracle, task: Task) -> State:
        state = super().start(model, task)
        if self.quick and not self.random_start:
            delta = task.ended_below - task.clean
            grown = delta * per_row(task.radius) / per_row(length(delta, self.norm).clamp_min(TINY))
            state.pixels = project(task.clean + grown, task.clean, task.radius, self.norm)
        return state

    def step(self, model: Oracle, task: Task, state: State) -> Tensor:
        if not self.quick:
            return super().step(model, task, state)
        _, ahead, gradient = model.gradient(state.pixels, _lead_with_the_slope_of_log_odds)
        stride = FIRST_STRIDE / (1 + SLOWING * state.step)
        whole = task.radius * dual_length(gradient, self.norm)
        bound = whole - (gradient * (state.pixels - task.clean)).flatten(1).sum(1)
        hope = torch.maximum(
            (HOPE * stride).clamp_min(1) * bound, CURVATURE * (1 - state.step / self.steps) * whole
        )
        hopeless = (ahead + hope < 0) & ~task.is_largest
        moved = state.pixels + per_row(stride * task.radius) * steepest(gradient, self.norm)
        state.pixels = project(moved, task.clean, task.radius, self.norm)
        state.step = state.step + 1
        return hopeless | (state.step >= self.steps)


def _lead_with_the_slope_of_log_odds(logits: Tensor, labels: Tensor) -> Tensor:
    odds = log_odds(logits, labels)
    return odds + (lead(logits, labels) - odds).detach()
