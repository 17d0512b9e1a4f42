"""Tables and a dot plot of the results in each slice and each class."""

from collections.abc import Iterator
from functools import partial

import pandas as pd
from matplotlib.axes import Axes

from brittle.analysis.analyse import Analysis
from brittle.analysis.curves import WORST_CASE, Curve, rows_of
from brittle.analysis.grids import Grid
from brittle.core.records import Description
from brittle.report.figures import dots
from brittle.report.formats import BLANK, Cell, Handles, Section, Table
from brittle.report.tables import upright_unless_long

MOST_DOTS = 30  # slices in a figure
HOW = (
    "The verdict names a slice only if its clean accuracy is surely lower than that of the other "
    "images, allowing for how many slices were looked at. slices.csv has every headline figure."
)


def slice_sections(analysis: Analysis, values: pd.DataFrame) -> Iterator[Section]:
    """A section for the data's own columns, and one for the classes. `values` is slices.csv."""
    classes = analysis.slicing.of_classes
    for key, rows in (
        ("slices", values[values.by != classes]),
        ("classes", values[values.by == classes]),
    ):
        if key == "slices":
            rows = rows.assign(slice=rows.by + " = " + rows["slice"])
        shown = [(of, own) for of, own in _figures(analysis, rows) if len(own)]
        if not shown or rows["slice"].nunique() < 2:
            continue
        noun = "slice" if key == "slices" else "class"
        tables = [_table(analysis, of, own, noun, first=not n) for n, (of, own) in enumerate(shown)]
        draw = partial(_dots, analysis, *shown[0])
        text = HOW if key == "slices" else f"The figure has the weakest classes, up to {MOST_DOTS}."
        yield Section(key, f"Results by {noun}", text, tables, {key: draw})


def _figures(analysis: Analysis, rows: pd.DataFrame) -> Iterator[tuple[Description, pd.DataFrame]]:
    """The rows of the one figure that stands for each study."""
    results: list[Curve | Grid] = [analysis.clean, *analysis.worst_cases, *analysis.unions]
    for result in results + analysis.grids:
        metric = "mean_accuracy" if result.description.study == WORST_CASE else "accuracy"
        metric = result.metric if isinstance(result, Grid) else metric
        yield result.description, rows_of(rows[rows.metric == metric], result.description)


def _table(
    analysis: Analysis, of: Description, rows: pd.DataFrame, noun: str, first: bool
) -> Table:
    models = list(dict.fromkeys(rows.model))
    cells = {
        (row.slice, row.model): Cell(
            f"{100 * row.value:.1f}", f"{100 * row.low:.1f}–{100 * row.high:.1f}"
        )
        for row in rows[rows.n > 0].itertuples()
    }
    each = rows.groupby("slice", sort=False).agg({"value": "mean", "n": "max"})
    each = each.sort_values("value", kind="stable") if noun == "class" else each
    body = {
        name: [*(cells.get((name, model), BLANK) for model in models), Cell(str(images))]
        for name, images in each.n.items()
    }
    over = ", averaged over the radii" if of.study == WORST_CASE else ""
    caption = f"{of.heading}, by {noun}: {analysis.accuracy} in %{over}"
    layout = upright_unless_long(body) if first else "collapsed"
    return Table(
        f"by-{noun}-{of.key}", caption, [*models, "Images"], body, noun.capitalize(), layout
    )


def _dots(analysis: Analysis, of: Description, rows: pd.DataFrame, axes: Axes) -> Handles:
    means = rows.groupby("slice", sort=False).value.mean()
    means = (
        means.sort_values(kind="stable") if set(rows.by) == {analysis.slicing.of_classes} else means
    )
    names = list(means.index[means.rank(method="first") <= MOST_DOTS])
    label = f"{of.heading}: {analysis.accuracy} (%)"
    return dots(axes, analysis, rows.assign(condition=rows["slice"]), names, label)
