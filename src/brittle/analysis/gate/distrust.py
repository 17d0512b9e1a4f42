"""The warnings that fail a rule, since they could make an accuracy look too high."""

from collections.abc import Iterator, Sequence

from brittle.analysis.analyse import Analysis
from brittle.analysis.gate.checks import Check, Reason
from brittle.analysis.gate.points import Point, Run, attacks_behind
from brittle.analysis.trust import OF_GRADIENTS

OF_ATTACKS_ONLY = {*OF_GRADIENTS, "invalid", "unmet"}
OF_MISSING_ATTACKS = {"unmet", "no_gradient", "targeted"}


def trust_checks(
    run: Run, points: Sequence[Point], allowed: Sequence[str], prefix: str = ""
) -> Iterator[Check]:
    """Fail each warning about these points that isn't allowed, and pass on the cautions."""
    models = {point.model for point in points}
    for name, warning in _warnings(run.analysis, models, points):
        text = f"{prefix}{warning} (--allow {name})"
        if name in allowed:
            yield Check(result="pass", text=text)
        else:
            reason: Reason = "missing" if name in OF_MISSING_ATTACKS else "distrusted"
            yield Check(result="fail", reason=reason, text=text)
    for note in run.analysis.notes:
        if note.caution and note.model in ("", *models) and _any_attacked(points):
            yield Check(result="warn", text=f"{prefix}{note}")


def _any_attacked(points: Sequence[Point]) -> bool:
    return any(point.radius is not None for point in points)


def _warnings(
    run: Analysis, models: set[str], points: Sequence[Point]
) -> Iterator[tuple[str, str]]:
    """Yield each warning's name and text."""
    if not run.manifest.data.labelled:
        yield "unlabelled", "The images have no labels, so a model that ignores them scores 100%."
    for note in run.notes:
        name = note.check or note.gap
        if name and note.model in models and (_any_attacked(points) or name not in OF_ATTACKS_ONLY):
            yield name, str(note)
    for point in (point for point in points if point.radius is not None):
        ran = [curve.description for curve in attacks_behind(run, point)]
        has_gradients = run.manifest.models[point.model].access == "gradients"
        needs_one = (
            has_gradients and point.description.norm != "spatial"
        )  # whose grid is exhaustive
        if needs_one and all(description.is_gradient_free for description in ran):
            yield "no_gradient", f"{point}: no gradient attack ran at this radius."
        if all(description.target for description in ran):
            yield "targeted", f"{point}: only targeted attacks ran, which leave a higher accuracy."
