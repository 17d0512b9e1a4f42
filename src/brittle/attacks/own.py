"""A user's own attack, as a Python callable."""

from collections.abc import Callable
from typing import Any

import torch
from pydantic import Field
from torch import Tensor

from brittle.attacks.base import Batch, OneStep, Oracle, SingleStepAttack, State
from brittle.attacks.search import Plan, Problem, Results, Search
from brittle.core.errors import BrittleError, gist, is_out_of_memory
from brittle.core.generators import fixed_randomness


class OwnAttack(SingleStepAttack):
    """An attack of your own, judged like the others."""

    title = "Own attack"

    name: str = Field(exclude=True)
    function: Callable[..., Any] = Field(exclude=True)

    def plan(self, problem: Problem) -> Plan[Results]:
        radii = problem.open_radii()
        calls = [
            _Call(name=self.name, function=self.function, norm=self.norm, eps=eps) for eps in radii
        ]
        results = yield [Search(call, call.eps, stop_early=False) for call in calls]
        return dict(zip(radii, results, strict=True))


class _Call(OneStep[State]):
    """Calls the function on a batch. It takes one radius, so each radius has a batch of its own."""

    accepts_tuned_copy = False  # it may stop a hair past the boundary, where the copy can differ

    name: str
    function: Callable[..., Any]
    eps: float

    def __hash__(self) -> int:
        return hash((self.name, self.eps))  # a callable object may have no hash

    def start(self, model: Oracle, batch: Batch) -> State:
        module, clean = model.as_module(), batch.clean
        try:
            with fixed_randomness(clean.device, int(batch.seed[0])), torch.enable_grad():
                pixels = self.function(module, clean.clone(), batch.label.clone(), self.eps)
        except Exception as error:
            if isinstance(error, BrittleError) or is_out_of_memory(error):
                raise
            raise BrittleError(f"The attack {self.name!r} failed. {gist(error)}") from error
        if not isinstance(pixels, Tensor) or pixels.shape != clean.shape:
            found = tuple(pixels.shape) if isinstance(pixels, Tensor) else type(pixels).__name__
            raise BrittleError(
                f"The attack {self.name!r} returned {found}. It must return the adversarial "
                f"images alone, as a tensor of shape {tuple(clean.shape)}."
            )
        return State(pixels.detach().to(clean), torch.zeros_like(batch.label))
