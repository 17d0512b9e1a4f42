"""Losses that attacks maximise, one value a row."""

from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional


def logit_of(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.gather(1, classes[:, None])[:, 0]


def without(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.scatter(1, classes[:, None], -torch.inf)


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(logits, labels, reduction="none")


class _LogOdds(torch.autograd.Function):
    """Its own backward pass takes under half of autograd's operations."""

    @staticmethod
    def forward(context: Any, logits: Tensor, labels: Tensor) -> Tensor:
        others = without(logits, labels)
        context.save_for_backward(others, labels)
        return others.logsumexp(1) - logit_of(logits, labels)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        others, labels = context.saved_tensors
        return others.softmax(1).scatter_(1, labels[:, None], -1) * gradient[:, None], None


def log_odds(logits: Tensor, labels: Tensor) -> Tensor:
    """log((1 - p) / p) for the label's probability p.

    Cross-entropy is the softplus of this, so the two rise together and their gradients point the
    same way. But cross-entropy's gradient rounds to zero on a confident model, and this doesn't.
    """
    odds: Tensor = _LogOdds.apply(logits, labels)
    return odds


def negative_margin(logits: Tensor, labels: Tensor) -> Tensor:
    """The highest logit of another class, less the label's."""
    return without(logits, labels).amax(1) - logit_of(logits, labels)


def logit_difference(logits: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
    return logit_of(logits, targets) - logit_of(logits, labels)


def dlr(logits: Tensor, labels: Tensor) -> Tensor:
    """The difference of logits ratio. Its denominator needs three classes, or is left out."""
    if logits.shape[1] < 3:
        return negative_margin(logits, labels)
    top = logits.topk(3).values
    spread = top[:, 0] - top[:, 2] + 1e-12
    return negative_margin(logits, labels) / spread.where(spread.isfinite(), 1)  # masked


LossName = Literal["ce", "margin", "dlr"]
LOSSES = {"ce": log_odds, "margin": negative_margin, "dlr": dlr}


def targeted_dlr(logits: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
    """The difference of logits ratio. Its denominator needs four classes, or is left out."""
    if logits.shape[1] < 4:
        return logit_difference(logits, labels, targets)
    top = logits.topk(4).values
    spread = top[:, 0] - top[:, 2:].mean(1) + 1e-12
    return logit_difference(logits, labels, targets) / spread.where(spread.isfinite(), 1)  # masked


def top_other_classes(logits: Tensor, labels: Tensor, most: int) -> Tensor:
    """For each row, up to `most` classes other than the label, the likeliest first."""
    top = without(logits, labels).topk(min(most, logits.shape[1] - 1))
    return torch.where(top.values.isfinite(), top.indices, top.indices[:, :1])  # not a masked one


def nth_other_class(logits: Tensor, labels: Tensor, ranks: Tensor) -> Tensor:
    return top_other_classes(logits, labels, int(ranks.max()) + 1).gather(1, ranks[:, None])[:, 0]
