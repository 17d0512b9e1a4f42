"""Finds the scores inside a model whose output has none, such as a one-hot answer or a vote."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from brittle.core.tensors import TINY
from brittle.remedies.traced import LAYERS, Place, Sources, Traced

SATURATED = 1e-18  # a runner-up's probability; on a surer image it would round to zero
AGREEMENT = 0.75  # with the model's answers; a tie among voters may go either way
SOFTNESS = 0.2  # as a share of the members' usual lead


def responding(first: Tensor, second: Tensor) -> Tensor:
    """Which rows score the other classes too, and differently on two sets of pixels."""
    first, second = _two_or_more(first), _two_or_more(second)
    tops = [each.topk(2).values for each in (first, second)]
    runner_up = tops[0][:, 1]
    is_count = (first == first.round()).all(1) & (second == second.round()).all(1)
    is_saturated = ((first >= 0) & (first <= 1)).all(1) & (runner_up.abs() < SATURATED)
    if first.shape[1] == 2:  # a single logit stands beside a zero
        is_saturated &= (first[:, 0] != 0) | (first[:, 1] == 1)
    are_tied = (runner_up == first.amin(1)) & (first.shape[1] > 2)
    return (tops[0] != tops[1]).any(1) & ~(is_count | is_saturated | are_tied)


def by_class(
    module: Callable[[Tensor], Tensor], pixels: Tensor, classes: int
) -> dict[Place, Tensor]:
    """Every result of a pass that has a value for each class, with a graph among them."""

    def with_gradient(_: Place, given: Tensor, __: Sources) -> Tensor:
        return given if given.requires_grad else given.clone().requires_grad_()

    with torch.enable_grad(), Traced(pixels, classes, True, before_layer=with_gradient) as traced:
        module(pixels.clone())
    return dict(traced.by_class)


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
