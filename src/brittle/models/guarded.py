"""What stands between pixels and any model's logits, so that an image's answer is its own."""

from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from brittle.models.reentrant import checkpoints_as_plain_calls, has_reentrant_checkpoint
from brittle.models.state import undone


class Finding(NamedTuple):
    """The result of one check on a model, for its entry in the run."""

    question: str
    measured: str
    passed: bool
    remedy: str = ""


class Guarded(nn.Module):
    """Turns a network's scores into fp32 logits. `settle` finds out which guards it needs."""

    name: str
    network: nn.Module

    def __init__(self) -> None:
        super().__init__()
        self.restless: list[nn.Module] = []  # the layers that a pass changes
        self.counts_matter = False  # their counts of calls change the answers too
        self.one_at_a_time = False
        self.ends_in_sigmoid = False
        self.is_reentrant: bool | None = None  # as its first graph shows
        self.findings: list[Finding] = []

    def scores(self, pixels: Tensor) -> Tensor:
        """The network's own batch × class outputs."""
        raise NotImplementedError

    def forward(self, pixels: Tensor) -> Tensor:
        with checkpoints_as_plain_calls() if self.is_reentrant else nullcontext():
            scores = self._of_each_image(pixels)
        if self.is_reentrant is None and scores.requires_grad:
            self.is_reentrant = has_reentrant_checkpoint(scores)
            if self.is_reentrant:
                return Guarded.forward(self, pixels)
        if scores.shape[1] > 1:
            return scores.float()
        if self.ends_in_sigmoid:
            odds = torch.cat([1 - scores, scores], 1).float().clamp_min(torch.finfo().tiny)
            scores = odds.log().diff(dim=1)
        return functional.pad(scores.float(), (1, 0))  # a single logit is class 1 against class 0

    def _of_each_image(self, pixels: Tensor) -> Tensor:
        if self.one_at_a_time:
            return torch.cat([self._leaving_no_trace(image) for image in pixels.split(1)])
        return self._leaving_no_trace(pixels)

    def _leaving_no_trace(self, pixels: Tensor) -> Tensor:
        if not self.restless:
            return self.scores(pixels)
        with undone(self.restless, counters=self.counts_matter):
            return self.scores(pixels)
