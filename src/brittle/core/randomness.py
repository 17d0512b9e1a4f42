"""Random numbers that depend on a row's own seed and on nothing else in its batch."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def draw(sample: Callable[..., Tensor], like: Tensor, seeds: Tensor) -> Tensor:
    """`torch.rand` or `torch.randn` shaped as `like`, each row from its own seed."""
    generators = (torch.Generator().manual_seed(seed) for seed in seeds.tolist())
    return torch.stack([sample(like.shape[1:], generator=g) for g in generators]).to(like)


def uniforms(seeds: Tensor, step: Tensor, count: int) -> Tensor:
    """Draw `count` uniform numbers in [0, 1) for each row, new at each step."""
    return _shift_right(_stream(seeds, step, count), 40).div(2**24)


def normals(seeds: Tensor, step: Tensor, shape: Sequence[int]) -> Tensor:
    """Standard normal numbers for each row, new at each step. Each uses 16 random bits."""
    count = math.prod(shape)
    bits = _stream(seeds, step, math.ceil(count / 4)).view(torch.int16)[:, :count]
    return (bits + 0.5).div_(2**15).erfinv_().mul_(2**0.5).reshape(-1, *shape)


def content_keys(images: Tensor) -> list[str]:
    """A key for each image that depends on the bits of its fp32 pixels, and on nothing else."""
    bits, zero = images.flatten(1).view(torch.int32), images.new_zeros(1, dtype=torch.long)
    weights = _stream(zero, zero, bits.shape[1]) | 1
    # In parts, since the products are twice the size of the pixels. They wrap round on overflow.
    return [f"{key:x}" for part in bits.split(64) for key in (part * weights).sum(1).tolist()]


def _stream(seeds: Tensor, step: Tensor, count: int) -> Tensor:
    """SplitMix64 from each row's seed: any stretch of it can be had with no generator to keep."""
    position = step[:, None] * count + torch.arange(1, count + 1, device=seeds.device)
    mixed = seeds[:, None] + position * _signed(0x9E3779B97F4A7C15)
    mixed = (mixed ^ _shift_right(mixed, 30)) * _signed(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ _shift_right(mixed, 27)) * _signed(0x94D049BB133111EB)
    return torch.bitwise_xor(mixed, _shift_right(mixed, 31))


def _signed(constant: int) -> int:
    return constant - 2**64


def _shift_right(values: Tensor, bits: int) -> Tensor:
    return torch.bitwise_and(values >> bits, (1 << 64 - bits) - 1)
