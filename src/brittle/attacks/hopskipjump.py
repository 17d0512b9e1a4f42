"""Chen, Jordan and Wainwright, "HopSkipJumpAttack", 2020."""

import math
from dataclasses import dataclass

import torch
from pydantic import Field
from torch import Tensor

from brittle.attacks.base import QUERY_RADII, Batch, MinimizationAttack, Oracle, State, Targetable
from brittle.attacks.starts import bisect, find_start
from brittle.core.access import Access
from brittle.core.randomness import normals
from brittle.core.tensors import choose, per_row
from brittle.threats.l2 import L2

MOST_PROBES, MOST_HALVINGS = 10_000, 12
# The paper's tolerance for a photograph, 2e-8, is finer than fp32 pixels are.
FINEST_TOLERANCE = 1e-4
PROBE_POWERS = {"linf": 1, "l2": 0.5}  # of the number of pixels, in a probe's length


@dataclass
class HopState(State):
    started: Tensor


class HopSkipJump(MinimizationAttack[HopState], Targetable):
    """Estimates the boundary's normal from labels alone, steps along it, and bisects back."""

    title = "HopSkipJump"
    revision = 2
    access = Access.LABELS
    radii = QUERY_RADII

    queries: int = Field(5000, gt=0, description="the most queries")
    probes: int = Field(100, gt=1, description="probes in the first step; step k takes √k times it")

    def passes(self) -> float:
        return self.queries

    def budget(self) -> int:
        return self.queries

    def start(self, model: Oracle, batch: Batch) -> HopState:
        far, started = find_start(model, batch)
        pixels = self._bisect(model, batch, far, started)
        return HopState(pixels, torch.zeros_like(batch.label), started)

    def step(self, model: Oracle, batch: Batch, state: HopState) -> Tensor:
        state.step = state.step + 1
        distance = self.threat.norm(state.pixels - batch.clean)
        direction = self.threat.step_direction(self._normal(model, batch, state, distance))

        step_size, landed, searching = distance / state.step.sqrt(), state.pixels, state.started
        for _ in range(MOST_HALVINGS):
            jump = (state.pixels + per_row(step_size) * direction).clamp(0, 1)
            fooled = model.fools(jump, searching)
            landed, searching = choose(fooled, jump, landed), searching & ~fooled
            step_size = step_size / 2
        state.pixels = self._bisect(model, batch, landed, state.started & ~searching)
        return ~state.started  # the others end with their budget

    def _normal(self, model: Oracle, batch: Batch, state: HopState, distance: Tensor) -> Tensor:
        """The mean of random offsets, each signed by whether it still fools the model."""
        size, here = batch.clean[0].numel(), state.pixels
        reach = distance * self._tolerance(batch) * size ** PROBE_POWERS[self.norm]
        counts = (self.probes * state.step.sqrt()).clamp_max(MOST_PROBES).long()
        signed, plain, votes = torch.zeros_like(here), torch.zeros_like(here), 0 * distance
        for probe in range(int(counts.max())):
            rows = state.started & (probe < counts)
            noise = normals(batch.seed, state.step * MOST_PROBES + probe, here.shape[1:])
            pixels = (here + noise * per_row(reach / L2.norm(noise))).clamp(0, 1)
            vote = (2.0 * model.fools(pixels, rows) - 1) * rows
            offset = (pixels - here) * per_row(rows)
            signed, plain, votes = signed + per_row(vote) * offset, plain + offset, votes + vote
        # Taking out the mean vote lowers the variance, unless that would leave nothing.
        return signed - per_row((votes / counts).where(votes.abs() < counts, 0)) * plain

    def _tolerance(self, batch: Batch) -> float:
        power = -1 - PROBE_POWERS[self.norm]
        return max(math.pow(batch.clean[0].numel(), power), FINEST_TOLERANCE)

    def _bisect(self, model: Oracle, batch: Batch, fooling: Tensor, rows: Tensor) -> Tensor:
        halvings = 2 + math.ceil(-math.log2(self._tolerance(batch)))
        return bisect(model, batch, fooling, rows, self.threat, halvings)
