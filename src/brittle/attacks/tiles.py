"""A search through a step that has no gradient, but treats each tile of the image alone.

Rounding and thermometer codes treat each pixel alone, and JPEG each block. The exact gradient
behind the step says what its output should be. Random trials, in all tiles at once, look for that.
"""

import torch
from torch import Tensor
from torch.nn import functional

from brittle.attacks.base import Batch, FixedEpsilonAttack, Oracle, Targetable
from brittle.attacks.losses import logit_difference, negative_margin
from brittle.attacks.margin_pgd import MarginState, note_margins
from brittle.core.randomness import uniforms
from brittle.core.tensors import per_row

MOMENTUM = 0.8
PIXEL_TRIALS, BLOCK_TRIALS = 3, 24  # for each gradient
CHANGED = 3  # of a block's pixels, in one trial


class TileSearch(FixedEpsilonAttack[MarginState], Targetable):
    """Lowers the margin to `batch.target` from `batch.start`, in `batch.steps` steps. L∞ only."""

    accepts_tuned_copy = False

    side: int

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
        state.pixels = self._improved(model, batch, state, behind)
        state.step = state.step + 1
        return state.step >= batch.steps

    def _improved(self, model: Oracle, batch: Batch, state: MarginState, behind: Tensor) -> Tensor:
        """Try other values in every tile, and keep them in the tiles whose output gains."""
        clean, eps, pixels, side = batch.clean, per_row(batch.eps), state.pixels, self.side
        height, width = clean.shape[2:]

        def gains(output: Tensor) -> Tensor:
            by_pixel = (state.velocity * output).sum(1, keepdim=True)
            return functional.avg_pool2d(by_pixel, side, ceil_mode=True)

        most, trials = gains(behind), PIXEL_TRIALS if side == 1 else BLOCK_TRIALS
        for trial in range(trials):
            chance = uniforms(batch.seed, state.step * trials + trial, clean[0].numel()).view_as(
                clean
            )
            share = min(1, CHANGED / side**2)
            # Half of the changes go to an end of their range, and the others anywhere in it.
            drawn = (clean + eps * (4 * chance / share - 2).clamp(-1, 1)).clamp(0, 1)
            proposal = drawn.where(chance < share, pixels)
            gain = gains(model.behind_cut(proposal))
            # An equal gain is taken too, so that the search wanders where the step is flat.
            better = (gain >= most).repeat_interleave(side, 2).repeat_interleave(side, 3)
            pixels, most = proposal.where(better[..., :height, :width], pixels), most.maximum(gain)
        return pixels
