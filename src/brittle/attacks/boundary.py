"""Brendel, Rauber and Bethge, "Decision-Based Adversarial Attacks", 2018."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from brittle.attacks.base import QUERY_RADII, Batch, MinimizationAttack, Oracle, State, Targetable
from brittle.attacks.starts import bisect, find_start
from brittle.core.access import Access
from brittle.core.radii import Norm
from brittle.core.randomness import normals
from brittle.core.tensors import TINY, choose, dot, per_row
from brittle.threats.l2 import L2

CONVERGED = 1e-7  # a step inwards, as a share of the distance
# A sideways step loses its square to the boundary's curve, so the step inwards is this share of
# that square, and one answer adapts both. A larger share stops sooner in a local minimum.
INWARDS = 0.2
FIRST_SIDEWAYS, SUCCESS_RATE, ADAPTATION = 0.2, 0.3, 0.05
ADAPT_EVERY, FACTOR = 10, 1.5  # in the original


@dataclass
class BoundaryState(State):
    started: Tensor
    sideways: Tensor  # the two step sizes, as shares of the distance
    inwards: Tensor
    mirrored: Tensor  # whether the next step takes the last one's noise, negated
    sideways_log: Tensor  # whether the last steps of each kind still fooled the model; NaN if none
    inwards_log: Tensor


class Boundary(MinimizationAttack[BoundaryState], Targetable):
    """Walks along the decision boundary towards the image. It sees only the predicted class."""

    title = "Boundary"
    revision = 3
    access = Access.LABELS
    radii: ClassVar[dict[Norm, str]] = {"l2": QUERY_RADII["l2"]}
    paper: ClassVar[dict[str, Any]] = {"original": True}

    steps: int = Field(25_000, gt=0, description="the most steps, at a query each")
    queries: int = Field(0, ge=0, description="the most queries; 0 allows all that the steps take")
    original: bool = Field(False, description="adapt as its authors do, at 1.1 queries a step")

    def passes(self) -> float:
        a_step = 1.1 if self.original else 1
        return min(a_step * self.steps, self.queries or torch.inf)

    def budget(self) -> int | None:
        return self.queries or None

    def start(self, model: Oracle, batch: Batch) -> BoundaryState:
        far, started = find_start(model, batch)
        first = torch.full_like(batch.eps, 0.01 if self.original else FIRST_SIDEWAYS)
        return BoundaryState(
            pixels=bisect(model, batch, far, started, L2, halvings=8),
            step=torch.zeros_like(batch.label),
            started=started,
            sideways=first,
            inwards=first,
            mirrored=torch.zeros_like(started),
            sideways_log=first.new_full((len(first), 100), torch.nan),
            inwards_log=first.new_full((len(first), 30), torch.nan),
        )

    def step(self, model: Oracle, batch: Batch, state: BoundaryState) -> Tensor:
        (_walk_as_published if self.original else _walk)(model, batch, state)
        return (state.step >= self.steps) | (state.inwards < CONVERGED) | ~state.started


def _walk(model: Oracle, batch: Batch, state: BoundaryState) -> None:
    """Step sideways on the sphere and then inwards. Every answer adapts the size of both steps."""
    away = state.pixels - batch.clean
    squared = dot(away, away).clamp_min(1e-24)
    noise = normals(batch.seed, state.step - state.mirrored.long(), away.shape[1:])
    noise.addcmul_(away, per_row(dot(noise, away) / squared), value=-1)
    stretch = state.sideways * squared.sqrt() / L2.norm(noise).clamp_min(1e-12)
    away.addcmul_(noise, per_row(torch.where(state.mirrored, -stretch, stretch)))
    state.inwards = INWARDS * state.sideways**2
    shrink = (1 - state.inwards) * (1 + state.sideways**2).rsqrt()
    proposal = batch.clean.addcmul(away, per_row(shrink)).clamp_(0, 1)

    fooled = model.fools(proposal, state.started)
    state.pixels = choose(fooled, proposal, state.pixels)
    state.mirrored = ~(fooled | state.mirrored)  # noise that led off one way likely holds the other
    factor = (ADAPTATION * (fooled.float() - SUCCESS_RATE)).exp()
    state.sideways = (state.sideways * factor).clamp_max(1)
    state.step = state.step + 1


def _walk_as_published(model: Oracle, batch: Batch, state: BoundaryState) -> None:
    """Every tenth step also asks about the point on the sphere, and adapts each size apart."""
    clean, home = batch.clean, batch.clean - state.pixels
    distance = L2.norm(home).clamp_min(1e-12)
    noise = normals(batch.seed, state.step, clean.shape[1:])
    noise -= home * per_row(dot(noise, home) / distance**2)
    noise *= per_row(state.sideways * distance / L2.norm(noise).clamp_min(TINY))
    on_sphere = (clean + (noise - home) * per_row((1 + state.sideways**2).rsqrt())).clamp(0, 1)

    reach = L2.norm(clean - on_sphere).clamp_min(1e-12)  # clipping may have shortened it
    pull = (state.inwards * distance + reach - distance).clamp_min(0)
    proposal = on_sphere.lerp(clean, per_row(pull / reach)).clamp(0, 1)
    fooled = model.fools(proposal, state.started)
    state.pixels = choose(fooled & ((reach - pull).abs() < distance), proposal, state.pixels)

    state.step = state.step + 1
    if (due := state.started & (state.step % ADAPT_EVERY == 0)).any():
        _adapt(state, due, model.fools(on_sphere, due), fooled)


def _adapt(state: BoundaryState, due: Tensor, sideways_held: Tensor, inwards_held: Tensor) -> None:
    state.sideways_log, both = _review(state.sideways_log, due, sideways_held, 0.2, 0.5)
    state.inwards_log, inwards = _review(state.inwards_log, due, inwards_held, 0.1, 0.25)
    state.sideways, state.inwards = state.sideways * both, state.inwards * both * inwards


def _review(
    log: Tensor, due: Tensor, held: Tensor, low: float, high: float
) -> tuple[Tensor, Tensor]:
    """Log one result, and return the log and a factor for the step. A change clears the log."""
    log = torch.where(due[:, None], torch.cat([log[:, 1:], held[:, None]], 1), log)
    rate = log.mean(1)  # NaN until the log is full
    change = (rate > high).float() - (rate < low).float()
    return log.masked_fill(change[:, None] != 0, torch.nan), FACTOR**change
