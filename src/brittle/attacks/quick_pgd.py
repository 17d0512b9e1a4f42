"""PGD that spends its steps only where they can change the verdict."""

import torch
from torch import Tensor

from brittle.attacks.base import Batch, Oracle, State
from brittle.attacks.losses import log_odds, negative_margin
from brittle.attacks.pgd import PGD
from brittle.core.tensors import choose, dot

FIRST_STEP, SLOWING = 0.8, 0.35  # in radii; step t takes 0.8 / (1 + 0.35 t)
# The remaining steps might gain this many step sizes times the linear bound, or else this share of
# the ball's whole linear range, since a curved loss can keep rising past its bound.
REACH, CURVATURE = 3.5, 0.4


class QuickPGD(PGD):
    """PGD with long, shrinking steps. Each radius starts from the end of the one below, and all
    but the largest are left once the gradient shows the boundary far out of reach.
    """

    warm_starts = True

    def passes(self) -> float:
        return super().passes() / 4

    def start(self, model: Oracle, batch: Batch) -> State:
        state = super().start(model, batch)
        if not self.random_start:
            grown = self.threat.stretched(batch.start, batch.clean, batch.eps)
            state.pixels = choose(batch.attempt == 0, grown, state.pixels)
        return state

    def step(self, model: Oracle, batch: Batch, state: State) -> Tensor:
        _, loss, gradient = model.gradient(state.pixels, _margin_with_the_gradient_of_log_odds)
        step_size = FIRST_STEP / (1 + SLOWING * state.step)
        whole = self.threat.rise(gradient, batch.clean, batch.eps)
        bound = whole - dot(gradient, state.pixels - batch.clean)
        gain = torch.maximum(
            (REACH * step_size).clamp_min(1) * bound,
            CURVATURE * (1 - state.step / self.steps) * whole,
        )
        out_of_reach = (loss + gain < 0) & ~batch.is_largest_eps
        length = step_size * batch.eps
        state.pixels = self.threat.ascend(state.pixels, gradient, length, batch.clean, batch.eps)
        state.step = state.step + 1
        return out_of_reach | (state.step >= self.steps)


def _margin_with_the_gradient_of_log_odds(logits: Tensor, labels: Tensor) -> Tensor:
    odds = log_odds(logits, labels)
    return odds + (negative_margin(logits, labels) - odds).detach()
