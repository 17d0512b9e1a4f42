"""Tables and a dot plot of accuracy under each condition, such as each corruption."""

from functools import partial
from typing import cast

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from brittle.analysis.analyse import Analysis
from brittle.analysis.grids import Grid, family
from brittle.report.figures import GRID, run_styles
from brittle.report.formats import Handles, Section, Table
from brittle.report.tables import by_condition, lookup, number, percent


def conditions_section(analysis: Analysis, grid: Grid) -> Section:
    description, conditions = grid.description, [cell.condition for cell in grid.cells]
    table = by_condition(analysis, grid, "accuracy", conditions, description.key, "Condition")
    draw = partial(_dots, analysis, grid, "accuracy", conditions, "")
    return Section(
        description.key, description.title, description.method, [table], {description.key: draw}
    )


def corruptions_section(analysis: Analysis, grid: Grid) -> Section:
    key, names = grid.description.key, list(dict.fromkeys(map(family, grid.cells)))
    each = [cell.condition for cell in grid.cells]
    tables = [
        _overall(analysis, grid),
        by_condition(analysis, grid, "mean_accuracy", names, f"{key}-each", "Corruption"),
        by_condition(analysis, grid, "accuracy", each, f"{key}-severities", "Corruption/severity"),
    ]
    draw = partial(_dots, analysis, grid, "mean_accuracy", names, " over the severities")
    return Section(key, grid.description.title, grid.description.method, tables, {key: draw})


def _overall(analysis: Analysis, grid: Grid) -> Table:
    error, mce = lookup(analysis, grid, "mean_error", "condition"), lookup(analysis, grid, "mce")
    rows = {model: [percent(error[model, ""])] for model in grid.models}
    caption, columns = f"{grid.description.title}: mean error in %", ["Mean error"]
    if mce:
        baselines = dict.fromkeys(row.condition for row in mce.values())
        caption += f", and mCE against {', or '.join(baselines)}"
        columns.append("mCE")
        for model, cells in rows.items():
            cells.append(number(mce.get((model,)), 1))
    return Table(grid.description.key, caption, columns, rows)


def _dots(
    analysis: Analysis, grid: Grid, metric: str, names: list[str], over: str, axes: Axes
) -> Handles:
    values, styles = analysis.values(grid, metric), run_styles(analysis)
    members = analysis.member_values(grid, metric)
    height = 3 + len(names) * (0.06 + 0.04 * len(grid.models))
    cast(Figure, axes.figure).set_size_inches(6.4, height)
    offsets, handles = np.linspace(-0.4, 0.4, len(grid.models) + 2)[1:], {}
    for model, offset in zip(grid.models, offsets, strict=False):
        rows = values[values.model == model].set_index("condition").reindex(names)
        y, style = np.arange(len(names)) + offset, styles[model]
        axes.hlines(y, 100 * rows.low, 100 * rows.high, color=style["color"], lw=1, alpha=0.5)
        points = members[(members.model == model) & members.condition.isin(names)]
        at = points.condition.map(names.index) + offset
        axes.plot(100 * points.value, at, "|", ms=4, alpha=0.6, color=style["color"])
        (handles[model],) = axes.plot(100 * rows.value, y, ls="", ms=4, **style)
    axes.set_yticks(range(len(names)), [name.replace("_", " ") for name in names])
    label = f"{analysis.accuracy.capitalize()}{over} (%)"
    axes.set(xlabel=label, xlim=(0, 100), ylim=(len(names) - 0.5, -0.5))
    axes.grid(axis="x", color=GRID)
    return handles
