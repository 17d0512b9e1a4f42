"""Ranks the classes by a linear model of the network, as Melamed et al.'s MALT does, 2024."""

from dataclasses import dataclass

import torch
from torch import Tensor

from brittle.attacks.base import Batch, OneStep, Oracle, State, Targetable
from brittle.attacks.losses import (
    logit_difference,
    logit_of,
    negative_margin,
    top_other_classes,
    without,
)
from brittle.core.randomness import normals
from brittle.core.tensors import TINY, dot, per_row
from brittle.threats.l2 import L2
from brittle.threats.linf import LINF
from brittle.threats.sparse import Sparse

CLASSES = 9
PROBE = 0.005  # the length of a finite difference, in radii
PROBES = 3
DENSE_RADIUS = 0.03
ROUNDING = 1e-5  # of the largest logit
GRID = 64  # rows and columns of the gradient, on which its rank is taken


@dataclass
class Linearised(State):
    clean_margin: Tensor
    classes: Tensor  # row × the classes that are nearest when clean
    predicted: Tensor  # the lowest margin to each of them, if the model were linear
    falls: Tensor  # how far each margin would then fall
    error: Tensor  # of the gradient against finite differences, as a share of its own length
    rank: Tensor  # of the gradient as a picture: at most the side that the model resizes it to
    # These are of the best point so far.
    margin: Tensor
    nearest: Tensor
    turn: Tensor  # 1 less the cosine between its gradient and that class's near the image
    slack: Tensor  # how much further the margin would fall from there, if the model were linear
    curvature: Tensor  # the linear model's error there, over all its classes, as a share of `falls`


class Linearisation(OneStep[Linearised], Targetable):
    """Takes each class's gradient at a point near the image, and checks the nearest class's.

    It then sets them against the gradient at `batch.start`, the best point so far.
    """

    def passes(self) -> float:
        return 4 + CLASSES + PROBES

    def start(self, model: Oracle, batch: Batch) -> Linearised:
        clean, eps, threat, zero = batch.clean, batch.eps, self.threat, torch.zeros_like(batch.seed)
        logits = model.query(clean).logits
        classes = top_other_classes(logits, batch.label, CLASSES)

        # Noise in a few pixels would check the gradient in only those.
        sparse = isinstance(threat, Sparse)
        ball, radius = (LINF, torch.full_like(eps, DENSE_RADIUS)) if sparse else (threat, eps)

        def noise(draw: int) -> Tensor:
            direction = normals(batch.seed, zero + draw, clean.shape[1:])
            return per_row(radius) * ball.step_direction(direction)

        # Not the image itself, whose flat regions can lie exactly on a kink of the network.
        here = ball.project(clean + noise(0) / 4, clean, radius)
        _, values, gradients = model.class_gradients(here, classes, torch.inf)
        predicted, corners = [], []
        for value, gradient in zip(values.unbind(1), gradients.unbind(1), strict=True):
            corners.append(threat.steepest(gradient, clean, eps))
            predicted.append(-value - dot(gradient, corners[-1] - here))
        if sparse and not self.target:  # short searches reach such a corner only roughly
            lowest = torch.stack(predicted).argmin(0)
            model.fools(torch.stack(corners)[lowest, torch.arange(len(clean), device=clean.device)])

        errors, gradient = [], gradients[:, 0]
        for draw in range(1, 1 + PROBES):
            change = (here + PROBE * noise(draw)).clamp(0, 1) - here
            moved = logit_difference(model.probe(here + change).logits, batch.label, classes[:, 0])
            rounding = ROUNDING * logits.nan_to_num(0, 0, 0).abs().amax(1)
            missed = ((moved - values[:, 0] - dot(gradient, change)).abs() - rounding).clamp_min(0)
            usual = L2.norm(gradient) * L2.norm(change) / change[0].numel() ** 0.5
            errors.append(missed / usual.clamp_min(TINY))
        clean_margin = -self.negative_margin(logits, batch.label)
        error = torch.stack(errors).square().mean(0).sqrt()

        best = threat.project(batch.start, clean, eps)
        there, (_, lead, slope) = model.logits_and_gradient(best, negative_margin)
        nearest = zero if self.target else without(there, batch.label).argmax(1)
        is_nearest = classes == nearest[:, None]
        first = gradients[
            torch.arange(len(clean), device=clean.device), is_nearest.byte().argmax(1)
        ]
        cosine = dot(L2.step_direction(first), L2.step_direction(slope)) * is_nearest.any(1)
        slack = dot(slope, threat.steepest(slope, clean, eps) - best).clamp_min(0)
        expected = values + (gradients * (best - here)[:, None]).flatten(2).sum(2)
        found = there.gather(1, classes) - logit_of(there, batch.label)[:, None]
        lowest_margins = torch.stack(predicted, 1)
        falls = (-values - lowest_margins).clamp_min(0)
        curvature = L2.norm(found - expected) / L2.norm(falls).clamp_min(TINY)
        near_the_image = clean_margin, classes, lowest_margins, falls, error, _rank(gradient)
        return Linearised(best, zero, *near_the_image, -lead, nearest, 1 - cosine, slack, curvature)


def _rank(gradient: Tensor) -> Tensor:
    height, width = gradient.shape[2:]
    if min(height, width) < GRID:  # too small to matter, and small images come in thousands
        return gradient.new_zeros(len(gradient), dtype=torch.long)
    grid = gradient[:, 0, :: height // GRID, :: width // GRID]
    ranks: Tensor = torch.linalg.matrix_rank(grid, rtol=1e-4)
    return ranks
