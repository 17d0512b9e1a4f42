"""Andriushchenko et al., "Square Attack: a Query-Efficient Black-Box Adversarial Attack", 2020."""

from functools import cache
from typing import NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from brittle.attacks.base import (
    BENCHMARK_RADII,
    Batch,
    Oracle,
    RandomSearch,
    RandomSearchState,
)
from brittle.core.randomness import draw, uniforms
from brittle.core.tensors import TINY, choose, maybe_any, per_row
from brittle.threats.l2 import L2

SCHEDULE_QUERIES = 10_000  # the budget that the halvings are written for
HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)  # of the window's area, by step


class Window(NamedTuple):
    rows: Tensor  # each pixel's place in the window, which may be outside it
    columns: Tensor
    mask: Tensor


class Square(RandomSearch):
    """Random search that changes one square at a time. It needs scores, and no gradient."""

    title = "Square"
    revision = 2
    radii = BENCHMARK_RADII

    queries: int = Field(5000, gt=1, description="the most queries at each radius")
    area: float = Field(
        default=0.8, gt=0, le=1, description="the first window's share of the image"
    )
    fixed_schedule: bool = Field(
        default=False,
        description="as in AutoAttack: the schedule ignores the budget, and idle proposals count",
    )

    def first_point(self, batch: Batch) -> Tensor:
        clean = batch.clean
        direction = {"linf": _stripes, "l2": _tiles}[self.norm](clean, batch.seed)
        return self.threat.project(clean + per_row(batch.eps) * direction, clean, batch.eps)

    def step(self, model: Oracle, batch: Batch, state: RandomSearchState) -> Tensor:
        _, channels, height, width = batch.clean.shape
        halvings, sides = _schedule(self.area, height, width, self.norm, batch.clean.device)
        pace = 1 if self.fixed_schedule else SCHEDULE_QUERIES / self.queries
        stage = torch.bucketize((state.step * pace).long(), halvings)
        chance = uniforms(batch.seed, state.step, 5 + channels)
        window = _window(sides[stage], chance[:, :2], height, width)
        signs = _signs(chance[:, 5:, None, None])

        if self.norm == "linf":
            proposal = _to_corner(batch, state.pixels, signs, window.mask)
            if not self.fixed_schedule and maybe_any(
                idle := (proposal == state.pixels).flatten(1).all(1)
            ):
                proposal = choose(
                    idle, _to_corner(batch, state.pixels, -signs, window.mask), proposal
                )
        else:
            patterns = _patterns(self.area, height, width, batch.clean.device)
            bump = signs * _place(patterns, stage, window, transposed=chance[:, 4] < 0.5)
            donor = _window(sides[stage], chance[:, 2:4], height, width)
            proposal = _move_mass(batch, state.pixels - batch.clean, bump, window.mask, donor.mask)

        changed = (proposal != state.pixels).flatten(1).any(1)  # a small window often isn't
        score = self.negative_margin(model.query(proposal, changed).logits, batch.label)
        better = score > state.loss
        state.pixels = choose(better, proposal, state.pixels)
        state.loss = torch.where(better, score, state.loss)
        state.step = state.step + 1
        return state.step + 1 >= self.most_queries(batch)  # the start took one


def _signs(chance: Tensor) -> Tensor:
    return torch.where(chance < 0.5, -1.0, 1.0)


@cache
def _schedule(
    area: float, height: int, width: int, norm: str, device: torch.device
) -> tuple[Tensor, Tensor]:
    """The steps after which the window shrinks, and its side in each stage."""
    sides = [round((area / 2**k * height * width) ** 0.5) for k in range(len(HALVINGS) + 1)]
    sides = [max(side, 1) if norm == "linf" else max(side, 3) | 1 for side in sides]
    fitting = torch.tensor(sides, device=device).clamp_max(min(height, width))
    return torch.tensor(HALVINGS, device=device), fitting


def _window(side: Tensor, chance: Tensor, height: int, width: int) -> Window:
    side = side[:, None]
    rows = torch.arange(height, device=side.device) - (chance[:, :1] * (height + 1 - side)).long()
    columns = torch.arange(width, device=side.device) - (chance[:, 1:] * (width + 1 - side)).long()
    in_rows, in_columns = (rows >= 0) & (rows < side), (columns >= 0) & (columns < side)
    return Window(rows, columns, in_rows[:, None, :, None] & in_columns[:, None, None, :])


def _to_corner(batch: Batch, pixels: Tensor, signs: Tensor, window: Tensor) -> Tensor:
    """The L∞ proposal: inside `window`, each channel goes to one end of its range."""
    return torch.where(window, (batch.clean + per_row(batch.eps) * signs).clamp(0, 1), pixels)


def _move_mass(batch: Batch, delta: Tensor, bump: Tensor, window: Tensor, donor: Tensor) -> Tensor:
    """The L2 proposal: refill `window` with its own mass, the donor's, and any that is unused."""

    def mass(values: Tensor) -> Tensor:
        return values.square().sum((2, 3), keepdim=True)

    def unit(values: Tensor) -> Tensor:
        return values / mass(values).sqrt().clamp_min(TINY)

    unused = (batch.eps**2 - L2.norm(delta) ** 2).clamp_min(0)
    touched = window | donor
    budget = per_row(unused) / delta.shape[1] + mass(delta * touched)
    delta = delta * ~touched + unit(bump + unit(delta * window)) * budget.sqrt()
    return (batch.clean + per_row(batch.eps) * L2.step_direction(delta)).clamp(0, 1)


def _mound(height: int, width: int) -> Tensor:
    """Concentric rectangles that rise to the centre, with unit norm."""
    rings = max(height, width) // 2 + 1
    heights = (1 / torch.arange(rings, 0, -1) ** 2).cumsum(0).flip(0)
    rows, columns = ((torch.arange(side) - side // 2).abs() for side in (height, width))
    mound = heights[torch.maximum(rows[:, None], columns)]
    return mound / mound.square().sum().sqrt()


def _pattern(side: int) -> Tensor:
    pair = torch.cat([_mound(side // 2, side), -_mound(side - side // 2, side)])
    return pair / pair.square().sum().sqrt()


@cache
def _patterns(area: float, height: int, width: int, device: torch.device) -> Tensor:
    """Stage × transposed × rows × columns, padded with zeros to the largest."""
    sides = _schedule(area, height, width, "l2", device)[1].tolist()
    padded = [torch.nn.functional.pad(_pattern(s), (0, sides[0] - s) * 2) for s in sides]
    return torch.stack([torch.stack([pattern, pattern.T]) for pattern in padded]).to(device)


def _place(patterns: Tensor, stage: Tensor, window: Window, transposed: Tensor) -> Tensor:
    rows, columns = (at.clamp(0, patterns.shape[-1] - 1) for at in (window.rows, window.columns))
    which = stage[:, None, None], transposed.long()[:, None, None]
    return patterns[*which, rows[:, :, None], columns[:, None, :]][:, None] * window.mask


def _stripes(clean: Tensor, seeds: Tensor) -> Tensor:
    return _signs(draw(torch.rand, clean[:, :, :1], seeds))


def _tiles(clean: Tensor, seeds: Tensor) -> Tensor:
    """A centred grid of patterns, each with random signs and a random orientation."""
    _, _, height, width = clean.shape
    side = max(min(height, width) // 5, 1)
    down, across = height // side, width // side
    signs = _signs(draw(torch.rand, clean[:, :, :down, :across], seeds))
    turned = draw(torch.rand, clean[:, :1, :down, :across], seeds + 1) < 0.5
    pattern = _pattern(side).to(clean)[None, None]
    grid = torch.kron(signs * ~turned, pattern) + torch.kron(
        signs * turned, pattern.mT.contiguous()
    )
    spare_rows, spare_columns = height - down * side, width - across * side
    left, top = spare_columns // 2, spare_rows // 2
    padding = (left, spare_columns - left, top, spare_rows - top)
    return L2.step_direction(torch.nn.functional.pad(grid, padding))


class SquareFromBest(Square):
    """Square, starting from the best point that a gradient search has found."""

    def first_point(self, batch: Batch) -> Tensor:
        return batch.start
