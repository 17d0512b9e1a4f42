"""Rony et al., "Decoupling Direction and Norm for Efficient Gradient-Based L2 Attacks", 2019."""

from dataclasses import dataclass

import torch
from pydantic import Field
from torch import Tensor

from brittle.attacks.base import L2_ONLY, Batch, MinimizationAttack, Oracle, State, Targetable
from brittle.attacks.losses import log_odds, negative_margin
from brittle.core.randomness import normals
from brittle.core.tensors import TINY, annealed, choose, maybe_any, per_row
from brittle.threats.l2 import L2
from brittle.threats.linf import LINF

# A step of many radii forgets the steps before it, so most of the paper's schedule is lost on a
# boundary nearer than this. Further out, a shorter search can settle on the wrong class.
NEAR = 0.25
BRACKET = 0.85  # a failure at this share of a radius that fooled has found the boundary
FEWEST_STEPS = 20


@dataclass
class DDNState(State):
    radius: Tensor
    clean_gap: Tensor
    near: Tensor
    fooling_radius: Tensor  # the least that fooled the model; infinite unless `near`
    improved: Tensor  # whether the last step lowered it
    length: Tensor  # of a near image's own schedule; 0 until its boundary is found
    taken: Tensor  # steps of that schedule


class DDN(MinimizationAttack[DDNState], Targetable):
    """Follows the gradient on a sphere, which shrinks after a success and grows after a failure."""

    title = "DDN"
    revision = 2
    radii = L2_ONLY

    steps: int = Field(100, gt=0, description="the most gradient steps")
    first_radius: float = Field(1.0, gt=0, description="the sphere's largest first radius")
    gamma: float = Field(0.05, gt=0, lt=1, description="the share by which it changes each step")
    # Cross-entropy pulls towards all likely classes at once, and so misses the nearest boundary.
    margin: bool = Field(True, description="follow the margin; the original follows cross-entropy")

    def passes(self) -> float:
        if self.margin:  # from a third of the steps, if near, to all of them
            return 2 * min(self.steps, max(FEWEST_STEPS, 0.6 * self.steps))
        return 2 * self.steps

    def start(self, model: Oracle, batch: Batch) -> DDNState:
        never, zero = torch.zeros_like(batch.label, dtype=torch.bool), torch.zeros_like(batch.eps)
        return DDNState(
            pixels=batch.clean,
            step=torch.zeros_like(batch.label),
            radius=zero + self.first_radius,
            clean_gap=zero,
            near=never,
            fooling_radius=zero + torch.inf,
            improved=never,
            length=zero,
            taken=zero,
        )

    def step(self, model: Oracle, batch: Batch, state: DDNState) -> Tensor:
        loss = negative_margin if self.margin else log_odds
        fooled, gap, gradient = model.gradient(state.pixels, loss)
        if self.margin and maybe_any(first := (state.step == 0) & (gap < 0)):
            # From too far out, the sphere wouldn't shrink to a near boundary in time.
            guess = 10 * gap.abs() / L2.norm(gradient)
            state.radius = torch.where(first, guess.minimum(state.radius), state.radius)
            state.clean_gap = torch.where(first, gap, state.clean_gap)
            state.near = state.near | (first & (guess < 10 * NEAR))
        if maybe_any(flat := LINF.norm(gradient) == 0):
            gradient = choose(flat, normals(batch.seed, state.step, gradient.shape[1:]), gradient)

        step_size = annealed(state.step, self.steps, 1.0, 0.01)
        radius = state.radius * torch.where(fooled, 1 - self.gamma, 1 + self.gamma)
        if maybe_any(short := state.near & (fooled | (state.fooling_radius < torch.inf))):
            its_size, its_radius = self._short_step(state, short & fooled, gap)
            step_size, radius = its_size.where(short, step_size), its_radius.where(short, radius)

        delta = state.pixels - batch.clean + per_row(step_size) * L2.step_direction(gradient)
        state.radius = radius.minimum(L2.farthest(batch.clean))
        state.pixels = (batch.clean + per_row(state.radius) * L2.step_direction(delta)).clamp(0, 1)
        state.step = state.step + 1
        return (state.step >= self.steps) | ((state.length > 0) & (state.taken >= state.length))

    def _short_step(self, state: DDNState, fooled: Tensor, gap: Tensor) -> tuple[Tensor, Tensor]:
        """The step size and the next radius of a near image that has fooled the model.

        It finds the boundary by secants, and then anneals both the step, in radii, and `gamma`.
        """
        radius, left = state.radius, self.steps - state.step
        improved = fooled & (radius < state.fooling_radius)
        least = state.fooling_radius = radius.where(improved, state.fooling_radius)

        found = (state.length == 0) & ~fooled & (radius > BRACKET * least)
        length = (0.7 * self.steps * least.sqrt()).round().clamp_min(FEWEST_STEPS).minimum(left)
        state.length = length.where(found, state.length)
        seeking, progress = state.length == 0, state.taken / state.length.clamp_min(1)
        # The schedule waits while the sphere keeps shrinking, if there are steps to spare.
        waits = improved & state.improved & (state.length - state.taken < left)
        state.taken, state.improved = state.taken + ~(seeking | waits), improved

        gamma = self.gamma * annealed(progress, 1, 1.0, 0.1)
        usual = radius * torch.where(fooled, 1 - gamma, 1 + gamma)
        secant = radius * -state.clean_gap / (gap - state.clean_gap).clamp_min(TINY)
        inwards = secant.maximum(radius / 4).minimum(usual)
        outwards = secant.minimum((radius + least) / 2).maximum(usual)
        next_radius = inwards.where(fooled, outwards).where(seeking, usual)
        return radius * annealed(progress, 1, 1.5, 0.1), next_radius
