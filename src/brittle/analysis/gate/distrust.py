"""What fails a rule whatever the accuracy: a withheld figure, or results that are lacking."""

from collections.abc import Iterator, Sequence

from brittle.analysis.analyse import Analysis
from brittle.analysis.gate.checks import Check, Reason
from brittle.analysis.gate.points import Point, Run, attacks_behind

OF_MISSING_ATTACKS = {"unmet", "no_gradient", "targeted"}


def is_fit(run: Run, point: Point, allowed: Sequence[str]) -> bool:
    """Whether the point's figure may be stated and tested."""
    causes = run.analysis.trust.causes(point.description, [point.model])
    return all(cause.check.name in allowed for cause in causes)


def trust_checks(
    run: Run, points: Sequence[Point], allowed: Sequence[str], prefix: str = ""
) -> Iterator[Check]:
    """Fail each doubt about these points that isn't allowed, and warn of weak attacks."""
    for name, doubt in _doubts(run.analysis, points):
        text = f"{prefix}{doubt} (--allow {name})"
        if name in allowed:
            yield Check(result="pass", text=text)
        else:
            reason: Reason = "missing" if name in OF_MISSING_ATTACKS else "distrusted"
            yield Check(result="fail", reason=reason, text=text)
    for note in run.analysis.notes:
        if note.gap == "weak_attacks" and _any_attacked(points):
            yield Check(result="warn", text=f"{prefix}{note}")


def _any_attacked(points: Sequence[Point]) -> bool:
    return any(point.radius is not None for point in points)


def _doubts(run: Analysis, points: Sequence[Point]) -> Iterator[tuple[str, str]]:
    """Yield each doubt's name and text."""
    if not run.manifest.data.labelled:
        yield "unlabelled", "The images have no labels, so a model that ignores them scores 100%."
    for point in points:
        for failure in run.trust.causes(point.description, [point.model]):
            what = f"{point.model}, {point.description.heading}"
            yield failure.check.name, f"{what}: the figure is withheld. {failure.cause}"
    attacked = [point for point in points if point.radius is not None]
    for note in run.notes:
        if note.gap in ("invalid", "unmet") and note.model in {point.model for point in attacked}:
            yield note.gap, str(note)
    for point in attacked:
        ran = [curve.description for curve in attacks_behind(run, point)]
        has_gradients = run.manifest.models[point.model].access == "gradients"
        # The grid of rotations and shifts is exhaustive.
        needs_one = has_gradients and point.description.norm != "spatial"
        if needs_one and all(description.is_gradient_free for description in ran):
            yield "no_gradient", f"{point}: no gradient attack ran at this radius."
        if all(description.target for description in ran):
            yield "targeted", f"{point}: only targeted attacks ran, which leave a higher accuracy."
