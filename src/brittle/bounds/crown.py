"""Interval bounds (IBP) and linear bounds (CROWN) on a network's neurons, around one image.

A ReLU whose input keeps its sign is linear there. So each *unstable* ReLU, whose input may have
either sign, is written exactly in terms of the pixels and the unstable ReLUs before it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from brittle.bounds.affine import (
    ENTRIES_AT_ONCE,
    PIXELS,
    Affine,
    Vector,
    by_column,
    stacked,
    with_values,
)


class Box(NamedTuple):
    low: Vector
    high: Vector

    def __and__(self, other: "Box") -> "Box":
        return Box(np.maximum(self.low, other.low), np.minimum(self.high, other.high))

    def at(self, rows: Vector) -> "Box":
        return Box(self.low[rows], self.high[rows])

    def after_relu(self) -> "Box":
        return Box(np.maximum(self.low, 0), np.maximum(self.high, 0))

    @property
    def chord(self) -> Vector:
        """The slope of the line that joins an unstable ReLU's ends."""
        slopes: Vector = self.high / (self.high - self.low)
        return slopes

    def unstable(self) -> Vector:
        """The neurons that are not known to keep their sign. A NaN is not known to."""
        return np.flatnonzero(~((self.low >= 0) | (self.high <= 0)))


@dataclass(frozen=True)
class Region:
    """The images within `radius` of one, in L∞ or L2, whose pixels lie from 0 to 1."""

    image: Vector
    radius: float
    norm: str

    @property
    def box(self) -> Box:
        return Box(np.maximum(self.image - self.radius, 0), np.minimum(self.image + self.radius, 1))

    def range_of(self, rows: Affine, boxes: list[Box]) -> Box:
        """Bound each row over the region, with the k-th layer's ReLUs anywhere in the k-th box."""
        low = high = rows.bias
        for source, weights in rows.weights.items():
            box = self.box if source == PIXELS else boxes[source - 1]
            middle = weights @ ((box.high + box.low) / 2)
            reach = with_values(weights, np.abs) @ ((box.high - box.low) / 2)
            part = Box(middle - reach, middle + reach)
            if source == PIXELS and self.norm == "l2":
                middle = weights @ self.image
                reach = self.radius * np.sqrt(with_values(weights, np.square).sum(1))
                part &= Box(middle - reach, middle + reach)
            low, high = low + part.low, high + part.high
        return Box(low, high)


def interval_bounds(layers: list[Affine], outputs: Affine, region: Region) -> Vector:
    """A lower bound on each output, by interval arithmetic."""
    boxes: list[Box] = []
    for layer in layers:
        boxes.append(region.range_of(layer, boxes).after_relu())
    return region.range_of(outputs, boxes).low


@dataclass
class Relaxed:
    """One layer of ReLUs within a region."""

    whole_box: Box  # of the inputs of all its neurons
    active: Vector  # the neurons that pass their input on
    active_inputs: Affine  # in terms of whole layers
    unstable: Vector
    inputs: Affine  # of the unstable neurons, in terms of the pixels and unstable neurons
    box: Box  # of those inputs
    middle: tuple[Affine, Vector] | None = None  # their `line_through`, once it has been needed


@dataclass
class Relaxation:
    """The layers that have been bounded so far, in order."""

    region: Region
    layers: list[Relaxed] = field(default_factory=list)

    @property
    def unstable(self) -> int:
        return sum(len(layer.unstable) for layer in self.layers)

    def add(
        self,
        layer: Affine,
        most_unstable: int,
        known: Box | None = None,
        dearer: Sequence[Callable[[Affine], Box]] = (),
    ) -> bool:
        """Bound the next layer, unless that leaves too many neurons unstable.

        Each way to bound its reduced rows is tried only on those that are still unstable.
        """
        box = self.region.range_of(layer, [each.whole_box.after_relu() for each in self.layers])
        low, high = box = box if known is None else box & known
        doubtful, parts, count = box.unstable(), [], self.unstable
        widest = max([len(self.region.image), *(len(each.whole_box.low) for each in self.layers)])
        for rows in np.array_split(doubtful, 1 + len(doubtful) * widest // ENTRIES_AT_ONCE):
            inputs = layer[rows]
            if self.layers:  # the first layer's box is already as tight as these would make it
                inputs = self.reduced(inputs)
                for bound in (self._by_intervals, self._by_lines, *dearer):
                    low[rows], high[rows] = tighter = box.at(rows) & bound(inputs)
                    rows, inputs = rows[tighter.unstable()], inputs[tighter.unstable()]
            parts.append(inputs)
            if (count := count + len(rows)) > most_unstable:
                return False
        active, unstable = np.flatnonzero((low >= 0) & (high > 0)), box.unstable()
        relaxed = Relaxed(box, active, layer[active], unstable, stacked(parts), box.at(unstable))
        self.layers.append(relaxed)
        return True

    def reduced(self, rows: Affine) -> Affine:
        """The same function in terms of the pixels and the unstable neurons alone."""
        kept = {}
        while source := max(rows.weights, default=PIXELS):
            layer, weights = self.layers[source - 1], rows.weights[source]
            kept[source] = weights[:, layer.unstable]
            rows = rows.without(source) + layer.active_inputs.then(weights[:, layer.active])
        return Affine(rows.weights | kept, rows.bias)

    def line_below(self, rows: Affine) -> Affine:
        """CROWN's function of the pixels alone, which is at most the reduced `rows`."""
        while source := max(rows.weights, default=PIXELS):
            layer, weights = self.layers[source - 1], rows.weights[source]
            (low, high), chord = layer.box, layer.box.chord
            rising = with_values(weights, lambda w: np.maximum(w, 0))
            falling = with_values(weights, lambda w: np.minimum(w, 0))
            slopes = by_column(rising, 1.0 * (high > -low)) + by_column(falling, chord)
            rows = rows.without(source) + layer.inputs.then(slopes, falling @ (-low * chord))
        return rows

    def line_through(self, rows: Affine) -> tuple[Affine, Vector]:
        """A function of the pixels alone, and how far from it the reduced `rows` can be."""
        error = np.zeros(len(rows))
        while source := max(rows.weights, default=PIXELS):
            layer, weights = self.layers[source - 1], rows.weights[source]
            half_gap = -layer.box.low * layer.box.chord / 2
            slopes = by_column(weights, layer.box.chord)
            rows = rows.without(source) + layer.inputs.then(slopes, weights @ half_gap)
            error += with_values(weights, np.abs) @ half_gap
        return rows, error

    def middles(self) -> list[tuple[Affine, Vector]]:
        """The line through each layer's unstable inputs."""
        for layer in self.layers:
            layer.middle = layer.middle or self.line_through(layer.inputs)
        return [layer.middle for layer in self.layers if layer.middle]

    def lower_bounds(self, rows: Affine) -> Vector:
        return self.region.range_of(self.line_below(rows), []).low

    def _by_intervals(self, rows: Affine) -> Box:
        return self.region.range_of(rows, [layer.box.after_relu() for layer in self.layers])

    def _by_lines(self, rows: Affine) -> Box:
        return Box(self.lower_bounds(rows), -self.lower_bounds(-rows))
