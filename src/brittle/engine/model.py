"""The one wrapper of a network. It judges on the network itself, and searches on a copy."""

import gc
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from copy import copy as shallow_copy
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Generic, NamedTuple, Self, TypeVar

import torch
from torch import Tensor, nn

from brittle.attacks.base import Attack
from brittle.attacks.search import Problem
from brittle.bounds.smoothing import noisy_answers
from brittle.core.generators import fixed_randomness, randomness_restored
from brittle.core.records import Precision, SearchPrecision
from brittle.core.seeding import keyed_seed
from brittle.engine.copies import Tuned, compiled, disposable, halved, tune
from brittle.models.draws import Draws, plan_draws
from brittle.remedies.remedy import Forward, Remedies
from brittle.remedies.scores import scores_from

logger = logging.getLogger(__name__)

N = TypeVar("N", bound=nn.Module)
GPU_SYNC_EVERY = 4
WHOLES = (1, 100, 255)  # that probabilities add up to: as they are, in per cent, or in 8 bits
COARSE_ROUNDING = 0.05  # of the sum of probabilities in 8 or 16 bits


class Copy(NamedTuple):
    """Which copy of the network a search runs on. The default is the network itself."""

    tuned: bool = False
    precision: Precision = "fp32"
    compiled: bool = False
    backward_only: bool = False  # its forward pass stays in fp32

    @property
    def rounds_logits(self) -> bool:
        return self.precision != "fp32" and not self.backward_only


class Outputs(NamedTuple):
    of_probe: Tensor
    classes: int
    are_probabilities: bool

    def as_logits(self, outputs: Tensor) -> Tensor:
        return _as_logits(outputs, self.are_probabilities)

    def confidence(self, outputs: Tensor) -> Tensor:
        """The probability of the top class, or NaN where the outputs don't give one."""
        probe = self.of_probe
        if ((probe == 0) | (probe == 1)).all():  # only its answer
            return torch.full_like(outputs[..., 0], math.nan)
        for whole in WHOLES:
            if _are_probabilities(probe / whole, COARSE_ROUNDING):
                return (outputs.amax(-1) / whole).clamp(0, 1)
        # Separate sigmoids say nothing of one class against the others.
        are_sigmoids = ((outputs > 0) & (outputs <= 1)).all(-1) & ((probe > 0) & (probe <= 1)).all()
        return outputs.softmax(-1).amax(-1).masked_fill(are_sigmoids, math.nan)


@dataclass
class Model(Generic[N]):
    module: N  # from pixels to batch × class outputs
    probe: Tensor  # a few images on the module's device, on which its copies are checked
    batch_size: int
    surrogate: nn.Module | None = None  # stands in for its backward pass
    may_copy: bool = True
    remedies: Remedies = field(default_factory=Remedies)
    draws: Draws | None = None  # if it is random; `with_remedies` sets both
    smoothing: float = 0  # the deviation of the noise under which its answer is a vote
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

    @contextmanager
    def under_noise(self, image: Tensor, seed: int) -> Iterator[Callable[[int], Tensor]]:
        """Gives a function for the module's classes on that many further noisy copies."""
        size = min(self.batch_size, self.draws.together) if self.draws else self.batch_size
        with fixed_randomness(self.device, keyed_seed(seed, "model")):  # for any draws of its own
            yield noisy_answers(self.judge, image, self.smoothing, seed, size)

    def with_remedies(self, remedies: Remedies) -> Self:
        remedied = shallow_copy(self)
        remedied.remedies, remedied.draws = remedies, None
        if remedies.draws:
            remedied.draws = plan_draws(self.module, self.probe[:1], remedies.draws)
        # No copy can be checked against a model that needs any.
        remedied.may_copy = self.may_copy and not remedies.in_words()
        return remedied

    def problem(self, name: str, radii: tuple[float, ...], stop_early: bool = True) -> Problem:
        """What an attack's plan may know of this model."""
        is_random, remedies = self.draws is not None, self.remedies
        return Problem(
            name,
            radii,
            self.outputs.classes,
            is_random,
            stop_early,
            rough_model=remedies.rough,
            tiles=remedies.tiles,
        )

    def logits(
        self,
        pixels: Tensor,
        copy: Copy = Copy(),  # noqa: B008
        remedies: Remedies | None = None,
        at_cut: Forward | None = None,
    ) -> Tensor:
        """What a search sees: the outputs with a final softmax undone, under the remedies."""
        network, remedies, outputs = self.network(copy), remedies or self.remedies, self.outputs
        assert network is not None

        def own(given: Tensor) -> Tensor:
            found = remedies.forward(network, given, outputs.classes, at_cut)
            return found if remedies.scores else outputs.as_logits(found)

        if self.surrogate is not None and remedies.surrogate_scores:
            scores = _as_logits(self.surrogate(pixels), self._surrogate_is_a_softmax)
            return scores_from([scores], self.judge(pixels.detach()))
        needs_gradient = pixels.requires_grad and torch.is_grad_enabled()
        if self.surrogate is None or remedies.without_surrogate or at_cut or not needs_gradient:
            return own(pixels)
        # A surrogate that draws as the model does then gets the same draws.
        with randomness_restored(pixels.device) if remedies.draws else nullcontext():
            standing_in = _as_logits(self.surrogate(pixels), self._surrogate_is_a_softmax)
        with torch.no_grad():
            logits = own(pixels.detach())
        return logits + (standing_in - standing_in.detach()).nan_to_num(0, 0, 0)

    def disposable(self) -> nn.Module:
        """A copy of the model as searches see it, for code that may change it."""
        module = disposable(self.module, self.probe)
        is_changed = self.remedies.changes_the_pass or self.outputs.are_probabilities
        if self.surrogate is None and not is_changed:
            return module
        surrogate = None if self.surrogate is None else disposable(self.surrogate, self.probe)
        model: Model[Any] = self
        return _AsSearched(replace(model, module=module, surrogate=surrogate)).eval()

    def search(
        self, pixels: Tensor, copy: Copy, seeds: Callable[[], Sequence[int]], draws: int = 0
    ) -> Sequence[Tensor]:
        """The logits of each draw. Only a random model has several, and asks for the seeds."""
        if self.draws is None:
            return (self.logits(pixels, copy),)
        logits = partial(self.logits, copy=copy)
        return self.draws.logits(logits, pixels, seeds(), draws or self.draws.per_query).unbind(1)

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
                made = halved(self.tuned.model, copy.precision, self.probe, copy.backward_only)
            if made is None:
                how = "compiled form" if copy.compiled else copy.precision
                logger.info("The model can't run in %s, and goes without", how)
            self._copies[copy] = made
        return self._copies[copy]

    def fastest_copy(
        self, attack: Attack, eps: float, precision: SearchPrecision | None, in_fp32: bool = False
    ) -> Copy:
        """The fastest copy that this attack may search on at this radius."""
        if not (precision and self.may_copy and attack.accepts_tuned_copy):
            return Copy()
        if attack.tolerates_half and not in_fp32:
            copy = Copy(True, "fp32", precision.compiled)
            if eps >= precision.least_radius.get(attack.norm, math.inf):
                copy = copy._replace(precision=precision.precision)
            elif eps >= precision.least_radius_backward.get(attack.norm, math.inf):
                copy = copy._replace(precision=precision.precision, backward_only=True)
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


def _are_probabilities(outputs: Tensor, rounding: float = 1e-4) -> bool:
    return bool((outputs >= 0).all() and ((outputs.sum(1) - 1).abs() < rounding).all())


def _as_logits(outputs: Tensor, are_probabilities: bool) -> Tensor:
    """Undo a softmax, up to a constant that no loss depends on."""
    return outputs.clamp_min(1e-36).log() if are_probabilities else outputs
