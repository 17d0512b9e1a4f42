"""Engstrom et al., "Exploring the Landscape of Spatial Robustness", 2019: the grid search."""

from collections.abc import Sequence
from functools import cache
from typing import ClassVar, Self

import torch
from pydantic import Field
from torch import Tensor

from brittle.attacks.base import Batch, FixedEpsilonAttack, Oracle, State, Targetable
from brittle.core.access import Access
from brittle.core.radii import NORMS, Norm
from brittle.threats.base import ThreatModel
from brittle.threats.spatial import FillAlone, Spatial

USUAL_SHIFT = 3 / 28  # of the short side: 3 pixels on MNIST and CIFAR-10, and 24 on ImageNet


class SpatialGrid(FixedEpsilonAttack[State], Targetable):
    """Tries every rotation and shift of a grid, the largest first. It needs only labels."""

    title = "Spatial"
    access = Access.LABELS
    radii: ClassVar[dict[Norm, str]] = {"spatial": NORMS["spatial"].radii}

    norm: Norm = "spatial"
    shift: float = Field(-1, ge=-1, description="the most pixels each way; -1 is 3 in 28 of a side")
    rotations: int = Field(31, gt=0, le=361, description="angles in the grid")
    shifts: int = Field(5, gt=0, le=99, description="shifts along each axis")

    @property
    def threat_model(self) -> ThreatModel:
        return Spatial(self.shift)

    def for_images(self, shape: Sequence[int], radii: Sequence[float]) -> Self:
        usual = max(1, round(USUAL_SHIFT * min(shape[1:])))
        return self.model_copy(update={"shift": float(usual)}) if self.shift < 0 else self

    def passes(self) -> float:
        return self.rotations * self.shifts**2 / 3  # most images fall early

    def counted(self) -> str:
        return ""  # its order is no attacker's

    def start(self, model: Oracle, batch: Batch) -> State:
        return State(self.threat_model.origin(batch.clean), torch.zeros_like(batch.label))

    def step(self, model: Oracle, batch: Batch, state: State) -> Tensor:
        grid = _grid(self.rotations, self.shifts if self.shift else 1, batch.eps.device)
        shift = torch.full_like(batch.eps, self.shift)
        moves = grid[state.step.clamp_max(len(grid) - 1)] * torch.stack(
            [batch.eps, shift, shift], 1
        )
        state.pixels = moves[:, None, None]
        model.fools(state.pixels)
        state.step = state.step + 1
        return state.step >= len(grid)


class FillControl(SpatialGrid):
    """The black fill of the largest rotations and shifts, on an image that stays where it is."""

    title = "Fill alone"

    @property
    def threat_model(self) -> ThreatModel:
        return FillAlone(self.shift)


@cache
def _grid(rotations: int, shifts: int, device: torch.device) -> Tensor:
    """Each move as three shares of the largest. Large ones come first, and like ones apart."""
    axes = (
        torch.linspace(-1, 1, n) if n > 1 else torch.zeros(1) for n in (rotations, shifts, shifts)
    )
    grid = torch.cartesian_prod(*axes)
    jitter = torch.rand(len(grid), generator=torch.Generator().manual_seed(0))
    return grid[(grid.abs().sum(1) + 1.5 * jitter).argsort(descending=True)].to(device)
