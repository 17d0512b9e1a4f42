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
