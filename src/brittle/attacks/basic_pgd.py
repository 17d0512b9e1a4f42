"""One run of projected gradient descent, on which PGD, quick PGD and I-FGSM are built."""

from typing import Annotated, Any, ClassVar

import torch
from pydantic import BeforeValidator, Field
from torch import Tensor

from brittle.attacks.base import Batch, FixedEpsilonAttack, Loss, Oracle, State, Targetable
from brittle.attacks.losses import LOSSES, LossName, cross_entropy
from brittle.core.radii import fraction
from brittle.core.tensors import choose, maybe_any


class BasicPGD(FixedEpsilonAttack[State], Targetable):
    """Many small steps up the gradient of the loss, each projected into the radius."""

    title = "PGD"
    tolerates_half = True
    paper: ClassVar[dict[str, Any]] = {"stable_loss": False}

    steps: int = Field(20, gt=0, description="gradient steps at each radius")
    travel: float = Field(2.5, gt=0, description="all the steps' length together, in radii")
    random_start: bool = Field(False, description="start at a uniform point of the ball")
    stable_loss: bool = Field(True, description="use the form of the loss that can't saturate")
    step_size: Annotated[float, BeforeValidator(fraction)] = Field(
        0, ge=0, description="a step's length, such as 2/255; 0 takes it from travel"
    )
    loss: LossName = Field("ce", description="ce for cross-entropy, margin or dlr")

    def passes(self) -> float:
        return 2 * self.steps

    def start(self, model: Oracle, batch: Batch) -> State:
        pixels, anew = batch.clean, (batch.attempt > 0) | self.random_start
        if maybe_any(anew):
            pixels = choose(anew, self.threat.random_point(pixels, batch.eps, batch.seed), pixels)
        return State(pixels, step=torch.zeros_like(batch.label))

    def step(self, model: Oracle, batch: Batch, state: State) -> Tensor:
        return self._ascend(batch, state, model.gradient(state.pixels, self._loss()).gradient)

    def _loss(self) -> Loss:
        return cross_entropy if self.loss == "ce" and not self.stable_loss else LOSSES[self.loss]

    def _ascend(self, batch: Batch, state: State, gradient: Tensor) -> Tensor:
        step_size = batch.eps * (self.travel / self.steps)
        if self.step_size:
            step_size = torch.full_like(step_size, self.step_size)
        state.pixels = self.threat.ascend(state.pixels, gradient, step_size, batch.clean, batch.eps)
        state.step = state.step + 1
        return state.step >= self.steps
