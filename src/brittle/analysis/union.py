"""The union of a run's threats: an image counts only if it survives every one of them."""

from collections.abc import Sequence

import pandas as pd

from brittle.analysis.curves import Curve, Scores, strongest
from brittle.core.radii import NORMS, format_radius
from brittle.core.records import UNION, Description


def threats_of(worst_cases: Sequence[Curve]) -> list[tuple[Curve, float]]:
    """Each threat with its largest radius, of those that weren't added to suit the models."""
    largest = [max({0.0, *w.radii} - set(w.description.added_radii)) for w in worst_cases]
    return [(worst, radius) for worst, radius in zip(worst_cases, largest, strict=True) if radius]


def unions(worst_cases: Sequence[Curve]) -> list[Curve]:
    """The union of the run's threats, if it has two or more."""
    if len(threats := threats_of(worst_cases)) < 2:
        return []
    models = {}
    for model in threats[0][0].models:
        met = [(w.models[model], radius) for w, radius in threats if model in w.models]
        if len(met) == len(threats) and all(radius in scores.right for scores, radius in met):
            models[model] = _survivors(met)
    norms = [(worst.description.norm, radius) for worst, radius in threats]
    named = ", ".join(f"{NORMS[norm].title} {format_radius(r, norm)}" for norm, r in norms)
    method = f"An image counts as right only if it survives every one of these: {named}."
    description = Description(study=UNION, kind="clean", title="Union", method=method)
    return [Curve(description, models)] if models else []


def _survivors(met: Sequence[tuple[Scores, float]]) -> Scores:
    each = pd.concat([scores.right[radius] for scores, radius in met], axis=1, join="inner")
    if met[0][0].selection is None:
        right = each.min(axis=1, skipna=False).mask((each == 0).any(axis=1), 0.0)
    else:
        right = strongest(met, each.index).right.where(each.notna().all(axis=1))
    studies = frozenset(f"{n}: {study}" for n, (s, _) in enumerate(met) for study in s.studies)
    return Scores(right.to_frame(0.0), pd.DataFrame(index=right.index), right.isna(), None, studies)
