"""Madry et al., "Towards Deep Learning Models Resistant to Adversarial Attacks", 2018."""

from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from brittle.attacks.base import IterativeAttack, Oracle, State, Task
from brittle.attacks.geometry import per_row, project, steepest
from brittle.attacks.losses import cross_entropy, log_odds
from brittle.attacks.randomness import uniform_in_ball


class PGD(IterativeAttack[State]):
    """Many small steps up the gradient of the cross-entropy, each projected into the radius."""

    title = "PGD"
    tolerates_half = True
    paper: ClassVar[dict[str, Any]] = {"stable_loss": False}

    steps: int = Field(20, gt=0, description="gradient steps at each radius")
    travel: float = Field(2.5, gt=0, description="all the steps' length together, in radii")
    random_start: bool = Field(False, description="start at a uniform point of the ball")
    stable_loss: bool = Field(True, description="use the form of the loss that can't saturate")

    def passes(self) -> float:
        return 2 * self.steps

    def start(self, model: Oracle, task: Task) -> State:
        pixels = task.clean
        if self.random_start:
            offset = per_row(task.radius) * uniform_in_ball(pixels, task.seed, self.norm)
            pixels = project(pixels + offset, task.clean, task.radius, self.norm)
        return State(pixels, step=torch.zeros_like(task.label))

    def step(self, model: Oracle, task: Task, state: State) -> Tensor:
        reply = model.gradient(state.pixels, log_odds if self.stable_loss else cross_entropy)
        stride = per_row(task.radius * (self.travel / self.steps))
        moved = state.pixels + stride * steepest(reply.gradient, self.norm)
        state.pixels = project(moved, task.clean, task.radius, self.norm)
        state.step = state.step + 1
        return state.step >= self.steps
