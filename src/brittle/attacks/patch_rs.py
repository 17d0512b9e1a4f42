"""Random search for a patch and its place, after Patch-RS in Croce et al., "Sparse-RS", 2022."""

import torch
from torch import Tensor

from brittle.attacks.base import Batch, Oracle, RandomSearch, RandomSearchState
from brittle.core.radii import Norm
from brittle.core.randomness import uniforms
from brittle.core.tensors import annealed, choose
from brittle.threats.base import ThreatModel
from brittle.threats.patch import PATCH

MOVE_EVERY = 4  # proposals; the others paint
FIRST_BRUSH, LAST_BRUSH = 0.7, 0.1  # of the patch's side
FIRST_MOVE, LAST_MOVE = 0.75, 0.05  # of the image's side


class PatchRS(RandomSearch):
    """Paints a part of the patch in a pure colour, or moves the patch, and keeps what gains."""

    norm: Norm = "patch"

    @property
    def threat_model(self) -> ThreatModel:
        return PATCH

    def first_point(self, batch: Batch) -> Tensor:
        _, channels, height, width = batch.clean.shape
        side = PATCH.largest_side(batch.eps, height, width)
        chance = uniforms(batch.seed, -torch.ones_like(batch.seed), 4 + channels)
        free = side.new_tensor([height, width]) + 1 - side[:, None]
        top, left = (chance[:, :2] * free).floor().unbind(1)
        return PATCH.candidates(_colours(chance).expand_as(batch.clean), top, left, side)

    def step(self, model: Oracle, batch: Batch, state: RandomSearchState) -> Tensor:
        queries = self.most_queries(batch)
        chance = uniforms(batch.seed, state.step, 4 + batch.clean.shape[1])
        painted = _painted(
            state.pixels, chance, annealed(state.step, queries, FIRST_BRUSH, LAST_BRUSH)
        )
        moved = _moved(state.pixels, chance, annealed(state.step, queries, FIRST_MOVE, LAST_MOVE))
        proposal = choose(state.step % MOVE_EVERY == 0, moved, painted)

        changed = (proposal != state.pixels).flatten(1).any(1)
        score = self.negative_margin(model.query(proposal, changed).logits, batch.label)
        better = score >= state.loss  # so that it wanders where the model is flat
        state.pixels = choose(better, proposal, state.pixels)
        state.loss = score.where(better, state.loss)
        state.step = state.step + 1
        return state.step + 1 >= queries


def _colours(chance: Tensor) -> Tensor:
    return chance[:, 4:, None, None].round()


def _painted(candidates: Tensor, chance: Tensor, share: Tensor) -> Tensor:
    picture, place = candidates[:, :-1], PATCH.place(candidates)
    brush = (share * place[:, 2]).round().clamp_min(1)
    top, left = (place[:, :2] + (chance[:, :2] * (place[:, 2] + 1 - brush)[:, None]).floor()).T
    stroke = PATCH.candidates(_colours(chance).expand_as(picture), top, left, brush)
    return PATCH.candidates(PATCH.render(stroke, picture), *place.unbind(1))


def _moved(candidates: Tensor, chance: Tensor, share: Tensor) -> Tensor:
    picture, place = candidates[:, :-1], PATCH.place(candidates)
    sides = place.new_tensor(picture.shape[2:])
    shift = ((2 * chance[:, 2:4] - 1) * (share[:, None] * sides).clamp_min(1.5)).round()
    corner = (place[:, :2] + shift).clamp_min(0).minimum(sides - place[:, 2:])
    for axis, by in zip((2, 3), (corner - place[:, :2]).long().unbind(1), strict=True):
        length = picture.shape[axis]
        sources = (torch.arange(length, device=by.device) - by[:, None]) % length
        index = sources[:, None, :, None] if axis == 2 else sources[:, None, None]
        picture = picture.gather(axis, index.expand_as(picture))
    return PATCH.candidates(picture, corner[:, 0], corner[:, 1], place[:, 2])
