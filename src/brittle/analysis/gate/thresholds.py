"""Decides whether a point passes, and if not, whether the model is worse or the images too few."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from brittle.analysis.gate.checks import Check, Reason
from brittle.analysis.gate.points import Point
from brittle.analysis.proofs import PROVED
from brittle.analysis.score_intervals import Values, lower_end, null_variance, sample_size
from brittle.analysis.summary import Value, share
from brittle.core.records import SHIFTS, TRANSFORMS

TIE = 1e-9  # a mean this near its limit is on it
TOO_LITTLE = "This pass rests on too little."


class Doubt(NamedTuple):
    """Why an interval doesn't lie above its limit."""

    reason: Reason | None = None
    text: str = ""
    images_needed: int | None = None


def min_accuracy(point: Point, required: float, confident: bool) -> Check:
    found = share(PROVED if point.is_proved else "accuracy", point.right)
    rule = f"{required:.1%} is required."
    if not found.n:
        return _check(point, False, f"no accuracy, and {rule}", reason="missing")
    passed, doubt = (found.low if confident else found.value) >= required, Doubt()
    text = (
        f"{found.metric} {found.value:.1%} ({found.low:.1%} to {found.high:.1%}, n = {found.n}), "
        f"and {rule}"
    )
    if found.low < required:
        least, most = point.right.fillna(0).to_numpy(), point.right.fillna(1).to_numpy()
        doubt = _doubt(point, least, most, found.high, required, _wilson_variance)
        text += f" {TOO_LITTLE}" if passed else ""
    return _number(point, passed, text, found, required, doubt)


def max_drop(point: Point, before: Point, allowed: float, confident: bool, folder: Path) -> Check:
    # An image with no result may not be typical, so the interval allows for either answer.
    least = (point.right.fillna(0) - before.right.fillna(1)).to_numpy()
    most = (point.right.fillna(1) - before.right.fillna(0)).to_numpy()
    if (known := (point.right - before.right).dropna()).empty:
        text = f"no image has a result both here and in {folder}."
        return _check(point, False, text, reason="missing")
    found = Value("change", known.mean(), lower_end(least), -lower_end(-most), len(known))
    required = 0 - allowed  # and never -0
    passed, doubt = (found.low if confident else found.value + TIE) >= required, Doubt()
    value, low, high = (f"{100 * each:+.1f}" for each in (found.value, found.low, found.high))
    text = (
        f"{value} points against {folder} ({low} to {high}, n = {found.n}), "
        f"and it may fall by {100 * allowed:g}."
    )
    if found.low < required:
        doubt = _doubt(point, least, most, found.high, required, null_variance)
        text += f" {TOO_LITTLE}" if passed else ""
    elif (had := before.right.mean()) <= allowed:
        text += f" {TOO_LITTLE} It had only {had:.1%} to lose."
    return _number(point, passed, text, found, required, doubt)


def _wilson_variance(_values: Values, mean: float) -> float:
    return abs(mean) * (1 - abs(mean))


def _doubt(
    point: Point,
    least: Values,
    most: Values,
    high: float,
    required: float,
    variance_at: Callable[[Values, float], float],
) -> Doubt:
    """`least` and `most` hold each image's value, with missing results at their worst and best."""
    if high < required and point.is_proved:  # which says nothing of the images that are open
        return Doubt("worse", "Fewer images are proved than the rule allows.")
    if high < required:
        return Doubt("worse", "The model is worse than the rule allows.")
    images = "images of this class" if point.class_name else "such images"
    images = "images of this slice" if point.slice else images
    # To show that a mean is below its limit is to show that its negative is above.
    sides = (
        (least, required, "show that it is good enough"),
        (-most, -required, "show that it is worse"),
    )
    for values, limit, outcome in sides:
        if (gap := values.mean() - limit) > TIE:
            needed = sample_size(gap, variance_at(values, limit), values.var())
            text = f"Too few images to tell: about {needed:,} {images} in all would {outcome}."
            return Doubt("too_few_images", text, needed)
    if (least != most).any():
        return Doubt("missing", "The images with no result could decide it either way.")
    return Doubt("too_few_images", "It is right at the limit, where no number of images can tell.")


def _number(
    point: Point, passed: bool, text: str, found: Value, required: float, doubt: Doubt
) -> Check:
    return _check(
        point,
        passed,
        f"{text} {doubt.text}".rstrip(),
        reason=doubt.reason,
        images_needed=doubt.images_needed,
        required=required,
        **found._asdict(),
    )


def _check(point: Point, passed: bool, text: str, **fields: Any) -> Check:
    study, name = point.description.study, point.description.condition
    return Check(
        result="pass" if passed else "fail",
        text=f"{point}: {text}",
        subject=str(point),
        model=point.model,
        study=study,
        norm=point.description.norm or None,
        eps=point.radius,
        corruption=point.corruption,
        class_name=point.class_name,
        transform=name if study == TRANSFORMS else None,
        shift=name if study == SHIFTS else None,
        slice=point.slice,
        **fields,
    )
