"""Small operations on batches of images, each row on its own."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

T = TypeVar("T")

TINY = torch.finfo(torch.float32).tiny


def per_row(values: Tensor) -> Tensor:
    """Shape one value a row so that it broadcasts over images."""
    return values.view(-1, 1, 1, 1)


def dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).flatten(1).sum(1)


def annealed(step: Tensor, steps: Tensor | int, first: Tensor | float, last: float) -> Tensor:
    """A cosine schedule from `first` to `last`."""
    return last + (first - last) * (1 + torch.cos(torch.pi * step / steps)) / 2


def choose(rows: Tensor, chosen: Tensor, otherwise: Tensor | float) -> Tensor:
    """`torch.where` with one condition for each image."""
    return torch.where(per_row(rows), chosen, otherwise)


def maybe_any(rows: Tensor) -> bool:
    """`rows.any()` on a CPU. Always true on a GPU, where waiting for the answer costs more."""
    return not rows.is_cpu or bool(rows.any())


def chunks(items: Sequence[T], size: int) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))
