"""What fails a rule whatever the accuracy: a withheld figure, or results that are lacking."""

from collections.abc import Iterator, Sequence

from brittle.analysis.analyse import Analysis
from brittle.analysis.convergence import lacking_attack
from brittle.analysis.gate.checks import Check, Reason
from brittle.analysis.gate.points import Point, Run, attacks_behind

LACKING = {
    "targeted": "only targeted attacks ran, which leave a higher accuracy.",
    "no_gradient": "no untargeted gradient attack ran at this radius.",
    "weak_attacks": "only weak attacks ran, so the accuracy may be far too high.",
}


def is_fit(run: Run, point: Point, allowed: Sequence[str]) -> bool:
    """Whether the point's figure may be stated and tested."""
    causes = run.analysis.trust.causes(point.description, [point.model])
    return all(cause.check.name in allowed for cause in causes)


def trust_checks(
    run: Run, points: Sequence[Point], allowed: Sequence[str], prefix: str = ""
) -> Iterator[Check]:
    """Fail each doubt about these points that isn't allowed."""
    for name, doubt in _doubts(run.analysis, points):
        text = f"{prefix}{doubt} (--allow {name})"
        if name in allowed:
            yield Check(result="pass", text=text)
        else:
            reason: Reason = "missing" if name in ("unmet", *LACKING) else "distrusted"
            yield Check(result="fail", reason=reason, text=text)


def _doubts(run: Analysis, points: Sequence[Point]) -> Iterator[tuple[str, str]]:
    """Yield each doubt's name and text."""
    if not run.manifest.data.labelled:
        yield "unlabelled", "The images have no labels, so a model that ignores them scores 100%."
    for point in points:
        for failure in run.trust.causes(point.description, [point.model]):
            what = f"{point.model}, {point.description.heading}"
            yield failure.check.name, f"{what}: the figure is withheld. {failure.cause}"
    attacked = [worst for point in points for worst in point.worst_cases]
    for note in run.notes:
        if note.gap in ("invalid", "unmet") and note.model in {point.model for point in attacked}:
            yield note.gap, str(note)
    for point in attacked:
        access = run.manifest.models[point.model].access
        if point.right.sum() and (name := lacking_attack(attacks_behind(run, point), access)):
            yield name, f"{point}: {LACKING[name]}"
