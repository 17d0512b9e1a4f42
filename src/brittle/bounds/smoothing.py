"""Randomised smoothing (Cohen et al., 2019): the commonest class under Gaussian noise.

If a class has a share p > ½ of the answers under noise of deviation σ, it stays the commonest
within an L2 radius of σ Φ⁻¹(p).
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from scipy.special import betaincinv, ndtri
from torch import Tensor

VOTES = 100  # draws that choose the class. Noise is made in blocks of this many, too.
DRAWS = 100_000
ALPHA = 0.001
NO_ANSWER = -1


class Certificate(NamedTuple):
    radius: float | None  # None is an abstention
    draws: int


def noisy_answers(
    model: Callable[[Tensor], Tensor], image: Tensor, sigma: float, seed: int, batch_size: int
) -> Callable[[int], Tensor]:
    """A function that gives the model's classes on that many further noisy copies of the image.

    The noise depends on the seed alone. It is added to the pixels, and not clipped.
    """
    generator = torch.Generator(image.device).manual_seed(seed)

    def batches(count: int) -> Iterator[Tensor]:
        blocks = [min(VOTES, count - done) for done in range(0, count, VOTES)]
        together = max(1, batch_size // VOTES)
        for first in range(0, len(blocks), together):
            noise = [
                torch.randn(size, *image.shape, generator=generator, device=image.device)
                for size in blocks[first : first + together]
            ]
            yield from torch.cat(noise).mul_(sigma).add_(image).split(batch_size)

    def answers(count: int) -> Tensor:
        tops = (model(batch).max(1) for batch in batches(count))
        return torch.cat([top.indices.where(top.values.isfinite(), NO_ANSWER) for top in tops])

    return answers


def least_share(hits: int, draws: int, alpha: float) -> float:
    """Clopper and Pearson's lower bound, which is too high with probability at most `alpha`."""
    return float(betaincinv(hits, draws - hits + 1, alpha)) if hits else 0.0


def looks(draws: int) -> list[int]:
    """The numbers of draws after which the count is tested."""
    return [*(n for k in range(draws.bit_length()) if (n := VOTES * 2**k) < draws), draws]


def largest_radius(sigma: float, draws: int = DRAWS, alpha: float = ALPHA) -> float:
    """What is certified if every draw gives the class."""
    return sigma * float(ndtri(least_share(draws, draws, alpha / len(looks(draws)))))


def certify(
    count_hits: Callable[[int], int],
    radii: Sequence[float],
    sigma: float,
    draws: int = DRAWS,
    alpha: float = ALPHA,
) -> Certificate:
    """Draw until each radius is certified or out of reach. `count_hits` makes fresh draws.

    Each look has an equal part of `alpha`. So the radius is too large with probability at most
    `alpha`, however many radii are asked for and whenever the drawing stops.
    """
    schedule = looks(draws)
    each_look = alpha / len(schedule)
    hits, done, certified = 0, 0, 0.0
    for total in schedule:
        hits, done = hits + count_hits(total - done), total
        certified = max(certified, sigma * float(ndtri(least_share(hits, done, each_look))))
        # Giving up voids no certificate. This is the last look's result, at the best likely share.
        likely = 1 - least_share(done - hits, done, alpha)
        at_best = hits + round(likely * (draws - done))
        hoped = sigma * ndtri(least_share(at_best, draws, each_look))
        if all(radius < certified or radius >= hoped for radius in radii):
            break
    return Certificate(certified or None, done)
