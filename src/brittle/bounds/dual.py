"""The lower bound that a choice of lines gives, and its gradient, for many subproblems at once.

An unstable ReLU with input z from l to u lies above `slope` · z, for any slope from 0 to 1. It
lies below its chord, and in L∞ also below a *cut*, so below any mixture of the two. Once it is
split it is linear, and a multiplier enforces the sign of z (β-CROWN; Wang et al., 2021).

The cut is in the spirit of Anderson et al. (2020). Scale the pixels to x from −1 to 1, and take
any `anchor` a in the same box. Let z be within e of c + m · x, and let z₀ = c + m · a. Since
|x − a| ≤ 1 − a x for each pixel, |z − z₀| is at most d = e + Σ |m| (1 − a x), which is linear in x.
If z₀ ≤ 0, then relu(z) ≤ k relu(z − z₀) ≤ k (z − z₀ + d) / 2, where k = u / (u − z₀).
Otherwise the same holds for relu(−z), which is relu(z) − z. Where the worst image is near the
anchor, the cut is far closer to the ReLU than the chord is.

Every tensor here has a column for each subproblem.
"""

from collections.abc import Callable
from functools import partial, reduce
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn import functional

from brittle.bounds.affine import PIXELS, Affine, Matrix, Vector, by_column, dense, with_values
from brittle.bounds.crown import Relaxation

TINY = 1e-30
BALL_STEPS = 3


class Objective(NamedTuple):
    """Affine functions of the scaled pixels and the unstable ReLUs' outputs."""

    pixels: Tensor
    neurons: Tensor
    bias: Tensor


class Choice(NamedTuple):
    """What a bound depends on. Any values within these ranges give a true one."""

    signs: Tensor  # 1 or −1 where a split has fixed the sign of the neuron's input, and else 0
    slopes: Tensor  # 0 to 1
    mixtures: Tensor  # the cut's share of the upper line, 0 to 1
    multipliers: Tensor  # 0 or more
    anchor: Tensor  # −1 to 1, for each pixel


class Found(NamedTuple):
    bound: Tensor
    coefficients: Tensor  # of each neuron's output
    inputs: Tensor  # of each neuron, at the point where the bound is reached
    outputs: Tensor  # there, on the lines that stand in for the ReLUs
    cut_above_chord: Tensor  # there
    best_anchor: Tensor  # if nothing else changed


class Dual:
    def __init__(self, relaxation: Relaxation, dtype: torch.dtype) -> None:
        self.dtype, region, layers = dtype, relaxation.region, relaxation.layers
        self.is_ball, self.cuts = region.norm == "l2", region.norm == "linf"
        low, high = region.box
        self.centre = region.image if self.is_ball else (low + high) / 2
        self.scale = np.full(len(low), region.radius) if self.is_ball else (high - low) / 2
        self.room = [self._column((end - self.centre) / region.radius) for end in (low, high)]
        self.widths = [len(layer.unstable) for layer in layers]
        self.spans = [slice(*ends) for ends in pairwise(accumulate(self.widths, initial=0))]
        self.low = self._column(*(layer.box.low for layer in layers))
        self.high = self._column(*(layer.box.high for layer in layers))
        self.chord = self.high / (self.high - self.low).clamp_min(TINY)
        self.lift = -self.low * self.chord

        self.weights, self.bias = self._of_pixels([layer.inputs for layer in layers])
        self.links = [
            [
                (self.spans[source - 1], _Operator([weights], dtype))
                for source, weights in layer.inputs.weights.items()
                if source != PIXELS and weights.size
            ]
            for layer in layers
        ]
        if self.cuts:
            lines = relaxation.middles()
            self.line, self.line_bias = self._of_pixels([line for line, _ in lines])
            self.line_sizes = _Operator([with_values(m, np.abs) for m in self.line.blocks], dtype)
            self.line_error = self._column(*(error for _, error in lines))

    def objective(self, rows: Affine) -> Objective:
        weights, bias = self._scaled(rows)
        neurons = np.zeros((len(self.low), len(rows)))
        for source in rows.weights.keys() - {PIXELS}:
            neurons[self.spans[source - 1]] = dense(rows.weights[source]).T
        parts = dense(weights).T, neurons, bias
        return Objective(*(torch.tensor(part, dtype=self.dtype).contiguous() for part in parts))

    def first_choice(self, count: int) -> Choice:
        """CROWN's lines."""
        slopes = (self.high > -self.low).to(self.dtype).repeat(1, count)
        signs, mixtures, multipliers = torch.zeros(3, *slopes.shape, dtype=self.dtype)
        anchor = slopes.new_zeros(len(self.centre) if self.cuts else 0, count)
        return Choice(signs, slopes, mixtures, multipliers, anchor)

    def bound(self, objective: Objective, choice: Choice) -> Tensor:
        return self._solve(objective, choice, False).bound

    def solve(self, objective: Objective, choice: Choice) -> Found:
        return self._solve(objective, choice, True)

    def _solve(self, objective: Objective, choice: Choice, with_point: bool) -> Found:
        unsplit, active = 1 - choice.signs.abs(), choice.signs.clamp_min(0)
        below = torch.addcmul(active, unsplit, choice.slopes)
        above, lift = self.chord, self.lift
        if self.cuts:
            cut_slope, cut_lift, cut_steepness = self._cuts(choice.anchor)
            above = torch.lerp(above, cut_slope, choice.mixtures)
            lift = torch.lerp(lift, cut_lift, choice.mixtures)
            steepness = cut_steepness * choice.mixtures * unsplit
        above, lift = torch.addcmul(active, unsplit, above), lift * unsplit

        # Backwards: replace each ReLU by the line that lowers the objective.
        coefficients, of_inputs = objective.neurons.clone(), -choice.signs * choice.multipliers
        for span, links in zip(self.spans[::-1], self.links[::-1], strict=True):
            own = coefficients[span]
            of_inputs[span].addcmul_(own.clamp_min(0), below[span])
            of_inputs[span].addcmul_(own.clamp_max(0), above[span])
            for source, link in links:
                coefficients[source] += link.transposed_times(of_inputs[span])
        falling = coefficients.clamp_max(0)
        bound = objective.bias + (of_inputs * self.bias).addcmul_(falling, lift).sum(0)
        of_pixels = self.weights.transposed_times(of_inputs).add_(objective.pixels)
        if self.cuts:
            pull = self.line_sizes.transposed_times(-falling * steepness)
            bound -= torch.addcmul(of_pixels, pull, choice.anchor).abs_().add_(pull).sum(0)
        elif self.is_ball:
            least, point = self._least_in_ball(of_pixels)
            bound += least
        else:
            bound -= of_pixels.abs().sum(0)
        if not with_point:
            return Found(bound, *[torch.empty(0)] * 5)  # only the bound is read

        # Forwards: follow those lines from the worst image.
        best_anchor, cut_above_chord = choice.anchor, torch.zeros_like(lift)
        if self.cuts:
            best_anchor = of_pixels.div_(pull.add_(TINY)).neg_().clamp_(-1, 1)
            point = best_anchor.trunc()
            distance = self.line_sizes.times((point * choice.anchor).neg_().add_(1))
            lift = lift.addcmul_(steepness, distance)
        elif not self.is_ball:
            point = -of_pixels.sign()
        inputs, outputs = self.weights.times(point).add_(self.bias), torch.empty_like(below)
        takes_upper = -falling.sign()
        slopes, lift = torch.lerp(below, above, takes_upper), lift * takes_upper
        for span, links in zip(self.spans, self.links, strict=True):
            for source, link in links:
                inputs[span] += link.times(outputs[source])
            torch.addcmul(lift[span], slopes[span], inputs[span], out=outputs[span])
        if self.cuts:
            cut_above_chord = (cut_lift - self.lift).addcmul_(cut_slope - self.chord, inputs)
            cut_above_chord.addcmul_(cut_steepness, distance)
        return Found(bound, coefficients, inputs, outputs, cut_above_chord, best_anchor)

    def _cuts(self, anchor: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each cut's slope in z, its constant, and its slope in Σ |m| (1 − a x)."""
        at_anchor = self.line.times(anchor).add_(self.line_bias)
        is_on = at_anchor.sign().clamp_min_(0)
        far_end = self.high * (1 - is_on) - self.low * is_on
        half = far_end.div_((far_end + at_anchor.abs()).clamp_min_(TINY)).div_(2)
        return is_on + half * (1 - 2 * is_on), half * (self.line_error + at_anchor.abs()), half

    def _least_in_ball(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Bound weights · x on the unit ball within the pixels' range, by Lagrange's method.

        For any price > 0, it is at least the least of weights · x + price (‖x‖² − 1) / 2.
        """
        price = weights.square().sum(0).sqrt_().clamp_min_(TINY)
        best = -price
        for _ in range(BALL_STEPS):
            point = (-weights / price).clamp_(*self.room)
            squared = point.square().sum(0)
            best = best.maximum((weights * point).sum(0) + price * (squared - 1) / 2)
            price = (price * squared.sqrt()).clamp_min_(TINY)
        return best, point

    def _of_pixels(self, layers: list[Affine]) -> tuple["_Operator", Tensor]:
        blocks, biases = zip(*map(self._scaled, layers), strict=True)
        return _Operator(list(blocks), self.dtype), self._column(*biases)

    def _scaled(self, rows: Affine) -> tuple[Matrix, Vector]:
        """The weights on the scaled pixels, and the bias at the region's centre."""
        weights = rows.weights.get(PIXELS, sparse.csr_array((len(rows), len(self.centre))))
        return by_column(weights, self.scale), rows.bias + weights @ self.centre

    def _column(self, *parts: Vector) -> Tensor:
        return torch.tensor(np.concatenate(parts), dtype=self.dtype)[:, None]


class _Operator:
    """Blocks of rows, each multiplied in the way that suits how full it is."""

    def __init__(self, blocks: list[Matrix], dtype: torch.dtype) -> None:
        self.blocks = blocks
        self.heights = [block.shape[0] for block in blocks]
        self.forwards = [_multiplier(block, dtype) for block in blocks]
        self.backwards = [_multiplier(block.T, dtype) for block in blocks]

    def times(self, columns: Tensor) -> Tensor:
        return torch.cat([times(columns) for times in self.forwards])

    def transposed_times(self, columns: Tensor) -> Tensor:
        parts = zip(self.backwards, columns.split(self.heights), strict=True)
        return reduce(Tensor.add_, (times(part) for times, part in parts))


def _multiplier(matrix: Matrix, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    if not (sparse.issparse(matrix) and matrix.size):
        return torch.tensor(dense(matrix), dtype=dtype).matmul
    rows = matrix.tocsr()
    # A sum of embeddings is a sparse product, and twice as quick as torch's or SciPy's own.
    return partial(
        functional.embedding_bag,
        torch.tensor(rows.indices, dtype=torch.int32),
        offsets=torch.tensor(rows.indptr[:-1], dtype=torch.int32),
        mode="sum",
        per_sample_weights=torch.tensor(rows.data, dtype=dtype),
    )
