"""Decides whether a point passes, and if not, whether the model is worse or the images too few."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from brittle.analysis.comparisons import whole_numbers
from brittle.analysis.gate.baseline import Pair
from brittle.analysis.gate.checks import Check, Reason
from brittle.analysis.gate.intervals import Values, lower_end, null_variance, sample_size
from brittle.analysis.gate.points import Point
from brittle.analysis.statistics import ALPHA, holm, sign_flip_p
from brittle.analysis.summary import Value, share
from brittle.core.errors import BrittleError

LARGE_FALL = 0.05  # a pass of --against that can't rule this out says so
TIE = 1e-9  # a mean this near its limit is on it
TOO_LITTLE = "This pass rests on too little."


class Doubt(NamedTuple):
    """Why an interval doesn't lie above its limit."""

    reason: Reason | None = None
    text: str = ""
    images_needed: int | None = None


def min_accuracy(point: Point, required: float, confident: bool) -> Check:
    found = share("accuracy", point.right)
    rule = f"{required:.1%} is required{' with confidence' if confident else ''}."
    if not found.n:
        return _check(point, False, f"no accuracy, and {rule}", reason="missing")
    passed, doubt = (found.low if confident else found.value) >= required, Doubt()
    text = (
        f"accuracy {found.value:.1%} ({found.low:.1%} to {found.high:.1%}, n = {found.n}), "
        f"and {rule}"
    )
    if found.low < required:
        least, most = point.right.fillna(0).to_numpy(), point.right.fillna(1).to_numpy()
        doubt = _doubt(point, least, most, found.high, required, _wilson_variance)
        text += f" {TOO_LITTLE}" if passed else ""
    return _number(point, passed, text, found, required, doubt)


def max_drop(point: Point, before: Point, allowed: float, folder: Path) -> Check:
    # An image with no result may not be typical, so the interval allows for either answer.
    least = (point.right.fillna(0) - before.right.fillna(1)).to_numpy()
    most = (point.right.fillna(1) - before.right.fillna(0)).to_numpy()
    if (known := (point.right - before.right).dropna()).empty:
        text = f"no image has a result both here and in {folder}."
        return _check(point, False, text, reason="missing")
    found = Value("change", known.mean(), lower_end(least), -lower_end(-most), len(known))
    required = 0 - allowed  # and never -0
    passed = found.low >= required
    doubt = Doubt() if passed else _doubt(point, least, most, found.high, required, null_variance)
    text = f"{_change(found, folder)}, n = {found.n}), and it may fall by {100 * allowed:g}."
    if passed and (had := before.right.mean()) <= allowed:
        text += f" {TOO_LITTLE} It had only {had:.1%} to lose."
    return _number(point, passed, text, found, required, doubt)


def no_significant_fall(pairs: Sequence[Pair], folder: Path) -> Iterator[Check]:
    """Test each accuracy against the earlier run's, with Holm's correction."""
    gaps = [(point.right - before.right).dropna().to_numpy() for point, before in pairs]
    if 2 * 0.5 ** (fewest := min(map(len, gaps))) * len(gaps) >= ALPHA:
        raise BrittleError(f"On {fewest} images no fall could be significant. Use more images.")
    adjusted = holm([sign_flip_p(whole_numbers(gap)) for gap in gaps])
    for (point, _), gap, p in zip(pairs, gaps, adjusted, strict=True):
        found = Value("change", gap.mean(), lower_end(gap), -lower_end(-gap), len(gap))
        passed, doubt = p >= ALPHA or found.value > 0, Doubt()
        if not passed:
            doubt = Doubt("worse", "The model is worse.")
        elif found.low < -LARGE_FALL:
            why = f"It can't rule out a fall of {-100 * found.low:.0f} points: see --max-drop."
            doubt = Doubt("too_few_images", f"{TOO_LITTLE} {why}")
        text = f"{_change(found, folder)}; corrected p = {p:.2g}, n = {found.n})."
        yield _number(point, passed, text, found, None, doubt)


def _change(found: Value, folder: Path) -> str:
    value, low, high = (f"{100 * each:+.1f}" for each in (found.value, found.low, found.high))
    return f"{value} points against {folder} ({low} to {high}"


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
    if high < required:
        return Doubt("worse", "The model is worse than the rule allows.")
    images = "images of this class" if point.class_name else "such images"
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
    point: Point, passed: bool, text: str, found: Value, required: float | None, doubt: Doubt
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
    return Check(
        result="pass" if passed else "fail",
        text=f"{point}: {text}",
        subject=str(point),
        model=point.model,
        study=point.description.study,
        norm=point.description.norm or None,
        eps=point.radius,
        corruption=point.corruption,
        class_name=point.class_name,
        **fields,
    )
