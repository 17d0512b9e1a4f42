"""What each row's search has cost, and the best point that it has met."""

from dataclasses import dataclass
from functools import cache
from typing import Self

import torch
from torch import Tensor

from brittle.attacks.base import Attack, Batch
from brittle.attacks.search import Result
from brittle.core.records import TRACE_MARKS
from brittle.core.tensors import choose


@dataclass
class Tracker:
    """A step replaces these tensors, and changes none."""

    queries: Tensor
    probes: Tensor  # those of the queries that only measured a slope
    gradients: Tensor  # backward passes
    over: Tensor  # it failed, or has no steps or queries left
    failed: Tensor  # it met NaN logits or a NaN gradient
    zero_gradient: Tensor  # it met one while the model was still right
    rejected: Tensor  # the judge disagreed with the search
    kept: Tensor  # the closest candidate that seemed to fool the model, or else the best one
    distance: Tensor  # the kept candidate's; infinite unless it seemed to fool the model
    score: Tensor  # the kept candidate's, if it is kept for being the best
    trace: Tensor  # the distance at each of TRACE_MARKS, where it changed

    @classmethod
    def blank(cls, batch: Batch, attack: Attack) -> Self:
        zero, never = torch.zeros_like(batch.label), torch.zeros_like(batch.is_largest_eps)
        marks = len(TRACE_MARKS) if attack.counted() else 0
        return cls(
            *(zero, zero, zero, never, never, never, never.clone()),
            kept=attack.threat_model.origin(batch.clean),
            distance=torch.full_like(batch.eps, torch.inf),
            score=torch.full_like(batch.eps, -torch.inf),
            trace=batch.eps.new_full((len(zero), marks), torch.inf),
        )

    def keep_closest(self, candidates: Tensor, distance: Tensor, fooled: Tensor) -> None:
        closer = fooled & (distance < self.distance)
        self.kept = choose(closer, candidates, self.kept)
        self.distance = distance.where(closer, self.distance)
        if self.trace.numel():
            mark = torch.bucketize(self.queries, _marks(distance.device))
            self.trace = self.trace.scatter(1, mark[:, None], self.distance[:, None])

    def keep_best(self, candidates: Tensor, score: Tensor, allowed: Tensor) -> Tensor:
        """Keep the candidates that score higher than the kept ones, and say which those are."""
        higher = allowed & (score > self.score)
        self.kept = choose(higher, candidates, self.kept)
        self.score = score.where(higher, self.score)
        return higher

    def forget(self, rows: list[int]) -> None:
        """Drop the examples that the judge rejected, so that these searches can find others."""
        self.distance[rows] = self.trace[rows] = torch.inf
        self.score[rows], self.rejected[rows] = -torch.inf, True

    def charge(self, results: dict[int, Result]) -> None:
        """Write each row's counts into its result."""
        columns = (self.queries, self.probes, self.gradients, self.zero_gradient, self.rejected)
        counts = list(zip(*(column.tolist() for column in columns), strict=True))
        traces = self.trace.cummin(1).values.tolist() if self.trace.numel() else None
        for row, r in results.items():
            r.queries, r.probes, r.gradients, r.zero_gradient, r.rejected = counts[row]
            r.trace = traces[row] if traces else None


@cache
def _marks(device: torch.device) -> Tensor:
    return torch.tensor(TRACE_MARKS[:-1], device=device)
