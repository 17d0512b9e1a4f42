"""PGD on the margin to one class, as in Gowal et al.'s MultiTargeted attack, 2019."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from brittle.attacks.base import Batch, FixedEpsilonAttack, OneStep, Oracle, State, Targetable
from brittle.attacks.losses import logit_difference, logit_of, without
from brittle.core.randomness import normals, uniforms
from brittle.core.tensors import annealed, choose, maybe_any
from brittle.threats.l2 import L2
from brittle.threats.sparse import Sparse

MOMENTUM, LAST_STEP = 0.3, 0.1
ONWARD_STEP = 0.5  # the first, from a point that another search has reached
TARGETED_MOMENTUM, TARGETED_LAST_STEP = 0.5, 0.01  # a target must pass several classes at once
BLOCKS = 7  # along a side of a random start: noise this coarse moves a network more than fine noise
WINDOW = 0.45  # the share of a side that a restart from the best point draws again
UNDONE = 0.3  # or in L1 and L0, the share of its pixels that it undoes

SHRINKING = 0.75  # the share of the steps in which a widened ball shrinks to the radius


class Widening(NamedTuple):
    """A sparse search from a random start begins in a wider ball, or it keeps its first pixels."""

    least: float  # in radii
    most: float
    first_step: float


WIDENINGS = {"l1": Widening(4, 40, 0.6), "l0": Widening(10, 60, 2)}


@dataclass
class MarginState(State):
    velocity: Tensor
    best: Tensor
    margin: Tensor  # the best point's, to its nearest class
    nearest: Tensor  # that class
    target_margin: Tensor  # the lowest to the target

    @classmethod
    def at(cls, batch: Batch, pixels: Tensor, velocity: Tensor) -> Self:
        zero, unknown = torch.zeros_like(batch.label), torch.full_like(batch.eps, torch.inf)
        return cls(pixels, zero, velocity, pixels, unknown, zero, unknown)


def note_margins(
    attack: Targetable,
    batch: Batch,
    state: MarginState,
    logits: Tensor,
    lead: Tensor,
    inside: Tensor | bool = True,
) -> None:
    """Keep the best point and the lowest margins, given the logits and the target's lead."""
    highest, nearest = without(logits, batch.label).max(1)
    margin = attack.criterion.objective(logit_of(logits, batch.label) - highest)
    better = (margin < state.margin) & inside
    state.best = choose(better, state.pixels, state.best)
    state.margin = margin.where(better, state.margin)
    if attack.target:
        state.target_margin = state.margin
    else:
        state.nearest = nearest.where(better, state.nearest)
        lower = (-lead < state.target_margin) & inside
        state.target_margin = (-lead).where(lower, state.target_margin)


class MarginPGD(FixedEpsilonAttack[MarginState], Targetable):
    """Lowers the margin to `batch.target`, or to the nearest class where that is negative.

    It takes `batch.steps` steps. With no target it goes on from `batch.start`, or else starts from
    the image. With one, it starts near `batch.start`, or else at random. A targeted attack has only
    one margin, which it reports as class 0's.
    """

    tolerates_half = True

    def start(self, model: Oracle, batch: Batch) -> MarginState:
        pixels = batch.start
        if maybe_any(at_random := _starts_at_random(batch)):
            pixels = choose(at_random, self._random_point(batch), pixels)
        if maybe_any(redrawn := batch.has_start & (batch.target >= 0)):
            pixels = choose(redrawn, self._partly_redrawn(batch), pixels)
        return MarginState.at(batch, pixels, torch.zeros_like(pixels))

    def _random_point(self, batch: Batch) -> Tensor:
        if isinstance(self.threat, Sparse):
            return self.threat.random_point(batch.clean, batch.eps, batch.seed)
        return self.threat.ascend(batch.clean, _blocks(batch), batch.eps, batch.clean, batch.eps)

    def _partly_redrawn(self, batch: Batch) -> Tensor:
        clean, eps = batch.clean, batch.eps
        if isinstance(self.threat, Sparse):
            chance = uniforms(batch.seed, torch.zeros_like(batch.seed), clean[0, 0].numel())
            return batch.start.where(chance.view_as(clean[:, :1]) > UNDONE, clean)
        # Twice the radius crosses the ball, wherever the start lies.
        return self.threat.ascend(batch.start, _window(batch), 2 * eps, clean, eps)

    def step(self, model: Oracle, batch: Batch, state: MarginState) -> Tensor:
        progress, eps = state.step / batch.steps, batch.eps
        first = torch.where(batch.has_start & (batch.target < 0), ONWARD_STEP, 1.0)
        inside = torch.ones_like(batch.has_start)
        if wide := WIDENINGS.get(self.norm):
            at_random = _starts_at_random(batch)
            eps = _widened(wide, batch, progress).where(at_random, eps)
            first = first.masked_fill(at_random, wide.first_step)
            inside = self.threat.contains(
                self.threat.distance(state.pixels, batch.clean), batch.eps
            )

        def loss(logits: Tensor, labels: Tensor) -> Tensor:
            if self.target:
                return _softened(logits, labels, progress)
            nearest = without(logits.detach(), labels).argmax(1)
            return logit_difference(logits, labels, batch.target.where(batch.target >= 0, nearest))

        logits, (_, value, gradient) = model.logits_and_gradient(state.pixels, loss)
        note_margins(self, batch, state, logits, value, inside)
        kept = TARGETED_MOMENTUM if self.target else MOMENTUM
        state.velocity = kept * state.velocity + L2.step_direction(gradient)
        last = TARGETED_LAST_STEP if self.target else LAST_STEP
        length = eps * annealed(state.step, batch.steps - 1, first, last)
        state.pixels = self.threat.ascend(state.pixels, state.velocity, length, batch.clean, eps)
        state.step = state.step + 1
        return state.step >= batch.steps


class Margins(OneStep[MarginState], Targetable):
    """Reads the margin and the nearest class at `batch.start` in fp32."""

    def start(self, model: Oracle, batch: Batch) -> MarginState:
        state = MarginState.at(batch, batch.start, torch.zeros_like(batch.start))
        logits = model.query(batch.start).logits
        note_margins(self, batch, state, logits, self.negative_margin(logits, batch.label))
        return state


def _starts_at_random(batch: Batch) -> Tensor:
    return (batch.target >= 0) & ~batch.has_start


def _widened(wide: Widening, batch: Batch, progress: Tensor) -> Tensor:
    chance = uniforms(batch.seed, torch.ones_like(batch.seed), 1)[:, 0]
    first: Tensor = wide.least * (wide.most / wide.least) ** chance
    return batch.eps * first ** (1 - progress / SHRINKING).clamp_min(0)


def _softened(logits: Tensor, targets: Tensor, progress: Tensor) -> Tensor:
    """The lead of all the other classes over the target, in which ever fewer of them count."""
    leads = without(logits, targets) - logit_of(logits, targets)[:, None]
    temperature = (leads.detach().amax(1).abs() * (1 - progress) / 2).clamp_min(1e-6)
    weights = (leads.detach() / temperature[:, None]).softmax(1)
    return (weights * leads.nan_to_num(0, 0, 0)).sum(1)


def _blocks(batch: Batch) -> Tensor:
    _, channels, *sides = batch.clean.shape
    coarse = normals(batch.seed, torch.zeros_like(batch.seed), (channels, BLOCKS, BLOCKS))
    return functional.interpolate(coarse, sides)


def _window(batch: Batch) -> Tensor:
    """A square at a random place, with a random sign in each channel, and zeros elsewhere."""
    _, channels, *sides = batch.clean.shape
    chance = uniforms(batch.seed, torch.zeros_like(batch.seed), 2 + channels)
    places = ((torch.arange(side, device=chance.device) + 0.5) / side for side in sides)
    rows, columns = (
        (at - chance[:, axis, None]).abs() <= WINDOW / 2 for axis, at in enumerate(places)
    )
    inside = rows[:, None, :, None] & columns[:, None, None]
    return (chance[:, 2:, None, None] - 0.5).sign() * inside
