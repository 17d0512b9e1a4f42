"""A visible square, as in Karmon, Zoran and Goldberg's LaVAN, 2018, with its place searched."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from brittle.attacks.base import Batch, FixedEpsilonAttack, Loss, Oracle, State, Targetable
from brittle.attacks.losses import log_odds, logit_difference, nth_other_class
from brittle.core.radii import Norm
from brittle.core.randomness import draw, uniforms
from brittle.core.tensors import annealed, choose, per_row
from brittle.threats.base import ThreatModel
from brittle.threats.l2 import L2
from brittle.threats.patch import PATCH
from brittle.threats.sparse import room

BY_GRADIENT = 3  # the places that the gradient chooses, one for each of the likeliest classes
MOMENTUM, FIRST_STEP, LAST_STEP = 0.5, 0.5, 0.05


@dataclass
class PatchState(State):
    velocity: Tensor
    aim: Tensor  # the class that it raises, unless the attack has a target


class PatchPGD(FixedEpsilonAttack[PatchState], Targetable):
    """Fits a square's content by its gradient, at each of several places."""

    norm: Norm = "patch"
    steps: int
    places: int

    @property
    def threat_model(self) -> ThreatModel:
        return PATCH

    def passes(self) -> float:
        return 2 * self.steps * self.places

    def attempts(self, classes: int) -> int:
        return self.places

    def start(self, model: Oracle, batch: Batch) -> PatchState:
        clean, zero = batch.clean, torch.zeros_like(batch.eps)
        height, width = clean.shape[2:]
        logits = model.query(PATCH.origin(clean)).logits
        classes = min(BY_GRADIENT, logits.shape[1] - 1)
        aim = nth_other_class(logits, batch.label, batch.attempt % classes)
        whole = PATCH.candidates(clean, zero, zero, zero + max(height, width))
        gradient = model.gradient(whole, self._loss(aim)).gradient[:, :-1]

        side = PATCH.largest_side(batch.eps, height, width)
        guided = batch.attempt < (1 if self.target else classes)
        best = _best_place((gradient.abs() * room(clean, gradient)).sum(1), side.long())
        free = side.new_tensor([height, width]) + 1 - side[:, None]
        anywhere = (uniforms(batch.seed, zero.long(), 2) * free).floor()
        top, left = best.where(guided[:, None], anywhere).unbind(1)
        picture = choose(guided, (gradient > 0).to(clean), draw(torch.rand, clean, batch.seed))
        candidates = PATCH.candidates(picture, top, left, side)
        return PatchState(candidates, zero.long(), torch.zeros_like(clean), aim)

    def step(self, model: Oracle, batch: Batch, state: PatchState) -> Tensor:
        gradient = model.gradient(state.pixels, self._loss(state.aim)).gradient[:, :-1]
        state.velocity = MOMENTUM * state.velocity + L2.step_direction(gradient)
        step_size = per_row(annealed(state.step, self.steps - 1, FIRST_STEP, LAST_STEP))
        picture = (state.pixels[:, :-1] + step_size * state.velocity.sign()).clamp(0, 1)
        state.pixels = torch.cat([picture, state.pixels[:, -1:]], 1)
        state.step = state.step + 1
        return state.step >= self.steps

    def _loss(self, aim: Tensor) -> Loss:
        return log_odds if self.target else partial(logit_difference, targets=aim)


def _best_place(gains: Tensor, sides: Tensor) -> Tensor:
    """The top and left of each row's square that holds the most gain."""
    places = []
    for gain, side in zip(gains, sides.clamp_min(1).tolist(), strict=True):
        sums = gain.unfold(0, side, 1).sum(2).unfold(1, side, 1).sum(2)
        places.append(divmod(int(sums.argmax()), sums.shape[1]))
    return gains.new_tensor(places)
