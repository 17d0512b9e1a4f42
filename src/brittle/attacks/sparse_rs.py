"""Random search in L0 and L1, after Croce et al., "Sparse-RS", 2022."""

import torch
from torch import Tensor

from brittle.attacks.base import Batch, Oracle, RandomSearch, RandomSearchState
from brittle.core.randomness import uniforms
from brittle.core.tensors import annealed, choose
from brittle.threats.sparse import Sparse, ranked_below

FIRST_SHARE, LAST_SHARE = 0.15, 0.015  # of the changed pixels, that one proposal swaps


class SparseRS(RandomSearch):
    """Swaps a few of the changed pixels for others of a pure colour, and keeps what gains."""

    def step(self, model: Oracle, batch: Batch, state: RandomSearchState) -> Tensor:
        clean, ball, channels = batch.clean, self.threat, batch.clean.shape[1]
        assert isinstance(ball, Sparse)
        chance = uniforms(batch.seed, state.step, clean[0, 0].numel()).view_as(clean[:, :1])
        changed = (state.pixels != clean).any(1, keepdim=True)
        queries = self.most_queries(batch)
        share = annealed(state.step, queries, FIRST_SHARE, LAST_SHARE)
        swapped = (share * changed.flatten(1).sum(1)).clamp_min(1)
        kept = state.pixels.where(~ranked_below(chance * changed, swapped), clean)

        added = (batch.eps - ball.distance(kept, clean)) / ball.pixel_cost(channels)
        bits = torch.arange(channels, device=clean.device).view(-1, 1, 1)
        colours = ((chance * 2**24).long() >> bits) & 1  # its low bits hardly bear on its rank
        colours = colours.to(clean) if channels > 1 else (clean < 0.5).to(clean)
        proposal = colours.where(ranked_below(chance * ~changed, added.ceil()), kept)
        proposal = ball.project(proposal, clean, batch.eps)

        score = self.negative_margin(model.query(proposal).logits, batch.label)
        better = score >= state.loss  # so that it wanders where the model is flat
        state.pixels = choose(better, proposal, state.pixels)
        state.loss = score.where(better, state.loss)
        state.step = state.step + 1
        return state.step + 1 >= queries
