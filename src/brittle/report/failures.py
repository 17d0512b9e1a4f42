"""The cards of images.html, each of which is one wrong answer, and what they can be filtered by."""

from typing import Any

import pandas as pd

from brittle.analysis.analyse import Analysis
from brittle.analysis.failures import FLIPPED, shown_failures
from brittle.core.radii import NORMS, format_distance, format_radius
from brittle.core.records import SHIFTS
from brittle.report.gallery import data_uri


def failure_cards(analysis: Analysis) -> dict[str, Any]:
    shown = shown_failures(analysis)
    cards = [_card(analysis, failure) for failure in shown.itertuples()]
    filters = {
        name: sorted({value for card in cards for value in card["facets"][name]})
        for name in ("model", "class", "slice", "condition")
    }
    total = int(shown.drop_duplicates("part").among.sum())
    return {"cards": cards, "filters": filters, "failures": total}


def _card(analysis: Analysis, failure: Any) -> dict[str, Any]:
    slicing, (condition, detail) = analysis.slicing, _condition(analysis, failure)
    columns = {} if failure.study == SHIFTS else slicing.columns
    slices = [
        f"{by} = {its[failure.image]}" for by, its in columns.items() if by != slicing.of_classes
    ]
    changed = "attacked" if failure.norm else "as shown" if failure.study == SHIFTS else "changed"
    files = {
        "clean" if analysis.has_clean else "mildest": failure.clean_picture,
        changed: failure.picture,
    }
    contents = {name: analysis.store.files.read(file) for name, file in files.items() if file}
    facets = {"model": [failure.model], "class": [failure.label], "condition": [condition]}
    return {
        "failure": failure,
        "condition": f"{condition}{detail}",
        "confidence": "" if pd.isna(failure.confidence) else f"{failure.confidence:.1%}",
        "pictures": {name: data_uri(its, "jpeg") for name, its in contents.items() if its},
        "facets": facets | {"slice": slices},
    }


def _condition(analysis: Analysis, failure: Any) -> tuple[str, str]:
    """The failure's condition as the filter has it, and what more its card says."""
    description = analysis.manifest.measurements[failure.key]
    if failure.study == FLIPPED:
        return "Differs from its original", f", which says {failure.original}"
    if failure.norm:
        at = format_distance(failure.distance, failure.norm)
        at = at if pd.isna(failure.eps) else format_radius(failure.eps, failure.norm)
        return f"{NORMS[failure.norm].title} attack", f": {description.title} at {at}"
    if description.kind == "corruptions":
        name, _, severity = failure.condition.partition("/")
        return f"Corruption {name}", f", from severity {severity}"
    return description.title, ""
