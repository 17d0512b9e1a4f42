"""The backward passes: one for a loss, and several from one forward pass for the classes."""

from functools import cache

import torch
from torch import Tensor

from brittle.attacks.losses import logit_of, top_other_classes
from brittle.core.errors import BrittleError, gist, is_out_of_memory


def differentiate(values: Tensor, leaf: Tensor, again: bool = False) -> Tensor:
    """The gradient of each row's value, which is zero if the model cuts the graph."""
    if not values.requires_grad:
        return torch.zeros_like(leaf)
    try:
        # A sum, not a mean: no image's gradient may depend on the size of its batch.
        ones = _one(values.device).expand_as(values)
        return torch.autograd.grad(values, leaf, ones, again, materialize_grads=True)[0]
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        raise BrittleError(
            f"The model's backward pass failed. {gist(error)} The attack square needs no gradient."
        ) from error


@torch.enable_grad()
def class_gradients(
    logits: Tensor,
    leaf: Tensor,
    labels: Tensor,
    classes: Tensor | int,
    reach: float,
    fooled: Tensor,
) -> tuple[Tensor, Tensor]:
    """The classes' leads over the label, and the gradients of those that are within reach."""
    rows = torch.arange(len(leaf), device=leaf.device)
    gaps = logits - logit_of(logits, labels)[:, None]
    if isinstance(classes, int):
        values, leads = gaps.gather(1, top_other_classes(gaps, labels, classes)), gaps
    else:
        values = leads = gaps.gather(1, classes)
    gradients = leaf.new_zeros(*values.shape, *leaf.shape[1:])
    behind, order = values.detach().abs().sort(1)
    needed = ~(behind > reach * behind[:, :1]) & ~fooled[:, None]
    for rank in range(int(needed.sum(1).max())):
        wanted = values[rows, order[:, rank]] * needed[:, rank]
        gradients[rows, order[:, rank]] = differentiate(wanted, leaf, again=True)
    return leads.detach(), gradients


@cache
def _one(device: torch.device) -> Tensor:
    return torch.ones((), device=device)
