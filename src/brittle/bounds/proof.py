"""Tries the methods of proof on one image, each only where the cheaper ones have failed."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from brittle.bounds.affine import Affine, Vector
from brittle.bounds.branching import branch
from brittle.bounds.crown import Region, Relaxation, interval_bounds
from brittle.bounds.network import Network
from brittle.bounds.slopes import FROM_CROWN, Optimiser
from brittle.threats import BALLS

EFFORT = 2000  # subproblems, for each image and radius
SHORT_SEARCH = 64
MOST_UNSTABLE = 10_000  # ReLUs; with more, the linear bounds are too slow and too loose to try
# Nor is more tried if many are, and CROWN's bound has fallen this many times too far.
MANY_UNSTABLE, HOPELESS = 1000, 20
# A layer's bounds are optimised if it has few unstable neurons, or if each is cheap to bound.
FEW_NEURONS = 128
MOST_WORK = 50_000_000  # its unstable neurons, times the weights before it


class Proof(NamedTuple):
    radius: float | None = None  # the largest of those asked for that is proved
    method: str = ""  # "ibp", "crown", "slopes" or "branching"
    subproblems: int = 0


def prove(
    network: Network,
    image: Tensor,
    label: int,
    radii: Iterable[float],
    norm: str,
    slack: float,
    effort: int = EFFORT,
) -> Proof:
    """Find the largest radius within which the label's logit leads every other by `slack`."""
    pixels = image.detach().cpu().double().numpy().ravel()
    others = np.delete(np.arange(len(network.logits)), label)
    margins = network.logits[np.full_like(others, label)] - network.logits[others]
    logits = network(image)
    leads = logits[label] - logits[others]
    proof, failed = Proof(), []
    # A proof serves every smaller radius, so the cheap methods start at the largest.
    for radius in sorted(radii, reverse=True):
        # The judge accepts an example that rounding has put just outside the radius.
        reach = radius + 2 * float(BALLS[norm].tolerance(torch.tensor(radius)))
        attempt = _Attempt(network.layers, margins, leads, Region(pixels, reach, norm), slack)
        if method := attempt.cheaply():
            proof = Proof(radius, method)
            break
        failed.append((radius, attempt))
    # Failing is what makes the others dear, so they start at the smallest and fail only once.
    while failed:
        radius, attempt = failed.pop()
        method, spent = attempt.dearly(effort)
        proof = proof._replace(subproblems=proof.subproblems + spent)
        if not method:
            break
        proof = proof._replace(radius=radius, method=method)
    return proof


class _Attempt:
    """One radius, and the margins that are not proved at it yet."""

    def __init__(
        self, layers: list[Affine], margins: Affine, leads: Vector, region: Region, slack: float
    ) -> None:
        self.layers, self.region, self.slack = layers, region, slack
        self.margins, self.leads = margins, leads  # a lead is a margin's value on the clean image
        self.relaxation = Relaxation(region)  # it stays empty if the dear methods have no hope

    def cheaply(self) -> str:
        if self._settles(interval_bounds(self.layers, self.margins, self.region)):
            return "ibp"
        relaxation = Relaxation(self.region)
        if not all(relaxation.add(layer, MOST_UNSTABLE) for layer in self.layers):
            return ""
        bounds = relaxation.lower_bounds(relaxation.reduced(self.margins))
        is_near = (self.leads - bounds <= HOPELESS * (self.leads - self.slack)).all()
        if is_near or relaxation.unstable < MANY_UNSTABLE:
            self.relaxation = relaxation
        return "crown" if self._settles(bounds) else ""

    def dearly(self, effort: int) -> tuple[str, int]:
        if not self.relaxation.unstable:
            return "", 0
        # A short search first, since tightening the neurons' bounds costs hundreds of subproblems.
        short, total = min(SHORT_SEARCH, effort // 4), 0
        for is_tightened, allowed in ((False, short), (True, effort - short)):
            relaxation = self._tightened() if is_tightened else self.relaxation
            optimiser = Optimiser(relaxation)
            objective = optimiser.exact.objective(relaxation.reduced(self.margins))
            first = optimiser.fast.first_choice(len(self.margins))
            roots = optimiser.raised(objective, first, FROM_CROWN, self.slack)
            if self._settles(roots.bound.numpy()):
                return "slopes", total
            is_proved, spent = branch(optimiser, objective, roots, self.slack, allowed)
            total += spent
            if is_proved:
                return "branching", total
        return "", total

    def _settles(self, bounds: Vector) -> bool:
        left = np.flatnonzero(~(bounds > self.slack))  # a NaN stays
        self.margins, self.leads = self.margins[left], self.leads[left]
        return not len(left)

    def _tightened(self) -> Relaxation:
        """Bound the neurons again, with optimised slopes where that is affordable."""
        first, *later = self.relaxation.layers
        tighter = Relaxation(self.region, [first])
        for layer, loose in zip(self.layers[1:], later, strict=True):
            count, weights = len(loose.unstable), sum(each.inputs.size for each in tighter.layers)
            is_cheap = count <= FEW_NEURONS or count * weights <= MOST_WORK
            dearer = [Optimiser(tighter).box] if is_cheap and count and tighter.unstable else []
            tighter.add(layer, MOST_UNSTABLE, loose.whole_box, dearer)
        return tighter
