"""A run's headline figures, as flat names and numbers."""

import math
from collections.abc import Iterator

from brittle.analysis.analyse import Analysis
from brittle.analysis.curves import Curve, overall
from brittle.analysis.grids import Grid
from brittle.analysis.proofs import PROVED
from brittle.core.radii import format_radius


def headline_metrics(analysis: Analysis) -> dict[str, float]:
    """Name each figure MODEL/STUDY/NORM/RADIUS/METRIC, without the parts that it doesn't have."""
    metrics, analysis = {}, analysis.headline
    for result, metric in _headlines(analysis):
        description, norm = result.description, result.description.norm
        name = metric.replace("accuracy", analysis.accuracy)
        for row in overall(analysis.values(result, metric), description).itertuples():
            # A slash in the radius would be one more level of a logger's tree.
            radius = "" if math.isnan(row.eps) else format_radius(row.eps, norm).replace("/", "_")
            if math.isfinite(row.value):
                parts = [row.model, description.study, description.condition, norm, radius, name]
                metrics["/".join(filter(None, parts))] = float(row.value)
    return metrics


def _headlines(analysis: Analysis) -> Iterator[tuple[Curve | Grid, str]]:
    if analysis.manifest.data.labelled:
        yield from ((analysis.clean, metric) for metric in ("accuracy", "ece"))
    yield analysis.clean, "agreement"
    for worst in analysis.worst_cases:
        yield from ((worst, metric) for metric in ("accuracy", "hit_rate", "median_distance"))
    yield from ((curve, PROVED) for curve in analysis.proofs)
    yield from ((union, "accuracy") for union in analysis.unions)
    yield from ((grid, metric) for grid in analysis.grids for metric in (grid.metric, "fall"))
