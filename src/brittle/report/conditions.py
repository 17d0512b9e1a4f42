"""Tables and a dot plot of accuracy under each condition, such as each corruption."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from matplotlib.axes import Axes

from brittle.analysis.analyse import Analysis
from brittle.analysis.grids import Grid, family
from brittle.core.records import SHIFTS, TRANSFORMS
from brittle.report.figures import dots, with_members
from brittle.report.formats import Handles, Section, Table, why_withheld
from brittle.report.tables import by_condition, lookup, number, percent

FALL = (
    "Each fall is from the model's clean accuracy on the classes that the test set has. The two "
    "sets have different images, so its interval is unpaired. The scorecard has the accuracies."
)
BROKEN = (
    "A transform breaks an image if the model is right on it when clean, and wrong after the "
    "transform. The scorecard has the accuracy on all the transformed images."
)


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
    tables[2] = replace(tables[2], layout="collapsed")
    draw = partial(_dots, analysis, grid, "mean_accuracy", names, " over the severities")
    return Section(key, grid.description.title, grid.description.method, tables, {key: draw})


def named_sections(analysis: Analysis) -> Iterator[Section]:
    """One section for all the shifted test sets, and one for all the user's transforms."""
    for study, heading, text, metric, caption in (
        (SHIFTS, "Other test sets", FALL, "fall", "The fall in accuracy, in points"),
        (
            TRANSFORMS,
            "Your transforms",
            BROKEN,
            "fooled",
            "% broken, of the images right when clean",
        ),
    ):
        grids = [grid for grid in analysis.grids if grid.description.study == study]
        models = list({model: None for grid in grids for model in grid.models})
        found = {grid.description.condition: lookup(analysis, grid, metric) for grid in grids}
        rows = {name: [percent(its.get((m,))) for m in models] for name, its in found.items()}
        causes = why_withheld({n: why for g in grids for n, why in analysis.withheld(g).items()})
        corner = "Test set" if study == SHIFTS else "Transform"
        if rows:
            table = Table(study, caption, models, rows, corner, "upright", causes)
            yield Section(study, heading, text, [table], withheld=causes)


def _overall(analysis: Analysis, grid: Grid) -> Table:
    mean, mce = lookup(analysis, grid, "mean_accuracy", "condition"), lookup(analysis, grid, "mce")
    images = max(grid.counts.values())
    rows = {"All the corruptions": [percent(mean[model, ""], images) for model in grid.models]}
    caption = f"{grid.description.title}, {images} images: mean {analysis.accuracy} in %"
    if mce:
        baselines = dict.fromkeys(row.condition for row in mce.values())
        caption += f", and mCE against {', or '.join(baselines)}"
        rows["mCE (lower is better)"] = [number(mce.get((model,)), 1) for model in grid.models]
    return Table(
        grid.description.key, caption, list(grid.models), rows, "", "upright", repeats=not mce
    )


def _dots(
    analysis: Analysis, grid: Grid, metric: str, names: list[str], over: str, axes: Axes
) -> Handles:
    label = f"{analysis.accuracy.capitalize()}{over} (%)"
    return dots(axes, analysis, with_members(analysis, grid, metric), names, label)
