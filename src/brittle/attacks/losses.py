"""Losses that attacks maximise, one value a row."""

import torch
from torch import Tensor
from torch.nn import functional


def logit_of(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.gather(1, classes[:, None])[:, 0]


def without(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.scatter(1, classes[:, None], -torch.inf)


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(logits, labels, reduction="none")


def log_odds(logits: Tensor, labels: Tensor) -> Tensor:
    """log((1 - p) / p) for the label's probability p.

    Cross-entropy is the softplus of this, so the two rise together and their gradients point the
    same way. But cross-entropy's gradient rounds to zero on a confident model, and this doesn't.
    """
    return without(logits, labels).logsumexp(1) - logit_of(logits, labels)


def lead(logits: Tensor, labels: Tensor) -> Tensor:
    """How far the best other class is ahead of the label: the margin, negated."""
    return without(logits, labels).amax(1) - logit_of(logits, labels)


def target_lead(logits: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
    return logit_of(logits, targets) - logit_of(logits, labels)


def targeted_dlr(logits: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
    """The difference of logits ratio. Its denominator needs four classes, or is left out."""
    if logits.shape[1] < 4:
        return target_lead(logits, labels, targets)
    top = logits.topk(4).values
    spread = top[:, 0] - top[:, 2:].mean(1) + 1e-12
    return target_lead(logits, labels, targets) / spread.where(spread.isfinite(), 1)  # masked


def rivals(logits: Tensor, labels: Tensor, most: int) -> Tensor:
    """Row × up to `most` other classes, the likeliest first."""
    top = without(logits, labels).topk(min(most, logits.shape[1] - 1))
    return torch.where(top.values.isfinite(), top.indices, top.indices[:, :1])  # not a masked one


def rival_ranked(logits: Tensor, labels: Tensor, ranks: Tensor) -> Tensor:
    return rivals(logits, labels, int(ranks.max()) + 1).gather(1, ranks[:, None])[:, 0]
