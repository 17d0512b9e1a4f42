"""Goodfellow, Shlens and Szegedy, "Explaining and Harnessing Adversarial Examples", 2015."""

from functools import cache
from typing import Any, ClassVar

import torch
from pydantic import Field

from brittle.attacks.base import Batch, OneStep, Oracle, SingleStepAttack, State, Targetable
from brittle.attacks.losses import cross_entropy, log_odds
from brittle.attacks.search import Plan, Problem, Result, Results, Search


class FGSM(SingleStepAttack, Targetable):
    """One step of the whole radius, up the gradient of the cross-entropy."""

    title = "FGSM"
    paper: ClassVar[dict[str, Any]] = {"stable_loss": False}

    stable_loss: bool = Field(True, description="use the form of the loss that can't saturate")

    def passes(self) -> float:
        return 2

    def plan(self, problem: Problem) -> Plan[Results]:
        """Take one gradient, which serves every radius."""
        radii = problem.open_radii()
        if not radii:
            return {}
        slope, step = _stages(self)
        (first,) = yield [Search(slope, stop_early=False, judge_last=False)]
        gradient = first.state.pixels[0]
        results = yield [Search(step, eps, stop_early=False, start=gradient) for eps in radii]
        if first.failed:  # only an example counts, where the gradient had NaN
            results = [r if r.fooled else Result(first.status) for r in results]
        for result in results:
            result.zero_gradient = first.zero_gradient
        results[0].queries = first.queries
        return dict(zip(radii, results, strict=True))


class _Gradient(OneStep[State], Targetable):
    """Leaves the gradient at the image in `state.pixels`."""

    stable_loss: bool

    def start(self, model: Oracle, batch: Batch) -> State:
        result = model.gradient(batch.clean, log_odds if self.stable_loss else cross_entropy)
        return State(result.gradient, torch.zeros_like(batch.label))


class _SteepestStep(OneStep[State], Targetable):
    """Goes to the edge of the ball along the gradient in `batch.start`."""

    accepts_tuned_copy = False  # it asks the model nothing

    def start(self, model: Oracle, batch: Batch) -> State:
        pixels = self.threat.steepest(batch.start, batch.clean, batch.eps)
        return State(pixels, torch.zeros_like(batch.label))


@cache
def _stages(fgsm: FGSM) -> tuple[_Gradient, _SteepestStep]:
    shared = {"norm": fgsm.norm, "target": fgsm.target}
    return _Gradient(stable_loss=fgsm.stable_loss, **shared), _SteepestStep(**shared)
