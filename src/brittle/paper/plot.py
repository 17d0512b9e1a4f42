"""The figure of this run's values against the paper's."""

from typing import Any, cast

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from brittle.report.figures import Styles

PERCENT = "Accuracy or error (%)"
PANELS = {"mean L2": "Mean L2 distance", "mean queries": "Mean queries"}  # all else is a percentage
RING: dict[str, Any] = {"marker": "o", "ms": 12, "mfc": "none", "color": "#B00020", "ls": ""}


def against_the_paper(values: pd.DataFrame, styles: Styles, axes: Axes) -> None:
    """Draw a panel for each unit in place of `axes`. Values that agree lie near its diagonal."""
    figure = cast(Figure, axes.figure)
    axes.remove()
    panels = values.groupby(values.metric.map(PANELS).fillna(PERCENT))
    figure.set_layout_engine("constrained")
    figure.set_size_inches(max(4, 3.1 * len(panels)), 3.7)
    for index, (title, rows) in enumerate(panels, 1):
        _panel(figure.add_subplot(1, len(panels), index), title, rows, styles)
    legend = {model: Line2D([], [], ls="", **styles[model]) for model in values.model.unique()}
    if not values.agrees.all():
        legend["differs"] = Line2D([], [], **RING)
    if values.agrees.isna().any():
        legend["can't be compared"] = Line2D([], [], marker="o", color="grey", mfc="white", ls="")
    across = 2 * len(panels)
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=across, frameon=False)


def _panel(axes: Axes, title: str, values: pd.DataFrame, styles: Styles) -> None:
    top = 1.25 * max(values.published.max(), values.value.max())
    if title == PERCENT:
        top = max(100, values.value.max())  # an mCE can pass 100
    limits = -0.04 * top, 1.04 * top
    axes.axline((0, 0), slope=1, color="#999999", lw=0.8)
    for (model, departs), rows in values.groupby(["model", values.agrees.isna()], sort=False):
        style, high = styles[model], rows.high.clip(upper=limits[1])
        axes.vlines(rows.published, rows.low, high, color=style["color"], alpha=0.4, lw=1)
        face = "white" if departs else style["color"]
        axes.plot(rows.published, rows.value, ls="", ms=4.5, mfc=face, **style)
    differing = values[~values.agrees.fillna(True)]
    axes.plot(differing.published, differing.value, **RING)
    axes.set(xlim=limits, ylim=limits, xlabel="The paper", ylabel="This run", aspect="equal")
    axes.set_title(title, fontsize="medium")
