"""Finds the scores inside a model whose output has none, such as a one-hot answer or a vote."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from brittle.core.tensors import TINY
from brittle.remedies.traced import LAYERS, Place

SATURATED = 1e-18  # a runner-up's probability; on a surer image it would round to zero
AGREEMENT = 0.75  # with the model's answers; a tie among voters may go either way
SOFTNESS = 0.2  # as a share of the members' usual lead


def margins(outputs: Tensor) -> Tensor:
    """How far each row's top class is ahead of the next."""
    top = _two_or_more(outputs).topk(2).values
    return top[:, 0] - top[:, 1]


def responding(first: Tensor, second: Tensor) -> Tensor:
    """Which rows' scores differ between two sets of pixels, other than by naming another class."""
    runners_up = [_two_or_more(each).topk(2).values[:, 1] for each in (first, second)]
    moved = (runners_up[0] != runners_up[1]) | (margins(first) != margins(second))
    is_share = (first >= 0).all(1) & (first <= 1).all(1)
    is_count = (first == first.round()).all(1) & (second == second.round()).all(1)
    return (
        moved & ~is_count & ~(is_share & (runners_up[0].abs() < SATURATED) & (first.shape[1] > 1))
    )


def find_scores(
    first: Mapping[Place, Tensor], second: Mapping[Place, Tensor], answers: Tensor
) -> tuple[Place, ...]:
    """The last result that responds and gives the model's answers, or else the layers that vote.

    `first` and `second` hold every result with a value for each class, on two sets of pixels.
    `answers` are the model's on both.
    """
    usable = [p for p in first if p in second and responding(first[p], second[p]).all()]
    layers = [place for place in usable if place.function in LAYERS]

    def agreement(places: Sequence[Place]) -> float:
        scores = _voted([torch.cat([first[place], second[place]]) for place in places])
        return float((scores.argmax(1) == answers).float().mean())

    for place in reversed(usable):
        if agreement([place]) == 1 and _joins(first[place], [first[each] for each in layers]):
            return (place,)
    # A head that serves another end, such as an auxiliary one, has no vote.
    choices = [layers, [layer for layer in layers if agreement([layer]) > 0.5]]
    choices += [[layer] for layer in layers]
    voters = max(filter(None, choices), key=agreement, default=[])
    return tuple(voters) if voters and agreement(voters) >= AGREEMENT else ()


def _joins(result: Tensor, voters: Sequence[Tensor]) -> bool:
    """Whether a result is made of all the voters, and isn't merely the last of them."""
    if len(voters) < 2:
        return True
    if not result.requires_grad:
        return False
    slopes = torch.autograd.grad(result.sum(), voters, retain_graph=True, allow_unused=True)
    return all(slope is not None for slope in slopes)


def scores_from(found: Sequence[Tensor], outputs: Tensor) -> Tensor:
    """Join these scores, and lift the model's own answer to the top if they put another there."""
    scores, answers = _voted(found), outputs.detach().argmax(1, keepdim=True)
    plain = scores.detach()
    behind = plain.amax(1, keepdim=True) - plain.gather(1, answers)
    lift = (behind + 1e-4 * plain.nan_to_num(0, 0, 0).abs().amax(1, keepdim=True)) * (behind > 0)
    lift = lift.where(outputs.detach().amax(1, keepdim=True).isfinite(), torch.nan)
    return scores.scatter_add(1, answers, lift)


def _voted(members: Sequence[Tensor]) -> Tensor:
    """Give each class the lead that it has in most of the members."""
    stacked = torch.stack([_two_or_more(member.float()) for member in members])
    if len(members) == 1:
        return stacked[0]
    first, second = stacked.topk(2).values.split(1, 2)
    leads: Tensor = stacked - second.where(stacked >= first, first)
    majority, median = len(members) // 2 + 1, leads.detach().median(0).values
    # An attack lowers the winning class and raises another. Either way it must move a majority,
    # so the gradient is shared among the nearest one, and most goes to the member that lags.
    way = torch.where(median >= median.amax(1, keepdim=True), -1, 1)
    nearest = (way * leads).topk(majority, dim=0).values
    softness = SOFTNESS * leads.detach().nan_to_num(0, 0, 0).abs().mean((0, 2), keepdim=True)
    shares = (-nearest.detach() / softness.clamp_min(TINY)).softmax(0)
    shared = way * (shares * nearest).sum(0)
    voted: Tensor = median + (shared - shared.detach()).nan_to_num(0, 0, 0)
    return voted


def _two_or_more(scores: Tensor) -> Tensor:
    """A single logit is the odds of class 1 against class 0."""
    return functional.pad(scores, (1, 0)) if scores.shape[1] == 1 else scores
