"""Source × target tables and heat maps, for transfer and universal perturbations."""

from functools import partial
from textwrap import fill
from typing import cast

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from brittle.analysis.analyse import Analysis
from brittle.analysis.grids import Grid
from brittle.core.radii import format_radius
from brittle.core.records import NOISE
from brittle.report.figures import panels
from brittle.report.formats import Section, Table
from brittle.report.tables import lookup, percent

MOST_WRITTEN = 10  # targets; a larger map has no room for its values
MEANINGS = {
    "error": "error in % of all images",
    "fooled": "% fooled, of those right when clean",
    "hit_rate": "% that reached the target",
}


def matrix_section(analysis: Analysis, grid: Grid) -> Section:
    section = Section(grid.description.key, grid.description.title, grid.description.method, [])
    for index, radius in enumerate(grid.description.radii):
        name = f"{section.key}-{index}" if index else section.key
        metrics = [metric for metric in MEANINGS if len(analysis.values(grid, metric))]
        section.tables.extend(_table(analysis, grid, radius, m, f"{name}-{m}") for m in metrics)
        section.drawings[name] = partial(_heat_map, analysis, grid, radius)
        fitted = {p.source: p.perturbation for p in analysis.universal if p.radius == radius}
        pictures = {
            source: (0.5 + fitted[source] / (2 * radius or 1)).clip(0, 1).transpose(1, 2, 0)
            for made_by in _sources(grid, radius)
            for source in analysis.members.get(made_by, [made_by])[:1]
            if grid.description.kind == "universal" and source in fitted
        }
        if pictures:
            draw = partial(panels, pictures=pictures, cmap="gray", vmin=0, vmax=1)
            section.drawings[f"{name}-perturbations"] = draw
    return section


def _sources(grid: Grid, radius: float) -> list[str]:
    sources = dict.fromkeys(cell.source for cell in grid.cells if cell.eps == radius)
    return sorted(sources, key=lambda source: source == NOISE)


def _table(analysis: Analysis, grid: Grid, radius: float, metric: str, name: str) -> Table:
    found, targets = lookup(analysis, grid, metric, "source", "eps"), list(grid.models)
    images = max(len(grid.images(model)) for model in targets)
    rows = {
        source: [percent(found.get((target, source, radius)), images) for target in targets]
        for source in _sources(grid, radius)
    }
    if metric == "error":
        clean = lookup(analysis, grid, "clean_error")
        rows = {"(clean)": [percent(clean[(target,)], images) for target in targets], **rows}
    at = format_radius(radius, grid.description.norm)
    caption = f"{grid.description.title} at {at}, {images} images: {MEANINGS[metric]}"
    if analysis.of_groups:
        caption += ", without a model's attack on itself"
    few = len(targets) <= MOST_WRITTEN
    return Table(name, caption, targets, rows, "Source", "upright" if few else "collapsed")


def _heat_map(analysis: Analysis, grid: Grid, radius: float, axes: Axes) -> None:
    sources, targets = _sources(grid, radius), list(grid.models)
    values = (analysis.values(grid, metric) for metric in ("error", "fooled"))
    tables = (v[v.eps == radius].pivot(index="source", columns="model").value for v in values)
    error, fooled = (100 * t.reindex(sources, columns=targets).to_numpy(float) for t in tables)
    figure, written = cast(Figure, axes.figure), len(targets) <= MOST_WRITTEN
    wide, tall = (1.1, 0.6) if written else (0.2, 0.2)
    figure.set_size_inches(2 + wide * len(targets), 0.8 + tall * len(sources))
    shades = axes.imshow(error, cmap="Blues", vmin=0, vmax=100, aspect="auto")
    if not written:
        figure.colorbar(shades)
    for (row, column), value in np.ndenumerate(error) if written else ():
        text = f"{value:.0f} ({fooled[row, column]:.0f})".replace("nan", "–")
        axes.text(column, row, text, ha="center", va="center", color="w" if value > 55 else "k")
    labels = ([fill(name, 28 if written else 80) for name in names] for names in (targets, sources))
    axes.set_xticks(
        range(len(targets)),
        next(labels),
        rotation=30 if written else 60,
        ha="right",
        fontsize="small",
    )
    axes.set_yticks(range(len(sources)), next(labels), fontsize="small")
    axes.set(xlabel="Target", ylabel="Source")
    at = format_radius(radius, grid.description.norm)
    shown = "Error (and fooled)" if written else "Error"
    axes.set_title(f"{shown} in %, at {at}", fontsize="medium")
