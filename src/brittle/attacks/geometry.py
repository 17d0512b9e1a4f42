"""Norms, steepest directions and projections, row by row."""

from collections.abc import Callable

import torch
from torch import Tensor

from brittle.radii import Norm

TINY = torch.finfo(torch.float32).tiny


def per_row(values: Tensor) -> Tensor:
    """One value a row, shaped to broadcast over images."""
    return values.view(-1, 1, 1, 1)


def length(vectors: Tensor, norm: Norm) -> Tensor:
    flat = vectors.flatten(1)
    # sum() adds pairwise, so it stays accurate over 150,000 pixels.
    return flat.abs().amax(1) if norm == "linf" else flat.square().sum(1).sqrt()


def steepest(gradient: Tensor, norm: Norm) -> Tensor:
    """The unit step that raises a linear function most. A zero gradient gives no step."""
    if norm == "linf":
        return gradient.sign()
    scaled = gradient / per_row(length(gradient, "linf").clamp_min(TINY))  # squares can underflow
    return scaled / per_row(length(scaled, "l2").clamp_min(TINY))


def project(pixels: Tensor, clean: Tensor, radius: Tensor, norm: Norm) -> Tensor:
    """Move into the ball around `clean`, then into the pixel range."""
    delta = pixels - clean
    if norm == "linf":
        delta = delta.clamp(-per_row(radius), per_row(radius))
    else:
        delta = delta * per_row((radius / length(delta, norm).clamp_min(TINY)).clamp_max(1))
    return (clean + delta).clamp(0, 1)


def draw(sample: Callable[..., Tensor], like: Tensor, seeds: Tensor) -> Tensor:
    """`torch.rand` or `torch.randn` shaped as `like`, each row from its own seed."""
    generators = (torch.Generator().manual_seed(seed) for seed in seeds.tolist())
    return torch.stack([sample(like.shape[1:], generator=g) for g in generators]).to(like)


def uniform_in_ball(like: Tensor, seeds: Tensor, norm: Norm) -> Tensor:
    if norm == "linf":
        return 2 * draw(torch.rand, like, seeds) - 1
    reach = draw(torch.rand, like[:, :1, :1, :1], seeds + 1) ** (1 / like[0].numel())
    return reach * steepest(draw(torch.randn, like, seeds), norm)
