"""The one wrapper of a network. It judges on the network itself, and searches on a copy."""

import gc
import logging
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from brittle.attacks.base import Attack
from brittle.core.generators import randomness_restored
from brittle.core.records import Precision, SearchPrecision
from brittle.engine.copies import Tuned, compiled, disposable, halved, tune
from brittle.models.draws import Draws

logger = logging.getLogger(__name__)

N = TypeVar("N", bound=nn.Module)
GPU_SYNC_EVERY = 4


class Copy(NamedTuple):
    """Which copy of the network a search runs on. The default is the network itself."""

    tuned: bool = False
    precision: Precision = "fp32"
    compiled: bool = False


class Outputs(NamedTuple):
    of_probe: Tensor
    classes: int
    are_probabilities: bool

    def as_logits(self, outputs: Tensor) -> Tensor:
        return _as_logits(outputs, self.are_probabilities)


@dataclass
class Model(Generic[N]):
    module: N  # from pixels to batch × class outputs
    probe: Tensor  # a few images on the module's device, on which its copies are checked
    batch_size: int
    draws: Draws | None = None  # if it is random
    surrogate: nn.Module | None = None  # stands in for its backward pass
    may_copy: bool = True
    _copies: dict[Copy, nn.Module | None] = field(default_factory=dict, init=False)

    @property
    def device(self) -> torch.device:
        return self.probe.device

    @cached_property
    def outputs(self) -> Outputs:
        """What the module returns, as its probe shows."""
        of_probe = self.judge(self.probe)
        return Outputs(of_probe, of_probe.shape[1], _are_probabilities(of_probe))

    @torch.no_grad()
    def judge(self, pixels: Tensor) -> Tensor:
        """The untouched module's outputs."""
        outputs: Tensor = self.module(pixels)
        return outputs

    def logits(self, pixels: Tensor, copy: Copy = Copy()) -> Tensor:  # noqa: B008
        """What a search sees: a final softmax is undone, and a surrogate gives the gradient."""
        network = self.network(copy)
        assert network is not None
        if self.surrogate is None:
            return self.outputs.as_logits(network(pixels))
        change: Tensor | float = 0.0
        if pixels.requires_grad and torch.is_grad_enabled():
            # A surrogate that draws as the model does then gets the same draws.
            with randomness_restored(pixels.device) if self.draws else nullcontext():
                standing_in = _as_logits(self.surrogate(pixels), self._surrogate_is_a_softmax)
            change = (standing_in - standing_in.detach()).nan_to_num(0, 0, 0)
        return self.outputs.as_logits(self.judge(pixels.detach())) + change

    def disposable(self) -> nn.Module:
        """A copy of the model as searches see it, for code that may change it."""
        module = disposable(self.module, self.probe)
        if self.surrogate is None and not self.outputs.are_probabilities:
            return module
        surrogate = None if self.surrogate is None else disposable(self.surrogate, self.probe)
        model: Model[Any] = self
        return _AsSearched(replace(model, module=module, surrogate=surrogate)).eval()

    def search(
        self, pixels: Tensor, copy: Copy, seeds: Callable[[], Sequence[int]]
    ) -> Sequence[Tensor]:
        """The logits of each draw. Only a random model has several, and asks for the seeds."""
        if self.draws is None:
            return (self.logits(pixels, copy),)
        logits = partial(self.logits, copy=copy)
        return self.draws.logits(logits, pixels, seeds(), self.draws.per_query).unbind(1)

    @cached_property
    def _surrogate_is_a_softmax(self) -> bool:
        assert self.surrogate is not None
        with torch.no_grad(), randomness_restored(self.device):
            return _are_probabilities(self.surrogate(self.probe))

    @cached_property
    def tuned(self) -> Tuned:
        tuned = tune(self.module, self.probe)
        logger.info("The search copy: %s", tuned.description)
        return tuned

    @property
    def tuning(self) -> str:
        """A description of the tuned copy, or nothing if no search has needed one."""
        return self.tuned.description if "tuned" in vars(self) else ""

    def network(self, copy: Copy) -> nn.Module | None:
        """The copy's module, or None if the network can't be converted or compiled."""
        if not copy.tuned:
            return self.module
        if copy not in self._copies:
            made: nn.Module | None = self.tuned.model
            if copy.compiled:
                eager = self.network(copy._replace(compiled=False))
                made = (
                    None
                    if eager is None
                    else compiled(eager, copy.precision, self.batch_size, self.probe)
                )
            elif copy.precision != "fp32":
                made = halved(self.tuned.model, copy.precision, self.probe)
            if made is None:
                how = "compiled form" if copy.compiled else copy.precision
                logger.info("The model can't run in %s, and goes without", how)
            self._copies[copy] = made
        return self._copies[copy]

    def fastest_copy(self, attack: Attack, eps: float, precision: SearchPrecision | None) -> Copy:
        """The fastest copy that this attack may search on at this radius."""
        if not (precision and self.may_copy and attack.accepts_tuned_copy):
            return Copy()
        if attack.tolerates_half:
            is_halved = eps >= precision.least_radius.get(attack.norm, math.inf)
            copy = Copy(True, precision.precision if is_halved else "fp32", precision.compiled)
            if copy != Copy(tuned=True) and self.network(copy) is not None:
                return copy
        return Copy(tuned=self.tuned.model is not self.module)

    @property
    def sync_every(self) -> int:
        """How many steps run between two reads of the results. Each read stalls a GPU."""
        return 1 if self.device.type == "cpu" else GPU_SYNC_EVERY

    def halve_batch(self) -> None:
        self.batch_size //= 2
        self._copies.clear()
        gc.collect()
        torch.cuda.empty_cache()


class _AsSearched(nn.Module):
    def __init__(self, model: Model[Any]) -> None:
        super().__init__()
        self.model, self.module, self.surrogate = model, model.module, model.surrogate

    def forward(self, pixels: Tensor) -> Tensor:
        return self.model.logits(pixels)


def may_be_at_fault(copy: Copy, erred: bool, zero_gradient: bool) -> bool:
    """Whether this copy may have caused a NaN or a rejected example, or else a zero gradient."""
    at_fault = (erred and copy.tuned) or (
        zero_gradient and (copy.precision != "fp32" or copy.compiled)
    )
    if at_fault:
        logger.info("A search failed on a copy, and runs again on the model itself")
    return at_fault


def _are_probabilities(outputs: Tensor) -> bool:
    return bool((outputs >= 0).all() and ((outputs.sum(1) - 1).abs() < 1e-4).all())


def _as_logits(outputs: Tensor, are_probabilities: bool) -> Tensor:
    """Undo a softmax, up to a constant that no loss depends on."""
    return outputs.clamp_min(1e-36).log() if are_probabilities else outputs
