"""A search through a step that has no gradient, but in which a pixel changes only its own tile.

Rounding treats each pixel alone, a median filter each pixel's neighbours, and JPEG each block. The
exact gradient behind the step says what its output should be. Random trials, in all tiles at once,
look for that.
"""

import torch
from torch import Tensor
from torch.nn import functional

from brittle.attacks.base import Batch, FixedEpsilonAttack, Oracle, Targetable
from brittle.attacks.losses import logit_difference, negative_margin
from brittle.attacks.margin_pgd import MarginState, note_margins
from brittle.core.randomness import uniforms
from brittle.core.tensors import per_row
from brittle.core.tiles import Tiles

MOMENTUM = 0.8
PIXEL_TRIALS, TILE_TRIALS = 3, 24  # for each gradient
CHANGED = 3  # of a block's pixels, in one trial


class TileSearch(FixedEpsilonAttack[MarginState], Targetable):
    """Lowers the margin to `batch.target` from `batch.start`, in `batch.steps` steps. L∞ only."""

    accepts_tuned_copy = False

    tiles: Tiles

    def start(self, model: Oracle, batch: Batch) -> MarginState:
        return MarginState.at(batch, batch.start, torch.zeros_like(model.behind_cut(batch.start)))

    def step(self, model: Oracle, batch: Batch, state: MarginState) -> Tensor:
        def loss(logits: Tensor, labels: Tensor) -> Tensor:
            if self.target:
                return negative_margin(logits, labels)
            return logit_difference(logits, labels, batch.target)

        logits, value, behind, gradient = model.gradient_behind_cut(state.pixels, loss)
        note_margins(self, batch, state, logits, value)
        state.velocity = MOMENTUM * state.velocity + gradient
        trials = PIXEL_TRIALS if self.tiles.side == 1 else TILE_TRIALS
        for trial in range(trials):
            proposal, changed = self._proposal(batch, state.pixels, state.step * trials + trial)
            output = model.behind_cut(proposal)
            better = self._better((state.velocity * (output - behind)).sum(1, True), changed)
            state.pixels, behind = (
                proposal.where(better, state.pixels),
                output.where(better, behind),
            )
        state.step = state.step + 1
        return state.step >= batch.steps

    def _proposal(self, batch: Batch, pixels: Tensor, trial: Tensor) -> tuple[Tensor, Tensor]:
        """Change a few pixels of each block, or the centres of a grid of tiles, and say which."""
        clean, side = batch.clean, self.tiles.side
        chance = uniforms(batch.seed, trial, clean[0].numel()).view_as(clean)
        if self.tiles.are_blocks:
            share = CHANGED / side**2
            changed, chance = chance < share, chance / share
        else:
            down, across = (torch.arange(n, device=clean.device) % side for n in clean.shape[2:])
            changed = side * down[:, None] + across == per_row(trial % side**2)
        # Half of the changes go to an end of their range, and the others anywhere in it.
        drawn = (clean + per_row(batch.eps) * (4 * chance - 2).clamp(-1, 1)).clamp(0, 1)
        return drawn.where(changed, pixels), changed

    def _better(self, gain: Tensor, changed: Tensor) -> Tensor:
        """The pixels of the tiles that lose nothing, so that it wanders where the step is flat."""
        side, (height, width) = self.tiles.side, gain.shape[2:]
        if self.tiles.are_blocks:
            better = functional.avg_pool2d(gain, side, ceil_mode=True) >= 0
            return better.repeat_interleave(side, 2).repeat_interleave(side, 3)[
                ..., :height, :width
            ]
        centres = changed & (functional.avg_pool2d(gain, side, 1, side // 2) >= 0)
        return functional.max_pool2d(centres.to(gain), side, 1, side // 2) > 0
