"""Splits a subproblem by the sign of one ReLU's input, until every part is proved."""

from typing import NamedTuple

import torch
from torch import Tensor

from brittle.bounds.dual import Choice, Objective
from brittle.bounds.slopes import Optimiser, Raised, Schedule, columns_of

FROM_PARENT = Schedule(6, 0.2, 0.8)
PARENTS_AT_ONCE = 32
TRIAL = 30  # subproblems, before a search may be given up as hopeless


class Subproblems(NamedTuple):
    """Each has a column in every tensor."""

    margin: Tensor
    bound: Tensor
    neuron: Tensor  # to split next
    signs: Tensor
    slopes: Tensor
    mixtures: Tensor
    multipliers: Tensor
    anchor: Tensor

    @property
    def count(self) -> int:  # type: ignore[override]
        return len(self.margin)


def branch(
    optimiser: Optimiser, margins: Objective, roots: Raised, goal: float, effort: int
) -> tuple[bool, int]:
    """Whether every margin is proved above the goal, and how many subproblems were bounded.

    The effort only says when to stop. So a search with a higher one begins with the same steps.
    """
    if not len(roots.gains):  # no neuron is unstable
        return False, 0
    waiting = [_unproved(torch.arange(len(roots.bound)), roots, goal)]
    spent, best_gain = 0, 0.0
    while waiting := [group for group in waiting if group.count]:
        bounds = torch.cat([group.bound for group in waiting])
        # Even if each split gained as much as the best so far, the tree would be this deep.
        depth = (goal - bounds.min()) / best_gain if spent >= TRIAL else 0
        if not (spent + 2 * len(bounds) <= effort and 2**depth <= effort):  # a NaN stops it too
            return False, spent
        parents = _newest(waiting)
        halves = columns_of(parents, torch.arange(parents.count).repeat(2))
        every = torch.arange(halves.count)
        if halves.signs[halves.neuron, every].any():  # nothing is left to split
            return False, spent
        halves.signs[halves.neuron, every] = torch.where(every < parents.count, 1.0, -1.0)
        objective = columns_of(margins, halves.margin)
        raised = optimiser.raised(objective, Choice(*halves[3:]), FROM_PARENT, goal)
        waiting.append(_unproved(halves.margin, raised, goal))
        spent += halves.count
        best_gain = max(best_gain, float((raised.bound - halves.bound).max()))
    return True, spent


def _unproved(margin: Tensor, raised: Raised, goal: float) -> Subproblems:
    """The subproblems that are not above the goal, with the lowest bound last."""
    every = Subproblems(margin, raised.bound, raised.gains.argmax(0), *raised.choice)
    order = raised.bound.argsort(descending=True, stable=True)
    return columns_of(every, order[~(raised.bound[order] > goal)])


def _newest(waiting: list[Subproblems]) -> Subproblems:
    """Take a batch off the end of the list. Going deep first keeps the list short."""
    taken: list[Subproblems] = []
    while waiting and (room := PARENTS_AT_ONCE - sum(group.count for group in taken)):
        group = waiting.pop()
        if group.count > room:
            waiting.append(Subproblems(*(each[..., :-room] for each in group)))
        taken.append(Subproblems(*(each[..., -room:] for each in group)))
    return Subproblems(*(torch.cat(parts, -1) for parts in zip(*taken, strict=True)))
