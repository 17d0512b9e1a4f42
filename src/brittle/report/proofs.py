"""The section on proofs: the band between the two bounds, and what the proofs assume."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from brittle.analysis.analyse import Analysis
from brittle.analysis.curves import Curve
from brittle.analysis.proofs import OPEN, PROVED, UNBROKEN
from brittle.core.errors import listed
from brittle.core.radii import format_radius
from brittle.core.records import Description
from brittle.report.figures import MOST_BANDS, radius_ticks, run_styles
from brittle.report.formats import BLANK, Cell, Handles, Section, Table
from brittle.report.tables import lookup, percent
from brittle.store.manifest import Manifest

BY_BOUNDS = (
    "The proofs use interval bounds (IBP), linear bounds (CROWN), optimised slopes, and branching "
    "on at most {effort:,.0f} subproblems for each image and radius. They treat the network's "
    "arithmetic as exact, and are checked in float64. To allow for the model's rounding, its class "
    "must lead by 0.0001, or more if its outputs are large; an input that is crafted to exploit "
    "rounding is not ruled out."
)
BY_SMOOTHING = (
    "For {models}, an image is proved by randomised smoothing, on at most {draws:,} draws. Each "
    "certificate is wrong with probability at most {alpha:g}, and an abstention counts as an "
    "error. No attack runs on a smoothed model, so its upper bound is its clean accuracy."
)


def assumptions(description: Description, manifest: Manifest) -> Iterator[str]:
    """How this measurement's proofs were made, and what they rest on."""
    models = manifest.measurements[description.key].images
    smoothed = [name for name in models if manifest.models[name].smoothing]
    if len(smoothed) < len(models):
        yield BY_BOUNDS.format(**description.settings)
    if smoothed:
        yield BY_SMOOTHING.format(models=listed(smoothed), **description.settings)


def proofs_section(analysis: Analysis, curve: Curve) -> Section:
    description = curve.description
    text = " ".join([description.method, *assumptions(description, analysis.manifest)])
    drawings: dict[str, Any] = {description.key: partial(_band, analysis, curve)}
    return Section(description.key, curve.heading, text, [_table(analysis, curve)], drawings)


def _table(analysis: Analysis, curve: Curve) -> Table:
    found = {metric: lookup(analysis, curve, metric, "eps") for metric in (PROVED, OPEN, UNBROKEN)}

    def cells(model: str, radius: float) -> Iterator[Cell]:
        images, left = len(curve.models[model].right), found[OPEN].get((model, radius))
        yield percent(found[PROVED].get((model, radius)), images)
        if left is None or not left.n:
            yield from (BLANK, BLANK)
            return
        yield percent(found[UNBROKEN].get((model, radius)), images)
        is_exact = not left.value and not analysis.is_smoothed(model)
        yield Cell(f"{100 * left.value:.1f}", "exact" if is_exact else "")

    norm = curve.description.norm
    columns = [
        f"{metric.capitalize()} at {format_radius(radius, norm)}"
        for radius in curve.radii
        for metric in (PROVED, UNBROKEN, OPEN)
    ]
    rows = {m: [cell for r in curve.radii for cell in cells(m, r)] for m in curve.models}
    caption = (
        f"{curve.heading}: % of the images, with 95% intervals. The true {analysis.accuracy} on "
        "them lies from the proved share to the unbroken share"
    )
    return Table(curve.description.key, caption, columns, rows)


def _band(analysis: Analysis, curve: Curve, axes: Axes) -> Handles:
    """Shade what is open. The images are the same on both lines, so no interval is drawn."""
    scale, styles, handles = radius_ticks(axes, analysis, curve), run_styles(analysis), {}
    clean = analysis.values(analysis.clean, "accuracy").set_index("model").value
    for model in curve.models:
        x = [0, *(scale * radius for radius in curve.radii)]
        low, high = (
            [100 * clean[model], *100 * rows[rows.model == model].value]
            for rows in (analysis.values(curve, metric) for metric in (PROVED, UNBROKEN))
        )
        style: dict[str, Any] = styles[model] | {"markersize": 5}
        if len(curve.models) <= MOST_BANDS:
            axes.fill_between(x, low, high, color=style["color"], alpha=0.25, lw=0)
        axes.plot(x, low, ls="--", markerfacecolor="white", **style)
        (handles[model],) = axes.plot(x, high, **style)
    grey: dict[str, Any] = {"color": "#555555", "marker": "o", "markersize": 5}
    handles["(unbroken)"] = Line2D([], [], **grey)
    handles["(proved)"] = Line2D([], [], ls="--", markerfacecolor="white", **grey)
    return handles
