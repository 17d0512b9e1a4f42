"""Auto-PGD, from Croce and Hein, "Reliable Evaluation of Adversarial Robustness", 2020."""

from dataclasses import dataclass
from functools import cache, partial

import torch
from pydantic import Field, ValidationInfo, field_validator
from torch import Tensor

from brittle.attacks.base import (
    BENCHMARK_RADII,
    Batch,
    FixedEpsilonAttack,
    Loss,
    Oracle,
    State,
    Targetable,
)
from brittle.attacks.losses import LOSSES, LossName, nth_other_class, targeted_dlr
from brittle.core.tensors import TINY, choose, maybe_any, per_row


@dataclass
class APGDState(State):
    previous: Tensor
    target: Tensor
    step_size: Tensor
    loss: Tensor
    rises: Tensor  # steps since the last checkpoint that raised the loss
    best: Tensor
    best_loss: Tensor
    best_gradient: Tensor
    checked_loss: Tensor  # the best loss at the last checkpoint
    halved: Tensor  # at the last checkpoint


@cache
def checkpoint_gaps(steps: int, device: torch.device) -> Tensor:
    """For each step, how many have passed since the checkpoint before; 0 if it isn't one."""
    gap, shrink, least = (max(int(share * steps), 1) for share in (0.22, 0.03, 0.06))
    gaps, step = torch.zeros(steps + 1, dtype=torch.long), gap
    while step <= steps:
        gaps[step] = gap
        gap = max(gap - shrink, least)
        step += gap
    return gaps.to(device)


class APGD(FixedEpsilonAttack[APGDState], Targetable):
    """PGD with momentum, which halves its step and returns to its best point when it stalls."""

    title = "APGD"
    radii = BENCHMARK_RADII
    tolerates_half = True

    steps: int = Field(100, gt=0, description="gradient steps in each run")
    targets: int = Field(0, ge=0, description="above 0, APGD-T on this many likeliest classes")
    loss: LossName = Field("ce", description="ce for cross-entropy, margin or dlr")
    restarts: int = Field(1, gt=0, description="runs in all, or for each class of APGD-T")

    @field_validator("targets")
    @classmethod
    def _has_one_aim(cls, targets: int, others: ValidationInfo) -> int:
        if targets and others.data.get("target"):
            raise ValueError("APGD-T chooses its own classes, so it takes no target")
        return targets

    def passes(self) -> float:
        return 2 * self.steps * max(self.targets, 1) * self.restarts

    def attempts(self, classes: int) -> int:
        return (min(self.targets, classes - 1) or 1) * self.restarts

    def start(self, model: Oracle, batch: Batch) -> APGDState:
        target = batch.label
        if self.targets:
            ranks = batch.attempt // self.restarts
            target = nth_other_class(model.query(batch.clean).logits, batch.label, ranks)
        noise = self.threat.noise(batch.clean, batch.seed)
        scale = per_row(batch.eps / self.threat.norm(noise).clamp_min(TINY))
        pixels = self.threat.project(batch.clean + scale * noise, batch.clean, batch.eps)
        lowest = torch.full_like(batch.eps, -torch.inf)
        return APGDState(
            pixels=pixels,
            step=torch.zeros_like(batch.label),
            previous=pixels,
            target=target,
            step_size=2 * batch.eps,
            loss=-lowest,
            rises=torch.zeros_like(batch.label),
            best=pixels,
            best_loss=lowest,
            best_gradient=torch.zeros_like(pixels),
            checked_loss=lowest,
            halved=torch.ones_like(batch.label, dtype=torch.bool),
        )

    def step(self, model: Oracle, batch: Batch, state: APGDState) -> Tensor:
        objective: Loss = LOSSES[self.loss]
        if self.targets:
            objective = partial(targeted_dlr, targets=state.target)
        _, loss, gradient = model.gradient(state.pixels, objective)
        state.rises, state.loss = state.rises + (loss > state.loss), loss
        better = loss > state.best_loss
        state.best = choose(better, state.pixels, state.best)
        state.best_gradient = choose(better, gradient, state.best_gradient)
        state.best_loss = torch.where(better, loss, state.best_loss)

        here, step = state.pixels, state.step.clamp_max(self.steps)  # a GPU runs past the last
        gap = checkpoint_gaps(self.steps, loss.device)[step]
        if maybe_any(gap):
            halve = _checkpoint(state, gap)
            here = choose(halve, state.best, here)
            gradient = choose(halve, state.best_gradient, gradient)

        plain = self.threat.ascend(here, gradient, state.step_size, batch.clean, batch.eps)
        mixed = here.lerp(plain, 0.75).add(here - state.previous, alpha=0.25)
        mixed = self.threat.project(mixed, batch.clean, batch.eps)
        state.previous, state.pixels = here, choose(state.step == 0, plain, mixed)
        state.step = state.step + 1
        return state.step >= self.steps


def _checkpoint(state: APGDState, gap: Tensor) -> Tensor:
    """Halve the step size of the rows that have stalled at a checkpoint, and return those rows."""
    due = gap > 0
    oscillating = state.rises <= 0.75 * gap
    stuck = ~state.halved & (state.best_loss <= state.checked_loss)
    halve = due & (oscillating | stuck)
    state.step_size = torch.where(halve, state.step_size / 2, state.step_size)
    state.halved = torch.where(due, halve, state.halved)
    state.checked_loss = torch.where(due, state.best_loss, state.checked_loss)
    state.rises = state.rises.masked_fill(due, 0)
    return halve
