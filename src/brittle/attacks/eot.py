"""`strong` on a random model: expectation over transformation (Athalye et al., 2018).

Short searches with one draw a step find the class that is easiest to reach. A longer one goes on
from the best of them, and lowers a smooth count of the right draws. Random search follows, for as
long as what it finds on one draw holds on the others.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from brittle.attacks.base import Batch, FixedEpsilonAttack, OneStep, Oracle, State, Targetable
from brittle.attacks.losses import negative_margin, top_other_classes
from brittle.attacks.margin_pgd import MarginPGD
from brittle.attacks.plans import strongest, with_totals
from brittle.attacks.search import Plan, Result, Search
from brittle.core.tensors import TINY, annealed
from brittle.threats.l2 import L2

TARGETS, SHORT_STEPS, LONG_STEPS = 4, 16, 32
MOMENTUM, FIRST_STEP, LAST_STEP = 0.75, 0.5, 0.05
SHARPNESS = 4  # of the count, for a margin as large as the spread of the logits
STAGE = "eot-pgd"
QUERIES = (20, 80, 320, 1280, 5000)
PROGRESS = 0.02  # of the margin: a search that gains less is not repeated for long


@dataclass
class Ranked(State):
    classes: Tensor


class Ranking(OneStep[Ranked], Targetable):
    """Finds the other classes that are likeliest on the clean image."""

    def start(self, model: Oracle, batch: Batch) -> Ranked:
        classes = top_other_classes(model.probe(batch.clean).logits, batch.label, TARGETS)
        return Ranked(batch.clean, torch.zeros_like(batch.label), classes)


@dataclass
class Moving(State):
    velocity: Tensor


class ErrorPGD(FixedEpsilonAttack[Moving], Targetable):
    """Raises the share of draws that succeed, from `batch.start` and in `batch.steps` steps."""

    def start(self, model: Oracle, batch: Batch) -> Moving:
        return Moving(batch.start, torch.zeros_like(batch.label), torch.zeros_like(batch.start))

    def step(self, model: Oracle, batch: Batch, state: Moving) -> Tensor:
        gradient = model.gradient(state.pixels, _smooth_error).gradient
        state.velocity = MOMENTUM * state.velocity + L2.step_direction(gradient)
        length = batch.eps * annealed(state.step, batch.steps - 1, FIRST_STEP, LAST_STEP)
        state.pixels = self.threat.ascend(
            state.pixels, state.velocity, length, batch.clean, batch.eps
        )
        state.step = state.step + 1
        return state.step >= batch.steps


def _smooth_error(logits: Tensor, labels: Tensor) -> Tensor:
    """A step at the boundary, whose slope falls slowly enough never to round to zero."""
    spread = logits.detach().nan_to_num(0, 0, 0).std(1).clamp_min(TINY)
    return (SHARPNESS * negative_margin(logits, labels) / spread).atan()


def over_draws(
    norm: str, target: str, effort: float, eps: float, at_random: Callable[[int, Tensor], Search]
) -> Plan[Result]:
    """`at_random` makes a random search of so many queries, from a point."""
    short, long = (max(2, math.ceil(n * math.sqrt(effort))) for n in (SHORT_STEPS, LONG_STEPS))
    (ranking,) = yield [
        Search(Ranking(target=target), eps, "rank", stop_early=False, judge_last=False)
    ]
    aim, classes = MarginPGD(norm=norm, target=target), ranking.state.classes[0].tolist()
    tried = yield [
        Search(aim, eps, "aim", attempt, stop_early=False, target=other, steps=short, draws=1)
        for attempt, other in enumerate(classes)
    ]
    best = strongest(tried)
    if best.pixels is not None and (best.selection_score or 0) > 0:  # some draws withstood it
        error = ErrorPGD(norm=norm, target=target)
        tried += yield [
            Search(error, eps, "count", stop_early=False, start=best.pixels, steps=long)
        ]
    for attempt, queries in enumerate(QUERIES):
        best = strongest(tried)
        if best.pixels is None or best.margin <= 0:
            break
        tried += yield [
            at_random(queries, best.pixels)._replace(
                eps=eps, attempt=attempt, stop_early=False, judge_last=True, draws=1
            )
        ]
        if not tried[-1].margin < (1 - PROGRESS) * best.margin:
            break
    result = with_totals(strongest(tried), [ranking, *tried])
    result.attack = STAGE
    return result
