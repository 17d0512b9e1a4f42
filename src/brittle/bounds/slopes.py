"""Raises lower bounds by Adam's steps on their lines: in float32, with a check in float64."""

import math
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from brittle.bounds.affine import Affine, stacked
from brittle.bounds.crown import Box, Relaxation
from brittle.bounds.dual import TINY, Choice, Dual, Found, Objective

Columns = TypeVar("Columns", bound=tuple[Tensor, ...])


class Schedule(NamedTuple):
    steps: int
    rate: float  # of the first step
    decay: float


FROM_CROWN = Schedule(10, 0.4, 0.8)
FOR_NEURONS = Schedule(4, 0.6, 0.7)
MOMENTUM, MEMORY = 0.5, 0.9
MULTIPLIER_RATE = 2
NEURONS_AT_ONCE = 32


class Raised(NamedTuple):
    bound: Tensor  # only an estimate, unless it is above the goal
    gains: Tensor  # how much a split of each neuron promises
    choice: Choice


def columns_of(tensors: Columns, which: Tensor) -> Columns:
    return type(tensors)(*(each.index_select(-1, which) for each in tensors))


class Optimiser:
    def __init__(self, relaxation: Relaxation) -> None:
        self.fast, self.exact = Dual(relaxation, torch.float32), Dual(relaxation, torch.float64)

    def box(self, rows: Affine) -> Box:
        """Bound each row from both sides."""
        low, high = np.zeros((2, len(rows)))
        for start in range(0, len(rows), NEURONS_AT_ONCE):
            some = slice(start, start + NEURONS_AT_ONCE)
            objective = self.exact.objective(stacked([rows[some], -rows[some]]))
            first = self.fast.first_choice(len(objective.bias))
            choice = self.ascend(objective, first, FOR_NEURONS, 0.0).choice
            below, above = self.exact.bound(objective, _doubled(choice)).chunk(2)
            low[some], high[some] = below.numpy(), -above.numpy()
        return Box(low, high)

    def raised(
        self, objective: Objective, choice: Choice, schedule: Schedule, goal: float
    ) -> Raised:
        """Raise each bound until it is above the goal, or the steps run out."""
        raised = self.ascend(objective, choice, schedule, goal)
        if len(passed := (raised.bound > goal).nonzero()[:, 0]):
            checked = columns_of(objective, passed), _doubled(columns_of(raised.choice, passed))
            raised.bound[passed] = self.exact.bound(*checked)
        return raised

    def ascend(
        self, objective: Objective, choice: Choice, schedule: Schedule, goal: float
    ) -> Raised:
        """Like `raised`, but no bound is checked."""
        dual, objective = self.fast, Objective(*(each.float() for each in objective))
        count = len(objective.bias)
        ended = Raised(
            torch.empty(count, dtype=torch.float64),
            torch.empty_like(choice.signs),
            Choice(*map(torch.empty_like, choice)),
        )
        values = torch.stack([choice.slopes, choice.mixtures, choice.multipliers])
        zeros = torch.zeros(3, *values.shape)
        state = _State(torch.arange(count), choice.signs, choice.anchor.clone(), values, *zeros)
        for step in range(schedule.steps + 1):
            found = dual.solve(objective, state.choice)
            point = torch.stack([found.coefficients.clamp_max(0), found.inputs, found.outputs])
            state.means.lerp_(point, 2 / (step + 2))
            going = ~(found.bound > goal) & (step < schedule.steps)
            if 4 * going.sum() <= 3 * len(going):  # fewer aren't worth taking out of the batch
                over = columns_of(state, (~going).nonzero()[:, 0])
                ended.bound[over.column] = found.bound[~going].double()
                parts = _gains(dual, over), *over.choice
                for whole, part in zip((ended.gains, *ended.choice), parts, strict=True):
                    whole.index_copy_(1, over.column, part)
                if not len(kept := going.nonzero()[:, 0]):
                    break
                objective, found = columns_of(objective, kept), columns_of(found, kept)
                state, going = columns_of(state, kept), going[kept]
            _step(dual, state, found, step, schedule.rate * schedule.decay**step * going)
        return ended


class _State(NamedTuple):
    """The subproblems that are still in the batch."""

    column: Tensor  # in the batch as it began
    signs: Tensor
    anchor: Tensor
    values: Tensor  # the slopes, mixtures and multipliers
    momentum: Tensor
    variance: Tensor
    means: Tensor  # over the steps, of the negative coefficients, the inputs and the outputs

    @property
    def choice(self) -> Choice:
        slopes, mixtures, multipliers = self.values
        return Choice(self.signs, slopes, mixtures, multipliers, self.anchor)


def _step(dual: Dual, state: _State, found: Found, step: int, rates: Tensor) -> None:
    rising, falling = found.coefficients.clamp_min(0), found.coefficients.clamp_max(0)
    gradient = torch.stack(
        [rising * found.inputs, falling * found.cut_above_chord, -state.signs * found.inputs]
    )
    state.momentum.lerp_(gradient, 1 - MOMENTUM)
    state.variance.lerp_(gradient.square_(), 1 - MEMORY)
    move = state.momentum / state.variance.add(TINY).sqrt_()
    for span in dual.spans:  # a multiplier is on the scale of its layer's coefficients
        move[2, span] *= MULTIPLIER_RATE * found.coefficients[span].abs().mean(0)
    unbiased = math.sqrt(1 - MEMORY ** (step + 1)) / (1 - MOMENTUM ** (step + 1))
    state.values.addcmul_(move, unbiased * rates).clamp_min_(0)[:2].clamp_max_(1)
    state.anchor.lerp_(found.best_anchor, rates.sign())


def _gains(dual: Dual, state: _State) -> Tensor:
    """How much each upper line costs: at most, and at the worst images that the steps found."""
    falling, inputs, outputs = state.means
    gap = (outputs - inputs.clamp_min(0)).clamp_min(0)
    return torch.where(state.signs == 0, -falling * (gap + dual.lift), -1)


def _doubled(choice: Choice) -> Choice:
    return Choice(*(each.double() for each in choice))
