"""Moosavi-Dezfooli, Fawzi and Frossard, "DeepFool", 2016."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from pydantic import Field, field_validator
from torch import Tensor

from brittle.attacks.base import L2_ONLY, Batch, MinimizationAttack, Oracle, State
from brittle.attacks.losses import top_other_classes
from brittle.core.tensors import TINY, per_row
from brittle.threats.l2 import L2


@dataclass
class DeepFoolState(State):
    classes: Tensor
    total: Tensor


class DeepFool(MinimizationAttack[DeepFoolState]):
    """Steps to the nearest boundary of the linearised model, until it is crossed."""

    title = "DeepFool"
    radii = L2_ONLY
    paper: ClassVar[dict[str, Any]] = {"reach": 0}

    steps: int = Field(50, gt=0, description="the most steps")
    classes: int = Field(10, gt=1, description="how many of the top clean classes to consider")
    overshoot: float = Field(0.02, ge=0, description="how far past the boundary to aim")
    # Classes' slopes differ little, so one that is much further behind is never the nearest.
    reach: float = Field(
        2, ge=0, description="skip a class this many times as far behind as the nearest; 0 none"
    )

    @field_validator("reach")
    @classmethod
    def _includes_the_nearest(cls, reach: float) -> float:
        if 0 < reach < 1:
            raise ValueError("below 1 it would skip the nearest class too")
        return reach

    def passes(self) -> float:
        return 4 * self.classes  # few images take more than four steps

    def start(self, model: Oracle, batch: Batch) -> DeepFoolState:
        clean, most = batch.clean, self.classes - 1
        _, gaps, gradients = model.class_gradients(clean, most, self.reach or torch.inf)
        others = top_other_classes(gaps, batch.label, most)
        state = DeepFoolState(clean, torch.zeros_like(batch.label), others, torch.zeros_like(clean))
        self._move(batch, state, gaps.gather(1, others), gradients)
        return state

    def step(self, model: Oracle, batch: Batch, state: DeepFoolState) -> Tensor:
        reach = self.reach or torch.inf
        fooled, gaps, gradients = model.class_gradients(state.pixels, state.classes, reach)
        self._move(batch, state, gaps, gradients)
        return fooled | (state.step > self.steps)

    def _move(self, batch: Batch, state: DeepFoolState, gaps: Tensor, gradients: Tensor) -> None:
        slopes = gradients.flatten(2).square().sum(2).sqrt()
        distance, nearest = (gaps.abs() / slopes.clamp_min(TINY)).clamp_max(1e9).min(1)
        direction = L2.step_direction(gradients[torch.arange(len(nearest)), nearest])
        state.total = state.total + per_row(distance + 1e-4) * direction
        state.pixels = (batch.clean + (1 + self.overshoot) * state.total).clamp(0, 1)
        state.step = state.step + 1
